"""What the estimator sees at each row: a label where few states recur, and otherwise scaled numbers."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import Array
from offrl.data.schema import Leaf, Schema
from offrl.data.store import Indices, Matrix
from offrl.models.layers import grid_axis
from offrl.ope.rows import LogRows, chunks

# A leaf with more numbers than the first is projected at random to the second, which roughly keeps distances.
WIDEST, PROJECTED = 1024, 256
SMALL_BOARD = 64  # An image of no more numbers is judged as a vector is.
ONE_HOT = 64  # The most columns for one category.
USUAL = 4.0  # Standard deviations. Beyond them an input grows as a logarithm, so that no outlier rules a fit.


@dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    numbers: Matrix  # [M, D], standardised. Columns that never vary are left out.
    pictured: bool  # Whether they hold an image or a projection, whose next value cannot be simulated.


def label(log: LogRows, window: int, most: int) -> Indices | None:
    """``[M]`` numbers for the distinct states, or None if there are more than ``most``."""
    store, frames = log.store, np.zeros(len(log.rows), np.int64)
    for leaf in [*store.observations.values(), *([] if store.action_masks is None else [store.action_masks])]:
        numbers: dict[int, int] = {}
        found: list[int] = []
        for part in chunks(len(frames), leaf[:1].size):
            found += [numbers.setdefault(hash(row), len(numbers)) for row in _as_bytes(leaf[log.rows[part]])]
            if len(numbers) > most:
                return None
        frames = _pair(frames, np.array(found))
    labels = frames
    for age in range(1, window):
        frames = frames[log.previous]
        labels = _pair(labels, np.where(log.steps >= age, frames + 1, 0))
    labels = _pair(labels, log.steps) if log.timed else labels
    return labels if labels.max() < most else None


def width(schema: Schema) -> int:
    """About how many numbers describe one observation."""
    return min(sum(leaf.states or math.prod(leaf.shape) for leaf in schema.leaves), WIDEST)


def encode(log: LogRows, schema: Schema, window: int) -> Inputs:
    """The last ``window`` observations, the allowed actions, and the time left if there is a deadline."""
    store = log.store
    frame = np.concatenate([_leaf(leaf, store.observations[leaf.key], log.rows) for leaf in schema.leaves], 1)
    columns, at = [frame], np.arange(len(frame))
    for age in range(1, min(window, max(WIDEST // max(frame.shape[1], 1), 2))):
        at = log.previous[at]
        columns.append(frame[at] * (log.steps >= age)[:, None])
    if store.action_masks is not None:
        columns.append(_standardised(store.action_masks[log.rows]))
    if log.timed:
        left = log.steps.max() - log.steps
        columns.append(_standardised(np.stack([left, 1 / (1 + left), log.store.lengths.max() - 1 == log.steps], 1)))
    numbers = np.concatenate(columns, 1) if len(columns) > 1 else frame
    pictured = any(map(_is_pictured, schema.leaves))
    return Inputs(numbers=numbers if numbers.size else np.zeros((len(frame), 1), np.float32), pictured=pictured)


def _is_pictured(leaf: Leaf) -> bool:
    image = grid_axis(leaf.shape, leaf.dtype.startswith("float"), None) is not None
    return math.prod(leaf.shape) > (SMALL_BOARD if image else WIDEST)


def _leaf(leaf: Leaf, array: Array, rows: Indices) -> Matrix:
    if leaf.states is not None:
        return _codes(array[rows].reshape(-1))
    size = math.prod(leaf.shape)
    if leaf.is_mixed:
        columns = array[rows].reshape(len(rows), size)
        numbers = columns[:, [not feature.levels for feature in leaf.features]]
        codes = [_codes(column) for feature, column in zip(leaf.features, columns.T, strict=True) if feature.levels]
        return np.concatenate([_standardised(numbers), _standardised(np.isnan(numbers)), *codes], 1)
    if size <= WIDEST:
        return _standardised(array[rows].reshape(len(rows), size))
    parts = (array[rows[part]].reshape(-1, size).astype(np.float32) for part in chunks(len(rows), size))
    return _standardised(np.concatenate([part @ _projection(size) for part in parts]))


def _codes(codes: Array) -> Matrix:
    """One column for each code that occurs, or a random direction for each where there are many."""
    distinct, index = np.unique(codes, return_inverse=True)
    count = len(distinct)
    few = count <= ONE_HOT
    directions: Matrix = (2 * np.eye(count) if few else _projection(count)[:, :ONE_HOT] / 4).astype(np.float32)
    return directions[index]


def _standardised(columns: Array) -> Matrix:
    scaled = []
    for column in columns.T:
        values = column.astype(np.float64)
        if (gaps := np.isnan(values)).any():
            values[gaps] = 0 if gaps.all() else np.median(values[~gaps])
        low, middle, high = np.quantile(values[:: len(values) // 20_000 + 1], (0.02, 0.5, 0.98))
        if not (span := np.ptp(values)):
            continue
        # Flags have no tails, and a rare one must not become huge.
        flag = ((values == values.min()) | (values == values.max())).all()
        values = (values - middle) / (span / 2 if flag else (high - low) / 4 or values.std())
        beyond = np.maximum(np.abs(values) - USUAL, 0)
        scaled.append((values - np.sign(values) * (beyond - np.log1p(beyond))).astype(np.float32))
    return np.stack(scaled, 1) if scaled else np.zeros((len(columns), 0), np.float32)


@lru_cache(2)
def _projection(size: int) -> Matrix:
    return np.random.default_rng(0).standard_normal((size, PROJECTED), np.float32)


def _as_bytes(rows: NDArray[np.generic]) -> list[bytes]:
    flat = rows.reshape(len(rows), -1)
    contents: list[bytes] = flat.view(f"V{flat[0].nbytes}")[:, 0].tolist()
    return contents


def _pair(first: Indices, second: Indices) -> Indices:
    """Number the distinct pairs from 0."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
