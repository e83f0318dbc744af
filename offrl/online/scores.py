"""A policy's score in an environment."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from offrl.config.presets import DISTRIBUTIONAL
from offrl.intervals import Uncertain, mean_interval, objective_of
from offrl.online.calibration import Calibration, Forecast, calibrate_episodes, check_forecast
from offrl.online.environments import Environment
from offrl.online.rollouts import Episode, Schedule, play
from offrl.policy.policy import Policy
from offrl.printing import number, span

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Played:
    """Returns are undiscounted."""

    environment: str
    episodes: int
    seed: int
    mean_return: float
    interval: tuple[float, float] | None
    logged_mean_return: float | None
    mean_length: float
    truncated: int  # Episodes that did not terminate, the capped ones included.
    capped: int
    returns: list[float]
    forecast: Forecast | None
    calibration: Calibration | None
    objective: str  # The policy's risk, or "mean". A risk is of the discounted returns.
    objective_value: float
    objective_interval: tuple[float, float] | None
    judged: Uncertain = field(repr=False)  # The same, episode by episode.
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return dict(
            json.loads(json.dumps({k: x for k, x in asdict(self).items() if k != "judged"}))
        )  # With lists for tuples.

    def text(self) -> str:
        interval = f"95% interval {span(self.interval)}" if self.interval else "one episode gives no interval"
        lines = [
            f"Played {self.episodes:,} episodes of {self.environment}, {self.mean_length:,.1f} steps on average.",
            f"Mean return: {number(self.mean_return)} ({interval})",
        ]
        if self.logged_mean_return is not None:
            lines.append(f"The log's:   {number(self.logged_mean_return)}")
        if self.objective != "mean":
            lines.append(
                f"Objective:   {self.objective} is {number(self.objective_value)} ({span(self.objective_interval)})"
            )
        lines += [self.calibration.text()] if self.calibration else []
        return "\n".join(lines)


def played_objective(policy: Policy, episodes: Sequence[Episode]) -> Uncertain:
    gamma = 1.0 if policy.risk.kind == "mean" else policy.gamma
    returns = np.array([np.dot(x.rewards, gamma ** np.arange(len(x.rewards))) for x in episodes])
    return objective_of(returns, policy.risk, policy.architecture.scale)


def score(
    environment: Environment,
    policy: Policy,
    schedule: Schedule,
    logged: float | None = None,
    *,
    judge: Policy | None = None,
) -> Played:
    """Play ``policy``, whose log had the mean return ``logged``. The objective is its own, or else the ``judge``'s."""
    head, scale = policy.architecture.head, policy.architecture.scale
    head = head if policy.per == "step" and policy.readout.forecasts else None  # An environment gives no times.
    episodes = play(environment, policy, schedule, forecasts=head is not None)
    returns = [sum(episode.rewards) for episode in episodes]
    capped = [len(episode.rewards) for episode in episodes if episode.capped]
    truncated = sum(not episode.terminated for episode in episodes)
    calibration, warnings = None, []
    if capped:
        warnings.append(
            f"{len(capped):,} of {len(episodes):,} episodes had not ended, and were stopped at the step cap of "
            f"{capped[0]:,}. Their returns count those steps only; --max-steps sets the cap."
        )
    if head in DISTRIBUTIONAL and not (calibration := calibrate_episodes(episodes, policy.gamma, scale)):
        warnings.append(
            f"Calibration is not measured: {truncated:,} of {len(episodes):,} episodes were truncated before a "
            f"discount of {policy.gamma:g} makes the rest negligible, so their real returns are unknown."
        )
    for warning in warnings:
        logger.warning("%s", warning)
    judged = played_objective(judge or policy, episodes)
    return Played(
        environment=environment.name,
        episodes=len(episodes),
        seed=schedule.seed,
        mean_return=float(np.mean(returns)),
        interval=mean_interval(returns),
        logged_mean_return=logged,
        mean_length=float(np.mean([len(episode.rewards) for episode in episodes])),
        truncated=truncated,
        capped=len(capped),
        returns=returns,
        forecast=check_forecast(episodes, policy.gamma) if head else None,
        calibration=calibration,
        warnings=warnings,
        objective=str((judge or policy).risk),
        objective_value=judged.mean,
        objective_interval=judged.sample_interval(),
        judged=judged,
    )
