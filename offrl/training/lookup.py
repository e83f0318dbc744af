"""Solving a lookup table exactly, where a log repeats few states.

A *cell* is a state and an action. Its value is the mean of its own targets, drawn towards its state's mean
plus its action's effect, by as much as foresees left-out steps best. So noise is shrunk, and exact outcomes kept.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from offrl.config.options import Plan
from offrl.data.store import Floats, Indices, Store, spread
from offrl.intervals import effective_size
from offrl.models.encoder import fit_scalers
from offrl.models.heads import midpoints
from offrl.models.lookup import TableHead, distinct
from offrl.models.model import LookupTable, Model
from offrl.policy.rule import plan_rule
from offrl.replay.sampler import resampled
from offrl.replay.transitions import Transitions
from offrl.training.lookup_risk import StockedTable
from offrl.training.objective import borne_price
from offrl.training.prospects import prospects, some_starts
from offrl.training.tally import FAINT, LONGEST, ROUNDS, Tally, fill, padded

SWEEPS, SETTLED = 10, 1e-5  # The backups in a round, and the change at which the rounds end.
WALKS, DRAWS = 2**16, 2**21  # For the quantiles, over all states and all cells.


class Values:
    """One head's means, on their way to the solution."""

    def __init__(self, cells: Tally, head: TableHead, rewards: Floats, lapse: float, limits: tuple[float, float]):
        self.cells, self.head, self.rewards, self.lapse, self.limits = cells, head, rewards, lapse, limits
        self.at_nodes, self.prior = np.zeros(len(cells.states)), 1.0

    @property
    def targets(self) -> Floats:
        """``[N]``."""
        return self.rewards + self.cells.going * self.at_nodes[self.cells.node]

    def back_up(self, chosen: Indices) -> float:
        """Under the ``[K]`` actions. Gives the largest change."""
        cells, before = self.cells, self.at_nodes
        self.prior, paid = cells.prior(self.targets), cells.totals(self.rewards)
        for _ in range(SWEEPS):
            worth = cells.shrunk(paid + (cells.moves @ self.at_nodes).reshape(paid.shape), self.prior)
            own, lapsed = worth[cells.states, chosen], (cells.chances * worth).sum(1)[cells.states]
            self.at_nodes = np.clip(own + self.lapse * (lapsed - own), *self.limits)
        fill(self.head.means.table, worth)
        return float(np.abs(self.at_nodes - before).max())


