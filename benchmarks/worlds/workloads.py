"""The shapes that an update is timed at, on random logs. The rivals' environment imports this, so offrl is not."""

from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    shape: tuple[int, ...]
    actions: int
    quantiles: int
    batch: int
    hidden: tuple[int, ...] = (256, 256)
    window: int = 1
    default: bool = False  # Whether offrl keeps its own defaults, or does as d3rlpy's double QR-DQN with CQL.

    def options(self) -> dict[str, Any]:
        """For offrl."""
        shape = {"hidden": self.hidden, "quantiles": self.quantiles, "window": self.window, "batch_size": self.batch}
        like_d3rlpy = {"behavior_weight": 0, "cql_weight": 1, "layer_norm": False, "dueling": False, "lr": 1e-4}
        return {"steps": 10**6, **shape, **({} if self.default else like_d3rlpy)}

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
    "default": Workload((14,), actions=4, quantiles=32, batch=256, hidden=(128, 128), default=True),
    "catalogue": Workload((14,), actions=2_000, quantiles=32, batch=256, hidden=(128, 128), default=True),
    "table": Workload((14,), actions=4, quantiles=32, batch=256, hidden=(128, 128)),
    "small": Workload((4,), actions=2, quantiles=32, batch=32),
    "mid": Workload((47,), actions=25, quantiles=32, batch=256),
    "wide": Workload((47,), actions=25, quantiles=200, batch=256),
    "pixels": Workload((84, 84), actions=18, quantiles=200, batch=32, hidden=(512,), window=4),
}
