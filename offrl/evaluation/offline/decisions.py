"""The served policy, run over every decision point in a log."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.data.store import Store
from offrl.models.table import TableScaler
from offrl.policy.policy import Policy
from offrl.replay.transitions import PolicyInput, Transitions

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Matrix = NDArray[np.float32]

CHUNK_VALUES = 2**21
# Decision points are looked up in a table if at most this share of them is seen only once.
SINGLETONS = 0.05
# The most coordinates that are taken from the observation, and the most from the policy's last hidden layer.
WIDTH = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class DecisionPoints:
    """``M`` points: the store's ``N`` transitions, then the final observation of each episode that was cut off."""

    store: Store
    gamma: float
    timed: bool  # Whether the step number is part of the state.
    steps: Indices  # [M]
    following: Indices  # [N], the decision point that each transition leads to; any, after a termination.
    chosen: Indices  # [M], the policy's action.
    labels: Indices | None  # [M], equal for equal decision points, if they recur enough for a table.
    coordinates: Matrix | None  # [M, D], otherwise.
    forecasts: Floats | None  # [2, M], the policy's own values of its action and of the logged one.

    @property
    def matched(self) -> NDArray[np.bool_]:
        """``[N]`` where the log did as the policy would."""
        matched: NDArray[np.bool_] = self.chosen[: len(self.following)] == self.store.actions
        return matched

    @property
    def discounts(self) -> Floats:
        """``[N]`` gamma, or 0 at a termination."""
        return np.where(self.store.terminated, 0.0, self.gamma)

    @property
    def cut(self) -> Indices:
        """The episodes that were cut off, in the order of their final decision points."""
        return np.flatnonzero(~self.store.terminated[self.store.offsets[1:] - 1])

    def per_episode(self, terms: Floats) -> Floats:
        """``[N]`` to ``[E]`` sums."""
        return np.add.reduceat(terms, self.store.offsets[:-1])

    def returns(self, values: Floats | None = None) -> Floats:
        """``[E]`` discounted returns, continued after a cut at the ``[M]`` values, if they are given."""
        count, weights = len(self.following), self.gamma ** self.steps.astype(np.float64)
        returns = self.per_episode(weights[:count] * self.store.rewards)
        if values is not None:
            returns[self.cut] += (weights * values)[count:]
        return returns


@torch.no_grad()
def observe(policy: Policy, store: Store, *, timed: bool) -> DecisionPoints:
    """Ask the policy for its action in every decision point, a chunk at a time."""
    count, last = len(store.actions), store.offsets[1:] - 1
    cut = last[~store.terminated[last]]
    rows, steps = (np.concatenate([column, column[cut] + 1]) for column in (store.rows, store.steps))
    following = np.where(store.terminated, 0, np.arange(1, count + 1))
    following[cut] = np.arange(count, len(rows))
    previous = np.concatenate([np.arange(count) - 1, cut])
    labels = _label(store, rows, steps, previous, policy.window)
    labels = _pair(labels, steps) if timed else labels
    tabular = np.mean(np.bincount(labels)[labels[:count]] == 1) <= SINGLETONS

    readout, plan = policy.readout, policy.architecture
    transitions = Transitions(store, window=policy.window)
    inputs = policy.window * sum(field.states or math.prod(field.shape) for field in plan.fields)
    size = max(CHUNK_VALUES // (plan.members * (inputs + sum(plan.hidden) + plan.actions * plan.outputs)), 16)
    columns = torch.from_numpy(np.stack([rows, steps, np.pad(store.actions, (0, len(cut)))]))
    chosen, forecasts = torch.empty(len(rows), dtype=torch.int64), torch.empty(len(rows), 2, dtype=torch.float64)
    coordinates, border = torch.empty(0), 0
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        row, step, logged = columns[:, part]
        given = transitions.policy_input(row, step)
        features = readout.features(given)
        chosen[part] = readout.rule.choose(readout.network, features, given.action_mask)
        if plan.head is not None:
            forecasts[part] = readout.q_values(features).gather(1, torch.stack([chosen[part], logged], 1))
        if not tabular:
            raw, hidden = _scaled(policy, given), _narrow(features[0])
            if not start:
                coordinates, border = torch.empty(len(rows), raw.shape[1] + hidden.shape[1]), raw.shape[1]
            coordinates[part] = torch.cat([raw, hidden], 1)
    # The observation and the policy's view of it count alike.
    for block in () if tabular else coordinates.tensor_split([border], 1):
        block -= block.mean(0)
        block /= float(torch.linalg.vector_norm(block, dim=1).square().mean().sqrt()) or 1.0
    return DecisionPoints(
        store=store,
        gamma=policy.gamma,
        timed=timed,
        steps=steps,
        following=following,
        chosen=chosen.numpy(),
        labels=_pair(labels, chosen.numpy()) if tabular else None,
        coordinates=None if tabular else coordinates.numpy(),
        forecasts=None if plan.head is None else forecasts.T.numpy(),
    )


def _label(store: Store, rows: Indices, steps: Indices, previous: Indices, window: int) -> Indices:
    """Number the distinct windows of observations and masks."""
    frames = np.zeros(len(rows), np.int64)
    for leaf in [*store.observations.values(), *([] if store.action_masks is None else [store.action_masks])]:
        numbers: dict[int, int] = {}
        parts = np.array_split(rows, min(len(rows) * leaf[:1].size // CHUNK_VALUES + 1, len(rows)))
        contents = (row for part in parts for row in _as_bytes(leaf[part]))
        frames = _pair(frames, np.array([numbers.setdefault(hash(row), len(numbers)) for row in contents]))
    labels = frames
    for age in range(1, window):
        frames = frames[previous]
        labels = _pair(labels, np.where(steps >= age, frames + 1, 0))
    return labels


def _as_bytes(rows: NDArray[np.generic]) -> list[bytes]:
    flat = rows.reshape(len(rows), -1)
    contents: list[bytes] = flat.view(f"V{flat[0].nbytes}")[:, 0].tolist()
    return contents


def _pair(first: Indices, second: Indices) -> Indices:
    """Number the distinct pairs from 0."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _scaled(policy: Policy, given: PolicyInput) -> Tensor:
    """``[B, D]``: the parts that are not images, standardised, with each older step counting half."""
    parts = [torch.zeros(len(given.observation[0]), 0)]
    encoder, ages = policy.readout.network.encoder, torch.arange(policy.window - 1, -1, -1)
    for field, scaler, leaf in zip(encoder.fields, encoder.scalers, given.observation, strict=True):
        if (field.states or math.prod(field.shape)) <= (WIDTH if field.grid_axis is not None else 8 * WIDTH):
            scaled = scaler(leaf if policy.window > 1 else leaf[:, None], given.padding_mask)
            if isinstance(scaler, TableScaler):
                scaled = scaled[..., : scaler.size]
            elif field.states is not None:
                scaled = torch.nn.functional.one_hot(scaled, field.states) * field.states**0.5
            parts.append((scaled.reshape(len(leaf), policy.window, -1) * 0.5 ** ages[:, None]).flatten(1))
    return _narrow(torch.cat(parts, 1))


def _narrow(rows: Tensor) -> Tensor:
    """At most ``WIDTH`` columns, by a fixed random projection, which roughly keeps distances."""
    if rows.shape[1] <= WIDTH:
        return rows
    return rows @ _projection(rows.shape[1])


@lru_cache(2)
def _projection(columns: int) -> Tensor:
    return torch.randn(columns, WIDTH, generator=torch.Generator().manual_seed(0))
