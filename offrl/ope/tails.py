"""The distribution of the return, and its worst cases with intervals.

A walk strings logged steps together: at each move it repeats a step from a state of like value, drawn by
the step's weight. That samples the distributional Bellman equation's fixed point, with no projection to blur it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from offrl.data.store import Floats, Indices
from offrl.intervals import ROUNDING, Uncertain, student
from offrl.ope.basis import Tabular
from offrl.ope.rows import LogRows
from offrl.ope.solver import Solution

LEVELS = (np.arange(100) + 0.5) / 100
TAILS = (0.05, 0.1, 0.25)
BINS = 64
RESAMPLES = 16
FEWEST_WALKS, MOST_WALKS = 500, 20_000  # For each resample.
MOST_STEPS = 4_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Chain:
    log: LogRows
    cells: Indices  # [M], each of which holds a transition.
    weights: Floats  # [N], positive.
    rewards: Floats  # [N]
    values: Floats  # [M]

    @classmethod
    def of(cls, solution: Solution, visits: Floats, rewards: Floats, values: Floats) -> "Chain":
        log = solution.log
        weights = np.maximum(visits, 1e-3 * np.abs(visits).mean()) * (solution.ratios + 1e-9)
        if isinstance(solution.basis, Tabular):
            keys = solution.basis.index
        else:
            edges = np.quantile(values[: log.acted], np.arange(1, BINS) / BINS, weights=weights, method="inverted_cdf")
            keys = np.searchsorted(edges, values) + BINS * log.steps * log.timed
        held = np.unique(keys[: log.acted][solution.ratios > 0])
        cells = np.searchsorted(held, keys).clip(max=len(held) - 1)
        return cls(log=log, cells=cells, weights=weights, rewards=rewards, values=values)

    def walk(self, starts: Indices, counts: Floats, rng: np.random.Generator) -> Floats:
        """``[R, W]`` returns from ``[R, W]`` rows. In resample ``r``, episode ``e`` counts ``counts[r, e]`` times."""
        log = self.log
        order = np.argsort(self.cells[: log.acted], kind="stable")
        cells, size = self.cells[order], self.cells.max() + 1
        # Each cell gets slots in proportion to its steps, and fills them by systematic resampling.
        slots = 4 * np.bincount(cells) + 64
        floors, tables = slots.cumsum() - slots, []
        for count in counts:
            weights = (self.weights * count[log.episodes[: log.acted]])[order]
            ends = (weights * (slots / np.bincount(cells, weights))[cells]).cumsum() + rng.uniform(0.01, 0.99)
            tables.append(np.repeat(order.astype(np.int32), np.diff(ends.astype(np.int64), prepend=0)))
        table, leads_to = np.concatenate(tables), np.where(log.discounts > 0, self.cells[log.following], size)
        returns, walks, weight = np.zeros(starts.size), np.arange(starts.size), 1.0
        at, shift = self.cells[starts.ravel()], walks // starts.shape[1] * slots.sum()
        for _ in range(MOST_STEPS):
            step = table[shift + floors[at] + (rng.random(len(at)) * slots[at]).astype(np.int64)]
            returns[walks] += weight * self.rewards[step]
            at, weight = leads_to[step], weight * log.gamma
            if not (going := at < size).all():
                at, walks, shift, step = at[going], walks[going], shift[going], step[going]
            if not len(walks) or weight < 0.05:  # What is left holds a four-hundredth of the variance.
                break
        returns[walks] += weight * self.values[log.following[step]]
        return returns.reshape(starts.shape)


def distribution(
    policy: Chain, behavior: Chain, value: Uncertain, simulated: tuple[Floats, float] | None, rng: np.random.Generator
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The quantiles of the policy's return and of the log's, and each tail with its intervals.

    Sampling error comes from a Bayesian bootstrap over episodes. The walks' own error is measured where the
    answer is known: by how far the log's own walks miss the logged returns. The intervals also reach towards the
    tails of any ``simulated`` returns, by the share of the way that is given with them.
    """
    log, episodes = policy.log, len(value.terms)
    counts = rng.exponential(size=(RESAMPLES, episodes))
    counts /= counts.mean(1, keepdims=True)
    walks = int(np.clip(2 * episodes, FEWEST_WALKS, MOST_WALKS))
    starts = log.starts[
        [np.searchsorted(count.cumsum()[:-1], np.arange(0.5, walks) * episodes / walks) for count in counts]
    ]
    drawn = policy.walk(starts, counts, rng)
    means = counts @ value.terms / episodes + rng.normal(size=RESAMPLES) * value.variance**0.5
    own = np.array([cvars(returns, tilt(returns, mean)) for returns, mean in zip(drawn, means, strict=True)])

    logged = np.tile(log.returns(behavior.rewards), (RESAMPLES, 1))
    if len(log.cut):
        finals = np.tile(np.arange(log.acted, len(log.rows)), (RESAMPLES, 1))
        logged[:, log.cut] += log.decay[finals] * behavior.walk(finals, counts, rng)
    theirs = np.array([cvars(returns, count / episodes) for returns, count in zip(logged, counts, strict=True)])
    drawn, logged = np.sort(drawn.ravel())[:: drawn.size // 50_000 + 1], logged.ravel()
    weights, even = tilt(drawn, value.mean), np.full(len(logged), 1 / len(logged))
    middle, baseline = cvars(drawn, weights), cvars(logged, even)

    check = behavior.walk(np.resize(rng.permutation(log.starts), (1, 4 * walks)), np.ones((1, episodes)), rng)[0]
    missed = np.abs(cvars(check, tilt(check, float(logged.mean()))) - baseline) + ROUNDING * np.abs(drawn).max()
    below = missed + np.maximum(middle - cvars(drawn, tilt(drawn, value.mean - value.below)), value.below)
    above = missed + np.maximum(cvars(drawn, tilt(drawn, value.mean + value.above)) - middle, value.above)
    if simulated:
        returns, reliance = simulated
        doubt = reliance * (cvars(returns, np.full(len(returns), 1 / len(returns))) - middle)
        below, above = np.maximum(below, missed - doubt), np.maximum(above, missed + doubt)

    def interval(centre: Floats, resampled: Floats) -> Floats:
        margin = student(min(RESAMPLES, episodes) - 1) * resampled.std(0, ddof=1)
        return np.stack([centre - margin - below, centre + margin + above], 1)

    columns = {
        "value": middle,
        "interval": interval(middle, own),
        "baseline": baseline,
        "gain_interval": interval(middle - baseline, own - theirs),
    }
    tails = {str(level): {name: x[row].tolist() for name, x in columns.items()} for row, level in enumerate(TAILS)}
    return summarise(drawn, weights, logged), tails


def tilt(returns: Floats, mean: float) -> Floats:
    """The weights nearest to uniform, in relative entropy, that give ``returns`` that mean."""
    scores, most = (returns - mean) / (returns.std() or 1), 20.0

    def excess(slope: float) -> float:
        return float(softmax(slope * scores) @ scores)

    slope = -most if excess(-most) > 0 else most if excess(most) <= 0 else brentq(excess, -most, most, xtol=1e-7)
    return np.asarray(softmax(slope * scores))


def summarise(returns: Floats, weights: Floats, logged: Floats) -> dict[str, Any]:
    """Quantiles and CVaR of the policy's weighted returns, and of the log's."""
    both = {"policy": (returns, weights), "log": (logged, np.full(len(logged), 1 / len(logged)))}
    quantiles = {
        name: np.quantile(x, LEVELS, weights=w, method="inverted_cdf").tolist() for name, (x, w) in both.items()
    }
    tails = {name: cvars(x, w).tolist() for name, (x, w) in both.items()}
    return {"levels": LEVELS.tolist(), **quantiles, "cvar": {"levels": list(TAILS), **tails}}


def cvars(returns: Floats, weights: Floats) -> Floats:
    """For each of ``TAILS``, the mean of that lowest share of the weight."""
    order = returns.argsort()
    below = weights[order].cumsum()
    return np.array([returns[order] @ np.diff(np.minimum(below, level), prepend=0) / level for level in TAILS])
