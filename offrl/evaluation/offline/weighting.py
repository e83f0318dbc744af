"""Importance sampling, alone and as a correction of the fitted values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.evaluation.offline.decisions import DecisionPoints, Floats
from offrl.evaluation.offline.fitted import Fit
from offrl.evaluation.offline.intervals import ROUNDING, Uncertain, Z

DEPTHS = (1, 2, 4, 8, 16, 32)
# Two estimates disagree when they are this many 95% margins apart, and both rest on this many episodes.
DISAGREEMENT, FEWEST_WITNESSES = 1.4, 10


class Sampled(NamedTuple):
    """The first two are None if no episode follows the policy to its end."""

    weighted: float | None
    per_decision: float | None
    doubly_robust: float
    effective_sample_size: float


def effective_size(weights: Floats) -> float:
    """Kish's number of equally weighted items that would be as informative."""
    largest = np.abs(weights).max()
    return float((weights / largest).sum() ** 2 / np.square(weights / largest).sum()) if largest else 0.0


def importance_sampling(points: DecisionPoints, ratios: Floats, fit: Fit) -> Sampled:
    """Self-normalised estimates (Precup et al. 2000; Thomas and Brunskill 2016).

    An episode that has ended keeps its last weight, and one that was cut off goes on at its fitted value.
    """
    store = points.store
    steps, last = store.steps, store.offsets[1:] - 1
    logs, departures = (_running(points, terms) for terms in (np.log(np.maximum(ratios, 1)), ratios == 0))
    products = np.where(departures > 0, 0, np.exp(np.minimum(logs, 600)))
    final = products[last]
    totals = np.bincount(steps, products) + np.bincount(store.lengths, final).cumsum()[:-1]
    shares = points.gamma ** steps.astype(np.float64) * products / np.maximum(totals, 1e-300)[steps]
    rewards = store.rewards.astype(np.float64)
    rewards[last] += (points.discounts * fit.values[points.following])[last]
    return Sampled(
        weighted=float(final @ points.returns(fit.values) / final.sum()) if final.any() else None,
        per_decision=float(shares @ rewards) if final.any() else None,
        doubly_robust=float(fit.values[store.offsets[:-1]].mean() + shares @ fit.errors),
        effective_sample_size=effective_size(final),
    )


def reconcile(points: DecisionPoints, ratios: Floats, fit: Fit, evidence: Uncertain) -> tuple[Uncertain, bool]:
    """Test the fit against doubly robust estimates that rely on it less and less, and say whether it failed.

    If the fitted values are right, all have one expectation. The first that no deeper one contradicts is
    taken (Lepski's rule; Su et al. 2020).
    """
    episodes, used = len(points.store.lengths), fit.weights != 0
    starts, noise = fit.values[points.store.offsets[:-1]], float(np.square(fit.errors[used]).mean())
    ladder = list(_ladder(points, ratios, fit.weights))

    def contradicts(deeper: Floats, weights: Floats) -> bool:
        gap = Uncertain(episodes * points.per_episode((deeper - weights) * fit.errors))
        # Heavy weights that happened to miss a rare outcome look steady. The pooled noise knows better.
        margin = max(gap.margin, Z * math.sqrt(noise * np.square(deeper - weights).sum()))
        return abs(gap.mean) > DISAGREEMENT * margin + ROUNDING * abs(fit.value)

    depth = next(k for k, rung in enumerate(ladder) if not any(contradicts(x, rung) for x in ladder[k + 1 :]))
    terms = starts + episodes * points.per_episode(ladder[depth] * fit.errors)
    # The correction may be a false alarm, or may have removed only part of the bias.
    shift = abs(float(terms.mean()) - fit.value)
    # Features always leave some bias. The next correction, significant or not, says which way.
    rest = 0.0
    if fit.method != "table" and depth + 1 < len(ladder):
        rest = float((ladder[depth + 1] - ladder[depth]) @ fit.errors)
    below, above = evidence.below + shift + max(-rest, 0), evidence.above + shift + max(rest, 0)
    return Uncertain(terms, evidence.variance, below, above), depth > 0


def _ladder(points: DecisionPoints, ratios: Floats, weights: Floats) -> Iterator[Floats]:
    """At depth ``k`` a step's weight is the fitted one of ``k`` steps earlier, carried forward by the ratios."""
    yield weights
    first, longest = points.store.offsets[:-1], int(points.store.lengths.max())
    for depth in range(1, min(DEPTHS[-1], longest) + 1):
        carried = points.gamma * np.roll(weights, 1)
        carried[first] = 1 / len(first)
        weights = carried * ratios
        if depth in DEPTHS or depth == longest:
            if effective_size(points.per_episode(np.abs(weights))) < FEWEST_WITNESSES:
                return
            yield weights


def _running(points: DecisionPoints, terms: NDArray[np.float64 | np.bool_]) -> Floats:
    """``[N]`` sums within each episode, up to and with each step."""
    totals = terms.cumsum(dtype=np.float64)
    running: Floats = totals - np.repeat((totals - terms)[points.store.offsets[:-1]], points.store.lengths)
    return running
