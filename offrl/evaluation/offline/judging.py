"""The whole evaluation, from a policy and a log to a verdict."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from offrl.data.dataset import Dataset, aligned
from offrl.errors import DatasetError
from offrl.evaluation.offline.cells import Cells, partition
from offrl.evaluation.offline.decisions import DecisionPoints, Floats, observe
from offrl.evaluation.offline.distribution import draw_returns, summarise, tilt
from offrl.evaluation.offline.endings import cut_evenly, has_deadline, with_deadline
from offrl.evaluation.offline.fitted import Fit, fit
from offrl.evaluation.offline.intervals import ROUNDING, Uncertain, possible, uncertainty
from offrl.evaluation.offline.logger import fitting_ratios, importance_ratios
from offrl.evaluation.offline.preparing import sample
from offrl.evaluation.offline.result import Estimate
from offrl.evaluation.offline.verdict import FEWEST_EPISODES, caveats, decide, lacks_support
from offrl.evaluation.offline.weighting import effective_size, importance_sampling, reconcile
from offrl.policy.policy import Policy

# The most steps that are judged, and the most observed numbers in them.
FULL, QUICK = (300_000, 2**31), (20_000, 2**26)
# Where truncation loses less than this share of the discount, the policy's values continue the log's episodes.
SLIGHT_TAILS = 0.01


class Study(NamedTuple):
    points: DecisionPoints
    cells: Cells
    ratios: Floats  # The importance ratios,
    blended: Floats  # and those that the fit used.
    policy: Fit
    log: Fit | None  # Needed only to continue episodes that were cut off.
    limited: bool  # Whether a horizon had to be imposed.


def estimate(
    policy: Policy,
    data: Dataset,
    *,
    episodes: ArrayLike | None = None,
    trained_on: bool = False,
    seed: int = 0,
    distribution: bool = True,
) -> Estimate:
    """Estimate the policy's value from a log, and say whether it beats the policy that made the log.

    Args:
        episodes: The episodes of ``data.store`` to judge on, such as the held-out ones. By default, all.
        trained_on: Whether the policy was trained on the judged episodes.
        distribution: Whether to estimate the return's distribution too.
    """
    data = _judged(policy, data, episodes)
    rng = np.random.default_rng(seed)
    some = sample(data, policy, steps=FULL[0], values=FULL[1], seed=seed)
    points, cells, ratios, blended, fitted, log, limited = _study(policy, some, rng)

    evidence = uncertainty(points, cells, fitted, actions=policy.num_actions, trained_on=trained_on)
    evidence, corrected = reconcile(points, fitting_ratios(points, cells, ratios, cap=1e12), fitted, evidence)
    returns = points.returns((log or fitted).values)
    baseline = Uncertain(returns if log is None else log.influence)
    sampled = importance_sampling(points, ratios, fitted)
    support = {"effective_sample_size": sampled.effective_sample_size, **_support(policy, points, cells, fitted)}

    value, evidence, (low, high) = _bounded(evidence, possible(points), support)
    reach = min(baseline.margin, high - low)
    gain = _within((evidence - baseline).interval(), low - baseline.mean - reach, high - baseline.mean + reach)
    verdict, reason = decide(gain, len(returns), support)
    spread = None
    if distribution:
        draws = draw_returns(points, cells, blended, fitted.values, rng)
        spread = summarise(draws, tilt(draws, value), returns)
    return Estimate(
        verdict=verdict,
        reason=reason,
        value=value,
        interval=_within(evidence.interval(), low, high),
        logged_value=float(data.returns(policy.gamma).mean()),
        baseline=baseline.mean,
        gain=value - baseline.mean,
        gain_interval=gain,
        gamma=float(policy.gamma),
        horizon=int(points.store.lengths.max()) if points.timed else None,
        episodes=len(returns),
        estimators={
            "fitted_q": fitted.value,
            "weighted_importance_sampling": sampled.weighted,
            "per_decision_importance_sampling": sampled.per_decision,
            "doubly_robust": sampled.doubly_robust,
        },
        support=support,
        distribution=spread,
        diagnostics=_diagnostics(points),
        notes=caveats(
            points,
            some,
            of=data,
            trained_on=trained_on,
            unmasked=policy.uses_masks and points.store.action_masks is None,
            limited=limited,
            corrected=corrected,
            baseline=baseline.mean,
        ),
        evidence=evidence,
    )


def difference(a: Estimate, b: Estimate) -> tuple[float, float]:
    """A 95% interval of ``a.value - b.value``, paired by episode. Both must come from the same episodes."""
    if a.episodes != b.episodes or a.logged_value != b.logged_value:
        # Unlike windows get unlike samples of a large log, and unlike gammas unlike returns. Neither pairs.
        return a.interval[0] - b.interval[1], a.interval[1] - b.interval[0]
    return _within((a.evidence - b.evidence).interval(), a.interval[0] - b.interval[1], a.interval[1] - b.interval[0])


def quick_value(policy: Policy, data: Dataset, episodes: ArrayLike | None = None) -> float:
    """The fitted value alone, on a fixed sample of the episodes: cheap and steady enough to rank checkpoints."""
    some = sample(_judged(policy, data, episodes), policy, steps=QUICK[0], values=QUICK[1], seed=0)
    study = _study(policy, some, np.random.default_rng(0))
    return float(np.clip(study.policy.value, *possible(study.points)))


def _judged(policy: Policy, data: Dataset, episodes: ArrayLike | None) -> Dataset:
    if episodes is not None and not np.size(episodes):
        raise DatasetError("There are no episodes to judge on. Give a log with --dataset, or train with --holdout.")
    return aligned(data if episodes is None else data.select(episodes), policy.schema)


def _study(policy: Policy, data: Dataset, rng: np.random.Generator) -> Study:
    """Fit the return without a limit or, if that does not settle, up to the length of the longest episode."""
    for limited in (False, True):
        timed = limited or has_deadline(data)
        store = cut_evenly(with_deadline(data) if timed else data).store
        points = observe(policy, store, timed=timed)
        if not limited and _leaves_the_table(points):
            continue
        cells = partition(points, rng)
        ratios = importance_ratios(points, cells)
        blended = fitting_ratios(points, cells, ratios)
        fitted = fit(points, cells, blended)
        if limited and not fitted:  # Too few steps show the deadline. The log stands in throughout, unsupported.
            blended = np.ones(len(ratios))
            fitted = fit(points, cells, blended)
        tails = (points.gamma ** store.lengths[points.cut].astype(np.float64)).sum() > SLIGHT_TAILS * len(store.lengths)
        log = fit(points, cells, np.ones(len(ratios))) if fitted and tails else None
        if fitted and (log or not tails):
            return Study(points, cells, ratios, blended, fitted, log, limited)
    raise DatasetError("The policy's return does not settle on this log. Train with a --gamma below 1.")


def _leaves_the_table(points: DecisionPoints) -> bool:
    """Whether most episodes are cut off where nobody ever acted, as when the observation holds a clock."""
    if points.labels is None:
        return False
    acted = len(points.following)
    return bool(
        2 * np.isin(points.labels[acted:], points.labels[:acted], invert=True).sum() > len(points.store.lengths)
    )


def _support(policy: Policy, points: DecisionPoints, cells: Cells, fitted: Fit) -> dict[str, Any]:
    visits, chosen = np.abs(fitted.weights), points.chosen[: len(fitted.weights)]
    never = ~np.isin(chosen, points.store.actions) & (visits > 0)
    return {
        "effective_episodes": effective_size(points.per_episode(visits)),
        "unsupported_share": float(visits[~points.matched].sum() / visits.sum()),
        "unsupported_steps": float(visits[~points.matched].sum()),
        "never_logged_actions": (np.unique(chosen[never]) + policy.action_base).tolist(),
        "never_logged_steps": float(visits[never].sum()),
        "logging_policy": "fitted" if points.store.action_probs is None else "logged",
        "method": fitted.method,
        "cells": cells.count,
    }


def _bounded(
    evidence: Uncertain, limits: tuple[float, float], support: dict[str, Any]
) -> tuple[float, Uncertain, tuple[float, float]]:
    """The value within what the logged rewards allow, its evidence, and the limits of its interval."""
    low, high = limits
    value, span = float(np.clip(evidence.mean, low, high)), max(high - low, abs(low), abs(high)) or 1
    # What the log lacks may pay what nothing in it did.
    slack = span * (1 if lacks_support(support) or len(evidence.terms) < FEWEST_EPISODES else ROUNDING)
    unknown = span * min(support["never_logged_steps"], 1)
    terms, below, above = evidence.terms + value - evidence.mean, evidence.below + unknown, evidence.above + unknown
    return value, Uncertain(terms, evidence.variance, below, above), (low - slack, high + slack)


def _diagnostics(points: DecisionPoints) -> dict[str, float | None]:
    """The policy's view of itself, which is no evidence of its value. The loss is the mean squared error."""
    loss = start = None
    if points.forecasts is not None:
        own, logged = points.forecasts
        targets = points.store.rewards + points.discounts * own[points.following]
        loss = float(np.square(targets - logged[: len(targets)]).mean())
        start = float(own[points.store.offsets[:-1]].mean())
    return {"bellman_loss": loss, "agreement": float(points.matched.mean()), "start_value": start}


def _within(interval: tuple[float, float], low: float, high: float) -> tuple[float, float]:
    return float(np.clip(interval[0], low, high)), float(np.clip(interval[1], low, high))
