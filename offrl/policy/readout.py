"""A network's answers in the rewards' own units, from tensors that are already checked."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.data.tables.stages import stage_rules
from offrl.models.model import Model
from offrl.policy.constraints import Constraints
from offrl.policy.rule import Rule
from offrl.replay.transitions import PolicyInput


class Decision(NamedTuple):
    action: Tensor  # [B], numbered from 0.
    q_values: Tensor | None  # [B, A]; None for a cloning policy.
    quantiles: Tensor | None  # [B, A, N], ascending.


class Readout(nn.Module):
    """The served policy as one module: scaling, network, risk, rules and mask.

    Args:
        known: How many of the actions it may choose, if the others only occur in a log that it is judged on.

    Attributes:
        fields: What it takes. A table is float64 if a rule needs more digits than training did.
    """

    def __init__(self, network: Model, rule: Rule, known: int | None = None) -> None:
        super().__init__()
        self.network, self.rule, self.known = network, rule, known
        self.constraints = Constraints(network.architecture.schema, network.architecture.forbid)
        self.stages = Constraints(network.architecture.schema, stage_rules(network.architecture.schema))
        self.fields = tuple(
            replace(x, dtype="float64") if x.features and x.dtype == "float32" and self.constraints.wide else x
            for x in network.architecture.fields
        )

    def forward(self, given: PolicyInput) -> Decision:
        features = self.features(given)
        action = self.rule.choose(self.network, features, self.allowed(given))
        if self.network.head is None:
            return Decision(action, None, None)
        return Decision(action, self.q_values(features), self.quantiles(features))

    def allowed(self, given: PolicyInput) -> Tensor | None:
        """``[B, A]``: the given mask, less what the rules forbid. An exported graph has a check of its own."""
        if self.known is not None:
            own = (torch.arange(self.network.architecture.actions) < self.known).expand(len(given.observation[0]), -1)
            given = given._replace(action_mask=own if given.action_mask is None else own & given.action_mask)
        return self.constraints.within(given) if torch.compiler.is_exporting() else self.constraints.checked(given)

    def features(self, given: PolicyInput) -> Tensor:
        """``[E, B, H]``."""
        return self.network.features(given.observation, given.padding_mask, given.past)

    def action(self, given: PolicyInput) -> Tensor:
        """``[B]`` actions, numbered from 0."""
        return self.rule.choose(self.network, self.features(given), self.allowed(given))

    def q_values(self, features: Tensor) -> Tensor:
        return self._unscaled(self.network.means(features))

    def quantiles(self, features: Tensor) -> Tensor:
        assert self.network.head is not None
        return self._unscaled(self.network.head.quantiles(features).sort(3).values)

    def _unscaled(self, values: Tensor) -> Tensor:
        return self.network.architecture.center + self.network.architecture.scale * values.mean(0)
