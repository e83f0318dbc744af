"""The one rule that chooses an action, for the Bellman target and for serving alike."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from offrl.config.options import Plan
from offrl.config.risk import Risk
from offrl.models.model import Model
from offrl.models.stock import FLOORS, NEAR, ROOTS, Stock, utility

MISCOUNTED = 0.05  # The share of the episodes for which a target's floor is moved. Smooth returns stay below it.


class Rule(nn.Module):
    """Take the allowed action with the highest ``value - price * cost - pessimism * doubt - behavior_weight * rarity``.

    The value is the return's mean, as any planning head shifts it, averaged over the ensemble. A model with a stock
    mixes that with the episode's expected utility. Any other can take the CVaR of what is still to come, one step at
    a time. The doubt is the value's standard deviation over the members. The rarity is ``sqrt(max(b) / b)``, where
    ``b`` is the cloned logging policy: it grows as the standard error of a mean does when the rows behind it get
    fewer. Its weight is in spreads of the return or, beside an advantage, in that advantage's standard errors.

    Attributes:
        risk, floor: What a model with a stock is served for, and the return below which an episode falls short.
    """

    # The level, the pessimism, the behaviour weight and the price. As a tensor, they can differ within a population.
    numbers: Tensor

    def __init__(
        self, *, level: float = 1.0, pessimism: float = 0.0, behavior_weight: float = 0.0, price: float = 0.0
    ) -> None:
        """``level`` is that of a CVaR at each step, and 1 is the mean."""
        super().__init__()
        self.risk, self.floor = Risk(), 0.0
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
        other = copy.deepcopy(self)
        other.numbers[3], other.priced = price, price > 0
        return other

    def aimed(self, network: Model, risk: Risk) -> "Rule":
        """For a model with a stock, at the floor where its prospects are best."""
        other = copy.deepcopy(self)
        other.risk, other.floor = risk, (target_floor if risk.kind == "target" else best_floor)(network, risk)
        return other

    def stock(self, network: Model, progress: Tensor) -> Stock:
        """From ``[B, 3]`` progress."""
        (step, earned, decay), shape = progress.unbind(1), network.architecture
        amount = (((earned - self.floor) / decay.clamp(min=1e-9) + shape.center) / shape.scale).clamp(-1e9, 1e9).float()
        return Stock(amount + network.level(step), torch.full_like(amount, self.risk.mix), step.float())

    def scores(self, network: Model, features: Tensor, action_mask: Tensor | None) -> Tensor:
        """``[B, A]``."""
        head, cloning = network.head, network.cloning
        logits = None if cloning is None else allowed(_average(cloning(features)), action_mask)
        if head is None:
            assert logits is not None
            return logits
        level, pessimism, behavior_weight, price = self.numbers.unbind()
        if network.architecture.utility:
            (utilities, slope), mix = network.utilities(features), features[..., -1:]
            values = mix * network.preferences(features) + (1 - mix) * utilities
            values = values - price * network.costs(features) if network.architecture.cost else values
            behavior_weight = behavior_weight * (mix + (1 - mix) * slope[:, None])[0]
        elif self.level == 1:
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


def best_floor(network: Model, risk: Risk) -> float:
    """That at which ``floor + shortfall / level``, the CVaR (Rockafellar and Uryasev 2000), is best with the mean."""
    shape, stocks = network.architecture, network.span.amount(torch.linspace(0, 1, FLOORS)).double().numpy()
    shares = [np.interp(risk.mix**0.5, ROOTS, row) for row in np.eye(len(ROOTS))]
    shortfall, mean = np.array(shares) @ network.prospects.double().numpy()
    scores = risk.weight * (shortfall / risk.level - stocks) + (1 - risk.weight) * mean
    return float(shape.center - shape.scale * stocks[scores.argmax()])


def target_floor(network: Model, risk: Risk) -> float:
    """The target itself, unless many returns are just short of it. They would count in part, so it is then raised."""
    shape, raises = network.architecture, torch.linspace(0, NEAR, 13).double()
    excess = (torch.tensor(shape.returns).double() - risk.level) / shape.scale
    errors = (utility("target", excess - raises[:, None]) - 1.0 * (excess > -1e-6)).abs().mean(1)
    best = int(errors.argmin())
    return risk.level + shape.scale * float(raises[best]) * bool(errors[0] - errors[best] > MISCOUNTED)


def plan_rule(plan: Plan, network: Model) -> Rule:
    """As it trains. A model with a stock is then given a floor and a mix with each step."""
    level = 1.0 if network.architecture.utility else Risk.of(plan.risk).level
    return Rule(level=level, pessimism=plan.pessimism, behavior_weight=plan.behavior_weight, price=plan.price)


def served_rule(plan: Plan, network: Model) -> Rule:
    rule = plan_rule(plan, network)
    return rule.aimed(network, Risk.of(plan.risk, plan.risk_weight)) if network.architecture.utility else rule
