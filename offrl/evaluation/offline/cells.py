"""Decision points grouped into cells, in each of which the policy takes one action, and features over them."""

import math
from dataclasses import dataclass

import numpy as np

from offrl.evaluation.offline.decisions import DecisionPoints, Indices, Matrix

STEPS_PER_CELL = 25  # Steps at which the log agreed with the policy.
MOST_CELLS = 384
MOST_TRENDS = 96
FEATURE_VALUES = 2**26
CHUNK_ROWS = 8_192


@dataclass(frozen=True, eq=False)
class Cells:
    """Every cell holds at least one transition."""

    index: Indices  # [M]
    # [M, F]: a constant, bumps in time and about each cell, then the trends. None for an exact table.
    features: Matrix | None = None
    trends: int = 0

    @property
    def count(self) -> int:
        return int(self.index.max()) + 1


def partition(points: DecisionPoints, rng: np.random.Generator) -> Cells:
    """A cell for each distinct decision point if they recur, and otherwise clusters of those that share an action."""
    if points.labels is not None:
        return Cells(_occupied(points.labels, points))
    positions, acted = points.coordinates, len(points.following)
    assert positions is not None
    # Where agreement is rare, cells must still be fine enough to show where it is missing.
    evidence = max(int(points.matched.sum()), acted // 4)
    budget = min(evidence // STEPS_PER_CELL, 2 * math.isqrt(evidence), MOST_CELLS, FEATURE_VALUES // len(positions))
    # Actions too rare for a cell of their own share one.
    counts = np.bincount(points.chosen[:acted], minlength=points.chosen.max() + 1)
    kinds = np.where(counts[points.chosen] * MOST_CELLS >= acted, points.chosen, -1)
    groups = [rng.permutation(np.flatnonzero(kinds == kind)) for kind in np.unique(kinds)]
    centers = [_centers(positions[rows[:CHUNK_ROWS]], budget * len(rows) // len(positions), rng) for rows in groups]

    clock, trends = _clock(points), _trends(points, min(budget // 2, MOST_TRENDS), rng)
    features = np.zeros((len(positions), clock.shape[1] + sum(map(len, centers)) + trends.shape[1]), np.float32)
    index, start = np.zeros(len(positions), np.int64), clock.shape[1]
    features[:, :start] = clock
    for group, middles in zip(groups, centers, strict=True):
        # Normalised Gaussian bumps, as wide as the usual gap between the nearest centre and the third.
        third = min(2, len(middles) - 1)
        width = float(np.median(np.partition(_gaps(positions[group[:1024]], middles), third)[:, third])) or 1.0
        for rows in np.array_split(group, len(group) // CHUNK_ROWS + 1):
            gaps = _gaps(positions[rows], middles)
            bumps = np.exp(-np.minimum(gaps / width, 30))  # Any smaller, and products turn subnormal and slow.
            index[rows] = start + gaps.argmin(1)
            features[rows, start : start + len(middles)] = bumps / bumps.sum(1, keepdims=True)
        start += len(middles)
    features[:, start:] = trends
    return Cells(_occupied(index, points), features, trends.shape[1])


def _occupied(index: Indices, points: DecisionPoints) -> Indices:
    """Renumber the cells. A final decision point in a cell where nobody acted joins the step before it."""
    acted = len(points.following)
    known = np.bincount(index[:acted], minlength=index.max() + 1) > 0
    before = index[points.store.offsets[1:][points.cut] - 1]
    index = np.concatenate([index[:acted], np.where(known[index[acted:]], index[acted:], before)])
    renumbered: Indices = (known.cumsum() - 1)[index]
    return renumbered


def _clock(points: DecisionPoints) -> Matrix:
    """A constant and, if there is a deadline, bumps in time that narrow as it nears."""
    columns, left = [np.ones(len(points.steps))], points.steps.max() - points.steps
    if points.timed:
        knots = np.unique(np.round([np.geomspace(1, left.max() + 1, 8) - 1, np.linspace(0, left.max(), 8)]))
        columns += [np.interp(left, knots, peak) for peak in np.eye(len(knots))]
    return np.stack(columns, 1, dtype=np.float32)


def _trends(points: DecisionPoints, count: int, rng: np.random.Generator) -> Matrix:
    """Features that all cells share: half-whitened principal components, and the policy's own forecast."""
    positions = points.coordinates
    assert positions is not None
    some = positions[rng.permutation(len(positions))[:CHUNK_ROWS]]
    variances, axes = np.linalg.eigh((some.T @ some).astype(np.float64) / len(some))
    kept = np.flatnonzero(variances > 1e-5)[::-1][:count]
    columns = [positions @ (axes[:, kept] * variances[kept] ** -0.25).astype(np.float32)]
    if points.forecasts is not None:
        forecast = points.forecasts[0]
        columns.append(((forecast - forecast.mean()) / (forecast.std() or 1))[:, None])
    return np.concatenate(columns, 1, dtype=np.float32)


def _centers(positions: Matrix, count: int, rng: np.random.Generator) -> Matrix:
    """k-means from a k-means++ start (Arthur and Vassilvitskii 2007), on shuffled positions. At least one centre."""
    positions = positions[: 40 * max(count, 1)]
    norms, picks = np.square(positions).sum(1), [0]
    nearest = np.full(len(positions), np.inf)
    while len(picks) < count:
        nearest = np.minimum(nearest, norms + norms[picks[-1]] - 2 * (positions @ positions[picks[-1]]))
        total = np.where(nearest > 1e-5, nearest, 0).cumsum()
        if total[-1] == 0:
            break
        picks.append(int(np.searchsorted(total, rng.random() * total[-1], side="right")))
    centers = positions[picks]
    for _ in range(4):
        members = np.eye(len(centers), dtype=np.float32)[_gaps(positions, centers).argmin(1)]
        members = members[:, members.any(0)]
        centers = members.T @ positions / members.sum(0)[:, None]
    return centers


def _gaps(positions: Matrix, centers: Matrix) -> Matrix:
    """``[B, K]`` squared distances, less that to the nearest centre."""
    gaps: Matrix = np.square(centers).sum(1) - positions @ (2 * centers.T)
    gaps -= gaps.min(1, keepdims=True)
    return gaps
