"""What a reader must know to trust the figures."""

from offrl.ope.candidates import Candidate
from offrl.ope.estimator import Estimator


def caveats(estimator: Estimator, candidate: Candidate, *, doubted: bool, baseline: float) -> list[str]:
    log, data, store = estimator.log, estimator.data, estimator.log.store
    truncated, longest = data.num_episodes - data.logged.terminated.sum(), store.lengths.max()
    cut = (
        f"{truncated:,} of {data.num_episodes:,} episodes were truncated" if truncated else "Long episodes were sampled"
    )
    notes = {
        "The policy was trained on these episodes, which flatters it, so it cannot be called better on them.": (
            candidate.trained_on
        ),
        "The log has no action_probs, so the estimates use a fitted logging policy.": store.action_probs is None,
        "The log's action_probs are too high for how varied its actions are, so the estimates use a fitted logging "
        "policy.": store.action_probs is not None and not estimator.believed,
        "The policy was trained with action masks and this log has none, so every action counts as allowed.": (
            candidate.uses_masks and store.action_masks is None
        ),
        f"{cut}, so the logged return is not comparable with the policy's value. The gain is measured from the "
        f"log's value with those episodes continued, {baseline:.4g}.": len(log.cut) > 0,
        "The return does not settle without a time limit, or the log cannot show that it does, so values are "
        f"truncated at {longest:,} steps, the length of the longest episode.": estimator.limited,
        f"Episodes terminate at {longest:,} steps and none is longer, so that is taken as the task's deadline.": (
            log.timed and not estimator.limited
        ),
        "The estimators disagree, so the interval is widened to take in the other's answer.": doubted,
        "No simulator can be learnt from images or so many features, so nothing has checked whether the policy "
        "slowly drifts out of the log. The interval is wider where the fitted values foresee little.": (
            estimator.high_dimensional
        ),
        f"The estimates use a random sample of {len(estimator.sample):,} of the {len(data):,} steps.": (
            len(estimator.sample) < len(data)
        ),
        "The estimates assume that the log records everything that the logger acted on (no hidden confounding).": True,
    }
    return [note for note, applies in notes.items() if applies]
