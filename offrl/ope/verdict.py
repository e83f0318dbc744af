"""The verdict, its reason, and what would help if there is none."""

import math
from typing import Any, NamedTuple

from offrl.data.store import Floats
from offrl.intervals import Interval, Uncertain, side
from offrl.ope.result import Verdict
from offrl.ope.rows import LogRows, possible

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.15  # The share of the policy's steps.
MOST_NEVER_LOGGED = 0.05  # Steps in an episode.
RARELY = 0.1  # A behaviour policy that leaves its usual action less often than this hardly explores.

NEARER = "A policy that stays nearer to the log would help most. If it is trained, raise --behavior-weight."
EXPLORE = "More exploration would help most: take other actions at random now and then, and log their chances."
FRESH = "Episodes that it did not learn from would help most: give a fresh log, or train with --folds or --holdout."


class Conclusion(NamedTuple):
    verdict: Verdict
    reason: str
    advice: str | None = None
    episodes_needed: int | None = None


def lacks_support(support: dict[str, Any]) -> bool:
    """Whether the policy often does what the log did not, or goes where it did not."""
    unseen = support["unsupported_share"] + (support["drift_share"] or 0)
    return bool(unseen > MOST_UNSUPPORTED or support["never_logged_steps"] > MOST_NEVER_LOGGED)


def withheld(episodes: int, support: dict[str, Any]) -> str | None:
    """Why no interval can give a verdict, if that is so."""
    never, effective = support["never_logged_actions"], support["effective_episodes"]
    listed = ", ".join(map(str, never[:8])) + ", ..." * (len(never) > 8)
    unlogged = "an action that was" if len(never) == 1 else "actions that were"
    obstacles = {
        f"there are too few episodes ({episodes}, where a verdict needs {FEWEST_EPISODES})": episodes < FEWEST_EPISODES,
        f"the policy takes {unlogged} never logged ({listed}), so the log has no support for it": (
            support["never_logged_steps"] > MOST_NEVER_LOGGED
        ),
    }
    if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
        return f"{', and '.join(found).capitalize()}."
    if lacks_support(support):
        return f"The log has too little support: {_thin(support)}."
    if effective < FEWEST_EPISODES * (1 - 1e-9):
        return (
            f"The log has too little support: the estimate rests on an effective sample of {effective:.1f} "
            f"of its {episodes:,} episodes."
        )
    return None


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


def decide(
    gain: Uncertain, interval: tuple[float, float], support: dict[str, Any], *, explored: float, trained_on: bool
) -> Conclusion:
    """``explored`` is how often the behaviour policy leaves its likeliest action."""
    episodes, plain = len(gain.terms), by_interval(interval)
    # Leaving the log tends to flatter a policy, so it does not excuse one that loses even so.
    if plain.verdict == "worse" and not withheld(episodes, support | {"drift_share": None}):
        return plain
    reason = (obstacle := withheld(episodes, support)) or plain.reason
    if plain.verdict == "better" and not (obstacle or trained_on):
        return plain
    if trained_on and side(interval) > 0:
        return Conclusion(
            "inconclusive", "The policy learnt from these episodes, so its gain on them may be luck.", FRESH
        )
    unsupported = lacks_support(support)
    needed = None if trained_on or unsupported else episodes_needed(gain, support["effective_episodes"])
    if unsupported or (needed is None and max(gain.below, gain.above) > gain.margin):
        if not side(interval) and not obstacle and (cause := _widening(support)):
            reason = f"{reason.partition(', so ')[0]}, and {cause}."
        return Conclusion("inconclusive", reason, EXPLORE if explored < RARELY else NEARER)
    if explored < RARELY and support["effective_episodes"] < RARELY * episodes:
        return Conclusion("inconclusive", reason, EXPLORE, needed)
    count = f": about {needed:,} in all, if the gain is as estimated" if needed else ", though they may show no gain"
    return Conclusion("inconclusive", reason, f"More episodes would help most{count}.", needed)


def episodes_needed(gain: Uncertain, effective: float) -> int | None:
    """Noise falls as the root of the episodes, and the bias bound does not. To two figures, rounded up."""
    episodes, clear = len(gain.terms), gain.mean - gain.below if gain.mean > 0 else -gain.mean - gain.above
    if clear <= 0 or not math.isfinite(gain.margin):
        return None
    needed = max(episodes * max((gain.margin / clear) ** 2, FEWEST_EPISODES / effective), episodes + 1)
    unit = 10 ** max(math.floor(math.log10(needed)) - 1, 0)
    return int(math.ceil(needed / unit) * unit)


def _widening(support: dict[str, Any]) -> str | None:
    """The likeliest cause of the bias bound."""
    thin, extrapolated = support["unsupported_share"] + (support["drift_share"] or 0), support["extrapolated_share"]
    if thin > max(extrapolated, 0.01):
        return f"thin support widens it: {_thin(support)}"
    if support.get("high_dimensional"):
        return "it is wide because images, or so many features, say too little of where the policy would go"
    if extrapolated > 0.01:
        return "it is wide because the policy spends its time in states that the log seldom reaches"
    return None


def _thin(support: dict[str, Any]) -> str:
    share, drift = support["unsupported_share"], support["drift_share"] or 0
    if drift > share:
        return f"simulated, the policy drifts into states unlike the log's, for {drift:.0%} of its steps"
    return f"at {share:.0%} of the policy's steps, its action was rarely or never logged in such a state"


def limits(
    log: LogRows, amounts: Floats, support: dict[str, Any], *, few: bool = False, slack: float = 0.0
) -> Interval:
    """The least and most that the amounts can add up to. What the log lacks may pay what nothing in it did."""
    low, high = possible(log, amounts)
    share = 1 if few or lacks_support(support) else min(support["unsupported_steps"], 1) + slack
    width = (max(high - low, abs(low), abs(high)) or 1) * share
    return low - width, high + width
