"""The verdict, its reason, what would help if there is none, and what to do."""

import math
from typing import NamedTuple

import numpy as np

from offrl.data.store import Floats
from offrl.intervals import ROUNDING, Interval, Uncertain, side
from offrl.ope.constants import FEWEST, SLIGHT
from offrl.ope.result import Recommendation, Verdict
from offrl.ope.rows import possible
from offrl.ope.weighing import Weighed
from offrl.printing import rounded_up

NEARER = "A policy that stays nearer to the log would help most. If it is trained, raise --behavior-weight."
EXPLORE = "More exploration would help most: take other actions at random now and then, and log their chances."
FRESH = "Episodes that it did not learn from would help most: give a fresh log, or train with --folds or --holdout."


class Conclusion(NamedTuple):
    verdict: Verdict
    reason: str
    advice: str | None = None
    episodes_needed: int | None = None


def by_interval(gain: Interval) -> Conclusion:
    """What the interval alone says."""
    said = f"The 95% interval of the gain, {gain[0]:.3g} to {gain[1]:.3g},"
    if not side(gain):
        return Conclusion(
            "inconclusive", f"{said} includes zero, so these episodes cannot tell the policy from the log."
        )
    return (
        Conclusion("better", f"{said} lies above zero.")
        if side(gain) > 0
        else Conclusion("worse", f"{said} lies below zero.")
    )


def decide(gain: Uncertain, interval: Interval, weighed: Weighed) -> Conclusion:
    plain, trained_on, support = by_interval(interval), weighed.candidate.trained_on, weighed.support
    obstacle, episodes = weighed.obstacle(losing=plain.verdict == "worse"), weighed.estimator.log.counted
    if trained_on and plain.verdict == "better":
        reason = "The policy learnt from these episodes, so its gain on them may be luck."
        return Conclusion("inconclusive", reason, FRESH)
    if side(interval) and not obstacle:
        return plain
    reason, rigid = obstacle or plain.reason, weighed.estimator.state.propensities.max(1).mean() > 1 - SLIGHT
    needed = None if trained_on or weighed.is_thin else episodes_needed(gain, episodes, support["effective_episodes"])
    if weighed.is_thin or (needed is None and max(gain.below, gain.above) > gain.margin):
        if not obstacle and (cause := _widening(weighed)):
            reason = f"{reason.partition(', so ')[0]}, and {cause}."
        return Conclusion("inconclusive", reason, EXPLORE if rigid else NEARER)
    if rigid and support["effective_episodes"] < SLIGHT * weighed.independent:
        return Conclusion("inconclusive", reason, EXPLORE, needed)
    count = f": about {needed:,} in all, if the gain is as estimated" if needed else ", though they may show no gain"
    return Conclusion("inconclusive", reason, f"More episodes would help most{count}.", needed)


def recommend(verdict: Verdict, *, randomised: bool) -> Recommendation:
    """No method can find hidden confounding in a log, so only randomised evidence can launch a policy."""
    if verdict == "better":
        return "launch" if randomised else "test"
    return "keep" if verdict == "worse" else "collect"


def episodes_needed(gain: Uncertain, episodes: int, effective: float) -> int | None:
    """Noise falls as the root of the episodes, and the bias bound does not."""
    clear = gain.mean - gain.below if gain.mean > 0 else -gain.mean - gain.above
    if clear <= 0 or not math.isfinite(gain.margin):
        return None
    return rounded_up(max(episodes * max((gain.margin / clear) ** 2, FEWEST / effective), episodes + 1))


def _widening(weighed: Weighed) -> str | None:
    """The likeliest cause of the bias bound."""
    extrapolated = weighed.support["extrapolated_share"]
    if weighed.unseen > max(extrapolated, 0.01):
        return f"thin support widens it: {weighed.gap}"
    if weighed.estimator.high_dimensional:
        return "it is wide because images, or so many features, say too little of where the policy would go"
    if extrapolated > 0.01:
        return "it is wide because the policy spends its time in states that the log seldom reaches"
    return None


def limits(weighed: Weighed, amounts: Floats) -> Interval:
    """The least and most that the amounts can add up to.

    What the log lacks may pay what nothing in it did, unless the amounts are flags.
    """
    low, high = possible(weighed.estimator.log, amounts)
    if np.array_equal(np.unique(amounts), [0, 1]):
        return 0, possible(weighed.estimator.log, np.ones(len(amounts)))[1]
    share = 1 if weighed.independent < FEWEST or weighed.is_thin else min(weighed.weights.unsupported, 1)
    width = (max(high - low, abs(low), abs(high)) or 1) * (share + ROUNDING)
    return low - width, high + width
