"""The one rule that chooses an action, for the Bellman target and for serving alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offrl.models.network import Network
from offrl.policy.risk import cvar


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Take the allowed action with the highest ``value - pessimism * doubt + behavior_weight * log b``.

    The value is the return's mean or CVaR, averaged over the ensemble, and the doubt is its standard
    deviation over the members. ``b`` is the cloned logging policy.
    """

    level: float = 1.0  # Of the CVaR; 1 is the mean.
    pessimism: float = 0.0
    behavior_weight: float = 0.0

    def choose(self, network: Network, features: Tensor, action_mask: Tensor | None) -> Tensor:
        """``[E, B, H]`` features and a ``[B, A]`` mask give ``[B]`` actions, numbered from 0."""
        return allowed(self.scores(network, features), action_mask).argmax(1)

    def scores(self, network: Network, features: Tensor) -> Tensor:
        """``[B, A]``. Logits stand in for ``log b``, from which they differ by a constant in each row."""
        head, cloning = network.head, network.cloning
        if head is None:
            assert cloning is not None
            return cloning.forward(features).mean(0)
        values = head.means(features) if self.level == 1 else cvar(head.quantiles(features).sort(3).values, self.level)
        doubt = values.std(0) if self.pessimism else None
        if cloning is not None and self.behavior_weight:
            values = values.add(cloning(features), alpha=self.behavior_weight)
        scores = values.squeeze(0) if values.shape[0] == 1 else values.mean(0)
        return scores if doubt is None else scores - self.pessimism * doubt


def allowed(scores: Tensor, action_mask: Tensor | None) -> Tensor:
    """``[..., B, A]`` with forbidden actions at the lowest finite number, which cannot give NaN."""
    return scores if action_mask is None else torch.where(action_mask, scores, torch.finfo(scores.dtype).min)
