"""The advantages of runs on one log. Each set of episodes is solved once, so a search's folds serve its run too."""

import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.config.limit import Limit
from offrl.data.dataset import Dataset
from offrl.data.splits import others
from offrl.data.store import Flags, Floats, Indices, Matrix, Store
from offrl.models.advantage import plain_inputs
from offrl.models.encoder import Encoder
from offrl.models.model import Network
from offrl.ope.adjustment import seen_propensities
from offrl.ope.rows import LogRows, chunks, sample
from offrl.policy.compliance import permitted
from offrl.replay.transitions import logged_inputs
from offrl.runs.run import Run
from offrl.runtime.hardware import threads
from offrl.runtime.team import Team
from offrl.training.advantage.solve import Evidence, Solved, solve
from offrl.training.advantage.terms import Inputs
from offrl.training.architecture import limited_costs
from offrl.training.demand import Demand

LARGEST = (1_000_000, 2**28)  # The most steps, and observed numbers in them. Their terms then take about 1 GB.
HIGHEST_GAMMA = 0.999  # Without any discount, values that never end would have no solution.


class Solution(NamedTuple):
    solved: Solved
    inputs: Callable[[Indices], Tensor]  # [B, F], from rows of the log's observations.
    allowed: Callable[[Indices], Flags]  # [B, A], likewise.


class Solver:
    """``weights`` gives those of the learnable steps, from a run's window and whether it adjusts."""

    def __init__(self, data: Dataset, weights: Callable[[int, bool], Floats | None], team: Team) -> None:
        self._data, self._weights, self._team, self._known = data, weights, team, dict[Hashable, Solution]()
        self._permitted = cache(partial(permitted, data.learnable))

    def __call__(self, runs: Sequence[Run], beside: Callable[[], object] = lambda: None) -> list[Solution]:
        new = list({_key(run): run for run in runs if _key(run) not in self._known}.values())
        shares = self._team.shares(new)[::-1]  # The leader has other work.
        _, *others = self._team.spread("solve", shares, partial(self.solved, beside=beside))
        for share, found in zip(shares[1:], others, strict=False):
            for run, solved in zip(share, found, strict=True):
                self._known[_key(run)] = Solution(solved, *self._reader(run, _encoder(run))[1:])
        return [self._known[_key(run)] for run in runs]

    def solved(self, runs: Sequence[Run], beside: Callable[[], object] = lambda: None) -> list[Solved]:
        """Side by side, each on one thread, so that the results do not depend on their number."""
        # The threads must not work these out side by side.
        jobs = [(run, _encoder(run), self._weights(run.plan.window, run.plan.adjust)) for run in runs]
        cores = torch.get_num_threads()
        with threads(1), ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            other = pool.submit(beside)
            self._known |= zip(map(_key, runs), pool.map(lambda job: self._solve(*job), jobs), strict=True)
            other.result()
        return [self._known[_key(run)].solved for run in runs]

    @torch.no_grad()
    def _reader(
        self, run: Run, encoder: Encoder
    ) -> tuple[Dataset, Callable[[Indices], Tensor], Callable[[Indices], Flags]]:
        """The run's own episodes, and the functions of its ``Solution``."""
        whole, shape = self._data.learnable, run.architecture
        numbers = self._data.episode_numbers[others(self._data.store.num_episodes, run.data.held_out)]
        own = whole.select(np.flatnonzero(np.isin(whole.episode_numbers, numbers)))
        encoder.fit(own.store)
        masks = self._permitted(run.plan.forbid) if run.plan.forbid else whole.store.action_masks
        steps = np.zeros(whole.logged.rows.max() + 2, np.int64)
        steps[whole.logged.rows + 1] = whole.logged.steps + 1  # A final observation's too.
        steps[whole.logged.rows] = whole.logged.steps

        def inputs(rows: Indices) -> Tensor:
            parts = (rows[part] for part in chunks(len(rows), encoder.first_weights.shape[1]))
            given = (logged_inputs(whole.logged, x, steps[x], shape.window, history=bool(shape.past)) for x in parts)
            prepared = (encoder.prepare(x.observation, x.padding_mask, x.past) for x in given)
            return torch.cat([plain_inputs(shape.fields, x, shape.window) for x in prepared])

        def allowed(rows: Indices) -> Flags:
            return np.ones((len(rows), shape.actions), np.bool_) if masks is None else masks[rows]

        return own, inputs, allowed

    @torch.no_grad()
    def _solve(self, run: Run, encoder: Encoder, weights: Floats | None) -> Solution:
        whole, shape, (own, inputs, allowed) = self._data.learnable, run.architecture, self._reader(run, encoder)
        some = sample(own, steps=LARGEST[0], values=LARGEST[1] // shape.window, seed=0)
        log = LogRows.of(some, gamma=run.plan.gamma)
        log = replace(log, gammas=np.minimum(log.gammas, HIGHEST_GAMMA))
        rewards = (log.store.rewards - shape.center * (1 - log.discounts)) / shape.scale
        counts = np.ones(log.acted) if weights is None else _at_rows(whole.store, weights, log.store.rows)
        chances, values = seen_propensities(log, some, window=shape.window), Inputs(inputs(log.rows).numpy(), log.acted)
        evidence = Evidence(log, values, chances[: log.acted], counts, allowed(log.store.rows))
        solved = _within_limit(run, some, evidence, rewards) if shape.cost else solve(evidence, rewards, evidence.best)
        return Solution(solved, inputs, allowed)


def _encoder(run: Run) -> Encoder:
    with torch.random.fork_rng([]):
        return Network(run.architecture).encoder


def _within_limit(run: Run, data: Dataset, evidence: Evidence, rewards: Floats) -> Solved:
    """The cost is solved for first, under the log's own policy. Each round then has the price that keeps the limit."""
    log, scale, limit, prices = evidence.log, run.architecture.scale, Limit.of(run.plan.limit), [0.0]
    center, spread = run.architecture.cost or (0, 1)
    paid = (limited_costs(data, run.plan.limit, log.store) / scale - center * (1 - log.discounts)) / spread
    cost = solve(
        evidence._replace(log=replace(log, store=replace(log.store, rewards=paid.astype(np.float32)))),
        paid,
        evidence.best,
        1,
    )
    costs = spread * evidence.at_steps(cost.sparse)
    visits = (log.shares[log.episodes] * log.decay)[: log.acted]
    logged = visits @ costs[np.arange(log.acted), log.store.actions]
    worth = cost.worth_at(evidence.inputs.values).double().numpy()
    room = limit.sign * limit.bound / scale - center - spread * log.shares @ log.returns(paid, worth)

    def choose(each: Matrix) -> Indices:
        demand = Demand(each, costs, evidence.allowed)
        found = (
            run.plan.price
            if "price" in run.config.given
            else demand.lowest(lambda x: visits @ demand.spent(x) - logged <= room)
        )
        prices.append(demand.price_for(-math.inf) if found is None else found)
        return demand.chosen(prices[-1])

    return replace(solve(evidence, rewards, choose), cost=cost.sparse, price=prices[-1])


def _at_rows(store: Store, column: Floats, rows: Indices) -> Floats:
    order = store.rows.argsort()
    return column[order[np.searchsorted(store.rows, rows, sorter=order)]]


def _key(run: Run) -> Hashable:
    plan, shape = run.plan, run.architecture
    options = plan.gamma, plan.forbid, plan.adjust, plan.limit, run.config.given.get("price")
    return tuple(run.data.held_out), *options, shape.window, shape.past, shape.center, shape.scale
