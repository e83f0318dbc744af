"""The second round: one judge values each finalist at each caution, beside cloning, and a lower bound chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offrl.evaluation.offline.candidates import Choices
from offrl.evaluation.offline.hearing import hear
from offrl.evaluation.offline.intervals import Uncertain
from offrl.evaluation.offline.judge import Judge
from offrl.evaluation.offline.points import Indices, Matrix
from offrl.training.hardware import threads
from offrl.tuning.candidates import Settings, cautions, cloning
from offrl.tuning.trials import Trials

DOUBT = 0.5  # Standard errors that are taken off a gain over cloning,
HURDLE = 1.25  # and off a gain over the favourite.
TIE = 0.002  # Of the returns' spread. Cloning loses a tie, since it could not be made to act on risk.


class Judged(NamedTuple):
    settings: Settings
    value: Uncertain
    score: float  # A lower bound of its gain over cloning or, without that, over the first candidate.


class Choice(NamedTuple):
    judged: list[Judged]
    chosen: Judged
    clone: Judged | None
    flattery: float  # How far the choice is expected to raise an estimate from the same episodes.


def choose(trials: Trials, finalists: Sequence[Settings]) -> Choice | None:
    """None if the judge can value none of them."""
    run, judge, safe = trials.run, trials.judge, cloning(trials.run, trials.data)
    policies = [
        (settings if weight is None else {**settings, "behavior_weight": weight}, found.chosen[weight])
        for settings, found in zip(finalists, trials.answers(finalists, trials.folds, ""), strict=True)
        for weight in cautions(run, settings) or (None,)
        if found
    ]
    if safe is not None and (copied := trials.answers([safe], trials.folds, "Cloning")[0]):
        policies.append((safe, copied.chosen[None]))
    values = valued(judge, [chosen for _, chosen in policies])
    known = [(settings, value) for (settings, _), value in zip(policies, values, strict=True) if value]
    if not known:
        return None
    floor = -TIE * run.architecture.scale
    clone = Judged(*known.pop(), floor) if known[-1][0] is safe else None
    points = scores([value for _, value in known], clone.value if clone else None, floor)
    judged = [Judged(*pair, score) for pair, score in zip(known, points, strict=True)] + ([clone] if clone else [])
    chosen = max(judged, key=lambda each: each.score)
    return Choice(judged, chosen, clone, flattery(judged, np.random.default_rng(run.plan.seed)))


def scores(values: Sequence[Uncertain], clone: Uncertain | None, floor: float) -> list[float]:
    """Lower bounds of the gain over cloning, for candidates in the order of their promise.

    The first to pass ``floor`` is the favourite. The judge's noise is larger than most differences between good
    candidates, so a later one's bound is reckoned through the favourite's, and is higher only if it is clearly better.
    """
    found: list[float] = []
    for index, value in enumerate(values):
        found.append(0.0 if clone is None else lower_bound(value, clone, DOUBT))
        if found[-1] >= floor:
            return found + [found[-1] + value.below + lower_bound(x, value, HURDLE) for x in values[index + 1 :]]
    return found


def lower_bound(value: Uncertain, other: Uncertain, doubt: float) -> float:
    """Of the gain over ``other``. It is ``doubt`` standard errors, and all its room for bias, below the estimate."""
    paired = Uncertain(value.terms - other.terms, abs(value.variance - other.variance))
    return paired.mean - min(doubt * paired.error, 1e30) - value.below


def flattery(judged: Sequence[Judged], rng: np.random.Generator, draws: int = 4_000) -> float:
    """The mean luck of whichever would score highest, if the estimates were drawn again about today's."""
    terms = np.stack([x.value.terms for x in judged])
    spread = np.atleast_2d(np.cov(terms)) / terms.shape[1]
    luck = rng.multivariate_normal(np.zeros(len(terms)), spread, draws, method="eigh", check_valid="ignore")
    winners = (luck + [x.score for x in judged]).argmax(1)
    return max(float((luck - luck.mean(0))[np.arange(draws), winners].mean()), 0.0)


@threads(1)
def valued(judge: Judge, policies: Sequence[Indices]) -> list[Uncertain | None]:
    """Of those that take the ``[M]`` actions. The simulator is dear, so it is heard only if bias outweighs noise."""
    solved = (judge.weigh(sure(judge, chosen)) for chosen in policies)
    values = [None if weights is None else weights.value(judge.rewards) for weights in solved]
    if judge.simulable and any(value and value.below > value.error for value in values):
        for index, chances in enumerate(sure(judge, chosen) for chosen in policies):
            weights = judge.weigh(chances, correcting=True)
            values[index] = None if weights is None else hear(judge, Choices(chances), weights).value
    return values


def sure(judge: Judge, chosen: Indices) -> Matrix:
    """``[N, A]`` chances, from the ``[M]`` actions."""
    return np.eye(judge.data.num_actions, dtype=np.float32)[chosen[: judge.points.acted]]
