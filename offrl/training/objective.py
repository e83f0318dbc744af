"""The one objective. An algorithm is a head and a few weights, never a subclass."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from offrl.config.options import Plan
from offrl.losses import compute_reduce, pick_value_by_action
from offrl.models.action_layers import tile
from offrl.models.heads import Head, Target
from offrl.models.model import UNLIMITED, Architecture, Network
from offrl.models.stock import Stock
from offrl.policy.rule import Rule, allowed
from offrl.replay.transitions import Batch, PolicyInput

OWN_STEPS, OTHER_STEPS = 1.6, 0.1


class Objective(nn.Module):
    """Double Q-learning in scaled units, held near the data by a cloning head, by CQL, or by both."""

    limits: Tensor
    planning_terms: Tensor  # The lapse, the price, and the limits of the planning head's values.
    weights: Tensor

    def __init__(self, online: Network, target: Network, rule: Rule, plan: Plan) -> None:
        super().__init__()
        self.online, self.target, self.rule = online, target, rule
        self.kappa, self.autocast = plan.kappa, plan.precision == "bfloat16"
        self.emphatic = plan.emphasis and online.planning is not None  # Otherwise the mean chooses the actions.
        weights = {
            "bellman": 1.0 if online.head else 0,
            "mean": 1.0 if online.mean else 0,
            "planning": 1.0 if online.planning else 0,
            "cost": 1.0 if online.cost else 0,
            "cql": plan.cql_weight if online.head else 0,
            "cloning": 0 if online.cloning is None else plan.cloning_weight if online.head else 1.0,
            "lasso": plan.lasso,
        }
        self.names = tuple(name for name, weight in weights.items() if weight)
        # Tensors and not constants, so that one compiled step serves other logs of the same shape.
        new_tensor = next(online.parameters()).new_tensor
        self.register_buffer("weights", new_tensor([weights[name] for name in self.names]))
        self.register_buffer("limits", new_tensor(online.architecture.limits))
        price = borne_price(plan, online.architecture)
        limits = (-UNLIMITED, UNLIMITED) if price else online.architecture.limits
        self.register_buffer("planning_terms", new_tensor([plan.lapse, price, *limits]))

    def forward(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its terms before weighting, in the order of ``names``."""
        network, terms = self.online, []
        if batch.chance is not None and network.architecture.levels:
            going = batch.discount * ~batch.terminated
            batch = batch._replace(reward=network.beyond_levels(batch.reward, going, *batch.chance[:, 2:].unbind(1)))
        stock, following = self.stocks(batch)
        (features,) = self.encode(batch.before, stock, network)
        if network.head is not None:
            for head, target in zip(_heads(network), self.bellman(batch, noise, following), strict=True):
                kappa = self.kappa if head is network.head else UNLIMITED
                losses = head.loss(head.picked(features, batch.action, noise), target, noise, kappa)
                if head is network.mean and self.emphatic:
                    losses = losses * self.emphasis(features, batch).view_as(losses)
                terms.append(compute_reduce(losses, "mean"))
        if "cql" in self.names:
            terms.append(action_cross_entropy(network.preferences(features), batch))
        if network.cloning is not None:
            terms.append(action_cross_entropy(network.cloning(features), batch))
        if "lasso" in self.names:
            terms.append(group_lasso(network.encoder.first_weights))
        stacked = torch.stack(terms)
        return (stacked * self.weights).sum(), stacked.detach()

    @torch.no_grad()
    def emphasis(self, features: Tensor, batch: Batch) -> Tensor:
        """``[E * B]`` weights for a head that only forecasts: more for the steps that the policy would have taken.

        A fit's errors cancel over all the logged actions, but the policy picks those where they are high.
        """
        mask = batch.before.action_mask if batch.permitted is None else batch.permitted
        own = self.rule.choose(self.online, features, mask) == batch.action
        return tile(OTHER_STEPS + (OWN_STEPS - OTHER_STEPS) * own.float(), len(features))

    @torch.no_grad()
    def bellman(self, batch: Batch, noise: Tensor, stock: Stock | None = None) -> list[Target]:
        """For each head. The online network chooses the next action, as the policy would, and the target values it."""
        after, planning = batch.after, self.target.planning
        online, target = self.encode(after, stock, self.online, self.target)
        action = self.rule.choose(self.online, online, after.action_mask)
        reward, discount, terminated = (tile(x, len(target)) for x in (batch.reward, batch.discount, batch.terminated))
        targets = [
            Target(reward, discount, terminated, head.limited(head.picked(target, action, noise), *self.limits))
            for head in _heads(self.target)
            if head not in (planning, self.target.cost)
        ]
        if planning is not None:
            lapse, price, low, high = self.planning_terms.unbind()
            values = planning.means(target)
            following = pick_value_by_action(values.flatten(0, 1), tile(action, len(target))).flatten()
            if self.online.cloning is not None:
                logged = log_chances(allowed(self.online.cloning(online), after.action_mask)).exp()
                following = following + lapse * ((logged * values).sum(2).flatten() - following)
            priced = reward if batch.cost is None else reward - price * tile(batch.cost, len(target))
            targets.append(Target(priced, discount, terminated, following.clamp(low, high)[:, None]))
        if self.target.cost and batch.cost is not None:
            center, spread = self.online.cost_units.unbind()
            paid = (tile(batch.cost, len(target)) - center * (1 - discount * ~terminated)) / spread
            targets.append(Target(paid, discount, terminated, self.target.cost.picked(target, action, noise)))
        return targets

    def encode(self, given: PolicyInput, stock: Stock | None, *networks: Network) -> list[Tensor]:
        """Each network's ``[E, B, H]`` features."""
        inputs = self.online.encoder.prepare(given.observation, given.padding_mask, given.past)
        autocast = torch.autocast(inputs[0].device.type, torch.bfloat16, cache_enabled=False)
        with autocast if self.autocast else nullcontext():
            features = [network.encoder.encode(inputs, given.padding_mask).float() for network in networks]
        features = self.online.joined(inputs, features)
        return [x.stocked(own, stock) for x, own in zip(networks, features, strict=True)] if stock else features

    def stocks(self, batch: Batch) -> tuple[Stock, Stock] | tuple[None, None]:
        """A fresh one for each step, and what it becomes. Most are for a mean that counts little."""
        if batch.chance is None:
            return None, None
        place, share, step, next_step = batch.chance.unbind(1)
        amount, mix = self.online.span.amount(place), (1.5 * share - 0.4).clamp(0, 1) ** 4
        following = (amount + batch.reward) / batch.discount.clamp(min=1e-6)
        return Stock(amount, mix, step), Stock(following, mix, next_step)