class TableLearner:
    """What a ``Learner`` is to a network. Its first update solves the table, and later ones change nothing."""

    names, is_large, compiled, captured = ("bellman",), False, False, False

    def __init__(self, plan: Plan, table: LookupTable, store: Store, episodes: Indices, weights: Floats | None) -> None:
        self.plan, self.architecture, self.shape, self._store = plan, table.architecture, id(self), store
        self._own = spread(store.offsets[episodes], store.lengths[episodes])
        if weights is not None:  # As many as they are worth, since copies would pass for evidence.
            self._own = resampled(self._own, weights, round(effective_size(weights[self._own])))
        self.table, self.totals, self.count = table, torch.zeros(1), torch.tensor(0)
        self._starts = some_starts(store, episodes, table.architecture)
        fit_scalers(table.encoder.scalers, table.encoder.fields, store.take(episodes, store.lengths[episodes]))

    def step(self, _: object, transitions: Transitions, processes: object) -> Self:
        """It shares its step with no other, and is that step itself."""
        self._transitions = transitions
        return self

    def __call__(self) -> None:
        if not self.count:
            self._solve(self._transitions)
        self.count += 1

    def close(self) -> None:
        del self._transitions

    def snapshot(self) -> Model:
        return self.table

    def state(self) -> dict[str, Tensor]:
        return {**self.table.state_dict(prefix="online."), "count": self.count, "totals": self.totals}

    def is_finite(self) -> bool:
        return bool(self.totals.isfinite().all())

    def _solve(self, transitions: Transitions) -> None:
        model, shape = self.table, self.architecture
        cells, order, mask = self._cells(transitions)
        paid, discount, ended = transitions.returns.cpu().numpy()[order].T
        rewards = (paid - shape.center * (1 - discount * (1 - ended))) / shape.scale
        costs = 0 if transitions.costs is None else transitions.costs.cpu().numpy()[order] / shape.scale
        spent = (costs - shape.cost[0] * (1 - discount * (1 - ended))) / shape.cost[1] if shape.cost else None
        rule, rng = plan_rule(self.plan, model), np.random.default_rng(self.plan.seed)
        if self._starts:
            steps = transitions.links.cpu()[order][:, 1:4:2].unbind(1)
            rewards = model.beyond_levels(torch.from_numpy(rewards), torch.from_numpy(cells.going), *steps).numpy()
            self.totals += StockedTable(model, cells, rewards, spent).solve(rule, mask, rng)
            model.prospects.copy_(prospects(model, rule, self._starts))
            return
        if model.cloning:
            fill(model.cloning.table, np.log(np.maximum(cells.chances, 1e-30)))
        tables = [Values(cells, model.head, rewards, 0.0, shape.limits)]
        if model.planning:
            price = borne_price(self.plan, shape)
            limits = (-np.inf, np.inf) if price else shape.limits
            tables.append(Values(cells, model.planning, rewards - price * costs, self.plan.lapse, limits))
        if model.cost and spent is not None:
            tables.append(Values(cells, model.cost, spent, 0.0, (-np.inf, np.inf)))
        features = torch.from_numpy(cells.states).float()[None, :, None]
        chosen = rule.choose(model, features, mask).numpy()
        for _ in range(ROUNDS):
            moved, before = max([table.back_up(chosen) for table in tables]), chosen
            chosen = rule.choose(model, features, mask).numpy()
            if moved < SETTLED and np.array_equal(chosen, before):
                break
        own = tables[0]
        self.totals += np.square(own.targets - model.head.means.table.numpy().ravel()[cells.cell]).mean() / 2
        if shape.outputs == 1:
            model.head.quantiles.table.copy_(model.head.means.table[..., None])
            return
        returns = _returns(cells, rewards, cells.states * shape.actions + chosen, own.at_nodes, own.prior, rng)
        lent = own.prior * cells.effects(cells.totals(own.targets)) / (cells.counts + own.prior)  # No draw has it.
        fill(
            model.head.quantiles.table,
            _quantiles(cells, rewards, returns, own.prior, shape.outputs, rng) + lent[..., None],
        )

    def _cells(self, transitions: Transitions) -> tuple[Tally, Indices, Tensor | None]:
        """Learn the states. Gives the cells, the transitions in their order, and the nodes' masks."""
        encoder, actions, leaves = self.table.encoder, self.architecture.actions, self._store.observations.values()
        row, _, next_row, _, action = transitions.links.cpu().numpy()[self._own].T
        rows = np.concatenate([row, next_row])
        firsts, kinds = distinct(leaves, rows)
        examples = encoder.scaled([torch.from_numpy(leaf[rows[firsts]]) for leaf in leaves])
        spare, encoder.known = len(encoder.known), examples[np.unique(kinds[: len(row)])].unique(dim=0)
        here, there = np.split(torch.cat([encoder.nearest(x) for x in examples.split(4096)]).numpy()[kinds], 2)
        known, encoder.known = encoder.known, padded(encoder.known, spare)
        masks = transitions.masks if transitions.permitted is None else transitions.permitted
        allowed = None if masks is None else masks.cpu().numpy()[next_row]
        nodes, node = distinct([there] if allowed is None else [there, allowed], np.arange(len(there)))
        order = np.argsort(here * actions + action, kind="stable")
        _, discount, ended = transitions.returns.cpu().numpy()[self._own[order]].T
        cell = (here * actions + action)[order]
        counts = np.bincount(cell, minlength=len(known) * actions).reshape(-1, actions)
        cells = Tally(cell=cell, node=node[order], going=discount * (1 - ended), counts=counts, states=there[nodes])
        return cells, self._own[order], None if allowed is None else torch.from_numpy(allowed[nodes])


def _returns(
    cells: Tally, rewards: Floats, taken: Indices, values: Floats, prior: float, rng: np.random.Generator
) -> Floats:
    """``[K, W]`` returns of walks from each node through the log's transitions, taking the ``[K]`` cells."""
    node = np.repeat(np.arange(len(taken)), max(WALKS // len(taken), 16))
    returns, decay, live = np.zeros(len(node)), np.ones(len(node)), np.arange(len(node))
    for _ in range(LONGEST):
        step = cells.draw(taken[node[live]], prior, rng)
        returns[live] += decay[live] * rewards[step]
        node[live], decay[live] = cells.node[step], decay[live] * cells.going[step]
        if not len(live := live[decay[live] > FAINT]):
            break
    return np.asarray(returns + decay * values[node]).reshape(len(taken), -1)


def _quantiles(
    cells: Tally, rewards: Floats, returns: Floats, prior: float, count: int, rng: np.random.Generator
) -> Floats:
    """``[S, A, N]``, of one logged step and then one of the ``[K, W]`` returns."""
    draws = int(np.clip(DRAWS // cells.counts.size, 2 * count, WALKS))
    step = cells.draw(np.arange(cells.counts.size)[:, None].repeat(draws, 1), prior, rng)
    later = returns[cells.node[step], rng.integers(returns.shape[1], size=step.shape)]
    ranks = (midpoints(count).numpy() * draws).astype(np.int64)
    return np.sort(rewards[step] + cells.going[step] * later, 1)[:, ranks].reshape(*cells.counts.shape, count)
