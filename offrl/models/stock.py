"""The stock, which lets a choice at one step serve a risk over the whole episode (Bäuerle and Ott 2011).

It is what has been earned so far, less a floor, in today's money and the return's scaled units. So the episode falls
short of the floor when ``stock + return to come`` is below 0. It changes nothing in the world, so any logged step can
be learnt from at any stock.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.data.tables.history import Past
from offrl.models.layers import Dense

RAMPS = 24  # Of the stock, as a network sees it.
CLOCK_RAMPS = 12
FLOORS = 96  # Those that a model keeps its prospects at.
ROOTS = (0.03, 0.18, 0.33, 0.55, 1.0)  # Of the mixes at which it keeps them, and at which a table is solved.
NEAR = 0.12  # In spreads. A return this far below a target counts in part, since forecasts are not exact.
SLOPE = 0.25  # In spreads, the step over which a utility's slope is taken.


@dataclass(frozen=True, kw_only=True)
class Carried:
    """What a policy needs of an episode so far, beside its observations. It is made of JSON values."""

    earned: bool = False  # Whether it acts on what was earned, which it need not if rewards come only at the end.
    discounted: bool = False  # Whether it acts on how much less today counts than the episode's start.
    deadline: int = 0  # The steps of an episode, if it has a deadline that no feature shows.
    counter: tuple[str, float] | None = None  # Any column that counts the steps, and its value at the first.
    past: Past | None = None  # How earlier rows give the rewards and the times.


class Stock(NamedTuple):
    """Each is ``[B]``."""

    amount: Tensor
    mix: Tensor  # The mean's share of an action's score. The rest is the utility's.
    step: Tensor


def utility(kind: str, excess: Tensor) -> Tensor:
    """Of an episode that ends so far above the floor: its shortfall for a CVaR, or else whether it reaches it."""
    return excess.clamp(max=0) if kind == "cvar" else (excess / NEAR + 1).clamp(0, 1)


class Span(nn.Module):
    """The stocks at which a choice can matter, as places from 0 to 1. They lie closest where most returns do."""

    ends: Tensor

    def __init__(self, support: tuple[float, float]) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([math.asinh(-x) for x in support[::-1]]), persistent=False)

    def place(self, amount: Tensor) -> Tensor:
        low, high = self.ends.unbind()
        # The inverse sine, in operations that ONNX has.
        stretched = amount.sign() * (amount.abs() + (amount.square() + 1).sqrt()).log()
        return ((stretched - low) / (high - low)).clamp(0, 1)

    def amount(self, place: Tensor) -> Tensor:
        low, high = self.ends.unbind()
        rise = (low + place * (high - low)).exp()
        return (rise - 1 / rise) / 2


class StockLayers(nn.Module):
    """Two hidden layers after the encoder's, which see the stock too. The stock and the mix follow their features."""

    knots: Tensor

    def __init__(self, members: int, size: int, deadline: int, *, layer_norm: bool) -> None:
        super().__init__()
        self.deadline, self.size = deadline, size + 2
        counts = RAMPS, 2, min(deadline, CLOCK_RAMPS)
        self.counts = counts[: 2 + bool(deadline)]
        self.register_buffer("knots", torch.cat([torch.arange(float(x)) for x in counts]), persistent=False)
        self.first = Dense(members, size + sum(counts), size, layer_norm=layer_norm)
        self.second = Dense(members, size, size, layer_norm=layer_norm)

    def forward(self, features: Tensor, stock: Stock, span: Span) -> Tensor:
        place, members = span.place(stock.amount), features.shape[0]
        # The last steps differ most, so the ramps are on the root of the steps that are left.
        places = place, stock.mix.sqrt(), (1 - stock.step / max(self.deadline, 1)).clamp(0, 1).sqrt()
        rises = torch.cat(
            [(x * count)[:, None].expand(-1, count) for x, count in zip(places, self.counts, strict=False)], 1
        )
        ramps = 2 * (rises - self.knots).clamp(0, 1) - 1
        hidden = self.second(self.first(torch.cat([features, ramps.expand(members, -1, -1)], 2)))
        return torch.cat([hidden, torch.stack([span.amount(place), stock.mix], 1).expand(members, -1, -1)], 2)


def nearest_mix(mix: Tensor) -> Tensor:
    """Its place among the ``ROOTS``."""
    return torch.stack([mix.sqrt() > (low + high) / 2 for low, high in pairwise(ROOTS)]).long().sum(0)
