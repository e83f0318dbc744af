"""What every head offers to the objective and the policy. All values here are in scaled units."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.kernels.ops import dense, has_layer_kernels, picked_linear
from offrl.losses import pick_quantile_value_by_action
from offrl.models.layers import uniform

OWN_SHARE = 0.3
# With fewer outputs an action, the dense product beats grouping the rows by action.
FEWEST_PICKED = 8


class HeadSize(NamedTuple):
    members: int  # E
    features: int  # H
    actions: int  # A
    outputs: int  # N
    support: tuple[float, float]  # The lowest and highest return worth representing.
    dueling: bool = False


class Target(NamedTuple):
    """The parts of a Bellman target, with ensemble members as further rows."""

    reward: Tensor  # [E * B]
    discount: Tensor  # [E * B]
    terminated: Tensor  # [E * B]
    following: Tensor  # [E * B, N], the target network's `picked` at the next step.


class Head(nn.Module, ABC):
    """Takes ``[E, B, H]`` features. ``noise`` is ``[draws]`` uniform numbers, fresh for each batch.

    Unless a head says otherwise, the outputs of its ``linear`` layer are themselves returns.
    """

    draws = 0
    linear: "ActionLinear"

    @abstractmethod
    def __init__(self, size: HeadSize) -> None:
        super().__init__()

    def quantiles(self, features: Tensor) -> Tensor:
        """``[E, B, A, N]`` quantiles at levels ``(i + 0.5) / N``. They may cross."""
        return self.linear.forward(features)

    def means(self, features: Tensor) -> Tensor:
        """``[E, B, A]`` expected returns."""
        return self.linear.mean(features)

    def picked(self, features: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        """``[E * B, N]``: the return of each row's action, in the form that ``loss`` takes."""
        return self.linear.picked(features, action)

    @abstractmethod
    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        """``[E * B]`` losses."""

    def limited(self, picked: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """``picked`` within the returns that are possible, so that an overestimate cannot feed on itself."""
        return picked.clamp(low, high)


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


def midpoints(count: int) -> Tensor:
    """The levels ``(i + 0.5) / N``."""
    return (torch.arange(count) + 0.5) / count
