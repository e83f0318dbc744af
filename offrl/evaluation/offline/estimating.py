"""The whole evaluation, from a judge and a candidate to a verdict."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.data.dataset import Dataset, aligned
from offrl.errors import DatasetError
from offrl.evaluation.offline.basis import Table
from offrl.evaluation.offline.candidates import Candidate, Choices, trained
from offrl.evaluation.offline.hearing import Hearing, hear
from offrl.evaluation.offline.intervals import ROUNDING, Uncertain, effective_size, possible
from offrl.evaluation.offline.judge import QUICK, Judge, Weights
from offrl.evaluation.offline.notes import caveats
from offrl.evaluation.offline.points import Points
from offrl.evaluation.offline.result import Estimate
from offrl.evaluation.offline.tails import Chain, distribution
from offrl.evaluation.offline.verdict import FEWEST_EPISODES, decide, lacks_support
from offrl.evaluation.offline.weighting import importance_sampling
from offrl.policy.policy import Policy
from offrl.training.hardware import threads


@threads(1)  # More are slower on networks this small, and would make the result depend on their number.
def assess(judge: Judge, candidate: Candidate, *, tails: bool = True) -> Estimate:
    """Estimate the candidate's value, and say whether it beats the policy that made the log."""
    judge, choices, weights = _weighed(judge, candidate, simulating=True)
    points, rewards, episodes = judge.points, judge.rewards, len(judge.points.starts)
    heard, baseline = hear(judge, choices, weights), judge.baseline(rewards)
    sampled = importance_sampling(points, weights.ratios.plain, rewards, heard.values)
    support = {"effective_sample_size": sampled.effective_sample_size, **_support(judge, choices, weights, heard)}

    chosen = replace(heard.value, below=heard.value.below + candidate.flattery)
    value, (low, high) = _bounded(chosen, possible(points), support)
    reach, gain = min(baseline.margin, high - low), value - baseline
    gain_interval = _within(gain.interval(), low - baseline.mean - reach, high - baseline.mean + reach)
    explored = float(1 - judge.logger.max(1).mean())
    decision = decide(gain, gain_interval, support, explored=explored, trained_on=candidate.trained_on)
    spread = worst = None
    if tails:
        logger = judge.on_policy or weights
        chains = (
            Chain.of(weights.solution, weights.visits, rewards, heard.values),
            Chain.of(logger.solution, logger.visits, rewards, logger.values(rewards)),
        )
        simulated = (heard.testimony.returns, heard.credit) if heard.testimony else None
        spread, worst = distribution(*chains, value, simulated, np.random.default_rng(judge.seed))
    steady = sampled.effective_sample_size >= min(FEWEST_EPISODES, episodes / 2)
    return Estimate(
        **decision._asdict(),
        value=value.mean,
        interval=_within(value.interval(), low, high),
        logged_value=float(judge.data.returns(judge.gamma).mean()),
        baseline=baseline.mean,
        gain=gain.mean,
        gain_interval=gain_interval,
        gamma=float(judge.gamma),
        horizon=int(points.store.lengths.max()) if points.timed else None,
        episodes=episodes,
        tails=worst,
        estimators={
            "fitted_q": heard.fitted,
            "simulated": heard.testimony and float(heard.testimony.returns.mean()),
            "weighted_importance_sampling": sampled.weighted if steady else None,
            "per_decision_importance_sampling": sampled.per_decision if steady else None,
            "doubly_robust": sampled.doubly_robust if steady else None,
        },
        support=support,
        distribution=spread,
        diagnostics=_diagnostics(points, choices),
        notes=caveats(judge, candidate, doubted=heard.doubted, baseline=baseline.mean),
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
    judge = Judge(_judged(policy, data, episodes), gamma=policy.gamma, window=policy.window, seed=seed)
    return assess(judge, trained(policy, trained_on=trained_on), tails=distribution)


def difference(a: Estimate, b: Estimate) -> tuple[float, float]:
    """A 95% interval of ``a.value - b.value``, paired by episode. Both must come from the same episodes."""
    if a.episodes != b.episodes or a.logged_value != b.logged_value:
        # Unlike windows get unlike samples of a large log, and unlike gammas unlike returns. Neither pairs.
        return a.interval[0] - b.interval[1], a.interval[1] - b.interval[0]
    return _within((a.evidence - b.evidence).interval(), a.interval[0] - b.interval[1], a.interval[1] - b.interval[0])


def quick_judge(policy: Policy, data: Dataset, episodes: ArrayLike | None = None) -> Judge:
    """A judge of a fixed sample of the episodes, for ``quick_value``."""
    return Judge(_judged(policy, data, episodes), gamma=policy.gamma, window=policy.window, size=QUICK)


def quick_value(judge: Judge, policy: Policy) -> float:
    """The solve's value alone: cheap and steady enough to rank checkpoints."""
    judge, _, weights = _weighed(judge, trained(policy), simulating=False)
    return float(np.clip(weights.mean(judge.rewards), *possible(judge.points)))


def _judged(policy: Policy, data: Dataset, episodes: ArrayLike | None) -> Dataset:
    if episodes is not None and not np.size(episodes):
        raise DatasetError("There are no episodes to judge on. Give a log with --dataset, or train with --holdout.")
    return aligned(data if episodes is None else data.select(episodes), policy.schema)


def _weighed(judge: Judge, candidate: Candidate, *, simulating: bool) -> tuple[Judge, Choices, Weights]:
    """Without a limit or, if the return does not settle, up to the length of the longest episode."""
    choices = candidate.choose(judge.points)
    weights = judge.weigh(choices.chances, correcting=simulating and judge.simulable)
    return (judge, choices, weights) if weights else _weighed(judge.with_horizon, candidate, simulating=simulating)


def _support(judge: Judge, choices: Choices, weights: Weights, heard: Hearing) -> dict[str, Any]:
    points, visits, actions = judge.points, np.abs(weights.visits), judge.data.schema.actions
    never = (visits @ choices.chances) * (np.bincount(points.store.actions, minlength=actions.count) == 0)
    tabular = isinstance(judge.basis, Table)
    return {
        "effective_episodes": effective_size(points.per_episode(np.abs(weights.steps))),
        "unsupported_share": float(visits @ weights.ratios.unsupported / visits.sum()),
        "unsupported_steps": float(visits @ weights.ratios.unsupported),
        "drift_share": heard.testimony and heard.testimony.drift,
        "extrapolated_share": weights.extrapolation,
        "never_logged_actions": (np.flatnonzero(never > ROUNDING) + actions.base).tolist(),
        "never_logged_steps": float(never.sum()),
        "logging_policy": "logged" if judge.believed else "fitted",
        "method": "table" if tabular else "features",
        "cells": judge.basis.size,
        "blind": judge.blind,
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


def _diagnostics(points: Points, choices: Choices) -> dict[str, float | None]:
    """The policy's view of itself, which is no evidence of its value. The loss is the mean squared error."""
    loss = start = None
    if choices.forecasts is not None:
        own, logged = choices.forecasts
        targets = points.store.rewards + points.discounts * own[points.following]
        loss = float(np.square(targets - logged[: len(targets)]).mean())
        start = float(own[points.starts].mean())
    served = choices.chances if choices.served is None else choices.served
    agreement = float(served[np.arange(points.acted), points.store.actions].mean(dtype=np.float64))
    return {"bellman_loss": loss, "agreement": agreement, "start_value": start}


def _within(interval: tuple[float, float], low: float, high: float) -> tuple[float, float]:
    return float(np.clip(interval[0], low, high)), float(np.clip(interval[1], low, high))
