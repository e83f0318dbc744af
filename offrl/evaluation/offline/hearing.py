"""The solve's estimate, with room for what the other witnesses say against it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.evaluation.offline.blindness import better_forecast, blind_room
from offrl.evaluation.offline.candidates import Choices
from offrl.evaluation.offline.intervals import Uncertain
from offrl.evaluation.offline.judge import Judge, Weights, span
from offrl.evaluation.offline.points import Floats, Matrix
from offrl.evaluation.offline.weighting import missed
from offrl.evaluation.offline.witness import Testimony

EXTRAPOLATING = 0.1  # The negative share of the weights from which the simulator is relied on in full.


class Hearing(NamedTuple):
    """The policy's value, once every witness has spoken."""

    value: Uncertain
    fitted: float  # Before they did.
    values: Floats  # [M]
    testimony: Testimony | None
    credit: float  # How far the simulator is believed, from 0 to 1.
    doubted: bool  # Whether a witness lay outside the interval.


def hear(judge: Judge, choices: Choices, weights: Weights) -> Hearing:
    """``weights`` are those of the chances in ``choices``."""
    return _as_served(judge, choices, _hear(judge, choices.chances, weights, choices.values))


def _hear(judge: Judge, chances: Matrix, weights: Weights, own: Floats | None) -> Hearing:
    points, rewards, witness = judge.points, judge.rewards, judge.witness
    testimony = witness.testify(chances, weights.ratios.used > 0, judge.seed) if witness else None
    forecast = testimony.forecast if testimony else None
    if judge.blind:
        forecast = better_forecast(weights, rewards, own)
    explained = _explained(weights, rewards, testimony) if testimony else 0.0
    value, values = weights.value(rewards, forecast=forecast, foreseen=explained), weights.values(rewards, forecast)
    fitted, errors, credit, unknown = value.mean, weights.solution.errors(rewards, values), 0.0, 0.0
    if judge.blind:
        unknown = blind_room(weights, errors)
    if testimony:
        # The simulator moves the estimate only where the solve extrapolates. A faithful one is heard anywhere.
        reliance = min(weights.extrapolation / EXTRAPOLATING, 1)
        credit, unknown = max(reliance, explained), testimony.drift * span(points, rewards)
        value = _calibrated(value, weights, testimony, reliance)
        # The solve keeps a part of the forecast's error, which its terms cannot show. A loose one keeps none,
        # but is now and then wild, so a gap counts only up to one standard error.
        kept = (1 - credit) * (fitted - (weights.loose or weights).mean(rewards, forecast))
        value = replace(value, variance=value.variance + min(abs(kept), value.margin / 2) ** 2)
        errors = errors - reliance * weights.solution.errors(testimony.errors, weights.values(testimony.errors))
    # Longer stretches of the log may show only a part of what the fit misses, or mislead.
    shift = missed(points, weights.ratios.used, weights.steps, errors)
    value, doubts = replace(value, terms=value.terms + shift), [shift, -shift]
    if testimony:
        doubts.append(credit * float(testimony.returns.mean() - value.mean))
    # A witness has noise of its own, so only what lies beyond one standard error counts.
    below, above = (max(sign * doubt - value.margin / 2 for doubt in doubts) for sign in (-1, 1))
    widened = replace(value, below=value.below + unknown + max(below, 0), above=value.above + unknown + max(above, 0))
    return Hearing(widened, fitted, values, testimony, credit, doubted=max(below, above) > value.margin / 2)


def _as_served(judge: Judge, choices: Choices, heard: Hearing) -> Hearing:
    """From the value of the fold models to that of the served policy, which these episodes can only flatter.

    If it still looks worse than they do, it may be. If it looks better, a part of that is real: with K folds,
    1 / (2K - 1), if the loss from too few episodes and the flattery both fall as one over their number.
    A network that memorises is flattered far more than that, so the part stops at the margin for noise.
    """
    if choices.served is None or (weights := judge.weigh(choices.served, correcting=judge.simulable)) is None:
        return heard
    value, own = heard.value, _hear(judge, choices.served, weights, choices.values)
    below = max(value.below, value.mean - own.value.mean + own.value.below)
    above = value.above + min(max(own.value.mean - value.mean, 0) / (2 * choices.folds - 1), value.margin)
    return heard._replace(value=replace(value, below=below, above=above), testimony=own.testimony)


def _explained(weights: Weights, rewards: Floats, testimony: Testimony) -> float:
    """The share of the variance of the forecast's logged errors that its simulated errors foresee."""
    logged = weights.solution.errors(rewards, testimony.forecast)
    (own, shared), (_, other) = np.cov(logged, testimony.errors, aweights=np.abs(weights.steps), ddof=0)
    return float(max(shared, 0) ** 2 / (own * other)) if own * other else 0.0


def _calibrated(value: Uncertain, weights: Weights, testimony: Testimony, reliance: float) -> Uncertain:
    """Take off that share of the error which the same solve makes in the simulator, where the answer is known."""
    returns, starts = testimony.returns, weights.solution.points.starts
    mistakes = testimony.forecast[starts].mean() + weights.value(testimony.errors).terms - returns.mean()
    noise = reliance**2 * returns.var() / len(returns)
    return replace(value, terms=value.terms - reliance * mistakes, variance=value.variance + noise)
