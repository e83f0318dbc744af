"""The policy's value and gain in each segment, from that segment's own episodes.

Weighting the whole log's steps by a segment's starts would tell only what the features say about such starts.
It could not see a policy harm a group that no feature marks, which is where harm is least expected.
"""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offrl.data.splits import into_folds
from offrl.data.store import Flags, Floats, Indices
from offrl.intervals import Interval, Uncertain, effective_size
from offrl.ope.basis import Tabular
from offrl.ope.breakdown.guards import Solves, Whole
from offrl.ope.breakdown.labels import Segments
from offrl.ope.breakdown.result import Effect
from offrl.ope.estimator import LOOSE, Estimator
from offrl.ope.propensities import counted_propensities
from offrl.ope.rows import LogRows
from offrl.ope.solver import solve
from offrl.ope.verdict import FEWEST_EPISODES, decide, limits

FOLDS = 5
STEPS_A_FEATURE = 8  # Of those that weigh in a segment. With fewer, its own noise could not be told from its fit.


class _Found(NamedTuple):
    """Its terms are over all the episodes."""

    value: Uncertain
    baseline: Uncertain
    bias: Interval  # The least that the value is bounded for bias, below and above.
    limits: Interval
    support: dict[str, Any] | None  # None if the segment is too small to judge.


