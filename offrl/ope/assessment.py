"""The whole evaluation, from an estimator and a candidate to a verdict."""

from dataclasses import replace
from typing import Any

import numpy as np

from offrl.data.dataset import Dataset
from offrl.intervals import ROUNDING, effective_size, within
from offrl.ope.basis import Tabular
from offrl.ope.candidates import Candidate, Choices, trained
from offrl.ope.corrections import Corrected, corrected
from offrl.ope.estimator import QUICK, Estimator, Weights
from offrl.ope.importance import importance_sampling
from offrl.ope.result import Estimate
from offrl.ope.rows import LogRows, possible
from offrl.ope.tails import Chain, distribution
from offrl.ope.verdict import FEWEST_EPISODES, decide, limits
from offrl.policy.policy import Policy
from offrl.runtime.hardware import threads


@threads(1)  # More are slower on networks this small, and would make the result depend on their number.
def assess(estimator: Estimator, candidate: Candidate, *, tails: bool = True) -> Estimate:
    """Estimate the candidate's value, and say whether it beats the policy that made the log."""
    estimator, choices, weights = _weighed(estimator, candidate, simulating=True)
    log, rewards, episodes = estimator.log, estimator.rewards, len(estimator.log.starts)
    result, baseline = corrected(estimator, choices, weights), estimator.baseline(rewards)
    sampled = importance_sampling(log, weights.ratios.plain, rewards, result.values)
    support = {"effective_sample_size": sampled.effective_sample_size, **_support(estimator, choices, weights, result)}

    bounds = limits(log, rewards, support, few=episodes < FEWEST_EPISODES, slack=ROUNDING)
    value = replace(result.value, below=result.value.below + candidate.selection_bias).clipped(*possible(log, rewards))
    gain, gain_interval = value - baseline, value.gain_interval(baseline, bounds)
    explored = float(1 - estimator.propensities.max(1).mean())
    decision = decide(gain, gain_interval, support, explored=explored, trained_on=candidate.trained_on)
    spread = worst = None
    if tails:
        behavior = estimator.on_policy or weights
        chains = (
            Chain.of(weights.solution, weights.visits, rewards, result.values),
            Chain.of(behavior.solution, behavior.visits, rewards, behavior.values(rewards)),
        )
        simulated = (result.simulation.returns, result.credit) if result.simulation else None
        spread, worst = distribution(*chains, value, simulated, np.random.default_rng(estimator.seed))
    steady = sampled.effective_sample_size >= min(FEWEST_EPISODES, episodes / 2)
    return Estimate(
        **decision._asdict(),
        value=value.mean,
        interval=within(value.interval(), *bounds),
        logged_value=float(estimator.data.returns(estimator.gamma).mean()),
        baseline=baseline.mean,
        gain=gain.mean,
        gain_interval=gain_interval,
        gamma=float(estimator.gamma),
        horizon=int(log.store.lengths.max()) if log.timed else None,
        episodes=episodes,
        tails=worst,
        estimators={
            "fitted_q": result.fitted,
            "simulated": result.simulation and float(result.simulation.returns.mean()),
            "weighted_importance_sampling": sampled.weighted if steady else None,
            "per_decision_importance_sampling": sampled.per_decision if steady else None,
            "doubly_robust": sampled.doubly_robust if steady else None,
        },
        support=support,
        distribution=spread,
        diagnostics=_diagnostics(log, choices),
        notes=caveats(estimator, candidate, doubted=result.doubted, baseline=baseline.mean),
        evidence=value,
    )


def difference(a: Estimate, b: Estimate) -> tuple[float, float]:
    """A 95% interval of ``a.value - b.value``, paired by episode. Both must come from the same episodes."""
    if a.episodes != b.episodes or a.logged_value != b.logged_value:
        # Unlike windows get unlike samples of a large log, and unlike gammas unlike returns. Neither pairs.
        return a.interval[0] - b.interval[1], a.interval[1] - b.interval[0]
    return within((a.evidence - b.evidence).interval(), a.interval[0] - b.interval[1], a.interval[1] - b.interval[0])


def quick_estimator(policy: Policy, data: Dataset) -> Estimator:
    """Of a fixed sample of the episodes, for ``quick_value``."""
    return Estimator(data, gamma=policy.gamma, window=policy.window, size=QUICK)


def quick_value(estimator: Estimator, policy: Policy) -> float:
    """The solve's value alone: cheap and steady enough to rank checkpoints."""
    estimator, _, weights = _weighed(estimator, trained(policy), simulating=False)
    return float(np.clip(weights.mean(estimator.rewards), *possible(estimator.log, estimator.rewards)))


def _weighed(estimator: Estimator, candidate: Candidate, *, simulating: bool) -> tuple[Estimator, Choices, Weights]:
    """Without a limit or, if the return does not settle, up to the length of the longest episode."""
    choices = candidate.choose(estimator.log)
    weights = estimator.weigh(choices.chances, correcting=simulating and estimator.simulable)
    return (
        (estimator, choices, weights) if weights else _weighed(estimator.with_horizon, candidate, simulating=simulating)
    )


def _support(estimator: Estimator, choices: Choices, weights: Weights, result: Corrected) -> dict[str, Any]:
    log, visits, actions = estimator.log, np.abs(weights.visits), estimator.data.schema.actions
    never = (visits @ choices.chances) * (np.bincount(log.store.actions, minlength=actions.count) == 0)
    tabular = isinstance(estimator.basis, Tabular)
    return {
        "effective_episodes": effective_size(log.per_episode(np.abs(weights.steps))),
        "unsupported_share": float(visits @ weights.ratios.unsupported / visits.sum()),
        "unsupported_steps": float(visits @ weights.ratios.unsupported),
        "drift_share": result.simulation and result.simulation.drift,
        "extrapolated_share": weights.extrapolation,
        "never_logged_actions": (np.flatnonzero(never > ROUNDING) + actions.base).tolist(),
        "never_logged_steps": float(never.sum()),
        "logging_policy": "logged" if estimator.believed else "fitted",
        "method": "table" if tabular else "features",
        "basis_size": estimator.basis.size,
        "high_dimensional": estimator.high_dimensional,
    }


def _diagnostics(log: LogRows, choices: Choices) -> dict[str, float | None]:
    """The policy's view of itself, which is no evidence of its value. The loss is the mean squared error."""
    loss = start = None
    if choices.forecasts is not None:
        own, logged = choices.forecasts
        targets = log.store.rewards + log.discounts * own[log.following]
        loss = float(np.square(targets - logged[: len(targets)]).mean())
        start = float(own[log.starts].mean())
    served = choices.chances if choices.served is None else choices.served
    agreement = float(served[np.arange(log.acted), log.store.actions].mean(dtype=np.float64))
    return {"bellman_loss": loss, "agreement": agreement, "start_value": start}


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
        "The estimates assume that the log records all that its decisions were based on (no hidden confounding).": True,
    }
    return [note for note, applies in notes.items() if applies]
