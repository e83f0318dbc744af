"""Recalibrating a trained run's forecasts, on the episodes that each of its fold models did not learn from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from offrl.data.splits import some_rows
from offrl.data.store import Floats, Indices
from offrl.intervals import ROUNDING
from offrl.models.heads import midpoints
from offrl.ope.candidates import trained
from offrl.ope.ranges import outcomes
from offrl.ope.rows import LogRows
from offrl.ope.tails import Chain
from offrl.ope.weighing import Weighed
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput
from offrl.runs.run import Run
from offrl.runtime.hardware import threads
from offrl.training.fit import Fit
from offrl.training.trainer import Trainer

PARTS = 12  # Of an episode with a deadline. The first step and the last are each their own.
WIDTHS = np.arange(17) / 8  # Those that are tried.
SOME = 2_000  # Steps at which the fold models are compared.
CLEARLY = 3.0  # Standard errors, from which a slope or a width is changed.


class Forecasts(NamedTuple):
    """At ``S`` steps, in scaled units. A row has the mean over the actions, and then the action's own."""

    means: Floats  # [S, 2]
    quantiles: Floats  # [S, 1 + N]
    returns: Floats  # [S]
    steps: Indices  # [S], of the log. One may come several times.


def wants_ranges(run: Run) -> bool:
    """A run that was tuned has an estimator at hand. One with a risk has learnt its quantiles at every stock."""
    return bool(run.tuning.get("candidates") and run.plan.folds and not (run.architecture.utility or run.ranges))


@threads(1)
def recalibrated(trainer: Trainer, fit: Fit) -> Run:
    """The trained run as it is now stored."""
    run, data = fit.run, trainer.data
    policy, prices = fit.policy(), run.budget.get("fold_prices") or [run.plan.price] * len(fit.folds)
    record = None
    if policy.readout.has_ranges:
        readouts = (x.policy().readout for x in fit.folds)
        models = [
            Policy(x.with_parts(rule=x.rule.at_price(y)), gamma=policy.gamma, per=policy.per)
            for x, y in zip(readouts, prices, strict=True)
        ]
        folds = [(x, data.store.first_rows[y.run.data.held_out]) for x, y in zip(models, fit.folds, strict=True)]
        estimator = trainer.estimators(run, np.arange(data.store.num_episodes))
        weighed = Weighed.of(estimator, trained(policy, folds))
        # Where returns are cut short, or the estimator sees too little, it knows no better than the model.
        if not (weighed.estimator.limited or weighed.estimator.high_dimensional or weighed.obstacle()):
            record = _record(weighed, policy, folds)
    (run := replace(run, ranges={"recalibration": record})).save()
    return run


@torch.no_grad()
def _record(weighed: Weighed, policy: Policy, folds: list[tuple[Policy, Indices]]) -> dict[str, Any]:
    log, shape, rewards = weighed.estimator.log, policy.architecture, weighed.estimator.rewards
    valued = weighed.weights.evaluate(rewards)
    at, returns = outcomes(weighed, Chain.of(weighed.weights, rewards, valued.fitted.values), np.random.default_rng(0))
    columns = np.zeros((len(at), 3 + shape.outputs))
    for model, first_rows in folds:
        if (own := log.of_episodes(first_rows)[at]).any():
            columns[own] = torch.cat([_columns(model.readout, x) for _, x in model.batches(log.store, at[own], log)])
    columns, returns = ((x - shape.center) / shape.scale for x in (columns, returns))
    deadline = shape.carried.deadline if shape.carried else 0
    firsts = np.unique(np.append(0, np.linspace(1, deadline - 1, PARTS - 1).round() if deadline else []))
    part, doubt = np.searchsorted(firsts, log.steps[at], "right") - 1, np.ptp(valued.value.interval()) / 4 / shape.scale
    each = (
        Forecasts(columns[own, :2], columns[own, 2:], returns[own], at[own]) for own in part == np.unique(part)[:, None]
    )
    fits = [correction(x, doubt, reshape=bool(deadline)) for x in each]
    for fit, place in zip(fits, np.unique(part), strict=True):
        fit["errors"] = _forecast_error(
            [x for x, _ in folds], log, at[part == place][some_rows((part == place).sum(), SOME)], fit["means"][0]
        )
    record = {name: [np.round(x[name], 5).tolist() for x in fits] for name in fits[0]}
    return record | {"steps": [0, *firsts[np.unique(part)[1:]].tolist()]}


