"""The estimators that training consults. Each is learnt once, for the search and for the price alike."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from offrl.data.dataset import Dataset
from offrl.data.store import Indices
from offrl.errors import DatasetError
from offrl.ope.estimator import Estimator
from offrl.runs.run import Run

ESTIMATED = (100_000, 2**28)  # The most steps, and the most observed numbers in them.


class Estimators:
    """It keeps the last one, since a sweep may need many."""

    def __init__(self, data: Dataset) -> None:
        self._data, self._last = data, dict[Hashable, Estimator]()

    def __call__(self, run: Run, episodes: Indices) -> Estimator:
        """Of those of the log's episodes."""
        if (
            key := (run.plan.gamma, run.plan.window, run.plan.seed, _acts_on_earned(run), episodes.tobytes())
        ) not in self._last:
            self._last = {key: _learnt(run, self._data.select(episodes))}
        return self._last[key]


def _learnt(run: Run, data: Dataset) -> Estimator:
    """Logged propensities that cannot be true are for ``offrl eval`` to refuse. Training does without them."""
    estimator_of = partial(
        Estimator,
        gamma=run.plan.gamma,
        window=run.plan.window,
        seed=run.plan.seed,
        size=ESTIMATED,
        earned=_acts_on_earned(run),
    )
    try:
        estimator = estimator_of(data)
    except DatasetError:
        estimator = estimator_of(replace(data, logged=replace(data.logged, action_probs=None)))
    with suppress(DatasetError):
        return estimator if estimator.on_policy else estimator.variant(limited=True)
    return estimator


def _acts_on_earned(run: Run) -> bool:
    carried = run.architecture.carried
    return bool(run.architecture.utility and carried and (carried.earned or carried.discounted or carried.deadline))
