"""IQN: the quantile function itself, learnt at random levels (Dabney et al. 2018)."""

import torch
from torch import Tensor

from offrl.models.heads.base import ActionLinear, Head, HeadSize, Target, member_rows, midpoints, per_action
from offrl.models.heads.linear import quantile_loss
from offrl.models.layers import Linear

COSINES = 64
# Brings a fresh embedding to a root mean square near 1. At less, this head learns more slowly than the others.
GAIN = 3.5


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
        self.linear = ActionLinear(size._replace(outputs=1))
        self.register_buffer("taus", midpoints(size.outputs), persistent=False)
        self.register_buffer("frequencies", torch.pi * torch.arange(COSINES), persistent=False)

    def quantiles(self, features: Tensor) -> Tensor:
        weight = self.linear.weights() * self._embed(self.taus).unsqueeze(1)  # [E, A, N, H]
        return per_action(features, weight, self.linear.bias.expand(weight.shape[:3]))

    def means(self, features: Tensor) -> Tensor:
        return self.linear.mean(features * self._embed(self.taus).mean(1, keepdim=True))

    def picked(self, features: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        index = member_rows(action, *self.linear.weight.shape[:2])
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
