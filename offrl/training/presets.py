"""What sets the algorithms apart, besides their heads. This module must not import torch."""

from collections.abc import Mapping
from typing import NamedTuple


class Preset(NamedTuple):
    defaults: Mapping[str, float]
    fixed: Mapping[str, float] = {}  # The options that it cannot use, each at the value that does nothing.
    reason: str = ""  # Why it cannot.
    distribution: bool = False  # Whether it learns the return's whole distribution.


# A quantile is true only with a small Huber threshold, and a mean only with a large one.
PRESETS = {
    "qr-dqn": Preset({"quantiles": 32, "kappa": 0.02}, distribution=True),
    "dqn": Preset({"kappa": 10.0}, {"quantiles": 1}, "dqn learns only the mean"),
    "iqn": Preset({"quantiles": 32, "kappa": 0.02}, distribution=True),
    "c51": Preset(
        {"quantiles": 51}, {"kappa": 0.0}, "c51 has a cross-entropy loss and no threshold", distribution=True
    ),
    "rem": Preset({"quantiles": 16, "kappa": 10.0}),
    "bc": Preset(
        {},
        {"quantiles": 1, "kappa": 0.0, "n_step": 1, "behavior_weight": 0.0, "cql_weight": 0.0, "pessimism": 0.0},
        "it acts on values, and bc learns none",
    ),
}
DISTRIBUTIONAL = tuple(algo for algo, preset in PRESETS.items() if preset.distribution)
