"""The verdict, and the sentences that go with it."""

from typing import Any

from offrl.data.dataset import Dataset
from offrl.evaluation.offline.decisions import DecisionPoints
from offrl.evaluation.offline.result import Verdict

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.15  # The share of the policy's steps.
MOST_NEVER_LOGGED = 0.05  # Steps in an episode.


def lacks_support(support: dict[str, Any]) -> bool:
    """Whether the policy often does what the log did not."""
    return bool(support["unsupported_share"] > MOST_UNSUPPORTED or support["never_logged_steps"] > MOST_NEVER_LOGGED)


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


def decide(gain: tuple[float, float], episodes: int, support: dict[str, Any]) -> tuple[Verdict, str]:
    if reason := withheld(episodes, support):
        return "inconclusive", reason
    span = f"The 95% interval of the gain, {gain[0]:.3g} to {gain[1]:.3g},"
    if gain[0] > 0:
        return "better", f"{span} lies above zero."
    if gain[1] < 0:
        return "worse", f"{span} lies below zero."
    if support["unsupported_steps"] > 0.25 and support["unsupported_share"] > 0.01:
        return "inconclusive", f"{span} includes zero, and thin support widens it: {_thin(support)}."
    return "inconclusive", f"{span} includes zero, so these episodes cannot tell the policy from the log."


def _thin(support: dict[str, Any]) -> str:
    share = support["unsupported_share"]
    return f"at {share:.0%} of the policy's steps, its action was rarely or never logged in such a situation"


def caveats(
    points: DecisionPoints,
    judged: Dataset,
    *,
    of: Dataset,
    trained_on: bool,
    unmasked: bool,
    limited: bool,
    corrected: bool,
    baseline: float,
) -> list[str]:
    """What a reader must know to trust the figures. ``judged`` is a sample ``of`` the log."""
    store, truncated = points.store, of.num_episodes - of.logged.terminated.sum()
    cut = f"{truncated:,} of {of.num_episodes:,} episodes were truncated" if truncated else "Long episodes were sampled"
    notes = {
        "The policy was trained on these episodes, which flatters it, so the interval reaches further down. "
        "Fresh or held-out episodes are better evidence.": trained_on,
        "The log has no action_probs, so the estimates use a fitted logging policy.": store.action_probs is None,
        "The policy was trained with action masks and this log has none, so every action counts as allowed.": unmasked,
        f"{cut}, so the logged return is not "
        "comparable with the policy's value. The gain is measured from the log's value with those episodes "
        f"continued, {baseline:.4g}.": len(points.cut) > 0,
        "The return does not settle without a time limit, or the log cannot show that it does, so values are "
        f"truncated at {store.lengths.max():,} steps, the length of the longest episode.": limited,
        f"Episodes terminate at {store.lengths.max():,} steps and none is longer, so that is taken as the task's "
        "deadline.": points.timed and not limited,
        "The estimators disagree: importance weights show a bias in the fitted values. The value is corrected "
        "for it, and the interval is wider.": corrected,
        f"The estimates use a random sample of {len(judged):,} of the {len(of):,} steps.": len(judged) < len(of),
        "The estimates assume that the log records everything that the logger acted on (no hidden confounding).": True,
    }
    return [note for note, applies in notes.items() if applies]
