"""The distribution of the policy's return, beside the log's."""

from typing import Any

import numpy as np

from offrl.evaluation.offline.cells import Cells
from offrl.evaluation.offline.decisions import DecisionPoints, Floats

LEVELS = (np.arange(100) + 0.5) / 100
TAILS = (0.05, 0.1, 0.25)
DRAWS = 8_192
MOST_STEPS = 4_000


def draw_returns(
    points: DecisionPoints, cells: Cells, ratios: Floats, values: Floats, rng: np.random.Generator
) -> Floats:
    """Samples of the distributional Bellman equation's fixed point on the fitted chain.

    Each walk starts as an episode did, and in each cell repeats one of its logged steps, drawn by weight.
    Unlike a sweep over atoms or quantiles, this is not blurred by a projection at every step.
    """
    store, discounts = points.store, points.discounts
    longest = int(store.lengths.max())
    # Steps at a deadline are kept apart, for the walks that reach it.
    pools = 2 * cells.index[: len(ratios)] + (points.timed & (store.steps == longest - 1))
    used = np.flatnonzero(ratios)
    used = used[np.argsort(pools[used], kind="stable")]
    ends, totals = ratios[used].cumsum(), np.bincount(pools, ratios, 2 * cells.count)
    floors = totals.cumsum() - totals
    at, walks = np.resize(rng.permutation(store.offsets[:-1]), DRAWS), np.arange(DRAWS)
    returns, weight = np.zeros(DRAWS), 1.0
    for time in range(min(longest, MOST_STEPS) if points.timed else MOST_STEPS):
        last = points.timed and time == longest - 1
        pool = 2 * cells.index[at] + last
        pool ^= totals[pool] == 0
        step = used[np.searchsorted(ends[:-1], floors[pool] + rng.random(len(at)) * totals[pool], side="right")]
        returns[walks] += weight * store.rewards[step]
        going = (discounts[step] > 0) & (not last)
        at, walks, weight = points.following[step[going]], walks[going], weight * points.gamma
        if not len(walks) or weight < 0.01:
            break
    returns[walks] += weight * values[at]
    return returns


def tilt(returns: Floats, mean: float) -> Floats:
    """The weights nearest to uniform, in relative entropy, that give ``returns`` that mean."""
    scores, low, high = (returns - mean) / (returns.std() or 1), -20.0, 20.0
    for _ in range(40):
        logits = scores * (low + high) / 2
        weights: Floats = np.exp(logits - logits.max())
        weights /= weights.sum()
        low, high = (low, (low + high) / 2) if weights @ scores > 0 else ((low + high) / 2, high)
    return weights


def summarise(returns: Floats, weights: Floats, logged: Floats) -> dict[str, Any]:
    """Quantiles and CVaR of the policy's weighted returns, and of the log's."""
    both = {"policy": (returns, weights), "log": (logged, np.full(len(logged), 1 / len(logged)))}
    quantiles = {
        name: np.quantile(x, LEVELS, weights=w, method="inverted_cdf").tolist() for name, (x, w) in both.items()
    }
    tails = {name: [cvar(x, w, level) for level in TAILS] for name, (x, w) in both.items()}
    return {"levels": LEVELS.tolist(), **quantiles, "cvar": {"levels": list(TAILS), **tails}}


def cvar(returns: Floats, weights: Floats, level: float) -> float:
    """The mean of the lowest ``level`` of the weight."""
    order = returns.argsort()
    return float(returns[order] @ np.diff(np.minimum(weights[order].cumsum(), level), prepend=0) / level)
