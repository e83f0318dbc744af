"""Solving a lookup table for a risk: dynamic programming over its states, a grid of stocks, and a few mixes.

Arrays are ``[S, U, M, A]`` for the cells, and ``[K, U, M]`` for the nodes.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from offrl.data.store import Floats, Indices
from offrl.models.heads import midpoints
from offrl.models.lookup import Rows
from offrl.models.model import LookupTable
from offrl.models.stock import ROOTS, SLOPE, Stock, utility
from offrl.policy.rule import Rule
from offrl.training.tally import FAINT, LONGEST, ROUNDS, Tally, fill

PRIOR = 1.0  # Steps at its state's mean that each cell gets. A rare action's tail is otherwise taken for safe.
SETTLED = 1e-4
ROUNDED = 0.01  # In spreads. Steps whose rewards are this near are moved together.
MOST_MOVES = 2**23  # Kinds of step times stocks.
WALKS = 2**20  # For the quantiles, over all nodes, stocks and mixes. Four times as many go over all the cells.


class StockedTable:
    """Fills in ``model``, from the ``[N]`` scaled rewards of the tally's steps, and any costs."""

    def __init__(self, model: LookupTable, cells: Tally, rewards: Floats, costs: Floats | None) -> None:
        self._model, self._cells, self._rewards = model, cells, rewards
        self._amounts = model.span.amount(torch.linspace(0, 1, model.stocks)).double().numpy()
        self._plain, self._discounted, final = self._moves()
        kind = model.architecture.utility
        self._heads = [
            (model.utility, final, self._discounted if kind == "cvar" else self._plain),
            (model.head.means, cells.totals(rewards).reshape(-1, 1), self._discounted),
        ]
        if model.cost and costs is not None:
            self._heads.append((model.cost.means, cells.totals(costs).reshape(-1, 1), self._discounted))

    def solve(self, rule: Rule, mask: Tensor | None, rng: np.random.Generator) -> float:
        """``mask`` is the nodes'. Gives the last change in the values."""
        model, cells = self._model, self._cells
        shape = len(cells.states), model.stocks, len(ROOTS)
        grids = np.meshgrid(cells.states, self._amounts, np.square(ROOTS), indexing="ij")
        states, amount, mix = (torch.from_numpy(x.ravel()).float() for x in grids)
        features = model.stocked(states[None, :, None], Stock(amount, mix, 0 * mix))
        mask = None if mask is None else mask.repeat_interleave(shape[1] * shape[2], 0)
        at_nodes, moved = np.zeros((len(self._heads), *shape)), np.inf
        if model.cloning:
            self._fill(
                model.cloning, np.log(np.maximum(cells.chances, 1e-30))[:, None, None] + np.zeros((*shape[1:], 1))
            )
        for _ in range(ROUNDS):
            tables = [
                self._backed_up(paid, moves, x) for (_, paid, moves), x in zip(self._heads, at_nodes, strict=True)
            ]
            for (rows, _, _), table in zip(self._heads, tables, strict=True):
                self._fill(rows, table)
            self._fill(model.slope, self._slopes(tables[0].mean(3)))
            chosen = rule.choose(model, features, mask).numpy().reshape(shape)
            before, at_nodes = (
                at_nodes,
                np.stack([np.take_along_axis(x[cells.states], chosen[..., None], 3)[..., 0] for x in tables]),
            )
            if (moved := float(np.abs(at_nodes - before).max())) < SETTLED:
                break
        self._fill(model.head.quantiles, self._quantiles(chosen, at_nodes[1], rng))
        return moved

    def _moves(self) -> tuple[csr_array, csr_array, Floats]:
        """``[S * A * U, K * U]`` counts and sums of discounts, and ``[S * A, U]`` sums of the utility that is sure."""
        cells, size, kind = self._cells, self._model.stocks, self._model.architecture.utility
        keys = np.column_stack(
            [cells.cell, cells.node * (cells.going > 0), (self._rewards / ROUNDED).round(), cells.going.round(3)]
        )
        _, firsts, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
        chances = np.minimum(counts * MOST_MOVES / (size * len(firsts)), 1)
        kept = np.random.default_rng(0).random(len(firsts)) < chances
        at, weights = firsts[kept], (counts / chances)[kept]
        cell = cells.cell[at]
        weights = (weights * cells.counts.ravel()[cell] / np.bincount(cell, weights)[cell])[:, None]
        going, excess = cells.going[at, None], self._amounts + self._rewards[at, None]
        following = excess / np.maximum(going, 1e-9)
        # Below the lowest stock, a shortfall goes on growing.
        beyond = going * np.minimum(following - self._amounts[0], 0) * (kind == "cvar")
        sure = np.where(going > 0, beyond, utility(kind, torch.from_numpy(excess)).numpy())
        rows, place = cell[:, None] * size + np.arange(size), self._places(following)
        low = np.minimum(place.astype(np.int64), size - 2)
        columns, shares = (
            cells.node[at, None] * size + np.stack([low, low + 1]),
            np.stack([low + 1 - place, place - low]),
        )
        index, shape = (np.tile(rows.ravel(), 2), columns.ravel()), (cells.counts.size * size, len(cells.states) * size)
        plain, discounted = (csr_array(((shares * weights * x).ravel(), index), shape) for x in (going > 0, going))
        return (
            plain,
            discounted,
            np.bincount(rows.ravel(), (sure * weights).ravel(), shape[0]).reshape(-1, size).astype(np.float64),
        )

    def _backed_up(self, paid: Floats, moves: csr_array, at_nodes: Floats) -> Floats:
        counts, (_, size, mixes) = self._cells.counts[:, None, None], at_nodes.shape
        totals = paid[..., None] + (moves @ at_nodes.reshape(-1, mixes)).reshape(-1, size, mixes)
        totals = totals.reshape(len(counts), -1, size, mixes).transpose(0, 2, 3, 1)
        usual = totals.sum(3, keepdims=True) / counts.sum(3, keepdims=True)
        return np.asarray((totals + PRIOR * usual) / (counts + PRIOR))

    def _slopes(self, utilities: Floats) -> Floats:
        """As ``Model.utilities`` has them, from ``[S, U, M]``."""
        less = self._places(self._amounts - SLOPE).astype(np.int64)
        return np.asarray(
            (utilities - utilities[:, less]) / np.maximum(self._amounts - self._amounts[less], 1e-9)[:, None]
        )

    def _quantiles(self, chosen: Indices, values: Floats, rng: np.random.Generator) -> Floats:
        """``[S, U, M, A, N]``, of one logged step and then a walk through the log's steps."""
        cells, count, (states, actions) = self._cells, self._model.architecture.outputs, self._cells.counts.shape
        walks = max(WALKS // chosen.size, 8)
        node, stock, mix = (np.repeat(x.ravel(), walks) for x in np.indices(chosen.shape))
        amount, returns, decay, live = (
            self._amounts[stock],
            np.zeros(len(node)),
            np.ones(len(node)),
            np.arange(len(node)),
        )
        for _ in range(LONGEST):
            step = cells.draw(
                cells.states[node[live]] * actions + chosen[node[live], stock[live], mix[live]], PRIOR, rng
            )
            returns[live] += decay[live] * self._rewards[step]
            node[live], decay[live] = cells.node[step], decay[live] * cells.going[step]
            amount[live], stock[live] = self._after(amount[live], step)
            if not len(live := live[decay[live] > 10 * FAINT]):
                break
        later = (returns + decay * values[node, stock, mix]).reshape(*chosen.shape, walks)
        draws = max(4 * WALKS // (cells.counts.size * chosen[0].size), 2 * count)
        state, stock, mix, action, _ = np.ogrid[:states, : chosen.shape[1], : chosen.shape[2], :actions, :1]
        step = cells.draw((state * actions + action).repeat(draws, 4), PRIOR, rng)
        onward = later[cells.node[step], self._after(self._amounts[stock], step)[1], mix, np.arange(draws) % walks]
        ranks = (midpoints(count).numpy() * draws).astype(np.int64)
        return np.sort(self._rewards[step] + cells.going[step] * onward, 4)[..., ranks]

    def _after(self, amount: Floats, step: Indices) -> tuple[Floats, Indices]:
        """The stock after those steps, and the nearest on the grid."""
        amount = ((amount + self._rewards[step]) / np.maximum(self._cells.going[step], 1e-9)).clip(-1e9, 1e9)
        return amount, self._places(amount).round().astype(np.int64)

    def _places(self, amounts: Floats) -> Floats:
        return np.asarray(self._model.span.place(torch.from_numpy(amounts)).numpy() * (self._model.stocks - 1))

    def _fill(self, rows: Rows, values: Floats) -> None:
        fill(rows.table.view(-1, *values.shape[1:]), values)
