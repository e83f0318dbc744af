"""The whole evaluation, from an estimator and a candidate to a verdict."""

import math
from typing import NamedTuple

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.discounting import period_of
from offrl.data.store import Floats
from offrl.intervals import Interval, Uncertain, objective_of, within
from offrl.ope import sensitivity, trial
from offrl.ope.candidates import Candidate, Choices, trained
from offrl.ope.constants import FEWEST, SAMPLE, WIDEST
from offrl.ope.estimator import Estimator
from offrl.ope.importance import importance_sampling
from offrl.ope.ranges import ranges_held
from offrl.ope.result import Estimate
from offrl.ope.rows import LogRows, possible
from offrl.ope.solver import Fitted
from offrl.ope.tails import Chain, distribution
from offrl.ope.verdict import decide, limits, recommend
from offrl.ope.weighing import Weighed
from offrl.ope.weights import Valued
from offrl.policy.policy import Policy
from offrl.printing import in_words
from offrl.runtime.hardware import threads

QUICK = (SAMPLE, SAMPLE * WIDEST * 4)


class Judged(NamedTuple):
    """The mean, or a risk."""

    value: Uncertain
    interval: Interval
    baseline: Uncertain
    gain_interval: Interval
    fitted: Fitted
    logged: Floats  # [E], each logged episode's part in the baseline.


@threads(1)  # More are slower on networks this small, and would make the result depend on their number.
def assess(estimator: Estimator, candidate: Candidate, *, tails: bool = True) -> Estimate:
    """Estimate the candidate's value, and say whether it beats the policy that made the log."""
    weighed = Weighed.of(estimator, candidate)
    estimator, weights, support = weighed.estimator, weighed.weights, weighed.support
    log, rewards, behavior = estimator.log, estimator.rewards, estimator.on_policy or weights
    found, baseline = weights.evaluate(rewards), estimator.baseline(rewards)
    risk, bounds, drift = candidate.risk, limits(weighed, rewards), estimator.drift(rewards)
    value = (weighed.as_served(found.value) if risk.kind == "mean" else found.value).clipped(*possible(log, rewards))
    interval = within(value.widened(value.below + drift, value.above + drift).interval(), *bounds)
    mean = Judged(value, interval, baseline, value.gain_interval(baseline, bounds), found.fitted, log.returns(rewards))
    judged = mean if risk.kind == "mean" else _by_risk(weighed, drift)
    gain = judged.value - judged.baseline
    decision, hidden = (
        decide(gain, judged.gain_interval, weighed),
        sensitivity.measure(weighed, judged.fitted, gain.mean),
    )

    spread = worst = simulated = held = None
    if tails and estimator.earned:  # A walk forgets what it has earned.
        spread, worst = weighed.returns.summary()
    elif tails:
        chains, rng = (
            (Chain.of(weights, rewards, found.fitted.values), Chain.of(behavior, rewards)),
            np.random.default_rng(estimator.seed),
        )
        spread, worst, simulated = distribution(*chains, value, baseline.mean, rng)
        held = ranges_held(weighed, chains[0], rng)
    sampled = importance_sampling(log, weights.ratios.plain, rewards, found.fitted.values)
    steady = sampled.effective_sample_size >= min(FEWEST, log.counted / 2)
    return Estimate(
        **decision._asdict(),
        **hidden._asdict(),
        evidence="randomised" if estimator.randomised else "observational",
        recommendation=recommend(decision.verdict, randomised=estimator.randomised),
        trial_episodes=trial.episodes_needed(log, gain.mean, judged.logged, weights.spread(judged.fitted)),
        value=value.mean,
        interval=interval,
        logged_value=estimator.logged_value,
        baseline=baseline.mean,
        baseline_since=None if estimator.since is None else estimator.data.context.label(estimator.since),
        gain=gain.mean,
        gain_interval=judged.gain_interval,
        objective=str(risk),
        risk_weight=None if risk.kind == "mean" else risk.weight,
        objective_value=judged.value.mean,
        objective_interval=judged.interval,
        objective_baseline=judged.baseline.mean,
        mean_gain=value.mean - baseline.mean,
        mean_gain_interval=mean.gain_interval,
        ranges=held,
        gamma=float(estimator.gamma),
        per=period_of(log.store, dated=estimator.data.context.dated),
        horizon=int(log.store.lengths.max()) if log.timed else None,
        episodes=log.counted,
        tails=worst,
        estimators={
            "fitted_q": weights.mean(found.fitted),
            "simulated": simulated,
            "weighted_importance_sampling": sampled.weighted if steady else None,
            "per_decision_importance_sampling": sampled.per_decision if steady else None,
            "doubly_robust": sampled.doubly_robust if steady else None,
        },
        support={"effective_sample_size": sampled.effective_sample_size, **support},
        distribution=spread,
        diagnostics=_diagnostics(log, weighed.choices),
        notes=caveats(weighed, found, baseline.mean),
        uncertain=judged.value,
        weighed=weighed,
    )


def _by_risk(weighed: Weighed, drift: float) -> Judged:
    risk, log, weights = weighed.candidate.risk, weighed.estimator.log, weighed.weights
    value, baseline = weighed.as_served(weighed.objective()), weighed.usual_objective()
    bounds = weighed.risk_limits
    drift /= weighed.candidate.spread if risk.kind == "target" else 1
    return Judged(
        value,
        within(value.widened(value.below + drift, value.above + drift).interval(), *bounds),
        baseline,
        value.gain_interval(baseline, bounds),
        weights.solution.fit(risk.judged_weight * weighed.returns.moves(risk).column),
        objective_of(log.returns(weighed.estimator.rewards), risk, weighed.candidate.spread).terms,
    )


