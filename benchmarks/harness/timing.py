"""Fair timing."""

import time
from collections.abc import Callable, Mapping

import numpy as np


def clock(name: str) -> Callable[[], float]:
    """``"cpu"`` leaves out the time that other processes take, and so suits one thread. ``"wall"`` does not."""
    return {"cpu": time.process_time, "wall": time.perf_counter}[name]


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's median, 20th and 80th percentile. They take turns, so that noise hits them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    keys = ("median", "p20", "p80")
    return {
        name: {key: float(f"{x:.4g}") for key, x in zip(keys, np.percentile(values, (50, 20, 80)), strict=True)}
        for name, values in samples.items()
    }
