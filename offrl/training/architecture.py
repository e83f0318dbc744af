"""The model that fits a plan and a log. Returns are scaled, so that one set of defaults fits any units."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.config.options import Plan
from offrl.config.presets import PRESETS
from offrl.data.dataset import Dataset
from offrl.data.schema import Leaf
from offrl.data.store import Floats, Store
from offrl.errors import ConfigError
from offrl.models.advantage import MOST_ACTIONS, takes
from offrl.models.features import fit_encodings
from offrl.models.layers import grid_axis
from offrl.models.lookup import MOST_TABLE_STATES, state_counts
from offrl.models.model import UNLIMITED, Architecture


class ReturnScale(NamedTuple):
    center: float
    scale: float
    support: tuple[float, float]  # In scaled units, as are the limits.
    limits: tuple[float, float]  # No sequence of the logged rewards returns less or more.


def returns_to_go(store: Store, gamma: float) -> Floats:
    """An episode that was cut off goes on at one value for all: the mean of the result itself."""
    return store.returns_to_go(gamma, lambda sums, x: sums.mean() / (1 - x.mean()) if x.mean() < 1 - 1e-6 else 0)


def return_scale(store: Store, gamma: float) -> ReturnScale:
    returns = returns_to_go(store, gamma)
    center = float(returns.mean())
    # Where the returns are all but equal, their spread is rounding and says nothing of their size.
    scale = max(float(returns.std()), 0.01 * abs(center)) or 1.0
    # A policy may beat the log's best episode, but not what the rewards allow.
    margin = max(float(np.ptp(returns)) / 4, scale)
    least, most = -_highest(-store.rewards, store.terminated, gamma), _highest(store.rewards, store.terminated, gamma)
    low, high = max(returns.min() - margin, least), min(returns.max() + margin, most)
    if high - low < scale:
        low, high = center - scale, center + scale
    scaled = [float(np.clip((value - center) / scale, -UNLIMITED, UNLIMITED)) for value in (low, high, least, most)]
    return ReturnScale(center, scale, (scaled[0], scaled[1]), (scaled[2], scaled[3]))


def _highest(rewards: NDArray[np.float32], terminated: NDArray[np.bool_], gamma: float) -> float:
    """The most that any sequence of these rewards can return."""
    last, step = (float(rewards[rows].max(initial=-math.inf)) for rows in (terminated, ~terminated))
    if gamma < 1:
        return max(last, step / (1 - gamma))
    return math.inf if step > 0 else max(last, 0.0)


def plan_network(plan: Plan, data: Dataset) -> Architecture:
    schema = replace(data.schema, leaves=plan_fields(data, plan.channels))
    measured = Architecture(
        schema=schema, hidden=(), head=None, **return_scale(data.learnable.store, plan.gamma)._asdict()
    )
    return reshaped(measured, plan, data)


def reshaped(architecture: Architecture, plan: Plan, data: Dataset) -> Architecture:
    """With the layers and heads of ``plan``, and what was measured of the log as it is."""
    return replace(
        architecture,
        hidden=(_table_rows(data),) if PRESETS[plan.algo].solved else plan.hidden,
        head=None if plan.algo == "bc" else plan.algo,
        outputs=plan.quantiles,
        cloning=plan.algo == "bc" or bool(plan.behavior_weight or plan.lapse),
        mean_head=plan.mean_head,
        planning_head=bool(plan.lapse or plan.limit),
        advantages=_advantages(architecture, plan),
        window=plan.window,
        members=plan.ensemble,
        layer_norm=plan.layer_norm,
        dueling=plan.dueling,
        encoder=plan.encoder,
        forbid=plan.forbid,
    )


def _advantages(architecture: Architecture, plan: Plan) -> int:
    if plan.advantage != "none" and not takes(architecture.fields, architecture.actions):
        raise ConfigError(
            f"--advantage needs 2 to {MOST_ACTIONS} actions, and features that are numbers or categories. "
            "Give --advantage none."
        )
    return architecture.actions * (plan.advantage != "none")


def _table_rows(data: Dataset) -> int:
    if (counts := state_counts(data.learnable.store)) is None:
        raise ConfigError(f"--algo table needs a log with at most {MOST_TABLE_STATES:,} distinct, small observations.")
    return len(counts) + 1  # The last is for what it has never seen.


def plan_fields(data: Dataset, channels: str | None = None) -> tuple[Leaf, ...]:
    def fitted(leaf: Leaf) -> Leaf:
        if leaf.states is None:
            axis = grid_axis(leaf.shape, leaf.dtype.startswith("float"), channels)
            return replace(leaf, grid_axis=axis, encodings=fit_encodings(leaf, data.store))
        seen = np.unique(data.store.observations[leaf.key])
        return replace(leaf, seen_states=tuple(seen.tolist()) if 2 * len(seen) < leaf.states else None)

    return tuple(map(fitted, data.schema.leaves))
