"""The one objective. An algorithm is a head and a few weights, never a subclass."""

import torch
from torch import Tensor, nn

from offrl.losses import compute_reduce, pick_value_by_action
from offrl.models.heads import Head, Target
from offrl.models.heads.base import tile
from offrl.models.network import Network
from offrl.policy.rule import Rule, allowed
from offrl.replay.transitions import Batch, PolicyInput

# Of the cloning loss beside a value head. More, and the shared layers serve cloning at the values' cost.
CLONING_WEIGHT = 0.02


class Objective(nn.Module):
    """Double Q-learning in scaled units, held near the data by a cloning head, by CQL, or by both."""

    limits: Tensor
    weights: Tensor

    def __init__(
        self,
        online: Network,
        target: Network,
        rule: Rule,
        *,
        kappa: float,
        cql_weight: float,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.online, self.target, self.rule = online, target, rule
        self.kappa, self.autocast = kappa, bfloat16
        weights = {"bellman": 1.0, "cql": cql_weight} if online.head else {}
        if online.cloning:
            weights["cloning"] = CLONING_WEIGHT if online.head else 1.0
        self.names = tuple(name for name, weight in weights.items() if weight)
        # Tensors and not constants, so that one compiled step serves other logs of the same shape.
        new_tensor = next(online.parameters()).new_tensor
        self.register_buffer("weights", new_tensor([weights[name] for name in self.names]))
        self.register_buffer("limits", new_tensor(online.architecture.limits))

    def forward(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its terms before weighting, in the order of ``names``."""
        head, cloning = self.online.head, self.online.cloning
        (features,) = self.encode(batch.before, self.online)
        terms = []
        if head is not None:
            picked = head.picked(features, batch.action, noise)
            terms.append(compute_reduce(head.loss(picked, self.bellman(batch, noise), noise, self.kappa), "mean"))
            if "cql" in self.names:
                terms.append(action_cross_entropy(head.means(features), batch))
        if cloning is not None:
            terms.append(action_cross_entropy(cloning(features), batch))
        stacked = torch.stack(terms)
        return (stacked * self.weights).sum(), stacked.detach()

    @torch.no_grad()
    def bellman(self, batch: Batch, noise: Tensor) -> Target:
        """The online network chooses the next action, as the policy would. The target network values it."""
        head, after = self.target.head, batch.after
        assert isinstance(head, Head)
        online, target = self.encode(after, self.online, self.target)
        following = head.picked(target, self.rule.choose(self.online, online, after.action_mask), noise)
        following = head.limited(following, *self.limits)
        reward, discount, terminated = (tile(x, len(target)) for x in (batch.reward, batch.discount, batch.terminated))
        return Target(reward, discount, terminated, following)

    def encode(self, given: PolicyInput, *networks: Network) -> list[Tensor]:
        """Each network's ``[E, B, H]`` features."""
        inputs = self.online.encoder.prepare(given.observation, given.padding_mask)
        if not self.autocast:
            return [network.encoder.encode(inputs, given.padding_mask) for network in networks]
        with torch.autocast(inputs[0].device.type, torch.bfloat16, cache_enabled=False):
            return [network.encoder.encode(inputs, given.padding_mask).float() for network in networks]


def action_cross_entropy(scores: Tensor, batch: Batch) -> Tensor:
    """Mean ``logsumexp(scores) - scores[action]`` over the allowed actions, for ``[E, B, A]`` scores.

    On logits this is the cloning loss, and on values the CQL penalty (Kumar et al. 2020, eq. 4).
    """
    mask = batch.before.action_mask
    if mask is not None:  # The log took its action, whatever the mask says.
        mask = mask.scatter(1, batch.action[:, None], True)
    log_chances = allowed(scores, mask).log_softmax(2).flatten(0, 1)
    return -compute_reduce(pick_value_by_action(log_chances, tile(batch.action, len(scores))), "mean")
