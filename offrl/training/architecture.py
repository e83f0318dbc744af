"""From a log and a plan to the network and the sampler that fit them."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from offrl.config.config import risk_level
from offrl.config.options import Plan
from offrl.data.dataset import Dataset
from offrl.data.schema import Leaf
from offrl.errors import ConfigError
from offrl.models.network import Architecture
from offrl.policy.rule import Rule
from offrl.replay.augment import Augment
from offrl.training.encodings import fit_encodings
from offrl.training.scales import return_scale
from offrl.training.situations import MOST_TABLE_STATES, state_counts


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
        hidden=(_table_rows(data),) if plan.algo == "table" else plan.hidden,
        head=None if plan.algo == "bc" else plan.algo,
        outputs=plan.quantiles,
        cloning=plan.algo == "bc" or bool(plan.behavior_weight or plan.lapse),
        mean_head=plan.mean_head,
        planning_head=bool(plan.lapse or plan.limit),
        window=plan.window,
        members=plan.ensemble,
        layer_norm=plan.layer_norm,
        dueling=plan.dueling,
        encoder=plan.encoder,
        forbid=plan.forbid,
    )


def _table_rows(data: Dataset) -> int:
    if (counts := state_counts(data.learnable.store)) is None:
        raise ConfigError(f"--algo table needs a log with at most {MOST_TABLE_STATES:,} distinct, small observations.")
    return len(counts) + 1  # The last is for what it has never seen.


def plan_rule(plan: Plan) -> Rule:
    level = risk_level(plan.risk, plan.algo)
    return Rule(level=level, pessimism=plan.pessimism, behavior_weight=plan.behavior_weight, priced=bool(plan.price))


def plan_fields(data: Dataset, channels: str | None = None) -> tuple[Leaf, ...]:
    def fitted(leaf: Leaf) -> Leaf:
        if leaf.states is None:
            axis = grid_axis(leaf.shape, leaf.dtype.startswith("float"), channels)
            return replace(leaf, grid_axis=axis, encodings=fit_encodings(leaf, data.store))
        seen = np.unique(data.store.observations[leaf.key])
        return replace(leaf, seen_states=tuple(seen.tolist()) if 2 * len(seen) < leaf.states else None)

    return tuple(map(fitted, data.schema.leaves))


def grid_axis(shape: tuple[int, ...], floats: bool, channels: str | None) -> int | None:
    """The axis of an image's height, or None where the leaf is a plain array of features."""
    if len(shape) < 2:
        return None
    if len(shape) == 2:
        # A narrow table of floats is rows of unlike features, each of which needs its own scale.
        return None if floats and shape[0] != shape[1] and min(shape) < 20 else 0
    if channels:
        return len(shape) - (2 if channels == "first" else 3)
    # A square pair of axes, else the pair with the longest short side. A tie goes to channels first.
    pairs = [(a == b > 1, min(a, b), axis) for axis, (a, b) in enumerate(pairwise(shape))]
    _, side, axis = max(pairs, key=lambda pair: (pair[0] and pair[1] >= 5, *pair[1:]))
    return axis if side > 1 else None


def plan_augment(plan: Plan, architecture: Architecture) -> Augment | None:
    """Find the board: the pair of axes, or the one flat square, that has a cell for each action."""
    if not plan.augment:
        return None
    found = [_board(field, architecture.actions, plan.channels) for field in architecture.fields]
    sizes = {board[:2] for board in found if board}
    if len(sizes) != 1:
        shapes = ", ".join(str(list(field.shape)) for field in architecture.fields)
        raise ConfigError(
            f"--augment needs one board with a cell for each action (and at most one pass), but there are "
            f"{architecture.actions} actions and the observation is {shapes}. If the log never plays the last "
            "cells, give --num-actions; otherwise leave --augment out."
        )
    height, width = sizes.pop()
    for field, board in zip(architecture.fields, found, strict=True):
        if board is None and math.prod(field.shape) >= height * width:
            raise ConfigError(
                f"--augment cannot tell how {'/'.join(field.key)} {list(field.shape)} moves with the board. "
                f"Store it as {height}x{width} planes, or leave --augment out."
            )
    return Augment(height, width, architecture.actions, tuple(board[2] if board else None for board in found))


def _board(field: Leaf, actions: int, channels: str | None) -> tuple[int, int, int] | None:
    """Height, width and the number of values that follow each cell."""
    shape, counts = field.shape, (actions, actions - 1)
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        return (side, side, 1) if side > 1 and side * side == shape[0] in counts else None
    axes = [axis for axis in range(len(shape) - 1) if shape[axis] * shape[axis + 1] in counts]
    if len(axes) > 1 and not channels:
        raise ConfigError(
            f"--augment cannot tell which axes of the {list(shape)} observation are the board. "
            "Give --channels first or --channels last."
        )
    if not axes:
        return None
    axis = axes[-1] if channels == "first" else axes[0]
    return shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])
