"""Situations grouped into cells, in each of which the policy takes one action, and features over them."""

from dataclasses import dataclass

import numpy as np

from offrl.evaluation.offline.situations import Indices, Matrix, Situations

STEPS_PER_CELL = 25  # Steps at which the log agreed with the policy.
MOST_CELLS = 384
MOST_TRENDS = 96
FEATURE_VALUES = 2**26
CLUSTERED_ROWS = 8_192
SOFTNESS = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Cells:
    """Every cell holds at least one transition."""

    index: Indices  # [M]
    count: int
    features: Matrix | None  # [M, F]: soft memberships, then `trends` columns. None for an exact table.
    trends: int = 0


def partition(seen: Situations, rng: np.random.Generator) -> Cells:
    """A cell for each distinct situation if they recur, and otherwise clusters of those that share an action."""
    acted = len(seen.following)
    if seen.labels is not None:
        return Cells(**_occupied(seen.labels, seen), features=None)  # type: ignore[arg-type]
    assert seen.coordinates is not None
    points, matches = seen.coordinates, int(seen.matched.sum())
    trends = _trends(seen, min(matches // (2 * STEPS_PER_CELL), MOST_TRENDS), rng)
    if seen.timed:
        points = np.column_stack([points, (seen.steps / seen.steps.max()).astype(np.float32)])
    budget = min(matches // STEPS_PER_CELL, MOST_CELLS, FEATURE_VALUES // len(points))
    # Actions too rare for a cell of their own share theirs.
    counts = np.bincount(seen.chosen[:acted], minlength=seen.chosen.max() + 1)
    groups = np.where(counts[seen.chosen] * MOST_CELLS >= acted, seen.chosen, -1)
    blocks, index, width = [], np.zeros(len(points), np.int64), 0
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        distances = _distances(points[members], _centers(points[members], budget * len(members) // len(points), rng))
        index[members] = width + distances.argmin(1)
        blocks.append((members, width, _memberships(distances)))
        width += distances.shape[1]
    features = np.zeros((len(points), width + trends.shape[1]), np.float32)
    for members, start, block in blocks:
        features[members, start : start + block.shape[1]] = block
    features[:, width:] = trends
    return Cells(**_occupied(index, seen), features=features, trends=trends.shape[1])  # type: ignore[arg-type]


def _occupied(index: Indices, seen: Situations) -> dict[str, object]:
    """Renumber the cells. A final situation in a cell where nobody acted joins the step before it."""
    acted = len(seen.following)
    known = np.bincount(index[:acted], minlength=index.max() + 1) > 0
    before = index[seen.store.offsets[1:][seen.cut] - 1]
    index = np.concatenate([index[:acted], np.where(known[index[acted:]], index[acted:], before)])
    return {"index": (known.cumsum() - 1)[index], "count": int(known.sum())}


def _trends(seen: Situations, count: int, rng: np.random.Generator) -> Matrix:
    """Features that all cells share: principal components, the policy's own forecast, and the time left."""
    points = seen.coordinates
    assert points is not None
    some = points[rng.permutation(len(points))[:CLUSTERED_ROWS]]
    variances, axes = np.linalg.eigh((some.T @ some).astype(np.float64) / len(some))
    kept = np.flatnonzero(variances > 1e-5)[::-1][:count]
    columns = [points @ (axes[:, kept] * variances[kept] ** -0.25).astype(np.float32)]
    if seen.forecasts is not None and count:
        forecast = seen.forecasts[0]
        columns.append(((forecast - forecast.mean()) / (forecast.std() or 1))[:, None])
    if seen.timed:
        left = seen.steps.max() - seen.steps
        knots = np.unique(
            np.concatenate([np.geomspace(1, left.max() + 1, 8) - 1, np.linspace(0, left.max(), 8)]).round()
        )
        columns += [np.interp(left, knots, peak)[:, None] for peak in np.eye(len(knots))]
    # A large constant is as good as free of the ridge penalty, which would otherwise pull values to zero.
    return np.concatenate([*columns, np.full((len(points), 1), 100.0)], 1, dtype=np.float32)


def _centers(points: Matrix, count: int, rng: np.random.Generator) -> Matrix:
    """k-means from a k-means++ start (Arthur and Vassilvitskii 2007), with at least one centre."""
    points = points[rng.permutation(len(points))[: min(CLUSTERED_ROWS, 40 * max(count, 1))]]
    norms, picks = np.square(points).sum(1), [0]
    nearest = np.full(len(points), np.inf)
    while len(picks) < count:
        nearest = np.minimum(nearest, norms + norms[picks[-1]] - 2 * points @ points[picks[-1]])
        total = np.where(nearest > 1e-5, nearest, 0).cumsum()
        if total[-1] == 0:
            break
        picks.append(int(np.searchsorted(total, rng.random() * total[-1], side="right")))
    centers = points[picks]
    for _ in range(4):
        members = np.eye(len(centers), dtype=np.float32)[_distances(points, centers).argmin(1)]
        members = members[:, members.any(0)]
        centers = members.T @ points / members.sum(0)[:, None]
    return centers


def _distances(points: Matrix, centers: Matrix) -> Matrix:
    """``[B, K]`` squared distances, less a constant in each row."""
    distances: Matrix = np.square(centers).sum(1) - 2 * points @ centers.T
    return distances


def _memberships(distances: Matrix) -> Matrix:
    """Normalised Gaussian bumps, as wide as the usual gap between the nearest centre and the third."""
    gaps = distances - distances.min(1, keepdims=True)
    third = min(2, gaps.shape[1] - 1)
    width = SOFTNESS * float(np.median(np.partition(gaps[:CLUSTERED_ROWS], third)[:, third])) or 1.0
    bumps: Matrix = np.exp(-np.minimum(gaps / width, 30))  # Any smaller, and products turn slowly subnormal.
    bumps /= bumps.sum(1, keepdims=True)
    return bumps
