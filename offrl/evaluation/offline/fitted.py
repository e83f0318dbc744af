"""Fitted Q evaluation, run to its fixed point, with the weight that each step has in the result."""

from dataclasses import dataclass

import numpy as np

from offrl.evaluation.offline.cells import CHUNK_ROWS, Cells
from offrl.evaluation.offline.decisions import DecisionPoints, Floats, Indices

# In steps, for the bumps and for the trends. Trends extrapolate, which can keep the values from settling.
RIDGES = ((0.5, 1.0), (0.5, 1e3), (10.0, 1e4), (100.0, 1e6))
DENSE_CELLS = 600
TOLERANCE = 1e-8
SWEPT_MOVES = 2**31  # The work after which sweeping gives up.


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """The value is linear in the rewards, ``weights @ rewards``, and to first order so is its error in the noise."""

    values: Floats  # [M], of each decision point under the policy.
    errors: Floats  # [N], reward + discount * next value - value.
    weights: Floats  # [N], the policy's discounted visits per episode that each step stands for.
    leverages: Floats  # [N], the share of each step's fitted value that is its own target.
    influence: Floats  # [E], each episode's term. Their mean is the value.
    method: str

    @property
    def value(self) -> float:
        return float(self.influence.mean())


def fit(points: DecisionPoints, cells: Cells, ratios: Floats) -> Fit | None:
    """Evaluate the policy whose importance ratios are ``ratios``. None if its return does not settle."""
    found = None if cells.features is None else _linear(points, cells, ratios)
    return found or _table(points, cells, ratios)


def _table(points: DecisionPoints, cells: Cells, ratios: Floats) -> Fit | None:
    """The exact value of the chain that moves between cells as the weighted steps did."""
    count, index = cells.count, cells.index[: len(ratios)]
    shares = ratios / np.bincount(index, ratios)[index]
    rewards = np.bincount(index, shares * points.store.rewards).astype(np.float64)
    starts = np.bincount(index[points.store.offsets[:-1]], minlength=count) / len(points.store.lengths)
    flows = shares * points.discounts
    pairs, pair = np.unique((index * count + cells.index[points.following])[flows > 0], return_inverse=True)
    source, target, flow = pairs // count, pairs % count, np.bincount(pair, flows[flows > 0]).astype(np.float64)
    if count <= DENSE_CELLS:
        moves = np.zeros((count, count))
        moves[source, target] = flow
        solved = _double(moves, rewards, starts, _patience(points))
    else:
        solved = _sweep(
            source, target, flow, rewards, starts, min(_patience(points), SWEPT_MOVES // (len(flow) + count))
        )
    if solved is None:
        return None
    values, visits = solved
    method = "table" if cells.features is None else "clusters"
    return _finish(points, values[cells.index], visits[index] * shares, shares, method)


def _linear(points: DecisionPoints, cells: Cells, ratios: Floats) -> Fit | None:
    """Weighted least-squares temporal differences (Bradtke and Barto 1996), at the least ridge that settles."""
    features, discounts = cells.features, points.discounts
    assert features is not None
    size, used = features.shape[1], np.flatnonzero(ratios)
    chunks = np.array_split(used, len(used) // CHUNK_ROWS + 1)
    gram, cross, rewards = np.zeros((size, size)), np.zeros((size, size)), np.zeros(size)
    for rows in chunks:
        root = np.sqrt(ratios[rows])
        here = features[rows] * root[:, None]
        gram += here.T @ here
        cross += here.T @ (features[points.following[rows]] * (root * discounts[rows])[:, None])
        rewards += (root * points.store.rewards[rows]) @ here
    starts = features[points.store.offsets[:-1]].mean(0, dtype=np.float64)
    for ridge in RIDGES:
        # The constant goes free: a penalty on it would pull the values to zero, as an early end would.
        inverse = np.linalg.inv(gram + np.diag(np.repeat((0, *ridge), (1, size - 1 - cells.trends, cells.trends))))
        if solved := _double(inverse @ cross, inverse @ rewards, starts, _patience(points)):
            break
    else:
        return None
    slopes, dual = solved[0], inverse @ solved[1]
    weights, leverages = np.zeros((2, len(ratios)))
    for rows in chunks:
        here = features[rows].astype(np.float64)
        weights[rows] = ratios[rows] * (here @ dual)
        leverages[rows] = ratios[rows] * np.einsum("ij,ij->i", here @ inverse, here)
    values = np.concatenate([part @ slopes for part in np.array_split(features, len(features) // CHUNK_ROWS + 1)])
    return _finish(points, values, weights, leverages, "features")


def _finish(points: DecisionPoints, values: Floats, weights: Floats, leverages: Floats, method: str) -> Fit:
    errors = points.store.rewards + points.discounts * values[points.following] - values[: len(weights)]
    starts = values[points.store.offsets[:-1]]
    influence = starts + len(starts) * points.per_episode(weights * errors)
    return Fit(values=values, errors=errors, weights=weights, leverages=leverages, influence=influence, method=method)


def _patience(points: DecisionPoints) -> int:
    """The sweeps after which a return that is still changing is taken to have no limit."""
    if points.gamma < 1:
        return int(100 / (1 - points.gamma))
    return 500 * int(points.store.lengths.max())


def _double(moves: Floats, rewards: Floats, starts: Floats, sweeps: int) -> tuple[Floats, Floats] | None:
    """The sums over ``k`` of ``moves**k @ rewards`` and ``starts @ moves**k``. Each pass doubles the sweeps made."""
    for _ in range(sweeps.bit_length() + 1):
        left = np.abs(moves).max()
        if left < TOLERANCE:
            return rewards, starts
        if left > 1 / TOLERANCE:
            break
        rewards, starts, moves = rewards + moves @ rewards, starts + starts @ moves, moves @ moves
    return None


def _sweep(
    source: Indices, target: Indices, flow: Floats, rewards: Floats, starts: Floats, sweeps: int
) -> tuple[Floats, Floats] | None:
    """The same sums, one sweep at a time, for a chain that is too large to square and is given by its moves."""
    values, visits, alive = rewards, starts.copy(), starts
    for _ in range(sweeps):
        values = rewards + np.bincount(source, flow * values[target], len(values))
        alive = np.bincount(target, flow * alive[source], len(values)).astype(np.float64)
        visits += alive
        if alive.sum() < TOLERANCE:
            return values, visits
    return None
