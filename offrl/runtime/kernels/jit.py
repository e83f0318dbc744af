"""Compiling loops with numba, and running them on torch's own threads."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = NDArray[np.float32]

ZERO = np.float32(0)  # A Python float would widen the loops to float64, and halve their speed.
# Inner-loop iterations below which waking a second thread costs more than it saves.
PARALLEL_WORK = 200_000
# With NUMBA_DISABLE_JIT the loops would be Python's, thousands of times slower than plain torch.
ENABLED = not numba.config.DISABLE_JIT

logger = logging.getLogger(__name__)
_compiling = Lock()


def jit(
    function: Function, *, entry: bool = False, parallel: bool = False, liberties: bool | set[str] = True
) -> Function:
    """Compile for this processor on first use, with those of LLVM's liberties in arithmetic, or with all.

    Python can call only an ``entry``, since the wrapper for that is one more copy of the function to compile.
    """
    if not ENABLED:
        return function
    # A helper that is not inlined has one copy when fresh and another when cached, which order their sums differently.
    options = {"forceinline": True, "error_model": "numpy", "nogil": True}
    options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": not entry}
    compiled = numba.njit(function, fastmath=liberties, parallel=parallel, **options)
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        compiled.enable_caching()
        # numba watches only the function's own file, but the helpers that it inlines lie in others.
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, sources_digest(Path(__file__).parent)
    return cast(Function, compiled)


def careful(function: Function) -> Function:
    """Like ``jit``, but infinities and NaN keep their meaning. Sums may still be reordered, so that they vectorise."""
    return jit(function, liberties={"reassoc"})


@cache
def sources_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


@cache
def compiled_for(function: Any, signature: Any) -> Any:
    with _compiling:
        function.compile(signature)
    return function


@jit
def span(part: int, parts: int, members: int, member: int, size: int) -> tuple[int, int]:
    """This part's range of one member's ``size`` items, when all members' items are shared out in order."""
    first, last = members * size * part // parts, members * size * (part + 1) // parts
    return min(max(first - member * size, 0), size), min(max(last - member * size, 0), size)


def shares(work: int) -> int:
    """How many threads ``work`` iterations should be split over, within torch's thread count."""
    threads = torch.get_num_threads()
    if threads == 1 or work < PARALLEL_WORK or not _one_pool():
        return 1
    # A team of another size would make OpenMP end and restart threads between torch's calls and ours.
    threads = min(threads, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads


@cache
def _one_pool() -> bool:
    """Whether numba runs on OpenMP, as torch does. Two pools would spin against each other."""
    threads = torch.get_num_threads()
    numba.get_num_threads()  # Starts the pool, and resets OpenMP's thread count as it does.
    torch.set_num_threads(threads)
    if not (shared := numba.threading_layer() == "omp"):
        logger.warning(
            "numba has no OpenMP here, so each kernel runs on one thread. Several models still share the cores."
        )
    return bool(shared)
