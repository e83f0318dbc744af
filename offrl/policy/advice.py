"""A recommendation for each row, with its propensity, and why it is not the action with the highest value."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.config.presets import DISTRIBUTIONAL
from offrl.data.actions import Actions
from offrl.data.cells import Array
from offrl.errors import ConfigError
from offrl.policy.explorer import Explorer
from offrl.policy.readout import Readout
from offrl.policy.rule import allowed as masked
from offrl.replay.transitions import PolicyInput

REASONS = ("", "forbidden", "rarely logged", "too risky", "too costly", "needs follow-up", "exploring", "no capacity")


class Advice(NamedTuple):
    """Each is ``[B]``. A cloning policy has no values, and so nothing after ``chance``."""

    action: Tensor  # Numbered from 0.
    usual: Tensor  # The action without exploring.
    chance: Tensor  # The propensity of ``action``.
    value: Tensor | None = None
    highest: Tensor | None = None  # The action with the highest value, allowed or not.
    reason: Tensor | None = None  # Its place in REASONS.
    cost: Tensor | None = None  # The value that exploring is expected to lose.
    low: Tensor | None = None  # With ``high``, the range that was asked for.
    high: Tensor | None = None

    def why_not(self, actions: Actions) -> dict[str, Array]:
        """The columns that name the action with the highest value, and say why it was passed over."""
        if self.highest is None or self.reason is None:
            return {}
        labels = np.array(actions.names, object) if actions.names else actions.answers
        reasons = np.array(REASONS, object)
        return {"highest_value_action": labels[self.highest.numpy()], "why_not": reasons[self.reason.numpy()]}


def advise(
    readout: Readout,
    given: PolicyInput,
    features: Tensor,
    explorer: Explorer | None,
    room: Tensor | None = None,
    interval: float | None = None,
) -> Advice:
    """``room`` is ``[B, A]``: the actions for which there is capacity."""
    levels = None if interval is None else range_levels(readout, interval)
    mask = lawful = readout.allowed(given)
    if room is not None:
        mask = room if mask is None else mask & room
    scores = readout.rule.scores(readout.network, features, mask)
    allowed = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask
    action = usual = scores.argmax(1)
    propensities = torch.zeros_like(scores, dtype=torch.float64).scatter(1, usual[:, None], 1)
    if explorer:
        action = explorer.draw(propensities := explorer.propensities(usual, allowed))
    if readout.network.head is None:
        return Advice(action, usual, _at(propensities, action))
    values = readout.q_values(features, given)
    rivals = masked(values, readout.stages.within(given._replace(action_mask=None)))  # Not another stage's actions.
    highest = torch.where(_at(values, action) == rivals.amax(1), action, rivals.argmax(1))
    reason = _objection(readout, features, mask, scores, usual, highest)
    overriding = {"exploring": highest == usual, "no capacity": ~_at(allowed, highest)}
    overriding |= {} if lawful is None else {"forbidden": ~_at(lawful, highest)}
    overriding[""] = highest == action
    for name, applies in overriding.items():  # Of several, the last counts.
        reason[applies] = REASONS.index(name)
    cost = _at(values, usual) - (propensities * values).sum(1)
    value = _at(values, action) if readout.forecasts else torch.full_like(values[:, 0], torch.nan)
    advice = Advice(action, usual, _at(propensities, action), value, highest, reason, cost)
    if levels is None:
        return advice
    ends = range_ends(readout.quantiles_of(features, given, action), levels, readout.error(features, given))
    if readout.recalibration:
        shape = readout.network.architecture
        ends = ends.clamp(*(shape.center + shape.scale * x for x in shape.limits))
    low, high = ends.unbind(1)
    return advice._replace(low=low, high=high)


def range_levels(readout: Readout, interval: float) -> tuple[float, float]:
    """Those of the quantiles between which a return falls that often."""
    shape = readout.network.architecture
    if shape.head not in DISTRIBUTIONAL or shape.outputs < 2:
        raise ConfigError(
            f"A range needs quantiles. Train with one of {', '.join(DISTRIBUTIONAL)}, and several --quantiles."
        )
    if not readout.forecasts:
        raise ConfigError(
            "The run's forecasts are for the risk that it was trained with. For a range, train with this --risk."
        )
    if isinstance(interval, bool) or not (isinstance(interval, Real) and 0 < interval <= 1 - 1 / shape.outputs):
        raise ConfigError(
            f"An interval is a chance above 0, such as 0.8. With {shape.outputs} quantiles it is at most "
            f"{math.floor(1000 - 1000 / shape.outputs) / 1000:g}; got {interval!r}."
        )
    return (1 - interval) / 2, (1 + interval) / 2


def range_ends(quantiles: Tensor, levels: tuple[float, float], errors: Tensor) -> Tensor:
    """``[B, 2]``. Each end's distance from the median joins that of the forecast's own ``[B]`` normal error."""
    found = at_levels(quantiles, (*levels, 0.5))
    ends, median, scores = found[:, :2], found[:, 2:], torch.special.ndtri(torch.tensor(levels))
    return torch.where(
        errors[:, None] > 0, median + scores.sign() * torch.hypot(ends - median, scores * errors[:, None]), ends
    )


def at_levels(quantiles: Tensor, levels: Sequence[float]) -> Tensor:
    """``[B, L]``, on straight lines between the ``[B, N]`` ascending ones at the levels ``(i + 0.5) / N``."""
    count = quantiles.shape[1]
    places = (torch.tensor(levels) * count - 0.5).clamp(0, count - 1)
    return torch.lerp(quantiles[:, places.floor().long()], quantiles[:, places.ceil().long()], places % 1)


def _objection(
    readout: Readout, features: Tensor, mask: Tensor | None, scores: Tensor, usual: Tensor, highest: Tensor
) -> Tensor:
    """The reason that did the most to put ``highest`` behind ``usual``."""
    network, rule = readout.network, readout.rule
    risk_adjusted = planned = rule.preferences(network, features).mean(0)
    if rule.level < 1 or rule.pessimistic or network.architecture.utility:
        without_rarity = copy.deepcopy(rule)
        without_rarity.numbers[2] = 0
        risk_adjusted = without_rarity.scores(network, features, mask)
    penalties = {
        "rarely logged": risk_adjusted - scores,
        "too risky": planned - risk_adjusted,
        "too costly" if rule.priced else "needs follow-up": network.means(features).mean(0) - planned,
    }
    largest = torch.stack([_at(x, highest) - _at(x, usual) for x in penalties.values()]).argmax(0)
    return torch.tensor([REASONS.index(name) for name in penalties])[largest]


def _at(table: Tensor, action: Tensor) -> Tensor:
    return table.gather(1, action[:, None])[:, 0]
