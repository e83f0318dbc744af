"""From a fit to a 95% interval: sampling, fitting, missing support and bias."""

import math
from dataclasses import dataclass

import numpy as np

from offrl.evaluation.offline.cells import Cells
from offrl.evaluation.offline.decisions import DecisionPoints, Floats
from offrl.evaluation.offline.fitted import Fit

Z = 1.959964
# A logger may shun an action because it is ruinous. The interval allows for that in this many cells.
DISASTERS = 5
ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Uncertain:
    """An estimate that is the mean of one term for each episode, so that two can be subtracted in pairs."""

    terms: Floats  # [E]
    variance: float = 0.0  # What the spread of the terms cannot show.
    below: float = 0.0  # How far bias may have put the truth below the estimate,
    above: float = 0.0  # and how far above.

    def __sub__(self, other: "Uncertain") -> "Uncertain":
        variance = self.variance + other.variance
        return Uncertain(self.terms - other.terms, variance, self.below + other.above, self.above + other.below)

    @property
    def mean(self) -> float:
        return float(self.terms.mean())

    @property
    def margin(self) -> float:
        """Student's, at Satterthwaite's degrees of freedom: a few dominant episodes count as few."""
        count = len(self.terms)
        if count < 2:
            return math.inf
        parts = np.square(self.terms - self.mean) / (count * (count - 1))
        variance = float(parts.sum()) + self.variance
        if not variance:
            return 0.0
        unsteadiness = count * float((parts / variance).var())
        return student(min(count - 1, max(2 / max(unsteadiness, 1e-12), 5))) * math.sqrt(variance)

    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin - self.below, self.mean + self.margin + self.above


def student(freedom: float) -> float:
    """The 97.5% point of Student's t, by its expansion about the normal. Within 1% from 2 degrees of freedom."""
    terms = (Z, 2.372272, 2.822499, 2.555850, 1.589534)
    return 12.706 if freedom < 2 else sum(term / freedom**power for power, term in enumerate(terms))


def uncertainty(points: DecisionPoints, cells: Cells, fit: Fit, *, actions: int, trained_on: bool) -> Uncertain:
    """The fit's value, with all that the differences between episodes leave out."""
    weights, errors, matched = fit.weights, fit.errors, points.matched
    index, used = cells.index[: len(weights)], weights != 0
    # A fit absorbs part of its own noise, and all of it in a cell with one step. The pooled noise replaces that.
    noise = float(np.square(errors[used]).sum() / max((1 - fit.leverages[used]).sum(), 1))
    # A cell's whole error is bounded by the chance of reaching it, however long the policy then stays.
    stays = np.bincount(index, weights * points.discounts * (cells.index[points.following] == index))
    entries = np.bincount(index, weights) - stays
    spread = max(float(np.ptp(fit.values[: len(errors)] + errors)), float(np.ptp(points.returns())))
    squares = np.square(weights)
    # Rare outcomes may be missing from the log, so one step in all is allowed the largest surprise seen.
    unseen = noise * fit.leverages + squares / squares.sum() * np.square(errors).max()
    variance = float(np.minimum(np.bincount(index, squares * unseen), np.square(entries * spread / 2)).sum())

    # Where other actions stood in, the policy's may differ from them in each cell, and in all cells alike.
    borrowed = np.bincount(index, weights * ~matched)
    others = errors[~matched]
    if len(others):
        shunned = 1 - (1 - 1 / (4 * actions)) ** np.bincount(index)
        worst = np.sort(np.square(borrowed * shunned * spread / Z))[-DISASTERS:]
        variance += float(np.square(borrowed).sum() * np.square(others).mean() + worst.sum())
    compared = errors[~matched & (np.bincount(index, matched)[index] > 0)]
    advantage = abs(float(compared.mean())) if len(compared) else 0.0
    bias = float(np.abs(borrowed).sum()) * advantage + ROUNDING * float(np.abs(fit.values).max())
    # A policy that saw these episodes took, in each cell, the best of several noisy averages.
    optimism = math.sqrt(noise * math.log(actions)) * float(np.abs(weights) @ np.sqrt(np.abs(fit.leverages)))
    return Uncertain(fit.influence, variance, bias + trained_on * optimism, bias)


def possible(points: DecisionPoints) -> tuple[float, float]:
    """The least and the most that any sequence of the logged rewards can return."""
    store, gamma = points.store, points.gamma
    longest = int(store.lengths.max()) * (1 if points.timed else 10)
    steps = 1 / (1 - gamma) if gamma < 1 else longest

    def most(rewards: Floats) -> float:
        last, step = (float(rewards[rows].max(initial=-math.inf)) for rows in (store.terminated, ~store.terminated))
        return max(last, step * steps + (max(last, 0) if gamma == 1 else 0))

    rewards = store.rewards.astype(np.float64)
    return -most(-rewards), most(rewards)
