"""The device and the threads of a run, and whether the run fits in them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from offrl.config.options import Plan
from offrl.errors import ConfigError
from offrl.models.inputs import grid
from offrl.models.network import Architecture, Network
from offrl.runtime.openmp import yielding_under_load

# Small products gain nothing from more threads, and lose time waking them.
MOST_THREADS = 8
# Weights times rows of a batch, below which one model gains too little from a second thread.
THREADED_WORK = 2**26


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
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


@contextmanager
def occupied(device: torch.device, count: int | None) -> Iterator[None]:
    """Work within ``count`` threads, and leave torch's threads and generators as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield
    finally:
        torch.set_num_threads(before)


def lanes_and_threads(plan: Plan, architectures: Sequence[Architecture], device: torch.device) -> tuple[int, int]:
    """How many populations run side by side, and on how many threads each."""
    cores = plan.threads or torch.get_num_threads()
    lanes = min(cores, len(architectures)) if device.type == "cpu" else 1
    if plan.threads or cores == lanes:
        return lanes, cores // lanes
    large = any(
        each.encoder == "custom"
        or any(field.grid_axis is not None and min(grid(field)[1:3]) >= 20 for field in each.fields)
        or _parameters(each) * plan.batch_size >= THREADED_WORK
        for each in architectures
    )
    return lanes, min(cores // lanes, MOST_THREADS) if large else 1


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
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if not hasattr(os, "sysconf"):
        return 2**62
    import resource  # Like sysconf, it is not on Windows.

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):  # Outside a container the file is missing, or says "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def needed_bytes(architecture: Architecture, batch_size: int) -> int:
    """About the memory that one model trains in."""
    inputs = architecture.window * sum(torch.Size(field.shape).numel() for field in architecture.fields)
    row = inputs + architecture.members * (sum(architecture.hidden) + architecture.outputs + architecture.actions)
    # Weights, target, two moments, the gradient twice, and the copy that is saved.
    return 4 * (10 * _parameters(architecture) + 8 * batch_size * row)


def check_fits(architecture: Architecture, batch_size: int, device: torch.device) -> None:
    """Refuse a network whose weights or batch cannot fit, before any of it is allocated."""
    need, free = needed_bytes(architecture, batch_size), free_bytes(device)
    if need > free:
        raise ConfigError(
            f"Training {_parameters(architecture):,} weights at batch size {batch_size:,} needs about "
            f"{need / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:,.1f} GB. "
            "Lower --hidden, --ensemble, --quantiles or --batch-size."
        )


def _parameters(architecture: Architecture) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Network(architecture).parameters())
