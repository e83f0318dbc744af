"""The advantages of runs on one log. Each set of episodes is solved once, so a search's folds serve its run too."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.dataset import Dataset
from offrl.data.splits import others
from offrl.data.store import Flags, Floats, Indices, Store
from offrl.models.advantage import plain_inputs
from offrl.models.layers import scaler
from offrl.models.model import fit_scalers
from offrl.ope.adjustment import seen_propensities
from offrl.ope.rows import LogRows, chunks, sample
from offrl.policy.compliance import permitted
from offrl.runs.run import Run
from offrl.runtime.hardware import threads
from offrl.training.advantage.solve import Solved, solve

LARGEST = (1_000_000, 2**28)  # The most steps, and observed numbers in them. Their terms then take about 1 GB.
HIGHEST_GAMMA = 0.999  # Without any discount, values that never end would have no solution.


class Solution(NamedTuple):
    solved: Solved
    inputs: Callable[[Indices], Tensor]  # [B, F], from rows of the log's observations.
    allowed: Callable[[Indices], Flags]  # [B, A], likewise.


class Solver:
    """``weights`` gives those of the learnable steps, from a run's window and whether it adjusts."""

    def __init__(self, data: Dataset, weights: Callable[[int, bool], Floats | None]) -> None:
        self._data, self._weights, self._known = data, weights, dict[Hashable, Solution]()
        self._permitted = cache(partial(permitted, data.learnable))

    def __call__(self, runs: Sequence[Run]) -> list[Solution]:
        """Side by side, each on one thread, so that the results do not depend on their number."""
        new = {_key(run): (run, self._weights(1, run.plan.adjust)) for run in runs if _key(run) not in self._known}
        cores = torch.get_num_threads()
        with threads(1), ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            self._known |= zip(new, pool.map(lambda job: self._solve(*job), new.values()), strict=True)
        return [self._known[_key(run)] for run in runs]

    @torch.no_grad()
    def _solve(self, run: Run, weights: Floats | None) -> Solution:
        whole, shape = self._data.learnable, run.architecture
        numbers = self._data.episode_numbers[others(self._data.store.num_episodes, run.data.held_out)]
        own = whole.select(np.flatnonzero(np.isin(whole.episode_numbers, numbers)))
        scalers = nn.ModuleList(scaler(leaf) for leaf in shape.fields)
        fit_scalers(scalers, shape.fields, own.store)

        def inputs(rows: Indices) -> Tensor:
            leaves, width = own.store.observations.values(), sum(int(np.prod(leaf.shape)) for leaf in shape.fields)
            parts = ([torch.from_numpy(leaf[rows[part], None]) for leaf in leaves] for part in chunks(len(rows), width))
            scaled = ([scale(x, None) for scale, x in zip(scalers, part, strict=True)] for part in parts)
            return torch.cat([plain_inputs(shape.fields, part) for part in scaled])

        some = sample(own, steps=LARGEST[0], values=LARGEST[1], seed=0)
        log = LogRows.of(some, gamma=min(run.plan.gamma, HIGHEST_GAMMA))
        rewards = (log.store.rewards - shape.center * (1 - log.discounts)) / shape.scale
        counts = np.ones(log.acted) if weights is None else _at_rows(whole.store, weights, log.store.rows)
        masks = self._permitted(run.plan.forbid) if run.plan.forbid else log.store.action_masks

        def allowed(rows: Indices) -> Flags:
            return np.ones((len(rows), shape.actions), np.bool_) if masks is None else masks[rows]

        chances = seen_propensities(log, some, window=1)
        solved = solve(log, inputs(log.rows).numpy(), chances, rewards, counts, allowed(log.store.rows))
        return Solution(solved, inputs, allowed)


def _at_rows(store: Store, column: Floats, rows: Indices) -> Floats:
    order = store.rows.argsort()
    return column[order[np.searchsorted(store.rows, rows, sorter=order)]]


def _key(run: Run) -> Hashable:
    plan, shape = run.plan, run.architecture
    return tuple(run.data.held_out), plan.gamma, plan.forbid, plan.adjust, shape.center, shape.scale