def borne_price(plan: Plan, architecture: Architecture) -> float:
    """That which the planning head takes off the rewards. Only a run of format 2, which has no cost head, has one."""
    return 0.0 if architecture.cost else plan.price


def _heads(network: Network) -> list[Head]:
    return [head for head in (network.head, network.mean, network.planning, network.cost) if head is not None]


def group_lasso(weight: Tensor) -> Tensor:
    """The summed lengths of each input's weights in ``[E, inputs, H]``, averaged over the members."""
    return (weight.square().sum(2) + 1e-8).sqrt().sum(1).mean()


def log_chances(logits: Tensor) -> Tensor:
    """``log_softmax`` over the actions of ``[E, B, A]``. On a CPU, torch's is slow along a short last axis."""
    return logits.mT.log_softmax(1).mT if logits.shape[2] < 16 else logits.log_softmax(2)


def action_cross_entropy(scores: Tensor, batch: Batch) -> Tensor:
    """Mean ``logsumexp(scores) - scores[action]`` over the allowed actions, for ``[E, B, A]`` scores.

    On logits this is the cloning loss, and on values the CQL penalty (Kumar et al. 2020, eq. 4).
    """
    mask = batch.before.action_mask
    if mask is not None:  # The log took its action, whatever the mask says.
        mask = mask.scatter(1, batch.action[:, None], True)
    logs = log_chances(allowed(scores, mask)).flatten(0, 1)
    return -compute_reduce(pick_value_by_action(logs, tile(batch.action, len(scores))), "mean")
