"""What a report says, whether the evidence is an environment or a log."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offrl.config.risk import Risk
from offrl.data.discounting import described
from offrl.data.summary import summarise
from offrl.errors import OffrlError
from offrl.evaluation.capacity import CapacityCurve
from offrl.evaluation.evidence import Request, examine
from offrl.evaluation.frontier import Frontier
from offrl.evaluation.logs import Logged, file_names, run_of
from offrl.explanations import Explanation, explanation
from offrl.intervals import Uncertain, objective_of
from offrl.online.calibration import Calibration, Forecast
from offrl.online.environments import Environment
from offrl.online.scores import score
from offrl.ope import Estimate, Estimator
from offrl.ope.breakdown import Breakdown
from offrl.ope.breakdown.result import Spending
from offrl.ope.candidates import trained
from offrl.ope.constants import FEWEST
from offrl.ope.result import Recommendation, Verdict
from offrl.ope.tails import summarise as summarise_returns
from offrl.ope.verdict import by_interval, recommend
from offrl.policy.policy import Policy
from offrl.printing import number, rounding
from offrl.reports.departures import Departures, departures_of, own_returns
from offrl.reports.markup import Child, name
from offrl.reports.terms import Terms
from offrl.runs.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Findings:
    run: Run
    risk: Risk  # What the verdict and its figures are about.
    cvar_level: float  # Of any CVaR that the policy acts on one step at a time. Otherwise 1.
    played: bool  # In an environment, and not estimated from a log.
    evidence: str
    gamma: float  # That of the figures.
    per: str = "step"
    verdict: Verdict
    estimate: Estimate | None = None  # Unless it was played.
    reason: str
    advice: str | None = None
    obstacle: str | None = None  # Why the interval cannot give a verdict, if it cannot.
    value: float
    interval: tuple[float, float] | None
    baseline: float
    gain_interval: tuple[float, float] | None
    mean_gain: float
    frontier: Frontier | None = None
    unsupported: float = 0.0  # The share of the policy's steps for which the log has little like them.
    breakdown: Breakdown = field(default_factory=Breakdown)
    capacity: CapacityCurve | None = None
    details: dict[str, str]
    notes: list[str]
    distribution: dict[str, Any] | None  # Quantiles and CVaR, of the policy and of the log.
    tails: dict[str, dict[str, Any]] | None = None  # With intervals, if they are estimates.
    forecast: Forecast | str  # Or why it cannot be checked.
    own_returns: list[float] | None = None  # The quantiles that the policy forecasts for an episode.
    calibration: Calibration | None = None
    # These are None if the log can no longer be read.
    summary: dict[str, Any] | None
    departures: Departures | None
    explanation: Explanation | None

    @property
    def gain(self) -> float:
        return self.value - self.baseline

    @property
    def recommendation(self) -> Recommendation:
        """Playing a policy is a trial of it."""
        return self.estimate.recommendation if self.estimate else recommend(self.verdict, randomised=True)

    @property
    def over_limit(self) -> bool:
        """By this evidence if it is clear, and otherwise by what training found."""
        verdict = spending.verdict if (spending := self.breakdown.spending) else None
        return verdict == "broken" or (verdict != "kept" and self.run.budget.get("met") is False)

    @property
    def budgeted(self) -> str:
        """What training found the served policy to spend, if it could tell."""
        if "cost" not in (budget := self.run.budget):
            return ""
        amount = Spending(self.run.plan.limit, "", budget["cost"], budget["cost_interval"]).amount()
        return f" Training put it at {amount}, which {'keeps' if budget['met'] else 'breaks'} the limit."

    @property
    def terms(self) -> Terms:
        return Terms.of(self.run.architecture.schema)

    @property
    def sequential(self) -> bool:
        return self.run.data.transitions > self.run.data.episodes

    @property
    def shown(self) -> Callable[..., str]:
        """Writes a number to the digits that the gain's interval can support."""
        low, high = self.gain_interval or (0, 0)
        return rounding(high - low, self.value)

    @property
    def amount(self) -> Callable[..., str]:
        """Likewise a return, where the gain is in a chance."""
        return (
            rounding(self.run.architecture.scale / 10, self.run.architecture.center)
            if self.risk.kind == "target"
            else self.shown
        )

    @property
    def measure(self) -> list[Child]:
        """What the verdict is about."""
        return (
            [name(self.terms.reward)]
            if self.risk.kind == "mean"
            else [
                f"{self.risk.words} of " if self.risk.kind == "cvar" else f"{self.risk.words} in ",
                name(self.terms.reward),
            ]
        )


def gather(policy: Policy, request: Request) -> Findings:
    environment = request.environment_for([run_of(policy)])
    return _from_environment(policy, environment, request) if environment else _from_log(policy, request)


