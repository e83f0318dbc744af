"""What the estimator sees of the present at each row: a label where few states recur, and otherwise scaled numbers."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import Array
from offrl.data.context import codes
from offrl.data.dataset import Dataset
from offrl.data.lookup import column_features
from offrl.data.schema import Leaf
from offrl.data.splits import some_rows
from offrl.data.store import Indices, Matrix
from offrl.models.layers import grid_axis
from offrl.ope.constants import FEW, FOLDS, RARE, SAMPLE, WIDEST, WIDTH
from offrl.ope.rows import LogRows, chunks


@dataclass(frozen=True, eq=False)
class Inputs:
    numbers: Matrix  # [M, D], standardised. Columns that never vary are left out.
    names: tuple[str, ...]  # The feature or confounder that each column comes from, if it has a name.

    @classmethod
    def of(cls, parts: list[tuple[str, Matrix]]) -> "Inputs":
        names = tuple(name for name, columns in parts for _ in range(columns.shape[1]))
        numbers = np.concatenate([columns for _, columns in parts], 1)
        return cls(numbers, names) if names else cls(np.zeros((len(numbers), 1), np.float32), ("",))


def label(log: LogRows, data: Dataset, window: int, *, by_step: bool = False) -> Indices | None:
    """``[M]`` numbers for the distinct states, or None if they are too many for a table.

    Twice ``WIDTH`` never are. As many as an observation has numbers are not, if few occur only once.
    """
    store, frames = log.store, np.zeros(len(log.rows), np.int64)
    most = max(2 * WIDTH, min(sum(x.states or math.prod(x.shape) for x in data.schema.leaves), WIDEST))
    for leaf in [*store.observations.values(), *([] if store.action_masks is None else [store.action_masks])]:
        numbers: dict[int, int] = {}
        found: list[int] = []
        for part in chunks(len(frames), max(leaf[:1].size, WIDTH)):
            found += [numbers.setdefault(hash(row), len(numbers)) for row in _as_bytes(leaf[log.rows[part]])]
            if len(numbers) > most:
                return None
        frames = _pair(frames, np.array(found))
    labels = frames
    frames = _pair(frames, np.pad(store.actions, (0, len(log.cut)))) if window > 1 else frames
    for age in range(1, window):
        frames = frames[log.previous]
        labels = _pair(labels, np.where(log.steps >= age, frames + 1, 0))
    for column in [*map(codes, data.context.at("confounder", log.rows)), *[log.steps] * by_step]:
        labels = _pair(labels, column)
    recurring = labels.max() < 2 * WIDTH or np.mean(np.bincount(labels)[labels] == 1) <= RARE
    return labels if labels.max() < most and recurring else None


def encode(log: LogRows, data: Dataset, window: int) -> Inputs:
    """The last ``window`` observations, the confounders, the allowed actions, and any time left until a deadline."""
    store, at = log.store, np.arange(len(log.rows))
    frame = [part for leaf in data.schema.leaves for part in _leaf(log, leaf, store.observations[leaf.key])]
    parts = list(frame)
    for age in range(1, min(window, max(WIDEST // max(sum(x.shape[1] for _, x in frame), 1), 2))):
        at = log.previous[at]
        parts += [(name, columns[at] * (log.steps >= age)[:, None]) for name, columns in frame]
    parts += confounders(log, data)
    if store.action_masks is not None:
        parts.append(("", standardised(store.action_masks[log.rows])))
    if log.timed:
        left = log.steps.max() - log.steps
        parts.append(("", standardised(np.stack([left, 1 / (1 + left), store.lengths.max() - 1 == log.steps], 1))))
    return Inputs.of(parts)


def confounders(log: LogRows, data: Dataset) -> list[tuple[str, Matrix]]:
    """Whole numbers that recur may be codes, so they count both as numbers and as labels."""
    parts = []
    for cells in data.context.at("confounder", log.rows):
        labels = codes(cells)
        parts += [] if cells.words else [(cells.name, _number(cells.values))]
        if cells.words or (1 < labels.max() < len(labels) / FEW and not (np.nan_to_num(cells.values) % 1).any()):
            parts.append((cells.name, _category(log, labels)))
    return parts


def is_pictured(leaf: Leaf) -> bool:
    """Whether it is an image, and no small board, or has so many numbers that they are projected."""
    image = grid_axis(leaf.shape, leaf.dtype.startswith("float"), None) is not None
    return math.prod(leaf.shape) > (WIDTH if image else WIDEST)


def _leaf(log: LogRows, leaf: Leaf, array: Array) -> list[tuple[str, Matrix]]:
    rows, size = log.rows, math.prod(leaf.shape)
    if size > WIDEST:
        parts = (array[rows[part]].reshape(-1, size).astype(np.float32) for part in chunks(len(rows), size))
        return [("", standardised(np.concatenate([part @ projection(size, 4 * WIDTH) for part in parts])))]
    columns = array[rows].reshape(len(rows), size)
    if not (features := column_features(leaf)):
        return [("", standardised(columns))]
    return [
        (feature.name, _category(log, column) if feature.levels or leaf.states is not None else _number(column))
        for feature, column in zip(features, columns.T, strict=True)
    ]


def _number(values: Array) -> Matrix:
    return standardised(np.stack([values, np.isnan(values)], 1))


def _category(log: LogRows, values: Array) -> Matrix:
    """A column for each label. Many get random directions instead, and their ``group_means``."""
    distinct, index = np.unique(values, return_inverse=True)
    if len(distinct) <= WIDTH:
        return 2 * np.eye(len(distinct), dtype=np.float32)[index]
    return np.hstack([projection(len(distinct), WIDTH)[index] / 4, group_means(log, index)])


def group_means(log: LogRows, groups: Indices) -> Matrix:
    """``[M, K]`` the actions and the reward in each row's group, by the other folds."""
    cells, size, means = (groups * FOLDS + log.folds)[: log.acted], FOLDS * (groups.max() + 1), []
    for column in (*action_codes(log)[log.store.actions].T, log.store.rewards):
        totals, counts = (np.bincount(cells, x, size).reshape(-1, FOLDS) for x in (column - column.mean(), None))
        others = (totals.sum(1, keepdims=True) - totals) / (1 + counts.sum(1, keepdims=True) - counts)
        means.append(others[groups, log.folds])
    return standardised(np.stack(means, 1))


