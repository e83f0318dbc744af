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
from offrl.tuning.screening import error
from offrl.tuning.trials import Trials

DOUBT = 0.5  # Standard errors that are taken off a gain over cloning.
HURDLE = 1.5  # And off the gain of a finalist that did worse in the first round, over the one that did best.
TIE = 0.002  # Of the returns' spread. Within it the less cautious is chosen, which can still be made to act on risk.


class Judged(NamedTuple):
    settings: Settings
    value: Uncertain
    score: float  # The lower bound of its gain over cloning.


class Choice(NamedTuple):
    judged: list[Judged]
    chosen: Judged
    clone: Judged | None
    flattery: float  # How far the choice is expected to raise an estimate from the same episodes.


def choose(trials: Trials, finalists: Sequence[Settings]) -> Choice | None:
    """None if the judge can value none of them."""
    run, judge, safe = trials.run, trials.judge, cloning(trials.run, trials.data)
    # Its values hardly take part in its choices, so it is tried without them.
    tried = [*finalists, *([] if safe is None else [{**safe, "algo": "bc"}])]
    policies = [
        (family, {**settings} if x is None else {**settings, "behavior_weight": x}, found.chosen[x])
        for family, (settings, found) in enumerate(
            zip(tried, trials.answers(tried, trials.folds, "Cloning"), strict=True)
        )
        for x in (family < len(finalists) and cautions(run, settings)) or (None,)
        if found
    ]
    values = valued(judge, [chosen for _, _, chosen in policies])
    copy = values[-1] if policies and policies[-1][0] == len(finalists) else None
    clone = None if safe is None or copy is None else Judged(safe, copy, 0.0)
    reference, ranked = copy or judge.baseline(judge.rewards), [list[Judged]() for _ in finalists]
    for (family, settings, _), value in zip(policies, values, strict=True):
        if value and family < len(finalists):
            ranked[family].append(Judged(settings, value, lower_bound(value, reference, DOUBT)))
    families = list(filter(None, ranked))
    if not families:
        return clone and Choice([clone], clone, clone, 0.0)
    tie, judged = TIE * run.architecture.scale, [x for family in families for x in family] + ([clone] if clone else [])
    best, *rivals = (_first_near_the_top(family, tie) for family in families)
    for rival in rivals:
        best = rival if lower_bound(rival.value, best.value, HURDLE) > 0 else best
    chosen = _first_near_the_top([best, clone], tie) if clone else best
    return Choice(judged, chosen, clone, flattery(judged, np.random.default_rng(run.plan.seed)))


def lower_bound(value: Uncertain, other: Uncertain, doubt: float) -> float:
    """Of the gain over ``other``. It is ``doubt`` standard errors, and all its room for bias, below the estimate."""
    paired = Uncertain(value.terms - other.terms, abs(value.variance - other.variance))
    return paired.mean - min(doubt * error(paired), 1e30) - value.below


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
    if judge.simulable and any(value and value.below > error(value) for value in values):
        for index, chances in enumerate(sure(judge, chosen) for chosen in policies):
            weights = judge.weigh(chances, correcting=True)
            values[index] = None if weights is None else hear(judge, Choices(chances), weights).value
    return values


def sure(judge: Judge, chosen: Indices) -> Matrix:
    """``[N, A]`` chances, from the ``[M]`` actions."""
    return np.eye(judge.data.num_actions, dtype=np.float32)[chosen[: judge.points.acted]]


def _first_near_the_top(judged: Sequence[Judged], tie: float) -> Judged:
    return next(x for x in judged if x.score >= max(y.score for y in judged) - tie)
