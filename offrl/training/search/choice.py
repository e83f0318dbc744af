"""The second round: each finalist is valued at each behaviour weight, and one rule chooses.

The first candidate that the log can vouch for is kept, or else cloning, unless another is clearly worth more.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from offrl.intervals import Uncertain
from offrl.training.search.candidates import cloning, is_network, single_action
from offrl.training.search.gains import Entry, entries, is_vouched_for, paired
from offrl.training.search.screen import Screened
from offrl.training.search.trials import Trials

HURDLE = 1.25  # Standard errors. The estimator's noise is larger than most differences between good candidates.


class Choice(NamedTuple):
    judged: list[Entry]
    chosen: Entry
    selection_bias: float  # How far the choice is expected to raise an estimate from the same episodes.


def choose(trials: Trials, finalists: Sequence[Screened]) -> Choice | None:
    """None if the estimator can value none of them."""
    run, models = trials.run, [x.settings for x in finalists]
    safe = cloning(run, trials.data, trials.estimator.state.propensities)
    if safe is not None and any(map(is_network, models)):
        # A network whose values explained nothing is no better a guess than the log's own habit.
        models.insert(0 if is_network(models[0]) and (finalists[0].explained or 0) <= 0 else len(models), safe)
    if not (known := entries(trials, models)):
        return None
    first = first_choice(known, trials.spread)
    known += entries(trials, list(filter(None, [single_action(run, trials.data)])))
    judged = [entry._replace(score=0.0 if entry is first else lead(entry.gain, first.gain)) for entry in known]
    chosen = max(judged, key=lambda x: (x.score, x.settings is first.settings))
    return Choice(judged, chosen, selection_bias(judged, np.random.default_rng(run.plan.seed)))


def first_choice(candidates: Sequence[Entry], spread: float) -> Entry:
    """Of those in the order of their promise."""
    vouched = (x for x in candidates if is_vouched_for(x.gain, spread))
    return next(chain(vouched, (x for x in candidates if x.clones), candidates))


def lead(gain: Uncertain, other: Uncertain) -> float:
    """Over ``other`` at its best. Bias takes at most half of a gain, so no bound can favour what is plainly worse."""
    gap = paired(gain, other)
    return gap.mean - min(gain.below, max(gain.mean, 0) / 2) - other.above - min(HURDLE * gap.error, 1e30)


def selection_bias(judged: Sequence[Entry], rng: np.random.Generator, draws: int = 4_000) -> float:
    """The mean luck of whichever would score highest, if the estimates were drawn again about today's."""
    terms = np.stack([x.gain.terms for x in judged])
    spread = np.atleast_2d(np.cov(terms)) / terms.shape[1]
    luck = rng.multivariate_normal(np.zeros(len(terms)), spread, draws, method="eigh", check_valid="ignore")
    winners = (luck + [x.score for x in judged]).argmax(1)
    return max(float((luck - luck.mean(0))[np.arange(draws), winners].mean()), 0.0)
