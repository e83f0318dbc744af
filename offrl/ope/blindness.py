"""Judging from images, where the judge's features miss much of what a policy acts on.

Its weights then stay near the logger's, and it cannot tell the errors of its values from noise. So all that the
values fail to foresee is a doubt, and a model's own values help wherever they foresee more.
"""

import math

import numpy as np

from offrl.data.store import Floats
from offrl.ope.estimator import Weights

DOUBTED = 0.75  # The share of the unforeseen spread that is room for bias, for a policy that leaves the log at once.


def unforeseen(weights: Weights, errors: Floats) -> float:
    """About the standard deviation of the policy's return around the values that have these ``[N]`` errors."""
    return math.sqrt(np.abs(weights.steps) @ np.square(errors))


def departed(weights: Weights) -> float:
    """The share of the policy's steps that follow one at which it acted unlike the logger.

    Only those can have a wrong weight. It is as if each step had the same chance to depart, and to end the episode.
    """
    visits = np.abs(weights.visits)
    departing = 1 - visits @ np.minimum(weights.ratios.used, 1) / visits.sum()
    return float(1 - 1 / (1 + max(weights.visits.sum() - 1, 0) * departing))


def unexplained_bias(weights: Weights, errors: Floats) -> float:
    return DOUBTED * departed(weights) * unforeseen(weights, errors)


def better_forecast(weights: Weights, rewards: Floats, own: Floats | None) -> Floats | None:
    """The model's ``[M]`` values, if the solve foresees more from them than from nothing."""

    def spread(forecast: Floats | None) -> float:
        return unforeseen(weights, weights.solution.errors(rewards, weights.values(rewards, forecast)))

    return own if own is not None and spread(own) < spread(None) else None
