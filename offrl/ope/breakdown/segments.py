"""The policy's value and gain in each segment, from that segment's own episodes.

Weighting the whole log's steps by a segment's starts would tell only what the features say about such starts.
It could not see a policy harm a group that no feature marks, which is where harm is least expected.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data.store import Flags, Floats
from offrl.intervals import Uncertain, objective_of, side
from offrl.ope.breakdown.result import Effect
from offrl.ope.constants import FEWEST
from offrl.ope.result import Estimate
from offrl.ope.verdict import by_interval, limits
from offrl.ope.weighing import Weighed


class _Part(NamedTuple):
    value: Uncertain
    baseline: Uncertain
    weighed: Weighed | None  # None if it is too small to judge.


def segment_effects(whole: Estimate, insides: dict[str, Flags]) -> tuple[dict[str, Effect], float]:
    """From each one's ``[E]`` episodes. Also gives the level at which all hold together in 95% of logs (Bonferroni)."""
    weighed, estimator = whole.weighed, whole.weighed.estimator
    parts, shares = (
        [_part(whole, x) for x in insides.values()],
        np.array([estimator.log.shares @ x for x in insides.values()]),
    )
    level = 1 - 0.05 / max(sum(x.weighed is not None for x in parts), 1)
    values, baselines = [x.value for x in parts], [x.baseline for x in parts]
    if of_means := weighed.candidate.risk.kind == "mean":  # The segments' tails do not average to the whole's.
        values = reconciled(values, shares, whole.uncertain)
        baselines = reconciled(baselines, shares, estimator.baseline(estimator.rewards))
    effects = {}
    for (label, inside), (*_, part), value, baseline in zip(insides.items(), parts, values, baselines, strict=True):
        # No part is surer than the whole.
        value = value.widened(*((whole.uncertain.below, whole.uncertain.above) if part else (math.inf, math.inf)))
        ends = np.array([limits(x, estimator.rewards) for x in (weighed, part or weighed)])
        effect = Effect.of(value, baseline, (ends.min(), ends.max()) if of_means else weighed.risk_limits, level)
        effect, sign = (
            replace(effect, episodes=int(inside[: estimator.log.store.num_episodes].sum()), judged=part is not None),
            side(effect.gain_interval),
        )
        withheld = not part or any(x.obstacle(losing=sign < 0) for x in (weighed, part))
        withheld |= sign > 0 and weighed.candidate.trained_on
        effects[label] = effect if withheld else effect.called(by_interval(effect.gain_interval).verdict)
    return effects, level


def _part(whole: Estimate, inside: Flags) -> _Part:
    weighed, log, rewards = whole.weighed, whole.weighed.estimator.log, whole.weighed.estimator.rewards
    part = weighed.within(inside) if len(np.unique(log.clusters[inside])) >= FEWEST else None
    if not part or part.support["effective_episodes"] < FEWEST:
        own, usual = (
            x.solution.fit(rewards).values for x in (weighed.weights, weighed.estimator.on_policy or weighed.weights)
        )
        returns, (risk, spread) = log.returns(rewards, usual), (weighed.candidate.risk, weighed.candidate.spread)
        means = [float(np.average(x, weights=log.shares * inside)) for x in (own[log.starts], returns)]
        means = means if risk.kind == "mean" else [objective_of(returns[inside], risk, spread).mean] * 2
        value, baseline = (Uncertain(np.full(len(whole.uncertain.terms), mean)) for mean in means)
        return _Part(replace(value, variance=float(whole.uncertain.terms.var()) / inside.sum()), baseline, None)
    value = part.objective()
    if part.served:  # These episodes can only flatter the served policy. If it looks worse even so, it may be.
        value = value.widened(value.mean - part.objective(part.served).mean, 0)
    return _Part(value, part.usual_objective(), part)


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
