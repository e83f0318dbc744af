"""Keeping OpenMP's waiting threads from spinning while other processes want the cores.

On an idle machine a spinning thread answers soonest. On a busy one it starves the very thread that it waits
for. The variable that chooses is read only when torch is imported, but GNU OpenMP also stops spinning while
it has more threads than cores (see GOMP_SPINCOUNT in its manual). So an idle team of that size is the switch.
Neither way changes any result.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

LOOK_SECONDS = 0.05
HOLD_SECONDS = 1.0  # Before it looks again whether the cores are free.
CROWDED = 0.15  # The share of the time that threads stand in line for a core.


@contextmanager
def yielding_under_load(threads: int) -> Iterator[None]:
    """For work on that many of torch's threads."""
    finished = threading.Event()

    def stand_idle() -> None:
        torch.set_num_threads((os.cpu_count() or 1) + 1)
        torch.ones(2**16)  # Large enough to start the team, which lasts as long as this thread.
        torch.set_num_threads(threads)
        while _crowded(finished, HOLD_SECONDS):
            pass

    def watch() -> None:
        while not finished.is_set():
            if _crowded(finished, LOOK_SECONDS):
                (team := threading.Thread(target=stand_idle, daemon=True)).start()
                team.join()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _crowded(finished: threading.Event, seconds: float) -> bool:
    """Wait that long, and say whether the threads were kept from the cores meanwhile."""
    began, before = time.monotonic(), _seconds_in_line()
    return not finished.wait(seconds) and _seconds_in_line() - before > CROWDED * (time.monotonic() - began)


def _seconds_in_line() -> float:
    """How long this process's threads have been ready to run without a core. Only Linux says."""
    total = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError, IndexError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total / 1e9