def _forecast_error(models: Sequence[Policy], log: LogRows, at: Indices, rise: float) -> float:
    """In scaled units, by the jackknife: from how the fold models' corrected values of an action differ."""
    values = []
    for model in models:
        readout, batches = model.readout, model.batches(log.store, at, log)
        means = torch.cat([readout.q_values(readout.features(x), x) for _, x in batches])
        values.append(means + rise * means.mean(1, keepdim=True))
    best = torch.stack(values).mean(0).argmax(1, keepdim=True)
    spread = torch.stack([x.gather(1, best) for x in values]).var(0, correction=0).mean()
    return float(((len(models) - 1) * spread).sqrt()) / models[0].architecture.scale


def _columns(readout: Readout, given: PolicyInput) -> torch.Tensor:
    network, features = readout.network, readout.features(given)
    action, means = readout.rule.choose(network, features, readout.allowed(given)), readout.q_values(features, given)
    assert network.head is not None
    usual = network.architecture.center + network.architecture.scale * network.head.quantiles_of(features, action)[1]
    own = readout.quantiles_of(features, given, action)
    return torch.column_stack([means.mean(1), means.gather(1, action[:, None]), usual.mean(0), own])


def correction(found: Forecasts, doubt: float, *, reshape: bool) -> dict[str, Any]:
    """A row of ``Recalibration``. Each part counts as far as it exceeds the ``doubt`` in the returns' own mean.

    Walks blur what sets cases apart, so slopes and widths change only if it must ``reshape``, as for a hidden deadline.
    """

    def trust(moves: Floats, errors: float = 1) -> float:
        return float(max(1 - (errors * doubt) ** 2 / (np.square(moves).mean() or 1), 0))

    worth, mean = found.means.T
    rise = reshape * _slope(worth, found.returns - mean, found.steps)
    shift = float((found.returns - mean - rise * worth).mean())
    worth, centre = found.quantiles[:, 0], found.quantiles[:, 1:].mean(1)
    slope, about = (
        reshape * _slope(worth, found.returns - centre, found.steps),
        found.quantiles[:, 1:] - centre[:, None],
    )
    left, levels = (found.returns - centre - slope * worth)[:, None], midpoints(about.shape[1]).numpy()

    def losses(width: float) -> Floats:
        some = slice(1, None, 4) if len(levels) > 8 else slice(None)
        misses = left - width * about[:, some]
        misses -= _own_quantiles(misses, levels[some])
        return np.asarray((misses * (levels[some] - (misses < 0))).sum(1))

    best = min(WIDTHS if reshape else [1.0], key=lambda x: losses(x).sum())
    width = best if _if_clear(losses(1) - losses(best), found.steps) else 1.0
    shifts = _own_quantiles(left - width * about, levels)
    share = trust(slope * worth[:, None] + (width - 1) * about + shifts)
    return {
        "means": trust(rise * found.means[:, 0] + shift, CLEARLY) * np.array([rise, shift]),  # They are seldom far off.
        "quantiles": share * np.append(slope, shifts),
        "widths": 1 + share * (width - 1),
    }


def _slope(inputs: Floats, errors: Floats, steps: Indices) -> float:
    """By least squares, if it is clear."""
    inputs = inputs - inputs.mean()
    return _if_clear(inputs * (errors - errors.mean()) / (inputs @ inputs + ROUNDING * len(inputs)), steps)


def _if_clear(terms: Floats, steps: Indices) -> float:
    """Their sum, or 0 if chance could give it. Terms of one step are not independent."""
    sums = np.bincount(steps, terms - terms.mean())
    return float(terms.sum()) * bool(abs(terms.sum()) > CLEARLY * np.linalg.norm(sums))


def _own_quantiles(columns: Floats, levels: Floats) -> Floats:
    """``[N]`` each column's quantile at its own level."""
    return np.array([np.quantile(column, level) for column, level in zip(columns.T, levels, strict=True)])
