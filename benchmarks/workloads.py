"""The workloads of ``train_step.py``: double QR-DQN with CQL and Adam, on random logs."""

from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    shape: tuple[int, ...]
    actions: int
    quantiles: int
    batch: int
    hidden: tuple[int, ...] = (256, 256)
    window: int = 1

    def log(self) -> dict[str, Any]:
        """Episodes of 100 steps."""
        random, frames = np.random.default_rng(0), len(self.shape) == 2
        size = (5_000 if frames else 50_000, *self.shape)
        return {
            "observations": random.integers(256, size=size, dtype="u1") if frames else random.random(size, "f4"),
            "actions": random.integers(self.actions, size=size[0]),
            "rewards": random.standard_normal(size[0], "f4"),
            "terminals": np.arange(size[0]) % 100 == 99,
        }


WORKLOADS = {
    "small": Workload((4,), actions=2, quantiles=32, batch=32),
    "mid": Workload((47,), actions=25, quantiles=32, batch=256),
    "wide": Workload((47,), actions=25, quantiles=200, batch=256),
    "pixels": Workload((84, 84), actions=18, quantiles=200, batch=32, hidden=(512,), window=4),
}
