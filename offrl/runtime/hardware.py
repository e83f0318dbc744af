"""The device, the threads and the memory that there are."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from threadpoolctl import threadpool_limits

from offrl.data.limits import memory_bytes
from offrl.errors import ConfigError
from offrl.runtime.openmp import yielding_under_load

logger = logging.getLogger(__name__)

# Small products gain nothing from more threads, and lose time waking them.
MOST_THREADS = 8


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return _first_that_works()
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number.isdecimal() or name == "cuda"):
        raise ConfigError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}.")
    local = os.environ.get("LOCAL_RANK", "")
    index, present = int(number or (local if local.isdecimal() else 0)), torch.cuda.device_count()
    if index >= present:
        reason = f"CUDA sees {present} device(s)" if torch.version.cuda else "this torch is built without CUDA"
        raise ConfigError(f"--device cuda:{index} is not there: {reason}. Use --device cpu or auto.")
    return torch.device("cuda", index)


def _first_that_works() -> torch.device:
    """torch sees cards that its wheels have no kernels for, so one operation is tried."""
    if torch.cuda.is_available():
        device = choose_device("cuda")
        try:
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            logger.warning("This torch cannot use the GPU, so it trains on the CPU: %s", str(error).partition("\n")[0])
        else:
            return device
    return torch.device("cpu")


@contextmanager
def occupied(device: torch.device, count: int | None) -> Iterator[None]:
    """Work within ``count`` threads, and leave torch's threads and generators as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        # NumPy's products are small here, and its threads would only spin on the cores that torch's need.
        with torch.random.fork_rng([device] * (device.type == "cuda")), threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def workers_and_threads(models: int, large: bool, asked: int, device: torch.device) -> tuple[int, int]:
    """How many populations run side by side, and on how many threads each. Only ``large`` models gain from several."""
    cores = asked or torch.get_num_threads()
    workers = min(cores, models) if device.type == "cpu" else 1
    return workers, cores // workers if asked else min(cores // workers, MOST_THREADS) if large else 1


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Give torch that many threads, which make way for other processes."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        with yielding_under_load(count) if count > 1 else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes()
