"""The second round: each finalist is valued at each behaviour weight, beside cloning, and lower bounds choose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data.store import Indices, Matrix
from offrl.intervals import Uncertain
from offrl.ope.estimator import Estimator
from offrl.runs.run import keeps_close
from offrl.runtime.hardware import threads
from offrl.training.search.candidates import Settings, behavior_weights, cloning
from offrl.training.search.screen import Screened
from offrl.training.search.trials import Trials

DOUBT = 0.5  # Standard errors that are taken off a gain over cloning,
HURDLE = 1.25  # and off a gain over the incumbent.
TIE = 0.002  # Of the returns' spread. Cloning loses a tie, since it could not be made to act on risk.


class Entry(NamedTuple):
    settings: Settings
    value: Uncertain
    doubt: float = DOUBT
    score: float = 0.0  # Its lead over cloning or, without that, over the first candidate.

    @property
    def clones(self) -> bool:
        return keeps_close(self.settings)


class Choice(NamedTuple):
    judged: list[Entry]
    chosen: Entry
    selection_bias: float  # How far the choice is expected to raise an estimate from the same episodes.


def choose(trials: Trials, finalists: Sequence[Screened]) -> Choice | None:
    """None if the estimator can value none of them."""
    run, safe = trials.run, cloning(trials.run, trials.data)
    # Values that explained nothing are no evidence, so the estimator's must be clear.
    models = [(x.settings, DOUBT if (x.explained or 0) > 0 else HURDLE) for x in finalists]
    models += [] if safe is None else [(safe, HURDLE)]
    answers = trials.answers([settings for settings, _ in models], trials.folds, "Cloning")
    policies = [
        (found.chosen[weight], settings if weight is None else {**settings, "behavior_weight": weight}, doubt)
        for (settings, doubt), found in zip(models, answers, strict=True)
        for weight in behavior_weights(run, settings) or (None,)
        if found
    ]
    values = valued(trials.estimator, [chosen for chosen, *_ in policies])
    known = [
        Entry(settings, value, doubt) for (_, settings, doubt), value in zip(policies, values, strict=True) if value
    ]
    if not known:
        return None
    leads = scores(known, -TIE * run.architecture.scale)
    judged = [entry._replace(score=score) for entry, score in zip(known, leads, strict=True)]
    return Choice(
        judged, max(judged, key=lambda x: x.score), selection_bias(judged, np.random.default_rng(run.plan.seed))
    )


def scores(entries: Sequence[Entry], floor: float) -> list[float]:
    """Their leads over the first that clones, which scores ``floor``. They are in the order of their promise.

    The first to reach ``floor`` is the incumbent. The estimator's noise is larger than most differences between good
    candidates, so a later one's lead is reckoned through the incumbent's, and is higher only if it is clearly better.
    """
    found, fallback = list[float](), next((entry for entry in entries if entry.clones), None)
    incumbent: Entry | None = None
    for entry in entries:
        if entry is fallback:
            found.append(floor)
        elif incumbent:
            # Doubt about cloning is no evidence for a bolder policy that was not expected to beat it.
            held = replace(incumbent.value, below=0) if incumbent.clones and not entry.clones else incumbent.value
            found.append(incumbent.score + lead(entry.value, held, HURDLE))
        else:
            found.append(lead(entry.value, fallback.value, entry.doubt) if fallback else 0.0)
        if not incumbent and found[-1] >= floor:
            incumbent = entry._replace(score=found[-1])
    return found


def lead(value: Uncertain, other: Uncertain, doubt: float) -> float:
    """The gain over ``other`` when each loses all its bias bound, less ``doubt`` standard errors."""
    paired = Uncertain(value.terms - other.terms, abs(value.variance - other.variance))
    return paired.mean - value.below + other.below - min(doubt * paired.error, 1e30)


def selection_bias(judged: Sequence[Entry], rng: np.random.Generator, draws: int = 4_000) -> float:
    """The mean luck of whichever would score highest, if the estimates were drawn again about today's."""
    terms = np.stack([x.value.terms for x in judged])
    spread = np.atleast_2d(np.cov(terms)) / terms.shape[1]
    luck = rng.multivariate_normal(np.zeros(len(terms)), spread, draws, method="eigh", check_valid="ignore")
    winners = (luck + [x.score for x in judged]).argmax(1)
    return max(float((luck - luck.mean(0))[np.arange(draws), winners].mean()), 0.0)


@threads(1)
def valued(estimator: Estimator, policies: Sequence[Indices]) -> list[Uncertain | None]:
    """Of those that take the ``[M]`` actions."""
    solved = (estimator.weigh(sure(estimator, chosen)) for chosen in policies)
    return [weights.value(estimator.rewards) if weights else None for weights in solved]


def sure(estimator: Estimator, chosen: Indices) -> Matrix:
    """``[N, A]`` chances, from the ``[M]`` actions."""
    return np.eye(estimator.data.num_actions, dtype=np.float32)[chosen[: estimator.log.acted]]
