"""A progress bar, in a terminal or a notebook. Anywhere else it is silent."""

import sys
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm


def progress_bar(*, hidden: bool = False, **options: Any) -> "tqdm[Any]":
    if "ipykernel" not in sys.modules:
        return tqdm(disable=hidden or None, **options)
    if not find_spec("ipywidgets"):  # A notebook shows standard error as a fault.
        return tqdm(disable=hidden, file=sys.stdout, **options)
    from tqdm.notebook import tqdm_notebook

    return tqdm_notebook(disable=hidden, **options)
