"""The solve's estimate, corrected for bias by the model-based estimate, by importance weights and by the folds.

From images, the estimator's features miss much of what a policy acts on, and it cannot tell the errors of its values
from noise. So all that the values fail to foresee may be bias, and a model's own values are used if they do better.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data.store import Floats, Matrix
from offrl.intervals import Uncertain
from offrl.ope.candidates import Choices
from offrl.ope.estimator import Estimator, Weights, span
from offrl.ope.importance import missed
from offrl.ope.model_based import Simulation

EXTRAPOLATING = 0.1  # The negative share of the weights from which the simulator is relied on in full.
DOUBTED = 0.75  # The share of the unforeseen spread that bounds the bias, for a policy that leaves the log at once.


class Corrected(NamedTuple):
    """The policy's value, with every correction."""

    value: Uncertain
    fitted: float  # Before them.
    values: Floats  # [M]
    simulation: Simulation | None
    credit: float  # How far the simulator is believed, from 0 to 1.
    doubted: bool  # Whether another estimate lay outside the interval.


def corrected(estimator: Estimator, choices: Choices, weights: Weights) -> Corrected:
    """``weights`` are those of the chances in ``choices``."""
    return _as_served(estimator, choices, _corrected(estimator, choices.chances, weights, choices.values))


def _corrected(estimator: Estimator, chances: Matrix, weights: Weights, own: Floats | None) -> Corrected:
    log, rewards, model_based = estimator.log, estimator.rewards, estimator.model_based
    simulation = model_based.simulate(chances, weights.ratios.used > 0, estimator.seed) if model_based else None
    forecast = simulation.forecast if simulation else None
    if estimator.high_dimensional:
        forecast = better_forecast(weights, rewards, own)
    explained = _explained(weights, rewards, simulation) if simulation else 0.0
    value, values = weights.value(rewards, forecast=forecast, foreseen=explained), weights.values(rewards, forecast)
    fitted, errors, credit, unknown = value.mean, weights.solution.errors(rewards, values), 0.0, 0.0
    if estimator.high_dimensional:
        unknown = unexplained_bias(weights, errors)
    if simulation:
        # The simulator moves the estimate only where the solve extrapolates. A faithful one counts anywhere.
        reliance = min(weights.extrapolation / EXTRAPOLATING, 1)
        credit, unknown = max(reliance, explained), simulation.drift * span(log, rewards)
        value = _calibrated(value, weights, simulation, reliance)
        # The solve keeps a part of the forecast's error, which its terms cannot show. A loose one keeps none,
        # but is now and then wild, so a gap counts only up to one standard error.
        kept = (1 - credit) * (fitted - (weights.loose or weights).mean(rewards, forecast))
        value = replace(value, variance=value.variance + min(abs(kept), value.margin / 2) ** 2)
        errors = errors - reliance * weights.solution.errors(simulation.errors, weights.values(simulation.errors))
    # Longer stretches of the log may show only a part of what the fit misses, or mislead.
    shift = missed(log, weights.ratios.used, weights.steps, errors)
    value, doubts = replace(value, terms=value.terms + shift), [shift, -shift]
    if simulation:
        doubts.append(credit * float(simulation.returns.mean() - value.mean))
    # Each correction has noise of its own, so only what lies beyond one standard error counts.
    below, above = (max(sign * doubt - value.margin / 2 for doubt in doubts) for sign in (-1, 1))
    widened = replace(value, below=value.below + unknown + max(below, 0), above=value.above + unknown + max(above, 0))
    return Corrected(widened, fitted, values, simulation, credit, doubted=max(below, above) > value.margin / 2)


def _as_served(estimator: Estimator, choices: Choices, result: Corrected) -> Corrected:
    """From the value of the fold models to that of the served policy, which these episodes can only flatter.

    If it still looks worse than they do, it may be. If it looks better, a part of that is real: with K folds,
    1 / (2K - 1), if the loss from too few episodes and the overfitting both fall as one over their number.
    A network that memorises is flattered far more than that, so the part stops at the margin for noise.
    """
    if choices.served is None or (weights := estimator.weigh(choices.served, correcting=estimator.simulable)) is None:
        return result
    value, own = result.value, _corrected(estimator, choices.served, weights, choices.values)
    below = max(value.below, value.mean - own.value.mean + own.value.below)
    above = value.above + min(max(own.value.mean - value.mean, 0) / (2 * choices.folds - 1), value.margin)
    return result._replace(value=replace(value, below=below, above=above), simulation=own.simulation)


def _explained(weights: Weights, rewards: Floats, simulation: Simulation) -> float:
    """The share of the variance of the forecast's logged errors that its simulated errors foresee."""
    logged = weights.solution.errors(rewards, simulation.forecast)
    (own, shared), (_, other) = np.cov(logged, simulation.errors, aweights=np.abs(weights.steps), ddof=0)
    return float(max(shared, 0) ** 2 / (own * other)) if own * other else 0.0


def _calibrated(value: Uncertain, weights: Weights, simulation: Simulation, reliance: float) -> Uncertain:
    """Take off that share of the error which the same solve makes in the simulator, where the answer is known."""
    returns, starts = simulation.returns, weights.solution.log.starts
    mistakes = simulation.forecast[starts].mean() + weights.value(simulation.errors).terms - returns.mean()
    noise = reliance**2 * returns.var() / len(returns)
    return replace(value, terms=value.terms - reliance * mistakes, variance=value.variance + noise)


def unforeseen(weights: Weights, errors: Floats) -> float:
    """About the standard deviation of the policy's return around the values that have these ``[N]`` errors."""
    return math.sqrt(np.abs(weights.steps) @ np.square(errors))


def departed(weights: Weights) -> float:
    """The share of the policy's steps that follow one at which it acted unlike the behaviour policy.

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
