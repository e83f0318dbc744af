"""A policy's score in an environment."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from offrl.config.presets import DISTRIBUTIONAL
from offrl.intervals import mean_interval
from offrl.online.calibration import Calibration, Forecast, calibrate_episodes, check_forecast
from offrl.online.environments import Environment
from offrl.online.rollouts import Schedule, play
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
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(asdict(self))))  # With lists for tuples.

    def text(self) -> str:
        interval = f"95% interval {span(self.interval)}" if self.interval else "one episode gives no interval"
        lines = [
            f"Played {self.episodes:,} episodes of {self.environment}, {self.mean_length:,.1f} steps on average.",
            f"Mean return: {number(self.mean_return)} ({interval})",
        ]
        if self.logged_mean_return is not None:
            lines.append(f"The log's:   {number(self.logged_mean_return)}")
        lines += [self.calibration.text()] if self.calibration else []
        return "\n".join(lines)


def score(environment: Environment, policy: Policy, schedule: Schedule, logged: float | None = None) -> Played:
    """Play ``policy``, whose log had the mean return ``logged``."""
    head, scale = policy.architecture.head, policy.architecture.scale
    head = head if policy.per == "step" else None  # An environment gives no times, so no forecast can be checked.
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
    )
