"""The device and the threads of a run, and whether the run fits in them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from offrl.errors import ConfigError
from offrl.models.network import Architecture, Network

# Small products gain nothing from more threads, and lose time waking them.
MOST_THREADS = 8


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
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or min(before, MOST_THREADS))
    try:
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


def check_fits(architecture: Architecture, batch_size: int, device: torch.device) -> None:
    """Refuse a network whose weights or batch cannot fit, before any of it is allocated."""
    with torch.device("meta"):
        network = Network(architecture)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    inputs = architecture.window * sum(torch.Size(field.shape).numel() for field in architecture.fields)
    row = inputs + architecture.members * (sum(architecture.hidden) + architecture.outputs + architecture.actions)
    # Weights, target, two moments, the gradient twice, and the copy that is saved.
    need, free = 4 * (10 * parameters + 4 * batch_size * row), free_bytes(device)
    if need > free:
        raise ConfigError(
            f"Training {parameters:,} weights at batch size {batch_size:,} needs about {need / 1e9:,.1f} GB of "
            f"memory, and {device} has {free / 1e9:,.1f} GB. Lower --hidden, --ensemble, --quantiles or --batch-size."
        )
