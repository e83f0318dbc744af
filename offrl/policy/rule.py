"""The one rule that chooses an action, for the Bellman target and for serving alike."""

import torch
from torch import Tensor, nn

from offrl.config.config import risk_level
from offrl.config.options import Plan
from offrl.models.model import Model


class Rule(nn.Module):
    """Take the allowed action with the highest ``value - price * cost - pessimism * doubt - behavior_weight * rarity``.

    The value is the return's mean or CVaR, as any planning head shifts it, averaged over the ensemble. The doubt is its
    standard deviation over the members. The rarity is ``sqrt(max(b) / b)``, where ``b`` is the cloned
    logging policy: it grows as the standard error of a mean does when the rows behind it get fewer. Its weight is
    in spreads or, beside an advantage that was solved for, in that advantage's standard errors.
    """

    # The level, the pessimism, the behaviour weight and the price. As a tensor, they can differ within a population.
    numbers: Tensor

    def __init__(
        self, *, level: float = 1.0, pessimism: float = 0.0, behavior_weight: float = 0.0, price: float = 0.0
    ) -> None:
        """``level`` is the CVaR's, and 1 is the mean."""
        super().__init__()
        self.level, self.pessimistic, self.priced = level, pessimism > 0, price > 0
        self.register_buffer(
            "numbers", torch.tensor([level, pessimism, behavior_weight, price]).float(), persistent=False
        )

    def choose(self, network: Model, features: Tensor, action_mask: Tensor | None) -> Tensor:
        """``[E, B, H]`` features and a ``[B, A]`` mask give ``[B]`` actions, numbered from 0."""
        return self.scores(network, features, action_mask).argmax(1)

    def preferences(self, network: Model, features: Tensor) -> Tensor:
        """``[E, B, A]`` after the price. In run format 2, the planning head has already borne it."""
        values = network.preferences(features)
        return values - self.numbers[3] * network.costs(features) if network.architecture.cost else values

    def at_price(self, price: float) -> "Rule":
        level, pessimism, behavior_weight, _ = self.numbers.tolist()
        other = Rule(level=level, pessimism=pessimism, behavior_weight=behavior_weight, price=price)
        other.level = self.level
        return other

    def scores(self, network: Model, features: Tensor, action_mask: Tensor | None) -> Tensor:
        """``[B, A]``."""
        head, cloning = network.head, network.cloning
        logits = None if cloning is None else allowed(_average(cloning(features)), action_mask)
        if head is None:
            assert logits is not None
            return logits
        level, pessimism, behavior_weight, _ = self.numbers.unbind()
        if self.level == 1:
            values = self.preferences(network, features)
        else:
            values = cvar(head.quantiles(features).sort(3).values, level)
            if network.planning is not None or network.architecture.cost:  # Prices and lapses hold whatever the risk.
                values = values + self.preferences(network, features) - network.means(features)
        scores = _average(values)
        if self.pessimistic:
            scores = scores - pessimism * values.std(0)
        if logits is not None:
            unit = behavior_weight if network.advantage is None else behavior_weight * network.advantage.error
            scores = scores - unit * rarity(logits)
        return allowed(scores, action_mask)


def rarity(logits: Tensor) -> Tensor:
    """``sqrt(max(b) / b)`` from ``[B, A]`` logits of ``b``, and kept finite."""
    return ((logits.amax(1, keepdim=True) - logits) / 2).clamp(max=40).exp()


def _average(members: Tensor) -> Tensor:
    return members.squeeze(0) if members.shape[0] == 1 else members.mean(0)


def allowed(scores: Tensor, action_mask: Tensor | None) -> Tensor:
    """``[..., B, A]`` with forbidden actions at the lowest finite number, which cannot give NaN."""
    return scores if action_mask is None else torch.where(action_mask, scores, torch.finfo(scores.dtype).min)


def cvar(quantiles: Tensor, level: float | Tensor) -> Tensor:
    """The mean of the lowest ``level`` of ``[..., N]`` equally likely, ascending values.

    The quantile that straddles the level counts for the part of it that lies below.
    """
    count = quantiles.shape[-1]
    share = level * count
    weights = (share - torch.arange(float(count), device=quantiles.device)).clamp(0, 1) / share
    return (quantiles * weights).sum(-1)


def plan_rule(plan: Plan) -> Rule:
    level = risk_level(plan.risk, plan.algo)
    return Rule(level=level, pessimism=plan.pessimism, behavior_weight=plan.behavior_weight, price=plan.price)