def action_codes(log: LogRows, count: int | None = None) -> Matrix:
    """``[A, K]``: a column for each action or, if there are many, random directions."""
    count = count or int(log.store.actions.max()) + 1
    return np.eye(count, dtype=np.float32) if count <= FEW else projection(count, FEW)


def standardised(columns: Array) -> Matrix:
    """Beyond 4 standard deviations a column grows as a logarithm, so that no outlier rules a fit."""
    scaled = []
    for column in columns.T:
        values = column.astype(np.float32 if column.dtype == np.float32 else np.float64)
        if (gaps := np.isnan(values)).any():
            values[gaps] = 0 if gaps.all() else np.median(values[~gaps])
        if not (span := np.ptp(values)):
            continue
        low, middle, high = np.quantile(values[some_rows(len(values), SAMPLE)], (0.02, 0.5, 0.98))
        # Flags have no tails, and a rare one must not become huge.
        flag = ((values == values.min()) | (values == values.max())).all()
        values = ((values - middle) / (span / 2 if flag else (high - low) / 4 or values.std())).astype(np.float32)
        far = np.flatnonzero(np.abs(values) > 4)
        values[far] = np.sign(values[far]) * (4 + np.log1p(np.abs(values[far]) - 4))
        scaled.append(values)
    return np.stack(scaled, 1) if scaled else np.zeros((len(columns), 0), np.float32)


@lru_cache(2)
def projection(size: int, width: int) -> Matrix:
    """``[size, width]`` random directions, which roughly keep distances."""
    return np.random.default_rng(0).standard_normal((size, width), np.float32)


def _as_bytes(rows: NDArray[np.generic]) -> list[bytes]:
    flat = rows.reshape(len(rows), -1)
    contents: list[bytes] = flat.view(f"V{flat[0].nbytes}")[:, 0].tolist()
    return contents


def _pair(first: Indices, second: Indices) -> Indices:
    """Number the distinct pairs from 0."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
