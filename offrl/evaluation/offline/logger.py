"""How likely the logger was to do as the policy would, and the weight that each step gets for it."""

import numpy as np
from numpy.typing import NDArray

from offrl.evaluation.offline.cells import Cells
from offrl.evaluation.offline.decisions import DecisionPoints, Floats, Indices

FITTED_ROWS = 50_000
# A cell where the log agreed with the policy n times takes this to the power n from all its logged steps.
BORROWING = 1 / 3
CONCLUSIVE_STAYS = 50
# In the fit, a ratio is at most this many times its cell's usual one. Within a cell, more mostly adds noise.
CAP = 3.0


def importance_ratios(points: DecisionPoints, cells: Cells) -> Floats:
    """``[N]``: one over the logger's probability where it agreed with the policy, and 0 elsewhere."""
    logged = points.store.action_probs
    chances = fitted_chances(points, cells) if logged is None else logged.astype(np.float64)
    return points.matched / np.maximum(chances, 1e-12)


def fitted_chances(points: DecisionPoints, cells: Cells) -> Floats:
    """``[N]`` chances of the policy's action: its share in the cell, tilted by logistic regression on the trends."""
    matched = points.matched
    index = cells.index[: len(matched)]
    counts, matches = np.bincount(index), np.bincount(index, matched)
    chances: Floats = (matches / counts)[index]
    mixed = np.flatnonzero((chances > 0) & (chances < 1))
    if cells.features is None or not cells.trends or not len(mixed):
        return chances
    offsets = np.log(chances[mixed] / (1 - chances[mixed]))
    trends = cells.features[mixed, -cells.trends :]
    for column in trends.T:  # What the cells explain is in the offsets already.
        column -= (np.bincount(index[mixed], column, cells.count) / counts)[index[mixed]]
    some = slice(None, None, len(mixed) // FITTED_ROWS + 1)
    inputs, slopes, penalty = trends[some].astype(np.float64), np.zeros(cells.trends), np.eye(cells.trends)
    # The curvature is never above this (Böhning and Lindsay 1988), so each step goes uphill.
    inverse = np.linalg.inv(inputs.T @ inputs / 4 + penalty)
    for _ in range(25):
        errors = matched[mixed][some] - _sigmoid(offsets[some] + inputs @ slopes)
        slopes += inverse @ (inputs.T @ errors - slopes)
    chances[mixed] = np.maximum(_sigmoid(offsets + trends @ slopes), chances[mixed] / 10)
    return chances


def fitting_ratios(points: DecisionPoints, cells: Cells, ratios: Floats, *, cap: float = CAP) -> Floats:
    """The ``[N]`` ratios with a mean of 1 in each cell. Where agreement is rare, the log's other actions stand in."""
    index = cells.index[: len(ratios)]
    counts, tries = np.bincount(index), np.bincount(index, points.matched)
    ratios = np.minimum(ratios, cap * (counts / np.maximum(tries, 1))[index])
    # An unbroken stay counts once. Otherwise one long stay would make a cell look as if it could never be left.
    again = np.roll(points.matched, 1) & (np.roll(index, 1) == index) & (points.store.steps > 0)
    matches, totals = np.bincount(index, points.matched & ~again), np.bincount(index, ratios)
    borrowed = np.where(matches < 16, BORROWING**matches, 0)
    if points.gamma == 1:  # Nothing else ends a stay, and a few steps without an exit do not show that there is none.
        trapped = _trapped(points, cells, np.flatnonzero(points.matched | (tries == 0)[index]))
        borrowed = np.maximum(borrowed, (trapped & (tries < CONCLUSIVE_STAYS)) / (tries + 1))
    blended: Floats = ratios * ((1 - borrowed) * counts / np.maximum(totals, 1e-300))[index] + borrowed[index]
    return blended


def _trapped(points: DecisionPoints, cells: Cells, steps: Indices) -> NDArray[np.bool_]:
    """The cells from which those steps never lead to a termination."""
    end = cells.count
    targets = np.where(points.store.terminated, end, cells.index[points.following])[steps]
    targets, sources = np.divmod(np.unique(targets * end + cells.index[steps]), end)
    leading_to = np.split(sources, np.searchsorted(targets, np.arange(1, end + 1)))
    trapped, reached = np.ones(end, bool), [end]
    while reached:
        before = leading_to[reached.pop()]
        reached += before[trapped[before]].tolist()
        trapped[before] = False
    return trapped


def _sigmoid(logits: Floats) -> Floats:
    chances: Floats = (1 + np.tanh(logits / 2)) / 2
    return chances
