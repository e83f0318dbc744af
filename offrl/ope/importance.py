"""Importance sampling: the classical estimates, and the test of the fitted values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.data.store import Floats
from offrl.intervals import ROUNDING, Uncertain, critical, effective_size
from offrl.ope.constants import FEWEST, SURE, WIDTH
from offrl.ope.rows import LogRows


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
    products = np.where(departures > 0, 0, np.exp(np.minimum(logs, 600))) * log.shares[store.episodes]
    final = products[last]
    if not final.any():
        return Sampled(None, None, None, 0.0)
    totals = np.bincount(steps, products) + np.bincount(store.lengths, final).cumsum()[:-1]
    shares = log.decay[: log.acted] * products / np.maximum(totals, 1e-300)[steps]
    ahead = log.discounts * values[log.following]
    return Sampled(
        weighted=float(final @ log.returns(rewards, values)[: len(final)] / final.sum()),
        per_decision=float(shares @ rewards + shares[last] @ ahead[last]),
        doubly_robust=float(log.shares @ values[log.starts] + shares @ (rewards + ahead - values[: log.acted])),
        effective_sample_size=effective_size(final),
    )


def tested(log: LogRows, ratios: Floats, weights: Floats, errors: Floats) -> tuple[Floats, int]:
    """The ``[N]`` weights that the estimate may rest on, and the steps over which they had to be carried.

    If the state is whole and the values are right, their errors have a mean of zero under any weights. Weights that
    are carried along the episode need neither, but are noisier. The first that no deeper ones contradict are taken
    (Lepski's rule; Su et al. 2020).
    """
    ladder, noise = list(_ladder(log, ratios, weights)), float(np.square(errors[weights != 0]).mean())
    sure = critical(10 * SURE, max(len(ladder) - 1, 1))

    def contradicts(deeper: Floats, rung: Floats) -> bool:
        gap = log.per_episode((deeper - rung) * errors)
        # Heavy weights that happened to miss a rare outcome look steady. The pooled noise knows better.
        error = max(Uncertain.of(0, gap, log.clusters).error, np.sqrt(noise) * np.linalg.norm(deeper - rung))
        return bool(abs(gap.sum()) > sure * error + ROUNDING * np.abs(log.store.rewards).max())

    return next(x for k, x in enumerate(ladder) if not any(contradicts(deeper, x[0]) for deeper, _ in ladder[k + 1 :]))


def _ladder(log: LogRows, ratios: Floats, weights: Floats) -> Iterator[tuple[Floats, int]]:
    """At depth ``k`` a step's weight is the fitted one of ``k`` steps earlier, carried forward by the ratios."""
    yield weights, 0
    firsts, longest = log.store.offsets[:-1], min(int(log.store.lengths.max()), WIDTH // 2)
    for depth in range(1, longest + 1):
        carried = np.roll(log.gammas * weights, 1)
        carried[firsts] = log.shares[: len(firsts)]
        weights = carried * ratios
        if depth.bit_count() == 1 or depth == longest:
            if log.effective(weights) < FEWEST:
                return
            yield weights, depth


def _running(log: LogRows, terms: NDArray[np.float64 | np.bool_]) -> Floats:
    """``[N]`` sums within each episode, up to and with each step."""
    totals = terms.cumsum(dtype=np.float64)
    running: Floats = totals - np.repeat((totals - terms)[log.store.offsets[:-1]], log.store.lengths)
    return running
