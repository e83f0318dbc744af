"""C51: probabilities of ``N`` evenly spaced returns (Bellemare et al. 2017)."""

import torch
from torch import Tensor

from offrl.losses.categorical import project
from offrl.losses.regression import bellman_target
from offrl.models.heads.base import ActionLinear, Head, HeadSize, Target


class CategoricalHead(Head):
    atoms: Tensor

    def __init__(self, size: HeadSize) -> None:
        super().__init__(size)
        self.linear = ActionLinear(size)
        self.register_buffer("atoms", torch.linspace(*size.support, size.outputs), persistent=False)
        with torch.no_grad():  # Start near the log's own mean and spread, however lopsided the support.
            self.linear.bias.sub_(self.atoms.abs().clamp(max=8))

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
