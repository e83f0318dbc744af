"""Importance sampling: the classical estimates, and a check that relies on the fitted values less and less."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.data.store import Floats
from offrl.intervals import ROUNDING, Uncertain, Z, effective_size
from offrl.ope.rows import LogRows

DEPTHS = (1, 2, 4, 8, 16, 32)
DISAGREEMENT = 1.4  # 95% margins: about the 5% point of the largest of six.
FEWEST_EFFECTIVE = 10  # Effective episodes.


class Sampled(NamedTuple):
    """Each is None if it rests on too few episodes."""

    weighted: float | None
    per_decision: float | None
    doubly_robust: float | None
    effective_sample_size: float


def importance_sampling(log: LogRows, ratios: Floats, rewards: Floats, values: Floats) -> Sampled:
    """Self-normalised estimates (Precup et al. 2000; Thomas and Brunskill 2016).

    An episode that has ended keeps its last weight, and one that was cut off goes on at its fitted value.
    """
    store = log.store
    steps, last = store.steps, store.offsets[1:] - 1
    logs, departures = (_running(log, terms) for terms in (np.log(np.where(ratios > 0, ratios, 1)), ratios == 0))
    products = np.where(departures > 0, 0, np.exp(np.minimum(logs, 600)))
    final = products[last]
    if not final.any():
        return Sampled(None, None, None, 0.0)
    totals = np.bincount(steps, products) + np.bincount(store.lengths, final).cumsum()[:-1]
    shares = log.decay[: log.acted] * products / np.maximum(totals, 1e-300)[steps]
    ahead = log.discounts * values[log.following]
    return Sampled(
        weighted=float(final @ log.returns(rewards, values) / final.sum()),
        per_decision=float(shares @ rewards + shares[last] @ ahead[last]),
        doubly_robust=float(values[log.starts].mean() + shares @ (rewards + ahead - values[: log.acted])),
        effective_sample_size=effective_size(final),
    )


def missed(log: LogRows, ratios: Floats, weights: Floats, errors: Floats) -> float:
    """What the fitted value misses, if longer stretches of the log show that it does, and otherwise 0.

    If the values are right, their errors have a mean of zero under any weights, so every rung of the ladder gives
    the same estimate. The first that no deeper one contradicts is taken (Lepski's rule; Su et al. 2020).
    """
    episodes, noise = len(log.starts), float(np.square(errors[weights != 0]).mean())
    ladder, rounding = list(_ladder(log, ratios, weights)), ROUNDING * float(np.abs(log.store.rewards).max())

    def contradicts(deeper: Floats, rung: Floats) -> bool:
        gap = Uncertain(episodes * log.per_episode((deeper - rung) * errors))
        # Heavy weights that happened to miss a rare outcome look steady. The pooled noise knows better.
        margin = max(gap.margin, Z * math.sqrt(noise * np.square(deeper - rung).sum()))
        return abs(gap.mean) > DISAGREEMENT * margin + rounding

    taken = next(rung for k, rung in enumerate(ladder) if not any(contradicts(x, rung) for x in ladder[k + 1 :]))
    return float((taken - weights) @ errors)


def _ladder(log: LogRows, ratios: Floats, weights: Floats) -> Iterator[Floats]:
    """At depth ``k`` a step's weight is the fitted one of ``k`` steps earlier, carried forward by the ratios."""
    yield weights
    longest = int(log.store.lengths.max())
    for depth in range(1, min(DEPTHS[-1], longest) + 1):
        carried = log.gamma * np.roll(weights, 1)
        carried[log.starts] = 1 / len(log.starts)
        weights = carried * ratios
        if depth in DEPTHS or depth == longest:
            if effective_size(log.per_episode(np.abs(weights))) < FEWEST_EFFECTIVE:
                return
            yield weights


def _running(log: LogRows, terms: NDArray[np.float64 | np.bool_]) -> Floats:
    """``[N]`` sums within each episode, up to and with each step."""
    totals = terms.cumsum(dtype=np.float64)
    running: Floats = totals - np.repeat((totals - terms)[log.starts], log.store.lengths)
    return running
