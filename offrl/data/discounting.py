"""What gamma is for: each step, or each period that passes. Or else the log gives each step's own discount."""

from dataclasses import replace

import numpy as np

from offrl.config.periods import DAYS
from offrl.data.dataset import Dataset
from offrl.data.store import Store
from offrl.data.tables.association import associated, ranks
from offrl.errors import ConfigError, DatasetError, Question

UNEVEN = 1.2  # The ratio of two common actions' mean gaps, from which it matters what gamma is for.


def discounted(data: Dataset, per: str) -> Dataset:
    """With a gamma that is for each such period. An empty ``per`` is each step."""
    logged, names = data.logged, data.context.names("time")
    if per in DAYS:
        if logged.gammas is not None:
            raise ConfigError(f"{data.context.names('gamma')[0]} gives each step's discount. Give --per step, or none.")
        if logged.lengths.max() == 1 and logged.terminated.all():
            return data
        if logged.gaps is None:
            raise ConfigError(f"--per {per} needs each decision's time, as a date or a number. Give --field time=NAME.")
        if data.context.dated == (per == "unit"):
            kind, remedy = ("dates", "day, or another period") if data.context.dated else ("plain numbers", "unit")
            raise ConfigError(f"{names[0]} holds {kind}. Give --per {remedy}.")
        if (faulty := ~(logged.gaps >= 0)).any():
            raise DatasetError(
                f"--per {per} needs the time from each step to the next, but {names[0]} is empty or goes back after "
                f"row {data.file_rows[faulty].min():,}. Correct it, or give --per step."
            )
    period = DAYS.get(per)
    return data if period == logged.period else replace(data, logged=replace(logged, period=period))


def period_of(store: Store, *, dated: bool) -> str:
    """The word for what its gamma is for. It is "column" if each step has its own."""
    if store.gammas is not None:
        return "column"
    periods = (name for name, days in DAYS.items() if days == store.period and (name != "unit") == dated)
    return next(periods, "step")


def described(gamma: float, per: str) -> str:
    return "each step's own gamma" if per == "column" else f"gamma {gamma:g}" + f" for each {per}" * (per != "step")


def check_discount(data: Dataset, gamma: float, *, given: bool, per: str) -> None:
    """Ask what gamma is for, if a discount for each step would favour the actions that are slow to be followed up."""
    store = data.store
    if store.gammas is not None:
        if given:
            raise ConfigError(f"{data.context.names('gamma')[0]} gives each step's discount. Leave --gamma out.")
        return
    if per or gamma in (0, 1) or store.gaps is None:
        return
    known = (np.append(store.steps[1:], 0) > 0) & (store.gaps >= 0)
    gaps, actions = store.gaps[known], store.actions[known]
    if not len(gaps) or not associated(ranks(gaps), actions):
        return
    counts = np.bincount(actions)
    common = np.flatnonzero(counts >= counts.max() / 100)
    means = np.bincount(actions, gaps)[common] / counts[common]
    if means.max() > UNEVEN * means.min():
        quick, slow = (data.schema.actions.titles[common[x]] for x in (means.argmin(), means.argmax()))
        period = "day" if data.context.dated else "unit"
        raise Question(
            f"What is --gamma {gamma:g} for? By {data.context.names('time')[0]}, the next decision comes "
            f"{means.min():.3g} {period}s after {quick} and {means.max():.3g} after {slow}, on average. A discount for "
            f"each step would not count the wait. Give --per {period} with a --gamma for one {period}, such as "
            f"{gamma ** (1 / gaps.mean()):.4g}, or --per step."
        )
