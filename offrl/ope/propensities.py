"""How likely the behaviour policy was to take each action, and the weight that this gives each step."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from offrl.data.store import Floats, Matrix
from offrl.errors import DatasetError
from offrl.ope.basis import UPDATES, WIDTH, Basis, Tabular
from offrl.ope.networks import Perceptron, apply, cross_entropy
from offrl.ope.rows import LogRows

IMPOSSIBLE = 5.0  # Standard errors by which logged propensities must miss, to be disbelieved.
TRUNCATION = 0.5  # Ratios stop at the number of steps to this power (Ionides 2008).
CONCLUSIVE_STAYS = 50


class Ratios(NamedTuple):
    """Where the log lacks the policy's action, the behaviour policy's own actions stand in for it."""

    plain: Floats  # [N], the policy's chance of the logged action over the behaviour policy's.
    used: Floats  # [N], the same for the policy with its stand-in.
    unsupported: Floats  # [N], the chance that the behaviour policy stands in.


def counted_propensities(log: LogRows, table: Tabular, actions: int) -> Matrix:
    """``[N, A]``: each action's share of the steps in the same state."""
    pairs = table.index[: log.acted] * actions + log.store.actions
    counts = np.bincount(pairs, minlength=table.size * actions).reshape(-1, actions)
    shares: Matrix = (counts / counts.sum(1, keepdims=True)).astype(np.float32)[table.index[: log.acted]]
    return shares


def learnt_propensities(
    log: LogRows, numbers: Matrix, actions: int, rng: np.random.Generator
) -> tuple[Matrix, Perceptron]:
    """``[N, A]``, and the network that predicts the logged action. An action that was never logged has no chance."""
    store, inputs = log.store, torch.from_numpy(numbers[: log.acted])
    network, taken, sure = (
        Perceptron(inputs.shape[1], WIDTH, actions, rng),
        torch.tensor(store.actions),
        torch.eye(actions),
    )
    prior = torch.bincount(taken, minlength=actions).log().clamp(min=-1e4).expand(len(inputs), -1)
    if store.action_masks is not None:
        allowed = torch.from_numpy(store.action_masks[store.rows]) | (sure[taken] > 0)
        prior = torch.where(allowed, prior, -1e4)
    network.fit(inputs, lambda x, rows: cross_entropy(x + prior[rows], sure[taken[rows]]), store.episodes, UPDATES, rng)
    return (apply(network, inputs) + prior).softmax(1).numpy(), network


def believable(log: LogRows, fitted: Matrix, titles: tuple[str, ...]) -> bool:
    """Test the logged propensities against the logged actions. False if they are too high, and an error if too low.

    If they are true, the steps that took an action, each counted one over its chance times, add up to the
    steps at which that action was possible. That is at most all of them, and about all where it is common.
    """
    store = log.store
    if store.action_probs is None:
        return False
    inverse, believed = 1 / np.maximum(store.action_probs.astype(np.float64), 1e-12), True
    for action in np.unique(store.actions):
        counted = np.where(store.actions == action, inverse, 0)
        if _errors(counted - 1) > IMPOSSIBLE and counted.mean() > 1.05:
            raise DatasetError(
                f"The logged propensities do not fit the actions: by them, action {titles[action]} would have been "
                f"taken {counted.mean():.1f} times less often than it was. Each row needs the chance of the action "
                "that was taken there, and a propensity score is the chance of one fixed action. Correct the column "
                "(with two actions, 1 - score where the other was taken), name another with --field action_prob=, "
                "or remove it, and the chances will be fitted."
            )
        common = fitted[:, action] > 0.2
        if common.any() and _errors(common * (1 - counted)) > IMPOSSIBLE and counted[common].mean() < 0.8:
            believed = False
    return believed


def _errors(terms: Floats) -> float:
    """By how many standard errors the terms' sum lies above zero. Given the past, each has a mean of zero."""
    return float(terms.sum() / (math.sqrt(np.square(terms).sum()) or 1))


def ratios(log: LogRows, basis: Basis, policy: Matrix, fitted: Matrix, logged: Matrix | None) -> Ratios:
    """From the ``[N, A]`` chances of the policy and the fitted logger, and the ``[N]`` logged ones if believed.

    What truncation cuts off the ratios is unsupported.
    """
    store, steps = log.store, np.arange(log.acted)
    wanted, cap = policy[steps, store.actions].astype(np.float64), log.acted**TRUNCATION
    guessed = np.maximum(fitted[steps, store.actions].astype(np.float64), 1e-12)
    plain = wanted / (guessed if logged is None else logged)
    lacking = np.maximum(policy - cap * fitted, 0).sum(1, dtype=np.float64)
    if not isinstance(basis, Tabular):
        return Ratios(plain, np.minimum(plain, cap) + lacking, lacking)
    # In a table the weights of a state's steps can add up to just what they should.
    index = basis.index[steps]
    counts, kept = np.bincount(index), np.minimum(plain, cap)
    if log.gamma == 1:  # Nothing else ends a stay, and a few steps without an exit do not show that there is none.
        trapped = _trapped(log, basis, kept + lacking > 0) & (np.bincount(index, kept > 0) < CONCLUSIVE_STAYS)
        lacking = np.where(trapped[index], np.maximum(lacking, 0.5), lacking)
    totals = np.bincount(index, kept)
    lacking = np.where(totals > 0, np.bincount(index, lacking) / counts, 1)[index]
    return Ratios(plain, kept * (1 - lacking) * (counts / np.maximum(totals, 1e-300))[index] + lacking, lacking)


def _trapped(log: LogRows, table: Tabular, taken: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The states from which the ``[N]`` steps that are ``taken`` never lead to a termination."""
    here, there = table.index[: log.acted][taken], table.index[log.following][taken]
    free = np.bincount(here, log.store.terminated[taken], table.size) > 0
    here, there = np.divmod(np.unique(here * table.size + there), table.size)
    while (reached := here[free[there] & ~free[here]]).size:
        free[reached] = True
    return ~free
