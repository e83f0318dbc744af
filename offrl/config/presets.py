"""What sets the algorithms apart, besides their heads. This module must not import torch."""

from collections.abc import Mapping
from typing import NamedTuple


class Preset(NamedTuple):
    defaults: Mapping[str, float]
    fixed: Mapping[str, object] = {}  # The options that it cannot use, each at the value that does nothing.
    reason: str = ""  # Why it cannot.
    distribution: bool = False  # Whether it learns the return's whole distribution.
    solved: bool = False  # Whether it is solved in one go on a CPU, and has no weights to start another run with.


# A quantile is true only with a small Huber threshold, and a mean only with a large one.
PRESETS = {
    "qr-dqn": Preset({"quantiles": 32, "kappa": 0.02}, distribution=True),
    "dqn": Preset({"kappa": 1000.0}, {"quantiles": 1}, "dqn learns only the mean"),
    "iqn": Preset({"quantiles": 32, "kappa": 0.02}, distribution=True),
    "c51": Preset(
        {"quantiles": 51}, {"kappa": 0.0}, "c51 has a cross-entropy loss and no threshold", distribution=True
    ),
    "rem": Preset({"quantiles": 16, "kappa": 1000.0}),
    "table": Preset(
        {"quantiles": 32, "steps": 1, "behavior_weight": 0.002},  # Its values are already drawn to the log's.
        {"kappa": 0.0, "window": 1, "history": 0, "ensemble": 1, "cql_weight": 0.0, "lasso": 0.0, "augment": False}
        | {"encoder": "stack", "mean_head": False, "compile": False, "tune": False, "advantage": "none"},
        "a table is solved exactly, and has no network",
        distribution=True,
        solved=True,
    ),
    "bc": Preset(
        {},
        {"quantiles": 1, "kappa": 0.0, "n_step": 1, "behavior_weight": 0.0, "cql_weight": 0.0, "pessimism": 0.0}
        | {"lapse": 0.0, "mean_head": False, "limit": "", "tune": False, "adjust": False, "advantage": "none"},
        "it acts on values, and bc learns none",
    ),
}
# An advantage that is solved for chooses the actions, by the mean. These would do otherwise.
BESIDE_ADVANTAGE: Mapping[str, object] = {
    **{"cql_weight": 0.0, "lapse": 0.0, "pessimism": 0.0, "risk": "mean"},
    **{"encoder": "stack", "augment": False},
}
DISTRIBUTIONAL = tuple(algo for algo, preset in PRESETS.items() if preset.distribution)
