"""Arrays, tensors and lists that are already in memory."""

from typing import Any

import numpy as np

from offrl.data.columns import Column
from offrl.data.layouts.flat import flat_log
from offrl.data.limits import MAX_DEPTH
from offrl.data.log import Fields, Log
from offrl.data.roles import natural
from offrl.errors import DatasetError
from offrl.schema import Key


def read_arrays(**named: tuple[str, Any]) -> Log:
    """A log from each role's name and value. A value of ``None`` is absent."""
    fields: Fields = {}
    for role, (name, value) in named.items():
        if value is not None:
            fields |= _leaves((role,), name, value)
    return flat_log("arrays", fields, oriented=True)


def _leaves(key: Key, name: str, value: Any) -> Fields:
    if len(key) > MAX_DEPTH:
        raise DatasetError(f"{name} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, tuple) and key[0].endswith("observation") and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if (hasattr(value, "keys") and not hasattr(value, "__array__")) or hasattr(value, "batch_size"):
        parts = sorted(((str(part), inner) for part, inner in value.items()), key=lambda pair: natural(pair[0]))
        return {
            path: leaf for part, inner in parts for path, leaf in _leaves((*key, part), f"{name}/{part}", inner).items()
        }
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value  # NumPy has no bfloat16.
    try:
        return {key: Column.of(name, np.asarray(value))}
    except ValueError as error:
        raise DatasetError(f"{name} is not an array: its rows must all have the same shape.") from error