def _from_log(policy: Policy, request: Request) -> Findings:
    (logged,), seed, gamma = request.episodes_for([policy]), request.schedule.seed, request.discount([policy])
    policy = logged.policy or policy
    questions = replace(request.questions.about(run_of(policy).plan, logged.data, gamma), discreet=True)
    result, breakdown, capacity, frontier = examine(logged, questions, gamma, request)
    estimator = result.weighed.estimator
    figures = result.estimators | {"effective_episodes": result.support["effective_episodes"]}
    details = {name.replace("_", " ").capitalize(): number(x) for name, x in figures.items() if x is not None}
    details["Steps without support"] = f"{result.support['unsupported_share']:.1%}"
    log = file_names(logged.data.sources) or "the log"
    in_sample = "The policy learnt from the episodes that it is evaluated on." if logged.candidate.trained_on else None
    return Findings(
        run=run_of(policy),
        risk=policy.risk,
        cvar_level=policy.readout.rule.level,
        played=False,
        evidence=f"Estimated from {result.episodes:,} {Terms.of(policy.schema).episode}s in {log}",
        gamma=result.gamma,
        per=result.per,
        verdict=result.verdict,
        estimate=result,
        reason=result.reason,
        advice=result.advice,
        obstacle=(result.weighed.obstacle() or in_sample) if result.verdict == "inconclusive" else None,
        value=result.objective_value,
        interval=result.objective_interval,
        baseline=result.objective_baseline,
        mean_gain=result.mean_gain,
        frontier=frontier,
        gain_interval=result.gain_interval,
        unsupported=result.weighed.unseen,
        breakdown=breakdown,
        capacity=capacity,
        details={title.replace(" q", " Q"): text for title, text in details.items()},
        notes=result.notes,
        distribution=result.distribution,
        tails=result.tails,
        forecast="The policy forecasts without the capacity" if capacity else _forecast(policy, estimator, result),
        own_returns=own_returns(policy, logged.chosen),
        summary=summarise(logged.data),
        departures=departures_of(policy, logged.chosen),
        explanation=explanation(policy, logged, estimator, seed=seed, limit=questions.limit),
    )


def _why_none(policy: Policy) -> str:
    return "The run's forecasts are for another risk" if policy.architecture.head else "A bc policy makes no forecast"


def _forecast(policy: Policy, estimator: Estimator, result: Estimate) -> Forecast | str:
    if (own := result.diagnostics["start_value"]) is None:
        return _why_none(policy)
    if (result.gamma, result.per) != (policy.gamma, policy.per):
        trained_with, other = described(policy.gamma, policy.per), described(result.gamma, result.per)
        return f"The policy forecasts with {trained_with}, and the estimate has {other}"
    if estimator.limited:
        return f"The estimate stops at {result.horizon:,} steps, and the policy's forecast does not"
    return Forecast(own, result.value, result.interval)


def _from_environment(policy: Policy, environment: Environment, request: Request) -> Findings:
    run = run_of(policy)
    played = score(environment, policy, request.schedule_for(run), run.data.mean_return)
    returns, notes = np.array(played.returns), list(played.warnings)
    usual = summary = departures = distribution = told = None
    try:
        data = run.dataset()
    except OffrlError as error:
        if policy.risk.kind != "mean":  # Its record has only the mean.
            raise
        logger.warning("The report lacks the parts that need the log. %s", error)
        notes.append("The log cannot be read now, so its recorded mean return is taken as exact.")
    else:
        logged, summary = data.returns(), summarise(data)
        judged = logged if policy.risk.kind == "mean" else data.returns(policy.gamma)
        usual = objective_of(judged, policy.risk, policy.architecture.scale)
        departures = departures_of(policy, data.select(run.data.held_out) if run.data.held_out else data)
        told = explanation(policy, Logged(data=data, candidate=trained(policy)), None, seed=request.schedule.seed)
        distribution = summarise_returns(returns, np.full(len(returns), 1 / len(returns)), logged)
        if summary["truncated"]:
            notes.append(
                f"{summary['truncated']:,} of the log's episodes were truncated. Its returns compare with the "
                "policy's only if the environment has the same time limit."
            )
    baseline = run.data.mean_return if usual is None else usual.mean
    gain = _gain(played.judged, usual, baseline)
    verdict, reason = _verdict(gain, len(returns))
    unchecked = "Truncation hides the real returns" if policy.readout.forecasts else _why_none(policy)
    return Findings(
        run=run,
        risk=policy.risk,
        cvar_level=policy.readout.rule.level,
        played=True,
        evidence=f"Measured in {played.episodes:,} episodes of {environment.name}",
        gamma=1.0 if policy.risk.kind == "mean" else policy.gamma,
        verdict=verdict,
        reason=reason,
        obstacle=reason if len(returns) < FEWEST else None,
        value=played.objective_value,
        interval=played.objective_interval,
        baseline=baseline,
        mean_gain=played.mean_return - run.data.mean_return,
        gain_interval=gain,
        details={"Mean episode length": number(played.mean_length), "Truncated episodes": f"{played.truncated:,}"},
        notes=notes,
        distribution=distribution,
        forecast=played.forecast or unchecked,
        calibration=played.calibration,
        summary=summary,
        departures=departures,
        explanation=told,
    )


def _gain(played: Uncertain, logged: Uncertain | None, baseline: float) -> tuple[float, float] | None:
    """The two samples are independent, so their margins add in squares."""
    margin = np.hypot(played.margin, 0 if logged is None else logged.margin)
    gain = played.mean - baseline
    return (float(gain - margin), float(gain + margin)) if np.isfinite(margin) else None


def _verdict(gain: tuple[float, float] | None, episodes: int) -> tuple[Verdict, str]:
    if gain is None or episodes < FEWEST:
        return "inconclusive", f"Too few episodes: a verdict needs {FEWEST}."
    return by_interval(gain)[:2]
