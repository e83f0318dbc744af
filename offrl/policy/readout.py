"""A network's answers in the rewards' own units, from tensors that are already checked."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offrl.config.presets import DISTRIBUTIONAL
from offrl.data.tables.stages import stage_rules
from offrl.models.model import Model
from offrl.policy.constraints import Constraints
from offrl.policy.recalibration import Recalibration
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
        recalibration: Of the model's forecasts.
        forecasts: Whether its values are those of this rule, and not of another that it was trained with.

    Attributes:
        fields: What it takes. A table is float64 if a rule needs more digits than training did.
    """

    def __init__(
        self,
        network: Model,
        rule: Rule,
        known: int | None = None,
        recalibration: Recalibration | None = None,
        *,
        forecasts: bool = True,
    ) -> None:
        super().__init__()
        self.network, self.rule, self.known, self.recalibration = network, rule, known, recalibration
        self.forecasts = forecasts and network.head is not None
        self.constraints = Constraints(network.architecture.schema, network.architecture.forbid)
        self.stages = Constraints(network.architecture.schema, stage_rules(network.architecture.schema))
        self.fields = tuple(
            replace(x, dtype="float64") if x.features and x.dtype == "float32" and self.constraints.wide else x
            for x in network.architecture.fields
        )

    def with_parts(self, network: Model | None = None, rule: Rule | None = None, known: int | None = None) -> "Readout":
        parts = network or self.network, rule or self.rule, known or self.known, self.recalibration
        return Readout(*parts, forecasts=self.forecasts)

    @property
    def has_ranges(self) -> bool:
        shape = self.network.architecture
        return self.forecasts and shape.head in DISTRIBUTIONAL and shape.outputs > 1

    @property
    def is_clocked(self) -> bool:
        """Whether its forecasts depend on the step."""
        return self.recalibration is not None and len(self.recalibration.steps) > 1

    def forward(self, given: PolicyInput) -> Decision:
        features = self.features(given)
        action = self.rule.choose(self.network, features, self.allowed(given))
        if self.network.head is None:
            return Decision(action, None, None)
        return Decision(action, self.q_values(features, given), self.quantiles(features, given))

    def allowed(self, given: PolicyInput) -> Tensor | None:
        """``[B, A]``: the given mask, less what the rules forbid. An exported graph has a check of its own."""
        if self.known is not None:
            own = (torch.arange(self.network.architecture.actions) < self.known).expand(len(given.observation[0]), -1)
            given = given._replace(action_mask=own if given.action_mask is None else own & given.action_mask)
        return self.constraints.within(given) if torch.compiler.is_exporting() else self.constraints.checked(given)

    def features(self, given: PolicyInput) -> Tensor:
        """``[E, B, H]``."""
        network = self.network
        features = network.features(given.observation, given.padding_mask, given.past)
        return (
            network.stocked(features, self.rule.stock(network, _progress(given, features)))
            if network.architecture.utility
            else features
        )

    def action(self, given: PolicyInput) -> Tensor:
        """``[B]`` actions, numbered from 0."""
        return self.rule.choose(self.network, self.features(given), self.allowed(given))

    def q_values(self, features: Tensor, given: PolicyInput) -> Tensor:
        """``[B, A]``."""
        means = self.network.means(features).mean(0)
        if self.recalibration:
            means = self.recalibration.means(means, _progress(given, features)[:, 0])
        return self._unscaled(means, features, given)

    def quantiles(self, features: Tensor, given: PolicyInput) -> Tensor:
        """``[B, A, N]``, ascending."""
        assert self.network.head is not None
        raw = self.network.head.quantiles(features)
        return self._forecast(raw, raw.mean((0, 2, 3)), features, given)

    def quantiles_of(self, features: Tensor, given: PolicyInput, action: Tensor) -> Tensor:
        """``[B, N]``, those of the ``[B]`` actions alone."""
        assert self.network.head is not None
        raw, usual = self.network.head.quantiles_of(features, action)
        return self._forecast(raw[:, :, None], usual.mean(0), features, given)[:, 0]

    def taken(self, given: PolicyInput) -> Tensor:
        """``[B, N]`` the quantiles of the action that it chooses."""
        features = self.features(given)
        return self.quantiles_of(features, given, self.rule.choose(self.network, features, self.allowed(given)))

    def error(self, features: Tensor, given: PolicyInput) -> Tensor:
        """``[B]`` the standard error of a forecast, or 0 if it is not known."""
        step = _progress(given, features)[:, 0]
        return self.network.architecture.scale * (
            self.recalibration.error(step) if self.recalibration else 0 * step.float()
        )

    def _forecast(self, raw: Tensor, usual: Tensor, features: Tensor, given: PolicyInput) -> Tensor:
        quantiles = ascending(raw).mean(0)
        if self.recalibration:
            quantiles = ascending(self.recalibration.quantiles(quantiles, usual, _progress(given, features)[:, 0]))
            quantiles = quantiles.clamp(*self.network.architecture.limits)
        return self._unscaled(quantiles, features, given)

    def _unscaled(self, values: Tensor, features: Tensor, given: PolicyInput) -> Tensor:
        if self.network.architecture.levels:
            values = values + self.network.level(_progress(given, features)[:, 0]).view(-1, *[1] * (values.ndim - 1))
        return self.network.architecture.center + self.network.architecture.scale * values


def ascending(values: Tensor) -> Tensor:
    """Along the last axis. NumPy sorts short rows many times as fast, but a trace cannot follow it."""
    if torch.compiler.is_exporting() or values.requires_grad or values.device.type != "cpu":
        return values.sort(-1).values
    return torch.from_numpy(np.sort(values.numpy()))


def _progress(given: PolicyInput, features: Tensor) -> Tensor:
    """Without any, every episode is new."""
    return (
        torch.tensor([0.0, 0.0, 1.0]).double().expand(features.shape[1], -1)
        if given.progress is None
        else given.progress
    )