def difference(a: Estimate, b: Estimate) -> tuple[float, float]:
    """A 95% interval of ``a``'s objective less ``b``'s, paired by episode. Both must come from the same episodes."""
    widest = a.objective_interval[0] - b.objective_interval[1], a.objective_interval[1] - b.objective_interval[0]
    if len(a.uncertain.terms) != len(b.uncertain.terms) or a.logged_value != b.logged_value:
        return widest  # Unlike windows get unlike samples of a large log, and unlike gammas unlike returns.
    return within((a.uncertain - b.uncertain).interval(), *widest)


def quick_estimator(policy: Policy, data: Dataset) -> Estimator:
    """Of a fixed sample of the episodes, for ``quick_value``."""
    return Estimator(
        data, gamma=policy.gamma, window=policy.window, size=QUICK, earned=trained(policy).needs_earned(data.store)
    )


def quick_value(estimator: Estimator, policy: Policy) -> float:
    """The solve's value alone: cheap and steady enough to rank checkpoints."""
    weighed = Weighed.of(estimator, trained(policy))
    if policy.risk.kind != "mean":
        return weighed.objective().mean
    log, rewards = weighed.estimator.log, weighed.estimator.rewards
    return float(np.clip(weighed.weights.mean(weighed.weights.solution.fit(rewards)), *possible(log, rewards)))


def _diagnostics(log: LogRows, choices: Choices) -> dict[str, float | None]:
    """The policy's view of itself, which is no evidence of its value. The loss is the mean squared error."""
    loss = start = None
    if choices.forecasts is not None:
        own, logged = choices.forecasts
        targets = log.store.rewards + log.discounts * own[log.following]
        loss = float(np.square(targets - logged[: len(targets)]).mean())
        start = float(log.shares @ own[log.starts])
    served = choices.chances if choices.served is None else choices.served
    agreement = float(np.average(served[np.arange(log.acted), log.store.actions], weights=log.counts))
    return {"bellman_loss": loss, "agreement": agreement, "start_value": start}


def caveats(weighed: Weighed, found: Valued, baseline: float) -> list[str]:
    estimator, candidate = weighed.estimator, weighed.candidate
    log, data, store, context = estimator.log, estimator.data, estimator.log.store, estimator.data.context
    truncated, longest = data.num_episodes - data.logged.terminated.sum(), store.lengths.max()
    cut = (
        f"{truncated:,} of {data.num_episodes:,} episodes were truncated" if truncated else "Long episodes were sampled"
    )
    since = estimator.since is not None and context.label(estimator.since)
    changed = "The log's actions last changed on" if estimator.since == estimator.state.change else "You gave --since"
    parts = estimator.state.parts
    later = weighed.weights.beyond_the_log() if len(log.cut) else 0
    risk, returns = candidate.risk, log.returns(estimator.rewards)
    notes = {
        f"The target lies outside the logged returns, which run from {returns.min():.4g} to {returns.max():.4g} after "
        "discounting.": risk.kind == "target" and not returns.min() < risk.level <= returns.max(),
        f"{changed} {since}, so today's practice is what it did from then on, and the figures are for the "
        f"{log.counted:,} episodes that began since. For another time, give --since.": since is not False,
        "The policy was trained on these episodes, which flatters it, so it cannot be called better on them.": (
            candidate.trained_on
        ),
        f"The estimates adjust for {in_words([*context.names('confounder'), *parts])}.": (
            context.names("confounder") or parts
        ),
        f"Episodes that share their {in_words(context.names('cluster'))} count together, as {weighed.independent:,} "
        "clusters.": context.names("cluster"),
        "The log has no action_probs, so the estimates use a fitted logging policy.": store.action_probs is None,
        "The log's action_probs are too high, or do not follow its actions, so the estimates use a fitted logging "
        "policy.": store.action_probs is not None and not estimator.believed,
        "The policy was trained with action masks and this log has none, so every action counts as allowed.": (
            candidate.uses_masks and store.action_masks is None
        ),
        f"{cut}, so the logged return is not comparable with the policy's value. The gain is measured from the "
        f"log's value with those episodes continued, {baseline:.4g}.": len(log.cut) > 0,
        f"About {later:.0%} of the policy's discounted steps, and so of its gain, lie beyond the longest logged "
        "episode. They are taken to go as the earlier ones did.": math.floor(20 * later),
        "The return does not settle without a time limit, or the log cannot show that it does, so values are "
        f"truncated at {longest:,} steps, the length of the longest episode.": estimator.limited,
        f"Episodes terminate at {longest:,} steps and none is longer, so that is taken as the task's deadline.": (
            log.timed and not estimator.limited
        ),
        "The fitted values disagree with longer stretches of the log, so the estimate rests on those, and its interval "
        "is wider.": found.depth,
        "Images, or so many features, say little of where the policy would go. The interval is wider where the fitted "
        "values foresee little.": estimator.high_dimensional,
        f"The estimates use a random sample of {len(estimator.sample):,} of the {len(data):,} steps.": (
            len(estimator.sample) < len(data)
        ),
        "The estimates assume that the log records all that its decisions were based on (no hidden confounding).": (
            not estimator.randomised
        ),
        "The estimates assume that the actions were drawn with the logged chances (no hidden confounding).": (
            estimator.randomised
        ),
        "The log's propensities may have been fitted afterwards. If the actions were drawn at random with them, say so "
        "with --field action_prob=NAME.": estimator.believed and not estimator.randomised,
    }
    return [note for note, applies in notes.items() if applies]
