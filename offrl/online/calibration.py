"""Whether forecasts come true: their mean for an episode, and how often returns fall below each quantile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.intervals import Uncertain
from offrl.online.rollouts import Episode

TIE = 0.05  # Of the spread of the logged returns. A return this near a quantile may count on either side.
TAIL = 0.01  # The most weight that the unseen part of a truncated episode may have in a return.
RARE = 0.05  # The share of truncated episodes that can be left out with little bias.


@dataclass(frozen=True)
class Forecast:
    """What a policy expects from the start of an episode, beside what the evidence says that it earns."""

    forecast: float
    value: float
    interval: tuple[float, float] | None

    @property
    def is_off(self) -> bool:
        """By more than a tenth, and by more than the evidence can be."""
        low, high = self.interval or (-math.inf, math.inf)
        return abs(self.forecast - self.value) > abs(self.value) / 10 and not low <= self.forecast <= high

    def miss(self) -> str:
        error, (low, high) = self.forecast - self.value, self.interval or (self.value, self.value)
        share = f" ({abs(error / self.value):.0%})" if low * high > 0 else ""
        size = f"The forecast is too {'high' if error > 0 else 'low'} by {abs(error):.3g}{share}"
        return f"{size}, which is within the interval." if low <= self.forecast <= high else f"{size}."


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A quantile is true if its level lies between ``below`` and ``at_or_below``, which differ by the ties."""

    levels: list[float]
    below: list[float]
    at_or_below: list[float]
    error: float  # The levels' mean distance from those ranges.
    mean_forecast: float
    mean_outcome: float
    steps: int
    basis: str  # What the quantiles were compared with.

    def text(self) -> str:
        shown = dict.fromkeys(int(level * len(self.levels)) for level in (0.1, 0.5, 0.9))
        means = f"They average {self.mean_outcome:.4g}, and the policy forecast {self.mean_forecast:.4g}."
        lines = [f"Calibration, against {self.basis}. {means}"]
        for index in shown:
            below, tied = self.below[index], self.at_or_below[index] - self.below[index]
            ties = f", and {tied:.0%} tie with it" if tied > 0.005 else ""
            lines.append(f"  {below:.0%} fall below the predicted {self.levels[index]:.0%} quantile{ties}")
        return "\n".join(lines)


def calibrate(quantiles: NDArray[Any], returns: NDArray[Any], spread: float, basis: str) -> Calibration:
    """``[B, N]`` predicted quantiles against ``[B, M]`` equally likely returns."""
    count = quantiles.shape[1]
    levels = (np.arange(count) + 0.5) / count
    below = np.array([(returns < column[:, None] - TIE * spread).mean() for column in quantiles.T])
    at_or_below = np.array([(returns <= column[:, None] + TIE * spread).mean() for column in quantiles.T])
    return Calibration(
        levels=levels.tolist(),
        below=below.tolist(),
        at_or_below=at_or_below.tolist(),
        error=float(np.abs(levels - levels.clip(below, at_or_below)).mean()),
        mean_forecast=float(quantiles.mean(dtype=np.float64)),
        mean_outcome=float(returns.mean(dtype=np.float64)),
        steps=len(quantiles),
        basis=basis,
    )


def check_forecast(episodes: Sequence[Episode], gamma: float) -> Forecast | None:
    """Against real discounted returns, or None if time limits hide too much of them."""
    whole = [episode for episode in episodes if episode.terminated or gamma ** (len(episode.rewards) - 1) <= TAIL]
    if len(whole) < (1 - RARE) * len(episodes):
        return None
    returns = Uncertain(np.array([_to_go(episode, gamma)[0] for episode in whole]))
    forecast = float(np.mean([episode.first_value for episode in whole]))
    return Forecast(forecast, returns.mean, returns.interval() if len(whole) > 1 else None)


def calibrate_episodes(episodes: Sequence[Episode], gamma: float, spread: float) -> Calibration | None:
    """Against real discounted returns, or None if time limits hide too much of them.

    All episodes give the same steps: those far enough before the earliest truncation. Keeping the later
    steps of the episodes that terminated would count early endings too often.
    """
    cut = [len(episode.rewards) for episode in episodes if not episode.terminated]
    reach = math.inf if gamma == 1 else math.ceil(math.log(TAIL) / math.log(gamma)) if gamma else 0
    steps, basis = min(cut) - reach if cut else math.inf, "real discounted returns"
    if steps < 1:
        if len(cut) > RARE * len(episodes):
            return None
        episodes, steps = [episode for episode in episodes if episode.terminated], math.inf
        basis += f" (without {len(cut):,} truncated episodes)"
    quantiles, returns = [], []
    for episode in episodes:
        kept = int(min(steps, len(episode.quantiles)))
        quantiles += episode.quantiles[:kept]
        returns += _to_go(episode, gamma)[:kept]
    return calibrate(np.stack(quantiles), np.array(returns)[:, None], spread, basis)


def _to_go(episode: Episode, gamma: float) -> list[float]:
    """The discounted return from each step. The policy's own forecast stands for what a time limit hides."""
    rewards = episode.rewards if episode.terminated else [*episode.rewards[:-1], episode.last_value]
    return list(accumulate(reversed(rewards), lambda later, reward: reward + gamma * later))[::-1]
