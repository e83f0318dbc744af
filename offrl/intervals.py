"""Estimates with intervals, from each episode's influence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chndtrix, ndtri, stdtrit  # type: ignore[import-untyped, unused-ignore]

from offrl.config.risk import Risk
from offrl.data.store import Floats, Indices

ROUNDING = 1e-6

Interval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Uncertain:
    """The mean of one term for each independent episode or cluster, so that two can be subtracted in pairs."""

    terms: Floats  # [E]
    variance: float = 0.0  # What the spread of the terms cannot show.
    below: float = 0.0  # How far bias may have put the truth below the estimate,
    above: float = 0.0  # and how far above.

    @classmethod
    def of(cls, mean: float, influence: Floats, clusters: Indices) -> "Uncertain":
        """From each episode's ``[E]`` influence on the mean, and its cluster."""
        totals = np.bincount(clusters, influence)
        return cls(mean + len(totals) * (totals - totals.mean()))

    def __sub__(self, other: "Uncertain") -> "Uncertain":
        variance = self.variance + other.variance
        return Uncertain(self.terms - other.terms, variance, self.below + other.above, self.above + other.below)

    def __add__(self, other: "Uncertain") -> "Uncertain":
        variance = self.variance + other.variance
        return Uncertain(self.terms + other.terms, variance, self.below + other.below, self.above + other.above)

    def scaled(self, factor: float) -> "Uncertain":
        """By a factor of 0 or more."""
        return Uncertain(factor * self.terms, factor**2 * self.variance, factor * self.below, factor * self.above)

    def blended(self, mean: "Uncertain", risk: Risk, spread: float) -> "Uncertain":
        """From a tail and a mean to what is judged. ``spread`` is the unit of a mean beside a chance."""
        weight = risk.judged_weight
        return self.scaled(weight) + mean.scaled((1 - weight) / (spread if risk.kind == "target" else 1))

    @property
    def mean(self) -> float:
        return float(self.terms.mean())

    @property
    def margin(self) -> float:
        """Half the width that noise alone gives a 95% interval."""
        return self.margin_at(0.95)

    @property
    def error(self) -> float:
        """The standard error."""
        return self.margin_at(0.6827)

    def margin_at(self, level: float) -> float:
        """Student's, at Satterthwaite's degrees of freedom: a few dominant episodes count as few."""
        count = len(self.terms)
        if count < 2:
            return math.inf
        parts = np.square(self.terms - self.mean) / (count * (count - 1))
        variance = float(parts.sum()) + self.variance
        if not variance:
            return 0.0
        unsteadiness = count * float((parts / variance).var())
        return student(min(count - 1, max(2 / max(unsteadiness, 1e-12), 5)), level) * math.sqrt(variance)

    def clipped(self, low: float, high: float) -> "Uncertain":
        """With its mean moved to within those limits."""
        return replace(self, terms=self.terms + np.clip(self.mean, low, high) - self.mean)

    def widened(self, below: float, above: float) -> "Uncertain":
        """With at least those bounds on its bias."""
        return replace(self, below=max(self.below, below), above=max(self.above, above))

    def gain_interval(self, baseline: "Uncertain", limits: Interval, level: float = 0.95) -> Interval:
        """Of its lead over ``baseline``, given that it lies within the ``limits``."""
        reach = min(baseline.margin_at(level), limits[1] - limits[0])
        ends = limits[0] - baseline.mean - reach, limits[1] - baseline.mean + reach
        return within((self - baseline).interval(level), *ends)

    def sample_interval(self) -> Interval | None:
        """Of played episodes. One gives none."""
        return self.interval() if self.variance and len(self.terms) > 1 else mean_interval(self.terms)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """It holds the truth with that chance, even if the bias is as large as its bound."""
        margin = self.margin_at(level)
        return self.mean - _reach(margin, self.below, level), self.mean + _reach(margin, self.above, level)


def _reach(margin: float, bias: float, level: float) -> float:
    """The size that noise and bias together stay within (Armstrong and Kolesar 2018).

    It is less than their sum, since a bias cannot push the estimate out at both ends.
    """
    if not 0 < margin < math.inf:
        return margin + bias
    error = margin / float(ndtri((1 + level) / 2))
    errors = min(bias / error, 5)  # From there on, only one end counts.
    return bias + error * (math.sqrt(chndtrix(level, 1, errors**2)) - errors)


def tail_terms(returns: Floats, risk: Risk, floor: float) -> Floats:
    """Their mean is the chance of reaching the floor or, if that is their quantile at its level, the CVaR."""
    if risk.kind == "target":
        return (returns >= floor - ROUNDING * (1 + abs(floor))).astype(np.float64)
    return floor + np.minimum(returns - floor, 0) / risk.level


def objective_of(returns: Floats, risk: Risk, spread: float) -> Uncertain:
    """Of independent episodes."""
    if risk.kind == "mean":
        return Uncertain(returns)
    floor = risk.level if risk.kind == "target" else float(np.quantile(returns, risk.level, method="inverted_cdf"))
    # A few episodes in the tail may all be alike, so one more is allowed for that is not.
    unseen = (returns.std() / risk.level if risk.kind == "cvar" else 1) / len(returns)
    return Uncertain(tail_terms(returns, risk, floor), unseen**2).blended(Uncertain(returns), risk, spread)


def student(freedom: float, level: float = 0.95) -> float:
    """The standard errors on each side that give an interval that chance, by Student's t."""
    return float(stdtrit(freedom, (1 + level) / 2))


def critical(chance: float, tests: int) -> float:
    """The standard errors that the largest of so many normal scores exceeds with at most that chance (Bonferroni)."""
    return float(-ndtri(chance / (2 * tests)))


def effective_size(weights: Floats) -> float:
    """Kish's number of equally weighted items that would be as informative."""
    largest = np.abs(weights).max()
    return float((weights / largest).sum() ** 2 / np.square(weights / largest).sum()) if largest else 0.0


def side(interval: Sequence[float]) -> int:
    """1 if it lies above zero, -1 if below, and 0 if it includes zero. Every verdict rests on this."""
    return int(interval[0] > 0) - int(interval[1] < 0)


def within(interval: Interval, low: float, high: float) -> Interval:
    return float(np.clip(interval[0], low, high)), float(np.clip(interval[1], low, high))


def mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Student's 95% interval of the mean. One value gives none."""
    sample = np.asarray(values, np.float64)
    if len(sample) < 2:
        return None
    margin = student(len(sample) - 1) * sample.std(ddof=1) / len(sample) ** 0.5
    return float(sample.mean() - margin), float(sample.mean() + margin)
