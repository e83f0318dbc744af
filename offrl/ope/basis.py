"""The functions of a state that values are sums of: one for each entry of a table, or learnt features.

Neither depends on the policy that is judged, so one basis serves every candidate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offrl.data.store import Floats, Indices, Matrix
from offrl.ope.networks import Perceptron, apply
from offrl.ope.rows import LogRows, chunks

WIDTH = 64  # Of the hidden layers.
UPDATES = 1_000
FAINTEST = 1e-4  # Of the first component's variance.


@dataclass(frozen=True, eq=False)
class Tabular:
    """Every entry holds at least one transition."""

    index: Indices  # [M]

    @classmethod
    def of(cls, labels: Indices, log: LogRows) -> "Tabular":
        """A final row in a state where nobody acted joins the step before it."""
        known = np.bincount(labels[: log.acted], minlength=labels.max() + 1) > 0
        return cls((known.cumsum() - 1)[np.where(known[labels], labels, labels[log.previous])])

    @property
    def size(self) -> int:
        return int(self.index.max()) + 1

    def at(self, coefficients: Floats) -> Floats:
        """``[F]`` to ``[M]``."""
        return coefficients[self.index]

    def total(self, weights: Floats, rows: Indices) -> Floats:
        """``[F]``: the weighted sum of the functions at those rows."""
        return np.bincount(self.index[rows], weights, self.size).astype(np.float64)

    def products(self, weights: Floats, first: Indices, second: Indices) -> Floats:
        """``[F, F]``: the weighted sum of outer products."""
        size = self.size
        flat = np.bincount(self.index[first] * size + self.index[second], weights, size * size)
        return flat.reshape(size, size).astype(np.float64)

    def lengths(self, metric: Floats, rows: Indices) -> Floats:
        """The quadratic form of the functions at each of those rows."""
        return metric.diagonal()[self.index[rows]]


@dataclass(frozen=True, eq=False)
class Features:
    """The same operations, on columns of which the first is constant and the others are white."""

    matrix: Matrix  # [M, F]
    of: Callable[[Tensor], Tensor]  # From any [B, D] inputs.

    @property
    def size(self) -> int:
        return int(self.matrix.shape[1])

    def at(self, coefficients: Floats) -> Floats:
        return np.concatenate([self.matrix[part] @ coefficients for part in chunks(*self.matrix.shape)])

    def total(self, weights: Floats, rows: Indices) -> Floats:
        parts = (weights[part] @ self.matrix[rows[part]] for part in chunks(len(rows), self.size))
        return sum(parts, np.zeros(self.size))

    def products(self, weights: Floats, first: Indices, second: Indices) -> Floats:
        parts = (
            (self.matrix[first[part]] * weights[part, None]).T @ self.matrix[second[part]].astype(np.float64)
            for part in chunks(len(first), self.size)
        )
        return sum(parts, np.zeros((self.size, self.size)))

    def lengths(self, metric: Floats, rows: Indices) -> Floats:
        parts = (self.matrix[rows[part]].astype(np.float64) for part in chunks(len(rows), self.size))
        return np.concatenate([np.einsum("ij,ij->i", rows @ metric, rows) for rows in parts])


Basis = Tabular | Features


def learn_features(
    log: LogRows, numbers: Matrix, actions: int, behavior: Perceptron, rng: np.random.Generator
) -> Features:
    """The inputs, the hidden layer of a network that predicts what each action leads to, and the propensities.

    The network learns the reward, the end, and the behaviour policy's return over a short and a long horizon. With the
    propensities among the features, the solve balances whatever the behaviour policy acted on.
    """
    store, inputs = log.store, torch.from_numpy(numbers)
    outcomes = [store.rewards, store.terminated, *(_ahead(log, log.gamma * fade) for fade in (0.8, 0.97))]
    targets = torch.from_numpy(np.stack([(x - x.mean()) / (x.std() or 1) for x in outcomes], 1, dtype=np.float32))
    network, taken = Perceptron(inputs.shape[1], WIDTH, (actions + 1) * len(outcomes), rng), torch.tensor(store.actions)
    heads = torch.cat([torch.eye(actions), torch.ones(actions, 1)], 1)[:, :, None]  # Its own, and one that all share.

    def loss(outputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        used = heads[taken[rows]]
        errors = (outputs.view(len(rows), actions + 1, -1) * used).sum(1) - targets[rows]
        return errors.square().sum(), (used * errors[:, None]).flatten(1)

    network.fit(inputs, loss, store.episodes, UPDATES, rng)
    some = inputs[rng.permutation(len(inputs))[:50_000]]
    linear, propensities = _whitening(some, WIDTH), _whitening(behavior(some).softmax(1), WIDTH // 8)

    def raw(rows: Tensor) -> Tensor:
        return torch.cat([linear(rows), network.hidden(rows), propensities(behavior(rows).softmax(1))], 1)

    white = _whitening(raw(some), 3 * WIDTH)

    def features(rows: Tensor) -> Tensor:
        return torch.cat([torch.ones(len(rows), 1), white(raw(rows))], 1)

    return Features(apply(features, inputs).numpy(), features)


def _ahead(log: LogRows, discount: float) -> Floats:
    """``[N]`` discounted sums of the rewards to come. An episode that was cut off goes on at the mean reward."""
    usual = log.store.rewards.mean(dtype=np.float64) / (1 - discount * np.mean(~log.store.terminated))
    return log.store.returns_to_go(discount, lambda *_: float(usual))


def _whitening(columns: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """The map to at most ``count`` principal components, each with a variance of 1, the largest last."""
    from sklearn.decomposition import PCA  # An untuned run never waits for it.

    with np.errstate(invalid="ignore"):  # Columns that never vary have no shares of the variance.
        pca = PCA(svd_solver="covariance_eigh").fit((columns - (middle := columns.mean(0))).double().numpy())
    variances = pca.explained_variance_ * (1 - 1 / len(columns))
    kept = np.flatnonzero(variances > max(FAINTEST * variances[0], 1e-10))[:count][::-1]
    scaled = torch.from_numpy(pca.components_[kept].T / np.sqrt(variances[kept])).float()
    return lambda rows: (rows - middle) @ scaled
