"""The whole evaluation, from a judge and a candidate to a verdict."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.data.dataset import Dataset, aligned
from offrl.errors import DatasetError
from offrl.intervals import ROUNDING, Uncertain, effective_size
from offrl.ope.basis import Tabular
from offrl.ope.candidates import Candidate, Choices, trained
from offrl.ope.corrections import Corrected, corrected
from offrl.ope.estimator import QUICK, Estimator, Weights
from offrl.ope.importance import importance_sampling
from offrl.ope.notes import caveats
from offrl.ope.result import Estimate
from offrl.ope.rows import LogRows, possible
from offrl.ope.tails import Chain, distribution
from offrl.ope.verdict import FEWEST_EPISODES, decide, lacks_support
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

    chosen = replace(result.value, below=result.value.below + candidate.selection_bias)
    value, (low, high) = _bounded(chosen, possible(log), support)
    reach, gain = min(baseline.margin, high - low), value - baseline
    gain_interval = _within(gain.interval(), low - baseline.mean - reach, high - baseline.mean + reach)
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
        interval=_within(value.interval(), low, high),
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


def estimate(
    policy: Policy,
    data: Dataset,
    *,
    episodes: ArrayLike | None = None,
    trained_on: bool = False,
    seed: int = 0,
    distribution: bool = True,
) -> Estimate:
    """``assess`` for one trained policy.

    Args:
        episodes: The episodes of ``data.store`` to judge on, such as the held-out ones. By default, all.
        trained_on: Whether the policy was trained on the judged episodes.
        distribution: Whether to estimate the return's distribution too.
    """
    estimator = Estimator(_judged(policy, data, episodes), gamma=policy.gamma, window=policy.window, seed=seed)
    return assess(estimator, trained(policy, trained_on=trained_on), tails=distribution)


def difference(a: Estimate, b: Estimate) -> tuple[float, float]:
    """A 95% interval of ``a.value - b.value``, paired by episode. Both must come from the same episodes."""
    if a.episodes != b.episodes or a.logged_value != b.logged_value:
        # Unlike windows get unlike samples of a large log, and unlike gammas unlike returns. Neither pairs.
        return a.interval[0] - b.interval[1], a.interval[1] - b.interval[0]
    return _within((a.evidence - b.evidence).interval(), a.interval[0] - b.interval[1], a.interval[1] - b.interval[0])


def quick_estimator(policy: Policy, data: Dataset, episodes: ArrayLike | None = None) -> Estimator:
    """A judge of a fixed sample of the episodes, for ``quick_value``."""
    return Estimator(_judged(policy, data, episodes), gamma=policy.gamma, window=policy.window, size=QUICK)


def quick_value(estimator: Estimator, policy: Policy) -> float:
    """The solve's value alone: cheap and steady enough to rank checkpoints."""
    estimator, _, weights = _weighed(estimator, trained(policy), simulating=False)
    return float(np.clip(weights.mean(estimator.rewards), *possible(estimator.log)))


def _judged(policy: Policy, data: Dataset, episodes: ArrayLike | None) -> Dataset:
    if episodes is not None and not np.size(episodes):
        raise DatasetError("There are no episodes to judge on. Give a log with --dataset, or train with --holdout.")
    return aligned(data if episodes is None else data.select(episodes), policy.schema)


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


def _bounded(
    value: Uncertain, limits: tuple[float, float], support: dict[str, Any]
) -> tuple[Uncertain, tuple[float, float]]:
    """The value within what the logged rewards allow, and the limits of its interval."""
    low, high = limits
    width = max(high - low, abs(low), abs(high)) or 1
    # What the log lacks may pay what nothing in it did.
    unsupported = lacks_support(support) or len(value.terms) < FEWEST_EPISODES
    slack = width * (1 if unsupported else min(support["unsupported_steps"], 1) + ROUNDING)
    return replace(value, terms=value.terms + np.clip(value.mean, low, high) - value.mean), (low - slack, high + slack)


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


def _within(interval: tuple[float, float], low: float, high: float) -> tuple[float, float]:
    return float(np.clip(interval[0], low, high)), float(np.clip(interval[1], low, high))
