"""What the training rows say about each column of a vector: its range, its scale, and its common categories."""

import math
from statistics import NormalDist

import numpy as np

from offrl.data.cells import Array
from offrl.data.schema import Encoding, Leaf, fewest_rows
from offrl.data.store import Store
from offrl.models.features import KNOTS, MOST_LEVELS

MOST_COLUMNS = 2_048  # An unnamed vector that is wider than this is only standardised.
SAMPLED_VALUES = 2**25
# A column is wild if it follows its own normal scores less closely than this. A normal one has a correlation of 1,
# an exponential one 0.9, and one whose spread is half due to a single outlier 0.7.
TAME = 0.7

_GRID = (np.arange(1_000) + 0.5) / 1_000
_KNOTS = np.array([0, *map(NormalDist().cdf, np.linspace(-3, 3, KNOTS - 2)), 1])


def fit_encodings(leaf: Leaf, store: Store) -> tuple[Encoding, ...]:
    size = math.prod(leaf.shape)
    if len(leaf.shape) > 1 or leaf.dtype == "bool" or (size > MOST_COLUMNS and not leaf.features):
        return ()
    rows = store.rows[:: len(store.rows) * size // SAMPLED_VALUES + 1]
    columns = store.observations[leaf.key][rows].reshape(-1, size).T
    levels = [len(feature.levels) for feature in leaf.features] or [0] * size
    return tuple(_category(x, count) if count else _number(x) for x, count in zip(columns, levels, strict=True))


def _category(codes: Array, levels: int) -> Encoding:
    counts = np.bincount(codes.astype(np.int64), minlength=levels)[:levels]
    common = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
    common = np.sort(common[counts[common] >= fewest_rows(len(codes))])
    shares = np.append(counts[common], len(codes) - counts[common].sum()) / len(codes)
    return Encoding(common=tuple(common.tolist()), shares=tuple(shares.round(7).tolist()))


def _number(column: Array) -> Encoding:
    values = np.sort(column.astype(np.float64))
    values = values[: np.searchsorted(values, np.inf)]  # NaN sorts last.
    gaps = (1 - len(values) / len(column),) * (len(values) < len(column))
    if not len(values):
        return Encoding(shares=gaps)
    center, spread = float(values.mean()), float(values.std())
    grid = _at(values, _GRID)
    scores = _normal_scores(values, grid)
    wild = spread > 1e-30 and np.mean((grid - grid.mean()) * scores) <= TAME * spread * scores.std()
    knots = np.unique(_at(values, _KNOTS)) if wild else np.empty(0)
    return Encoding(
        low=float(values[0]),
        high=float(values[-1]),
        center=center,
        spread=spread if spread > 1e-30 else max(abs(center), 1.0),
        knots=tuple(knots.tolist()),
        scores=tuple(_normal_scores(values, knots).round(4).tolist()),
        shares=gaps,
    )


def _at(values: Array, levels: Array) -> Array:
    return np.asarray(values[np.minimum((levels * len(values)).astype(np.int64), len(values) - 1)])


def _normal_scores(values: Array, points: Array) -> Array:
    """Where the middle of each point's rank among the sorted ``values`` lies in a normal distribution."""
    ranks = (np.searchsorted(values, points, "left") + np.searchsorted(values, points, "right")) / (2 * len(values))
    return np.array([NormalDist().inv_cdf(rank) for rank in ranks])
