"""Compiling loops with numba, and running them on torch's own threads."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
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


def jit(function: Function, *, parallel: bool = False) -> Function:
    """Compile for this processor on first use. Sums may be reordered, so that they vectorise."""
    if not ENABLED:
        return function
    compiled = numba.njit(function, fastmath=True, error_model="numpy", nogil=True, parallel=parallel)
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        compiled.enable_caching()
    return cast(Function, compiled)


def threaded(function: Function) -> Function:
    """Like ``jit``, for a function whose ``prange`` runs over the shares of the work."""
    return jit(function, parallel=True)


def run(share: Callable[..., None], all_shares: Callable[..., None], work: int, *arguments: Any) -> None:
    """Do ``work`` as one ``share(part, parts, *arguments)``, or as several on as many threads."""
    if (parts := shares(work)) == 1:
        return share(0, 1, *arguments)
    return all_shares(parts, *arguments)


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
    return bool(numba.threading_layer() == "omp")
