"""The verdict, and the sentences that go with it."""

from typing import Any

from offrl.evaluation.offline.result import Verdict
from offrl.evaluation.offline.situations import Situations

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.15


def decide(gain: tuple[float, float], episodes: int, support: dict[str, Any]) -> tuple[Verdict, str]:
    """Thin support withholds the verdict, whatever the interval says."""
    unsupported, never = support["unsupported_share"], support["never_logged_actions"]
    if never and unsupported > MOST_UNSUPPORTED:
        return "inconclusive", (
            f"The policy takes actions that were never logged ({', '.join(map(str, never[:8]))}"
            f"{', ...' * (len(never) > 8)}), so the log has no support for {unsupported:.0%} of its steps."
        )
    if episodes < FEWEST_EPISODES:
        return "inconclusive", f"Too few episodes to judge by: {episodes}, where a verdict needs {FEWEST_EPISODES}."
    if unsupported > MOST_UNSUPPORTED:
        return "inconclusive", (
            f"The log has too little support: at {unsupported:.0%} of the policy's steps, its action was rarely "
            "or never logged in such a situation."
        )
    if support["effective_episodes"] < FEWEST_EPISODES:
        return "inconclusive", (
            "The log has too little support: the estimate rests on an effective sample of "
            f"{support['effective_episodes']:.1f} of its {episodes:,} episodes."
        )
    span = f"The 95% interval of the gain, {gain[0]:.3g} to {gain[1]:.3g},"
    if gain[0] > 0:
        return "better", f"{span} lies above zero, and the log supports the policy's actions."
    if gain[1] < 0:
        return "worse", f"{span} lies below zero, and the log supports the policy's actions."
    return "inconclusive", f"{span} includes zero, so these episodes cannot tell the policy from the log."


def caveats(
    seen: Situations, *, of: int, trained_on: bool, unmasked: bool, limited: bool, corrected: bool, baseline: float
) -> list[str]:
    """What a reader must know to trust the figures. ``of`` is the number of steps that were offered."""
    store = seen.store
    notes = {
        "The policy was trained on these episodes, which flatters it, so the interval reaches further down. "
        "Fresh or held-out episodes are better evidence.": trained_on,
        "The log has no action_probs, so the estimates use a fitted logging policy.": store.action_probs is None,
        "The policy was trained with action masks and this log has none, so every action counts as allowed.": unmasked,
        f"{len(seen.cut):,} of {len(store.lengths):,} episodes were truncated, so the logged return is not "
        "comparable with the policy's value. The gain is measured from the log's value with those episodes "
        f"continued, {baseline:.4g}.": len(seen.cut) > 0,
        "The log cannot show where the return would end if no episode were truncated, so values are sums over "
        f"{store.lengths.max():,} steps, its longest episode.": limited,
        "The estimators disagree: importance weights show a bias in the fitted values. The value is corrected "
        "for it, and the interval is wider.": corrected,
        f"The estimates use a random sample of {len(store.actions):,} of the {of:,} steps.": len(store.actions) < of,
        "The estimates assume that the log records everything that the logger acted on (no hidden confounding).": True,
    }
    return [note for note, applies in notes.items() if applies]