def segment_effects(whole: Whole, segments: Segments) -> tuple[dict[str, Effect], float]:
    """Also gives each interval's level, at which all hold together in 95% of logs (Bonferroni)."""
    estimator, insides = whole.estimator, [segments.places == place for place in range(len(segments.labels))]
    forecasts = _forecast(whole), (estimator.on_policy or whole.solves.loose).values(estimator.rewards)
    found = [_segment(whole, inside, *forecasts) for inside in insides]
    shares, level = np.mean(insides, axis=1), 1 - 0.05 / max(sum(x.support is not None for x in found), 1)
    values = reconciled([x.value for x in found], shares, whole.estimate.evidence)
    baselines = reconciled([x.baseline for x in found], shares, estimator.baseline(estimator.rewards))
    effects = {}
    for label, inside, part, value, baseline in zip(segments.labels, insides, found, values, baselines, strict=True):
        value = value.widened(*part.bias)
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
    What its own noise cannot explain of its move is a bias, in it or in the whole, and its bound allows for that.
    """
    gap = total.terms - sum(share * part.terms for share, part in zip(shares, parts, strict=True))
    unseen, biases = np.array([(part.variance, max(part.below, part.above)) for part in parts]).T
    variances = np.array([part.terms.var() / len(gap) for part in parts]) + unseen + np.square(biases)
    moves = shares * variances / (np.square(shares) @ variances or 1)
    mixes = np.eye(len(parts)) - np.outer(moves, shares)  # How much of each part's error each has afterwards.
    moved = []
    for part, move, mix in zip(parts, moves, mixes, strict=True):
        bias = max(np.abs(mix) @ biases, abs(move * gap.mean()) - part.margin)
        moved.append(Uncertain(part.terms + move * gap, np.square(mix) @ unseen + move**2 * total.variance, bias, bias))
    return moved


def _forecast(whole: Whole) -> Floats:
    """``[M]`` the policy's values, each from other episodes. A fit to its own would hide a segment's error."""
    log, basis, rewards = whole.estimator.log, whole.estimator.basis, whole.estimator.rewards
    forecast, folds = whole.solves.loose.values(rewards), into_folds(len(log.starts), FOLDS, None)[log.episodes]
    for fold in range(0 if isinstance(basis, Tabular) or len(log.starts) < FEWEST_EPISODES else FOLDS):
        ratios = whole.solves.loose.ratios.used * (folds[: log.acted] != fold)
        if ratios.any() and (solution := solve(log, basis, ratios, LOOSE)):
            forecast[folds == fold] = solution.values(rewards)[folds == fold]
    return forecast


def _segment(whole: Whole, inside: Flags, forecast: Floats, logged_forecast: Floats) -> _Found:
    """The whole log's ``[M]`` values are a forecast, which the segment's own steps correct."""
    followed = int(np.count_nonzero(whole.solves.loose.ratios.used[inside[whole.estimator.log.store.episodes]]))
    estimator, kept = narrowed(whole.estimator, inside, followed // STEPS_A_FEATURE)
    log, rewards, steps, main = estimator.log, estimator.rewards, kept[: estimator.log.acted], whole.estimate.support
    solves = Solves.of(estimator, whole.choices.chances[steps]) if inside.sum() >= FEWEST_EPISODES else None
    if not solves or (effective := effective_size(log.per_episode(np.abs(solves.firm.steps)))) < FEWEST_EPISODES:
        means = forecast[kept][log.starts].mean(), log.returns(rewards, logged_forecast[kept]).mean()
        variance = float(whole.estimate.evidence.terms.var()) / len(log.starts)
        value, baseline = (Uncertain(np.full(len(inside), mean)) for mean in means)
        bounds = limits(whole.estimator.log, whole.estimator.rewards, main)
        return _Found(replace(value, variance=variance), baseline, (math.inf, math.inf), bounds, None)
    value, (below, above) = solves.value(rewards, forecast[kept]), whole.bias(log, rewards)
    if whole.choices.served is not None and (served := Solves.of(estimator, whole.choices.served[steps])):
        # These episodes can only flatter the served policy. If it looks worse than its folds even so, it may be.
        below = max(below, value.mean - served.value(rewards, forecast[kept]).mean)
    visits = np.abs(solves.firm.visits)
    unsupported = float(visits @ solves.firm.ratios.unsupported)
    support = main | {
        "effective_episodes": min(effective, main["effective_episodes"]),
        "unsupported_share": max(unsupported / visits.sum(), main["unsupported_share"]),
        "unsupported_steps": max(unsupported, main["unsupported_steps"]),
    }
    bounds = limits(whole.estimator.log, whole.estimator.rewards, support)
    return _Found(
        _among_all(value, inside), _among_all(estimator.baseline(rewards), inside), (below, above), bounds, support
    )


def _among_all(part: Uncertain, inside: Flags) -> Uncertain:
    """The same mean and variance, with a term for every episode. Those outside the segment have no influence."""
    everyone, own = len(inside), len(part.terms)
    terms = np.full(everyone, part.mean)
    terms[inside] += (part.terms - part.mean) * math.sqrt(everyone * (everyone - 1) / (own * (own - 1)))
    return replace(part, terms=terms)


def narrowed(estimator: Estimator, among: NDArray[np.bool_], features: int) -> tuple[Estimator, Indices]:
    """With at most that many of the features that it learnt, and no simulator. Also gives the rows that it keeps."""
    whole, episodes, narrow = estimator.log, np.flatnonzero(among), copy.copy(estimator)
    for name in [name for name in vars(estimator) if isinstance(getattr(Estimator, name, None), cached_property)]:
        delattr(narrow, name)
    log = LogRows.of(whole.store.take(episodes, whole.store.lengths[episodes]), gamma=whole.gamma, timed=whole.timed)
    kept = np.flatnonzero(among[whole.episodes])
    narrow.log, narrow.rewards, narrow.inputs = log, estimator.rewards[kept[: log.acted]], None
    if isinstance(estimator.basis, Tabular):
        narrow.basis = Tabular.of(estimator.basis.index[kept], log)
        narrow.propensities = counted_propensities(log, narrow.basis, estimator.data.num_actions)
    else:
        size = estimator.basis.size  # The constant comes first, and the largest components last.
        columns = np.append(0, np.arange(max(size - features, 1), size))
        narrow.basis = replace(estimator.basis, matrix=estimator.basis.matrix[np.ix_(kept, columns)])
        narrow.propensities = estimator.propensities[kept[: log.acted]]
    return narrow, kept
