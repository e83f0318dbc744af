"""Returns that a policy's forecasts can be held to, from a log: a logged step that it would take, and then a walk."""

from typing import NamedTuple

import numpy as np
import torch

from offrl.data.store import Floats, Indices
from offrl.ope.constants import FAINT, SAMPLE
from offrl.ope.tails import Chain
from offrl.ope.weighing import Weighed
from offrl.policy.advice import at_levels

CHANCES = (0.5, 0.8, 0.9)


class Outcomes(NamedTuple):
    steps: Indices  # [S], of the log. They are drawn as often as the policy takes them, and half are first steps.
    returns: Floats  # [S]


def outcomes(weighed: Weighed, chain: Chain, rng: np.random.Generator) -> Outcomes:
    """``chain`` is the policy's. An episode's first forecast is the one that most is asked of."""
    log, steps, ratios = weighed.estimator.log, np.maximum(weighed.weights.steps, 0), weighed.weights.ratios.used
    shares = np.sum([x / (x.sum() or 1) for x in (steps, ratios * log.beginnings[: log.acted])], 0).cumsum()
    at = np.searchsorted(shares, np.arange(0.5, SAMPLE) / SAMPLE * shares[-1])
    following, going = log.following[at], log.discounts[at] > 0
    later = chain.walk(following[None], np.ones((1, log.clusters.max() + 1)), rng)[0]
    # The walks give the shape, and the solve knows the mean better.
    cells = chain.cells[following]
    misses = np.bincount(cells, going * (chain.values[following] - later)) / np.maximum(np.bincount(cells, going), 1)
    return Outcomes(at, chain.rewards[at] + log.discounts[at] * (later + misses[cells]))


def ranges_held(weighed: Weighed, chain: Chain, rng: np.random.Generator) -> dict[str, list[float]] | None:
    """For each of ``CHANCES``, the share of the returns inside the policy's range: without its ends, and with them."""
    candidate = weighed.candidate
    if candidate.quantiles is None or weighed.choices.values is None or weighed.obstacle():
        return None
    at, returns = outcomes(weighed, chain, rng)
    quantiles, tie, found = (
        torch.from_numpy(candidate.quantiles(weighed.estimator.log, at)),
        FAINT * candidate.spread,
        {},
    )
    for chance in (x for x in CHANCES if x <= 1 - 1 / quantiles.shape[1]):
        low, high = at_levels(quantiles, ((1 - chance) / 2, (1 + chance) / 2)).numpy().T
        found[str(chance)] = [float(np.mean((low - x <= returns) & (returns <= high + x))) for x in (-tie, tie)]
    return found
