"""Compiling loops with numba, and running them on torch's own threads."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = NDArray[np.float32]

ZERO = np.float32(0)  # A Python float would widen the loops to float64, and halve their speed.
# Inner-loop iterations below which waking a second thread costs more than it saves.
PARALLEL_WORK = 200_000
# With NUMBA_DISABLE_JIT the loops would be Python's, thousands of times slower than plain torch.
ENABLED = not numba.config.DISABLE_JIT

logger = logging.getLogger(__name__)
_compiling = Lock()


def jit(function: Function, *, parallel: bool = False) -> Function:
    """Compile for this processor on first use. Sums may be reordered, so that they vectorise."""
    if not ENABLED:
        return function
    # A helper that is not inlined has one copy when fresh and another when cached, which order their sums differently.
    compiled = numba.njit(function, fastmath=True, forceinline=True, error_model="numpy", nogil=True, parallel=parallel)
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        compiled.enable_caching()
        # numba watches only the function's own file, but the helpers that it inlines lie in others.
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, sources_digest(Path(__file__).parent)
    return cast(Function, compiled)


@cache
def sources_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def threaded(function: Function) -> Function:
    """Like ``jit``, for a function whose ``prange`` runs over the shares of the work."""
    return jit(function, parallel=True)


@dataclass(frozen=True)
class Kernel:
    """Loops that write their results into arrays that the caller gives."""

    share: Callable[..., None]  # Does ``share(part, parts, *arguments)`` of the work.
    all_shares: Callable[..., None]  # Does all of it, as ``all_shares(parts, arguments)``, on that many threads.
    types: str  # Of the arguments. Left open, each memory layout would be compiled apart.
    work: Callable[..., int]  # From the arguments to about the number of inner-loop iterations.

    def bound(self, *arguments: Any) -> Callable[[], None]:
        """A call on these tensors and numbers, to be made any number of times."""
        values = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in arguments]
        if (parts := shares(self.work(*values))) == 1:
            return partial(_only_for(self.share, "(i8, i8, {})", self.types), 0, 1, *values)
        return partial(_only_for(self.all_shares, "(i8, Tuple(({})))", self.types), parts, tuple(values))


@cache
def _only_for(function: Any, form: str, types: str) -> Any:
    with _compiling:
        if function._can_compile:  # Unless another thread came first.
            function.compile(form.format(types))
            function.disable_compile()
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
