"""The policy's value and gain in each segment, from that segment's own episodes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.evaluation.breakdown.guards import Interval, Solves, Whole, limits, widened
from offrl.evaluation.breakdown.labels import Segments
from offrl.evaluation.breakdown.narrowing import narrowed
from offrl.evaluation.breakdown.result import Effect
from offrl.evaluation.offline.basis import Table
from offrl.evaluation.offline.intervals import Uncertain, effective_size
from offrl.evaluation.offline.judge import LOOSE
from offrl.evaluation.offline.points import Floats
from offrl.evaluation.offline.solving import solve
from offrl.evaluation.offline.verdict import FEWEST_EPISODES, decide

FOLDS = 5
STEPS_A_FEATURE = 8  # Of those that weigh in a segment. With fewer, its own noise could not be told from its fit.

Flags = NDArray[np.bool_]


class _Found(NamedTuple):
    """Its terms are over all the episodes."""

    value: Uncertain
    baseline: Uncertain
    room: Interval  # The least that the value is left for bias, below and above.
    limits: Interval
    support: dict[str, Any] | None  # None if the segment is too small to judge.


def segment_effects(whole: Whole, segments: Segments) -> tuple[dict[str, Effect], float]:
    """Also gives each interval's level, at which all hold together in 95% of logs (Bonferroni)."""
    judge, insides = whole.judge, [segments.places == place for place in range(len(segments.labels))]
    forecasts = _forecast(whole), (judge.on_policy or whole.solves.loose).values(judge.rewards)
    found = [_segment(whole, inside, *forecasts) for inside in insides]
    shares, level = np.mean(insides, axis=1), 1 - 0.05 / max(sum(x.support is not None for x in found), 1)
    values = reconciled([x.value for x in found], shares, whole.estimate.evidence)
    baselines = reconciled([x.baseline for x in found], shares, judge.baseline(judge.rewards))
    effects = {}
    for label, inside, part, value, baseline in zip(segments.labels, insides, found, values, baselines, strict=True):
        value = widened(value, *part.room)
        effect = replace(Effect.of(value, baseline, part.limits, level), episodes=int(inside.sum()))
        if part.support is None:
            effects[label] = replace(effect, judged=False)
        else:
            gain, interval = value - baseline, effect.gain_interval
            effects[label] = effect.called(
                decide(gain, interval, part.support, explored=1, trained_on=whole.trained_on).verdict
            )
    return effects, level


def reconciled(parts: list[Uncertain], shares: Floats, total: Uncertain) -> list[Uncertain]:
    """The parts, moved so that they average to the ``total``. Each moves in proportion to its share and variance.

    So an uncertain part is mostly what the others leave of the total, and takes on their doubts in place of its own.
    What its own noise cannot explain of its move is a bias, in it or in the whole, and it gets room for that.
    """
    gap = total.terms - sum(share * part.terms for share, part in zip(shares, parts, strict=True))
    unseen, rooms = np.array([(part.variance, max(part.below, part.above)) for part in parts]).T
    variances = np.array([part.terms.var() / len(gap) for part in parts]) + unseen + np.square(rooms)
    moves = shares * variances / (np.square(shares) @ variances or 1)
    mixes = np.eye(len(parts)) - np.outer(moves, shares)  # How much of each part's error each has afterwards.
    moved = []
    for part, move, mix in zip(parts, moves, mixes, strict=True):
        room = max(np.abs(mix) @ rooms, abs(move * gap.mean()) - part.margin)
        moved.append(Uncertain(part.terms + move * gap, np.square(mix) @ unseen + move**2 * total.variance, room, room))
    return moved


def _forecast(whole: Whole) -> Floats:
    """``[M]`` the policy's values, each from other episodes. A fit to its own would hide a segment's error."""
    points, basis, rewards = whole.judge.points, whole.judge.basis, whole.judge.rewards
    forecast, folds = whole.solves.loose.values(rewards), points.episodes % FOLDS
    for fold in range(0 if isinstance(basis, Table) or len(points.starts) < FEWEST_EPISODES else FOLDS):
        ratios = whole.solves.loose.ratios.used * (folds[: points.acted] != fold)
        if ratios.any() and (solution := solve(points, basis, ratios, LOOSE)):
            forecast[folds == fold] = solution.values(rewards)[folds == fold]
    return forecast


def _segment(whole: Whole, inside: Flags, forecast: Floats, logged_forecast: Floats) -> _Found:
    """The whole log's ``[M]`` values are a forecast, which the segment's own steps correct."""
    followed = int(np.count_nonzero(whole.solves.loose.ratios.used[inside[whole.judge.points.store.episodes]]))
    judge, kept = narrowed(whole.judge, inside, followed // STEPS_A_FEATURE)
    points, rewards, steps, main = judge.points, judge.rewards, kept[: judge.points.acted], whole.estimate.support
    solves = Solves.of(judge, whole.choices.chances[steps]) if inside.sum() >= FEWEST_EPISODES else None
    if not solves or (effective := effective_size(points.per_episode(np.abs(solves.firm.steps)))) < FEWEST_EPISODES:
        means = forecast[kept][points.starts].mean(), points.returns(rewards, logged_forecast[kept]).mean()
        variance = float(whole.estimate.evidence.terms.var()) / len(points.starts)
        value, baseline = (Uncertain(np.full(len(inside), mean)) for mean in means)
        bounds = limits(whole.judge.points, whole.judge.rewards, main)
        return _Found(replace(value, variance=variance), baseline, (math.inf, math.inf), bounds, None)
    value, (below, above) = solves.value(rewards, forecast[kept]), whole.room(points, rewards)
    if whole.choices.served is not None and (served := Solves.of(judge, whole.choices.served[steps])):
        # These episodes can only flatter the served policy. If it looks worse than its folds even so, it may be.
        below = max(below, value.mean - served.value(rewards, forecast[kept]).mean)
    visits = np.abs(solves.firm.visits)
    unsupported = float(visits @ solves.firm.ratios.unsupported)
    support = main | {
        "effective_episodes": min(effective, main["effective_episodes"]),
        "unsupported_share": max(unsupported / visits.sum(), main["unsupported_share"]),
        "unsupported_steps": max(unsupported, main["unsupported_steps"]),
    }
    bounds = limits(whole.judge.points, whole.judge.rewards, support)
    return _Found(
        _among_all(value, inside), _among_all(judge.baseline(rewards), inside), (below, above), bounds, support
    )


def _among_all(part: Uncertain, inside: Flags) -> Uncertain:
    """The same mean and variance, with a term for every episode. Those outside the segment have no influence."""
    everyone, own = len(inside), len(part.terms)
    terms = np.full(everyone, part.mean)
    terms[inside] += (part.terms - part.mean) * math.sqrt(everyone * (everyone - 1) / (own * (own - 1)))
    return replace(part, terms=terms)
