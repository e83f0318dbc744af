"""The processes that train together under torchrun, or the one that trains alone, and the signals that stop them."""

import gc
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, distributed

from offrl.errors import ConfigError

STOPS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the first process writes, or speaks."""
        return self.rank == 0

    def average(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor)
        tensor /= self.size

    def follow(self, *tensors: Tensor) -> None:
        """Give every process the leader's values."""
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def leaders(self, path: Path) -> Path:
        """The leader's path, which every process must be able to reach."""
        paths = [path.resolve()]
        if self.size > 1:
            distributed.broadcast_object_list(paths, 0)
        return paths[0]

    def highest(self, value: int) -> int:
        """The highest of the processes' values."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return int(tensor)

    def summed(self, values: Sequence[float]) -> list[float]:
        """Each value's sum over the processes."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor.tolist()

    def agree(self, value: int) -> bool:
        return self.highest(value) == -self.highest(-value)


def _launched() -> bool:
    """Whether this is one of several processes. A scheduler may set some of torchrun's variables and not all."""
    size, rank = (os.environ.get(name, "").strip() for name in ("WORLD_SIZE", "RANK"))
    if size in ("", "0", "1"):
        return False
    faults = [f"{name} is not set" for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if not faults and not (size.isdecimal() and rank.isdecimal() and int(rank) < int(size)):
        faults = [f"RANK is {rank}, where both must be whole numbers and RANK the smaller"]
    if faults:
        raise ConfigError(
            f"WORLD_SIZE is {size}, but {' and '.join(faults)}. "
            "Start several processes with torchrun, or unset WORLD_SIZE to train in one."
        )
    return True


@contextmanager
def join(device: torch.device) -> Iterator[ProcessGroup]:
    """Meet the other processes, if torchrun started any."""
    starts = not distributed.is_initialized() and _launched()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if starts:
        timeout = timedelta(days=7)  # One may wait while another trains whole models.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    if distributed.is_initialized():
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    else:
        yield ProcessGroup(device)
    # Not after a failure: leaving the group can wait for ranks that are waiting for this one.
    if starts:
        gc.collect()  # NCCL waits for every CUDA graph that captured it to be freed, and a step refers to itself.
        distributed.destroy_process_group()


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def deferred_stops() -> Iterator[StopRequest]:
    """Note a signal, to be acted on between updates. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, _: FrameType | None) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
    before = {number: signal.signal(number, note) for number in STOPS if main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
