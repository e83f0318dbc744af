"""The last layer of a head: linear outputs for each action, of which a step computes only those that it uses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.losses import pick_quantile_value_by_action
from offrl.models.layers import uniform
from offrl.runtime.kernels.ops import dense, has_layer_kernels, picked_linear

OWN_SHARE = 0.3
# With fewer outputs an action, the dense product beats grouping the rows by action.
FEWEST_PICKED = 8
MANY_ACTIONS, FACTORS = 256, 15  # With more actions than the first, they share that many factors.


class HeadSize(NamedTuple):
    members: int  # E
    features: int  # H
    actions: int  # A
    outputs: int  # N
    support: tuple[float, float]  # The lowest and highest return worth representing.
    dueling: bool = False
    factors: int = 0  # K, if the actions share that many.


class ActionLinear(nn.Module):
    """``N`` linear outputs for each of ``A`` actions.

    With ``dueling``, an action's weights are shared ones plus a damped part of its own (after Wang et al.
    2016). A rare action then starts from the state's value, which all rows teach, and not from nothing.
    """

    def __init__(self, size: HeadSize) -> None:
        super().__init__()
        shape = size.members, size.actions, size.outputs
        # Small, so that every action starts near the log's mean return, which is 0 in scaled units.
        bound = 0.1 * size.features**-0.5
        self.weight = uniform(*shape, size.features, bound=bound)
        self.bias = nn.Parameter(torch.zeros(shape))
        self.shared = uniform(size.members, 1, size.outputs, size.features, bound=bound) if size.dueling else None

    def shift(self, amounts: Tensor) -> None:
        """Add ``[N]`` amounts to every action's outputs."""
        self.bias.add_(amounts)

    def weights(self) -> Tensor:
        """``[E, A, N, H]``."""
        return self.weight if self.shared is None else self.shared.add(self.weight, alpha=OWN_SHARE)

    def forward(self, features: Tensor) -> Tensor:
        """``[E, B, A, N]``."""
        return per_action(features, self.weights(), self.bias)

    def mean(self, features: Tensor) -> Tensor:
        """``[E, B, A]``: the mean of the outputs is the output of the mean weights."""
        weight = self.weight.sum(2)  # Unlike a mean's, a sum's gradient is a view, and not a tensor of that size.
        if self.shared is not None:
            weight = self.shared.sum(2).add(weight, alpha=OWN_SHARE)
        return affine(features, weight / self.weight.shape[2], self.bias.mean(2))

    def picked(self, features: Tensor, action: Tensor) -> Tensor:
        """``[E * B, N]`` outputs of the ``[B]`` actions."""
        members, _, outputs, _ = self.weight.shape
        if has_layer_kernels(features) and outputs >= FEWEST_PICKED:
            return picked_linear(features, self.weights(), self.bias, action.expand(members, -1)).flatten(0, 1)
        return pick_quantile_value_by_action(self(features).flatten(0, 1), tile(action, members))


class FactoredLinear(nn.Module):
    """``ActionLinear`` for many actions. Each action's weights are shared ones plus its own mixture of ``K`` factors.

    The mixtures start at 0, so an action that is never logged keeps the value of the case.
    """

    def __init__(self, size: HeadSize) -> None:
        super().__init__()
        bound, shape = size.features**-0.5, (size.outputs, size.features)
        self.factors = ActionLinear(size._replace(actions=size.factors, dueling=False))
        self.factors.weight = uniform(size.members, size.factors, 1, size.features, bound=bound)
        self.factors.weight.data = self.factors.weight.data.repeat(1, 1, size.outputs, 1)  # Quantiles start level.
        self.shared = uniform(size.members, 1, *shape, bound=0.1 * bound)
        self.shared_bias = nn.Parameter(torch.zeros(size.members, 1, size.outputs))
        self.mixtures = nn.Parameter(torch.zeros(size.members, size.actions, size.factors))

    def shift(self, amounts: Tensor) -> None:
        self.shared_bias.add_(amounts)

    @property
    def bias(self) -> Tensor:
        """``[E, A, N]``."""
        return self.shared_bias + self.mixtures @ self.factors.bias

    def weights(self) -> Tensor:
        """``[E, A, N, H]``."""
        return self.shared + torch.unflatten(self.mixtures @ self.factors.weight.flatten(2), 2, self.shared.shape[2:])

    def forward(self, features: Tensor) -> Tensor:
        return per_action(features, self.shared, self.shared_bias) + self.mixtures[:, None] @ self.factors.forward(
            features
        )

    def mean(self, features: Tensor) -> Tensor:
        shared = affine(features, self.shared.mean(2), self.shared_bias.mean(2))
        mixtures = nn.functional.pad(self.mixtures, (0, 1), value=1.0)
        parts = torch.cat([self.factors.mean(features), shared], 2)
        return affine(parts, mixtures, torch.zeros_like(mixtures[..., 0]))

    def picked(self, features: Tensor, action: Tensor) -> Tensor:
        mixtures = self.mixtures.gather(1, action[None, :, None].expand(len(features), -1, self.mixtures.shape[2]))
        own = (mixtures[..., None] * self.factors.forward(features)).sum(2)
        return (per_action(features, self.shared, self.shared_bias)[:, :, 0] + own).flatten(0, 1)


ActionLayer = ActionLinear | FactoredLinear


def action_layer(size: HeadSize) -> ActionLayer:
    return FactoredLinear(size) if size.factors else ActionLinear(size)


class FactoredLogits(FactoredLinear):
    """``[E, B, H]`` to ``[E, B, A]``."""

    def forward(self, features: Tensor) -> Tensor:
        return self.mean(features)


def affine(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``[E, B, H]``, ``[E, K, H]`` and ``[E, K]`` give ``[E, B, K]``."""
    return dense(features, weight.mT, bias.unsqueeze(1))


def per_action(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``[E, B, H]``, ``[E, A, N, H]`` and ``[E, A, N]`` give ``[E, B, A, N]``."""
    return torch.unflatten(affine(features, weight.flatten(1, 2), bias.flatten(1)), 2, bias.shape[1:])


def tile(rows: Tensor, members: int) -> Tensor:
    """``[B]`` to ``[E * B]``."""
    return rows if members == 1 else rows.repeat(members)


def member_rows(action: Tensor, members: int, actions: int) -> Tensor:
    """``[B]`` actions as ``[E * B]`` indices into an axis of ``E * A``."""
    return (action + actions * torch.arange(members, device=action.device)[:, None]).flatten()
