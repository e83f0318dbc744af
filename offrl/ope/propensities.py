"""How likely the behaviour policy was to take each action, and the weight that this gives each step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from offrl.data.store import Flags, Floats, Matrix
from offrl.intervals import ROUNDING
from offrl.ope.basis import Basis, Tabular
from offrl.ope.constants import FEWEST
from offrl.ope.networks import Perceptron, apply, fitted
from offrl.ope.rows import LogRows


class Ratios(NamedTuple):
    """Where the log lacks the policy's action, the behaviour policy's own actions stand in for it."""

    plain: Floats  # [N], the policy's chance of the logged action over the behaviour policy's.
    used: Floats  # [N], the same for the policy with its stand-in.
    unsupported: Floats  # [N], the chance that the behaviour policy stands in.


def counted_propensities(log: LogRows, table: Tabular, actions: int) -> Matrix:
    """``[M, A]``: each action's share of the steps in the same state."""
    pairs = table.index[: log.acted] * actions + log.store.actions
    counts = np.bincount(pairs, log.counts, table.size * actions).reshape(-1, actions)
    shares: Matrix = (counts / counts.sum(1, keepdims=True)).astype(np.float32)[table.index]
    return shares


def learnt_propensities(log: LogRows, inputs: Tensor, actions: int, seed: int) -> tuple[Matrix, Perceptron]:
    """``[M, A]``, and the network that predicts the logged action. An action that was never logged has no chance."""
    store, taken = log.store, torch.tensor(log.store.actions)
    prior = (
        torch.bincount(taken, torch.tensor(log.counts), actions).float().log().clamp(min=-1e4).expand(len(inputs), -1)
    )
    if store.action_masks is not None:
        allowed = torch.tensor(store.action_masks[log.rows]).index_put(
            (torch.arange(log.acted), taken), torch.tensor(True)
        )
        prior = torch.where(allowed, prior, -1e4)
    network = fitted(
        log, inputs, actions, lambda x, at: cross_entropy(x + prior[at], taken[at], reduction="none"), seed
    )
    return (apply(network, inputs) + prior).softmax(1).numpy(), network


def ratios(log: LogRows, basis: Basis, policy: Matrix, fitted: Matrix, logged: Matrix | None) -> Ratios:
    """From the policy's ``[N, A]`` chances, the ``[M, A]`` fitted propensities, and any ``[N]`` logged ones.

    They stop at the root of the number of steps (Ionides 2008), and what that cuts off is unsupported.
    """
    store, steps = log.store, np.arange(log.acted)
    wanted, cap = policy[steps, store.actions].astype(np.float64), log.acted**0.5
    guessed = np.maximum(fitted[steps, store.actions].astype(np.float64), 1e-12)
    plain = wanted / (guessed if logged is None else logged)
    lacking = np.maximum(policy - cap * fitted[: log.acted], 0).sum(1, dtype=np.float64)
    if not isinstance(basis, Tabular):
        return Ratios(plain, np.minimum(plain, cap) + lacking, lacking)
    # In a table the weights of a state's steps can add up to just what they should.
    index, kept, counts = basis.index[steps], np.minimum(plain, cap), np.maximum(log.counts, ROUNDING)
    if not (
        log.is_discounted or log.timed
    ):  # Nothing else ends a stay, and a few episodes without an exit do not show that there is none.
        stays = np.unique((index * len(log.starts) + store.episodes)[kept > 0]) // len(log.starts)
        trapped = _trapped(log, basis, kept + lacking > 0) & (np.bincount(stays, minlength=basis.size) < FEWEST)
        lacking = np.where(trapped[index], np.maximum(lacking, 0.5), lacking)
    sizes, totals = np.bincount(index, counts), np.bincount(index, counts * kept)
    lacking = np.where(totals > 0, np.bincount(index, counts * lacking) / sizes, 1)[index]
    return Ratios(plain, kept * (1 - lacking) * (sizes / np.maximum(totals, 1e-300))[index] + lacking, lacking)


def _trapped(log: LogRows, table: Tabular, taken: Flags) -> Flags:
    """The states from which the ``[N]`` steps that are ``taken`` never lead to a termination."""
    here, there = table.index[: log.acted][taken], table.index[log.following][taken]
    free = np.bincount(here, log.store.terminated[taken], table.size) > 0
    here, there = np.divmod(np.unique(here * table.size + there), table.size)
    while (reached := here[free[there] & ~free[here]]).size:
        free[reached] = True
    return ~free
