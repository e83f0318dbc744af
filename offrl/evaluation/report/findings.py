"""What a report says, whether the evidence is an environment or a log."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.summary import summarise
from offrl.errors import OffrlError
from offrl.evaluation.evidence import Request, estimates
from offrl.evaluation.logs import run_of
from offrl.evaluation.offline.intervals import Uncertain
from offrl.evaluation.offline.tails import summarise as summarise_returns
from offrl.evaluation.offline.verdict import FEWEST_EPISODES
from offrl.evaluation.online.calibration import Calibration
from offrl.evaluation.online.environments import Environment
from offrl.evaluation.online.played import number, score, span
from offrl.evaluation.report.departures import Departures, study
from offrl.policy.policy import Policy
from offrl.training.runs.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Findings:
    run: Run
    risk: str
    verdict: str
    reason: str
    evidence: str
    measure: str  # What a value is.
    value: float
    interval: tuple[float, float] | None
    baseline: float
    gain_interval: tuple[float, float] | None
    details: dict[str, str]
    notes: list[str]
    distribution: dict[str, Any] | None  # Quantiles and CVaR, of the policy and of the log.
    tails: dict[str, dict[str, Any]] | None = None  # With intervals, if they are estimates.
    calibration: Calibration | None
    # Both are None if the log can no longer be read.
    summary: dict[str, Any] | None
    departures: Departures | None


def gather(policy: Policy, request: Request) -> Findings:
    environment = request.environment_for([run_of(policy)])
    return _from_environment(policy, environment, request) if environment else _from_log(policy, request)


def _from_log(policy: Policy, request: Request) -> Findings:
    (logged,) = request.episodes_for([policy])
    (result,) = estimates([logged], request.discount([policy]), request.schedule.seed)
    departures, calibration = study(policy, logged.chosen)
    details = {
        name.replace("_", " ").capitalize().replace(" q", " Q"): value for name, value in result.estimators.items()
    }
    details["Effective episodes"] = result.support["effective_episodes"]
    return Findings(
        run=run_of(policy),
        risk=_risk(policy),
        verdict=result.verdict,
        reason=f"{result.reason} {result.advice or ''}".strip(),
        evidence=f"Estimated from {logged.describe()}",
        measure=f"return, discounted by {result.gamma:g}" if result.gamma < 1 else "return",
        value=result.value,
        interval=result.interval,
        baseline=result.baseline,
        gain_interval=result.gain_interval,
        details={name: number(value) for name, value in details.items() if value is not None}
        | {"Steps without support": f"{result.support['unsupported_share']:.1%}"},
        notes=result.notes,
        distribution=result.distribution,
        tails=result.tails,
        calibration=calibration,
        summary=summarise(logged.data),
        departures=departures,
    )


def _from_environment(policy: Policy, environment: Environment, request: Request) -> Findings:
    run = run_of(policy)
    played = score(environment, policy, request.schedule_for(run), run.data.mean_return)
    returns, notes = np.array(played.returns), list(played.warnings)
    logged = summary = departures = distribution = None
    try:
        data = run.dataset()
    except OffrlError as error:
        logger.warning("The report lacks the parts that need the log. %s", error)
        notes.append("The log cannot be read now, so its recorded mean return is taken as exact.")
    else:
        logged, summary = data.returns(), summarise(data)
        departures, _ = study(policy, data.select(run.data.held_out) if run.data.held_out else data)
        distribution = summarise_returns(returns, np.full(len(returns), 1 / len(returns)), logged)
        if summary["truncated"]:
            notes.append(
                f"{summary['truncated']:,} of the log's episodes were truncated. Its returns compare with the "
                "policy's only if the environment has the same time limit."
            )
    gain = _gain(returns, logged, run.data.mean_return)
    verdict, reason = _verdict(gain, len(returns))
    return Findings(
        run=run,
        risk=_risk(policy),
        verdict=verdict,
        reason=reason,
        evidence=f"Measured in {played.episodes:,} episodes of {environment.name}",
        measure="return",
        value=played.mean_return,
        interval=played.interval,
        baseline=run.data.mean_return,
        gain_interval=gain,
        details={"Mean episode length": number(played.mean_length), "Truncated episodes": f"{played.truncated:,}"},
        notes=notes,
        distribution=distribution,
        calibration=played.calibration,
        summary=summary,
        departures=departures,
    )


def _gain(played: NDArray[Any], logged: NDArray[Any] | None, baseline: float) -> tuple[float, float] | None:
    """The two samples are independent, so their margins add in squares."""
    margin = np.hypot(Uncertain(played).margin, 0 if logged is None else Uncertain(logged).margin)
    gain = played.mean() - baseline
    return (float(gain - margin), float(gain + margin)) if np.isfinite(margin) else None


def _verdict(gain: tuple[float, float] | None, episodes: int) -> tuple[str, str]:
    if gain is None or episodes < FEWEST_EPISODES:
        return "inconclusive", f"Too few episodes to judge by: a verdict needs {FEWEST_EPISODES}."
    interval = f"The 95% interval of the gain, {span(gain)},"
    if gain[0] <= 0 <= gain[1]:
        return "inconclusive", f"{interval} includes zero, so these episodes cannot tell the policy from the log."
    return ("better", f"{interval} lies above zero.") if gain[0] > 0 else ("worse", f"{interval} lies below zero.")


def _risk(policy: Policy) -> str:
    level = policy.readout.rule.level
    return "mean" if level == 1 else f"cvar:{level:g}"
