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
from offrl.ope.constants import LONGEST, RESAMPLES, SAMPLE, WIDEST, WIDTH
from offrl.ope.rows import LogRows
from offrl.ope.weights import Weights

LEVELS = (np.arange(100) + 0.5) / 100
TAILS = (0.05, 0.1, 0.25)


@dataclass(frozen=True, kw_only=True, eq=False)
class Chain:
    log: LogRows
    cells: Indices  # [M], each of which holds a transition.
    leads_to: Indices  # [2, N], each step's next cell, and the same if that is at the deadline.
    weights: Floats  # [N], positive.
    rewards: Floats  # [N]
    values: Floats  # [M]

    @classmethod
    def of(cls, policy: Weights, rewards: Floats, values: Floats | None = None) -> "Chain":
        solution, log, visits = policy.solution, policy.solution.log, policy.visits
        values = solution.fit(rewards).values if values is None else values
        weights = np.maximum(visits, 1e-3 * np.abs(visits).mean()) * (solution.ratios + 1e-9)
        if isinstance(solution.basis, Tabular):
            keys = solution.basis.index
        else:
            edges = np.quantile(
                values[: log.acted], np.arange(1, WIDTH) / WIDTH, weights=weights, method="inverted_cdf"
            )
            keys = np.searchsorted(edges, values) + WIDTH * log.steps * log.timed
        held = np.unique(keys[: log.acted][solution.ratios > 0])
        cells = np.searchsorted(held, keys).clip(max=len(held) - 1)
        leads_to, basis = cells[np.tile(log.following, (2, 1))], solution.basis
        if isinstance(basis, Tabular):  # All its entries are held.
            leads_to = basis.entries[:, basis.states[log.following]]
        return cls(log=log, cells=cells, leads_to=leads_to, weights=weights, rewards=rewards, values=values)

    def walk(self, starts: Indices, counts: Floats, rng: np.random.Generator) -> Floats:
        """``[R, W]`` returns from ``[R, W]`` rows. In resample ``r``, cluster ``c`` counts ``counts[r, c]`` times."""
        log = self.log
        order = np.argsort(self.cells[: log.acted], kind="stable")
        cells, size = self.cells[order], self.cells.max() + 1
        # Each cell gets slots in proportion to its steps, and fills them by systematic resampling.
        slots = 4 * np.bincount(cells) + WIDTH
        floors, tables = slots.cumsum() - slots, np.empty((len(counts), slots.sum()), np.int32)
        for count, table in zip(counts, tables, strict=True):
            weights = (self.weights * count[log.clusters[log.episodes[: log.acted]]])[order]
            ends = (weights * (slots / np.bincount(cells, weights))[cells]).cumsum() + rng.uniform(0.01, 0.99)
            table[:] = np.repeat(order.astype(np.int32), np.diff(ends.astype(np.int64), prepend=0))
        table, leads_to = tables.ravel(), np.where(log.discounts > 0, self.leads_to, size)
        left = np.where(log.timed, log.store.lengths.max() - log.steps[starts.ravel()], np.inf)
        returns, walks, weight = np.zeros(starts.size), np.arange(starts.size), np.ones(starts.size)
        at, shift = self.cells[starts.ravel()], walks // starts.shape[1] * slots.sum()
        for taken in range(1, max(LONGEST * log.store.lengths.max(), WIDEST)):
            step = table[shift + floors[at] + (rng.random(len(at)) * slots[at]).astype(np.int64)]
            returns[walks] += weight * self.rewards[step]
            at, weight = leads_to[1 * (left[walks] == taken + 1), step], weight * log.gammas[step]
            if not (going := (at < size) & (left[walks] > taken)).all():
                at, walks, shift, step, weight = (x[going] for x in (at, walks, shift, step, weight))
            if not len(walks) or weight.mean() < 0.05:  # What is left holds a four-hundredth of the variance.
                break
        returns[walks] += weight * self.values[log.following[step]]
        return returns.reshape(starts.shape)


def distribution(
    policy: Chain, behavior: Chain, value: Uncertain, baseline: float, rng: np.random.Generator
) -> tuple[dict[str, Any], dict[str, dict[str, Any]], float]:
    """The quantiles of the policy's return and of the log's, each tail with its intervals, and the walks' own mean.

    Sampling error comes from a Bayesian bootstrap over the clusters. The walks' own error is measured where the
    answer is known: by how far the log's walks miss its returns, and how far the policy's must move to meet its value.
    """
    log, clusters = policy.log, len(value.terms)
    counts = rng.exponential(size=(RESAMPLES, clusters))
    counts /= counts.mean(1, keepdims=True)
    walks, everyone = int(np.clip(2 * log.counted, WIDEST // 2, SAMPLE)), np.ones((1, clusters))

    def episodes(counts: Floats, walks: int) -> Indices:
        shares = (counts[:, log.clusters] * log.shares).cumsum(1)
        return np.stack([np.searchsorted(x, np.arange(0.5, walks) / walks * x[-1]) for x in shares])

    def logged(episodes: Indices, counts: Floats) -> Floats:
        """Their returns, with a walk for the rest of each that was cut off."""
        finals = np.full(len(log.starts), -1)
        finals[log.cut] = np.arange(log.acted, len(log.rows))
        rest = (finals[episodes] >= 0) * log.decay[finals[episodes]]
        later = rest * behavior.walk(finals[episodes], counts, rng) if len(log.cut) else 0
        return log.returns(behavior.rewards)[episodes] + later

    chosen = episodes(counts, walks)
    drawn = policy.walk(log.starts[chosen], counts, rng)
    shifts = counts @ value.terms / clusters + rng.normal(size=RESAMPLES) * value.variance**0.5 - value.mean
    # The mean's own error is known better than so few resamples show it.
    means = value.mean + shifts * (value.error / shifts.std(ddof=1) if clusters > 1 and shifts.std() else 1)
    own = np.array([cvars(returns, tilt(returns, mean)) for returns, mean in zip(drawn, means, strict=True)])
    theirs = np.array([cvars(returns, np.full(walks, 1 / walks)) for returns in logged(chosen, counts)])
    chosen = episodes(everyone, log.counted * max(2 * SAMPLE // log.counted, 1))
    drawn, usual = np.sort(drawn.ravel())[:: drawn.size // (2 * SAMPLE) + 1], logged(chosen, everyone)[0]
    weights, even = tilt(drawn, value.mean), np.full(len(usual), 1 / len(usual))
    middle, before = cvars(drawn, weights), cvars(usual, even)

    check = behavior.walk(log.starts[episodes(everyone, 4 * walks)], everyone, rng)[0]
    missed = np.abs(cvars(check, tilt(check, baseline)) - before) + ROUNDING * np.abs(drawn).max()
    missed += np.abs(cvars(drawn, np.full(len(drawn), 1 / len(drawn))) - middle)
    below = missed + np.maximum(middle - cvars(drawn, tilt(drawn, value.mean - value.below)), value.below)
    above = missed + np.maximum(cvars(drawn, tilt(drawn, value.mean + value.above)) - middle, value.above)

    def interval(centre: Floats, resampled: Floats) -> Floats:
        margin = student(min(RESAMPLES, clusters) - 1) * resampled.std(0, ddof=1)
        return np.stack([centre - margin - below, centre + margin + above], 1)

    columns = {
        "value": middle,
        "interval": interval(middle, own),
        "baseline": before,
        "gain_interval": interval(middle - before, own - theirs),
    }
    tails = {str(level): {name: x[row].tolist() for name, x in columns.items()} for row, level in enumerate(TAILS)}
    return summarise(drawn, weights, usual), tails, float(drawn.mean())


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
