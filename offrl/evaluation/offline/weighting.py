"""Importance sampling, alone and as a correction of the fitted values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.evaluation.offline.fitted import Fit
from offrl.evaluation.offline.situations import Floats, Situations

DEPTHS = (1, 2, 4, 8, 16, 32)


class Sampled(NamedTuple):
    """Each estimate is None if no episode has any weight in it."""

    weighted: float | None
    per_decision: float | None
    doubly_robust: float
    effective_sample_size: float


def effective_size(weights: Floats) -> float:
    """Kish's number of equally weighted items that would be as informative."""
    largest = np.abs(weights).max()
    return float((weights / largest).sum() ** 2 / np.square(weights / largest).sum()) if largest else 0.0


def importance_sampling(seen: Situations, ratios: Floats, fit: Fit) -> Sampled:
    """Self-normalised estimates (Precup et al. 2000; Thomas and Brunskill 2016).

    An episode that has ended keeps its last weight, and one that was cut off goes on at its fitted value.
    """
    store = seen.store
    steps, last = store.steps, store.offsets[1:] - 1
    logs, departures = (_running(seen, terms) for terms in (np.log(np.maximum(ratios, 1)), ratios == 0))
    products = np.where(departures > 0, 0, np.exp(np.minimum(logs, 600)))
    final = products[last]
    totals = np.bincount(steps, products) + np.bincount(store.lengths, final).cumsum()[:-1]
    shares = seen.gamma ** steps.astype(np.float64) * products / np.maximum(totals, 1e-300)[steps]
    rewards = store.rewards.astype(np.float64)
    rewards[last] += (seen.discounts * fit.values[seen.following])[last]
    return Sampled(
        weighted=float(final @ seen.returns(fit.values) / final.sum()) if final.any() else None,
        per_decision=float(shares @ rewards) if shares.any() else None,
        doubly_robust=float(fit.values[store.offsets[:-1]].mean() + shares @ fit.errors),
        effective_sample_size=effective_size(final),
    )


def corrections(seen: Situations, ratios: Floats, fit: Fit) -> Iterator[Floats]:
    """``[E]`` terms of doubly robust estimates that rely on the fit less and less.

    At depth ``k`` a step's weight is the fitted one of ``k`` steps earlier, carried forward by the ratios.
    If the fitted values are right, every depth has the same expectation.
    """
    first, episodes = seen.store.offsets[:-1], len(seen.store.lengths)
    weights = episodes * fit.weights
    for depth in range(1, min(DEPTHS[-1], int(seen.store.lengths.max())) + 1):
        carried = seen.gamma * np.roll(weights, 1)
        carried[first] = 1
        weights = carried * ratios
        if depth in DEPTHS or depth == seen.store.lengths.max():
            yield fit.values[first] + seen.per_episode(weights * fit.errors)


def _running(seen: Situations, terms: NDArray[np.float64 | np.bool_]) -> Floats:
    """``[N]`` sums within each episode, up to and with each step."""
    totals = terms.cumsum(dtype=np.float64)
    running: Floats = totals - np.repeat((totals - terms)[seen.store.offsets[:-1]], seen.store.lengths)
    return running
