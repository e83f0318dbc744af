"""The heads: each is one way to represent a return, with its own loss."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.losses import (
    bellman_target,
    compute_huber_loss,
    compute_quantile_loss,
    project,
)
from offrl.models.action_layers import ActionLayer, HeadSize, action_layer, member_rows, per_action, tile
from offrl.models.layers import Linear

COSINES = 64
# Brings a fresh embedding to a root mean square near 1. At less, this head learns more slowly than the others.
GAIN = 3.5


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
    linear: ActionLayer

    @abstractmethod
    def __init__(self, size: HeadSize) -> None:
        super().__init__()

    def quantiles(self, features: Tensor) -> Tensor:
        """``[E, B, A, N]`` quantiles at levels ``(i + 0.5) / N``. They may cross."""
        return self.linear.forward(features)

    def quantiles_of(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """``[E, B, N]`` those of the ``[B]`` actions, and ``[E, B]`` the mean of all the actions' quantiles."""
        whole = self.quantiles(features)
        return whole[:, torch.arange(len(action)), action], whole.mean((2, 3))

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


def midpoints(count: int) -> Tensor:
    """The levels ``(i + 0.5) / N``."""
    # On the meta device, where weights are counted, this would import the compiler.
    return (torch.arange(count, device="cpu") + 0.5) / count


def quantile_loss(quantiles: Tensor, target: Target, taus: Tensor, kappa: float) -> Tensor:
    """Divided by ``N`` and ``kappa``, so that the regularisers' weights mean the same at any of either."""
    loss = compute_quantile_loss(
        quantiles, target.reward, target.following, target.terminated, taus, target.discount, kappa=kappa
    )
    return loss / (quantiles.shape[1] * (kappa or 1))


class QuantileHead(Head):
    """``N`` quantiles at fixed levels (Dabney et al. 2018)."""

    taus: Tensor

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = action_layer(size)
        self.register_buffer("taus", midpoints(size.outputs)[None], persistent=False)

    def quantiles_of(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear.picked(features, action).unflatten(0, features.shape[:2]), self.means(features).mean(2)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        return quantile_loss(picked, target, self.taus, kappa)


class MeanHead(Head):
    """The expected return alone (Mnih et al. 2015)."""

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = action_layer(size)

    def quantiles(self, features: Tensor) -> Tensor:
        return self.means(features).unsqueeze(3)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        value = bellman_target(target.reward, target.following, target.terminated, target.discount)
        return compute_huber_loss(picked, value, kappa).squeeze(1)


class WorthHead(MeanHead):
    """The worth of the case alone. The actions' ``known`` advantages are the last of the features."""

    def __init__(self, size: HeadSize, known: int) -> None:
        super().__init__(size._replace(actions=1, outputs=1, dueling=False))
        self.known, self.others = known, size.actions - known

    def means(self, features: Tensor) -> Tensor:
        advantages = features[..., -self.known :]
        return self.linear.mean(features) + (
            nn.functional.pad(advantages, (0, self.others)) if self.others else advantages
        )

    def picked(self, features: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        return self.means(features).flatten(0, 1).gather(1, tile(action, len(features))[:, None])


class MixtureHead(MeanHead):
    """``N`` estimates of the mean, trained through a random mixture of them (Agarwal et al. 2020)."""

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.draws = size.outputs

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        mixture = (noise / noise.sum())[:, None]
        return super().loss(picked @ mixture, target._replace(following=target.following @ mixture), noise, kappa)


class ImplicitHead(Head):
    """A linear map of the features times an embedding of the level.

    A batch shares its levels, one from each of ``N`` equal strata. The embedding is then ``[N, H]`` and
    not ``[B, N, H]``, which makes this head about as cheap as fixed quantiles.
    """

    taus: Tensor
    frequencies: Tensor

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.draws = size.outputs
        self.embedding = Linear(size.members, COSINES, size.features)
        self.linear = action_layer(size._replace(outputs=1))
        self.register_buffer("taus", midpoints(size.outputs), persistent=False)
        self.register_buffer("frequencies", torch.pi * torch.arange(COSINES), persistent=False)

    def quantiles(self, features: Tensor) -> Tensor:
        weight = self.linear.weights() * self._embed(self.taus).unsqueeze(1)  # [E, A, N, H]
        return per_action(features, weight, self.linear.bias.expand(weight.shape[:3]))

    def means(self, features: Tensor) -> Tensor:
        return self.linear.mean(features * self._embed(self.taus).mean(1, keepdim=True))

    def picked(self, features: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        index = member_rows(action, *self.linear.bias.shape[:2])
        weight = self.linear.weights().flatten(0, 2).index_select(0, index).view_as(features)
        picked = (features * weight) @ self._embed(self._levels(noise)).mT
        return picked.flatten(0, 1) + self.linear.bias.flatten(0, 1).index_select(0, index)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        return quantile_loss(picked, target, self._levels(noise)[None], kappa)

    def _levels(self, noise: Tensor) -> Tensor:
        return self.taus + (noise - 0.5) / self.draws

    def _embed(self, levels: Tensor) -> Tensor:
        """``[N]`` to ``[E, N, H]``."""
        return GAIN * self.embedding.forward((levels[None, :, None] * self.frequencies).cos()).relu()


class CategoricalHead(Head):
    atoms: Tensor

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = action_layer(size)
        self.register_buffer("atoms", torch.linspace(*size.support, size.outputs), persistent=False)
        with torch.no_grad():  # Start near the log's own mean and spread, however lopsided the support.
            self.linear.shift(-self.atoms.abs().clamp(max=8))

    def quantiles(self, features: Tensor) -> Tensor:
        below = self.linear.forward(features).softmax(3).cumsum(3)[..., :-1]
        # A quantile's atom is the number of atoms passed before its level. Counted by a histogram of
        # the first level above each, since ONNX has no sorted search.
        count = len(self.atoms)
        first = (below * count + 0.5).long().clamp(0, count)
        passed = below.new_zeros(*below.shape[:3], count + 1).scatter_add(3, first, torch.ones_like(below))
        low, high = self.atoms[0], self.atoms[-1]
        return low + passed.cumsum(3)[..., :-1] * ((high - low) / (count - 1))

    def means(self, features: Tensor) -> Tensor:
        return (self.linear.forward(features).softmax(3) * self.atoms).sum(3)

    def loss(self, picked: Tensor, target: Target, noise: Tensor, kappa: float) -> Tensor:
        values = bellman_target(target.reward, self.atoms.expand_as(picked), target.terminated, target.discount)
        probabilities = project(values, target.following.softmax(1), self.atoms[0], self.atoms[-1])
        return -(probabilities * picked.log_softmax(1)).sum(1)

    def limited(self, picked: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return picked  # Logits, over a support that is already within the limits.


HEADS: dict[str, type[Head]] = {
    "qr-dqn": QuantileHead,
    "dqn": MeanHead,
    "iqn": ImplicitHead,
    "c51": CategoricalHead,
    "rem": MixtureHead,
}
