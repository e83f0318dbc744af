"""A model: an encoder under heads for returns and for the logged actions. It is a network, or a lookup table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offrl.data.schema import Leaf, Schema, frozen
from offrl.data.tables.history import Past
from offrl.models.action_layers import FactoredLogits, HeadSize
from offrl.models.advantage import Advantage, plain_inputs
from offrl.models.encoder import Encoder
from offrl.models.heads import HEADS, Head, MeanHead, WorthHead
from offrl.models.layers import Linear
from offrl.models.lookup import Rows, StateIndex, TableHead
from offrl.models.past import PastEncoder
from offrl.models.stock import FLOORS, ROOTS, SLOPE, Carried, Span, Stock, StockLayers, nearest_mix, utility

UNLIMITED = 1e30  # JSON has no infinity.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is needed to build a network again. It is made of JSON values."""

    schema: Schema
    hidden: tuple[int, ...]  # For a table, its number of states and then of any stocks.
    head: str | None  # A key of HEADS, or "table".
    outputs: int = 1  # Quantiles, atoms or mixture components.
    cloning: bool = False
    mean_head: bool = False  # Whether the mean is learnt apart from the distribution.
    planning_head: bool = False  # Whether actions are chosen by other values than those that are forecast.
    advantages: int = 0  # The actions whose advantages are solved for, and join the features.
    # If it learns the values of a limited column too: their centre and their spread, both in spreads of the return.
    cost: tuple[float, float] | None = None
    window: int = 1
    past: Past | None = None  # If it sees the actions, rewards and gaps of the window's earlier steps too.
    utility: str = ""  # The kind of risk that it learnt at every stock: "cvar" or "target".
    carried: Carried | None = None
    members: int = 1
    layer_norm: bool = False
    dueling: bool = False
    factors: int = 0  # If the actions are so many that they share their weights.
    encoder: str = "stack"  # Or "gru", or "custom".
    shared_embedding: bool = False  # Whether the members have one table of integer states, as in run format 1.
    # A return in the rewards' own units is `center + scale * value`.
    center: float = 0.0
    scale: float = 1.0
    # With a utility, if the return to come is mostly a matter of the step: its mean at each, in scaled units. The heads
    # learn what is left. The last serves for all later steps.
    levels: tuple[float, ...] = ()
    returns: tuple[float, ...] = ()  # For a target: evenly spaced quantiles of the logged episodes' returns.
    support: tuple[float, float] = (-1.0, 1.0)  # In scaled units, as are the limits.
    limits: tuple[float, float] = (-UNLIMITED, UNLIMITED)  # Of what the rewards can add up to.
    forbid: tuple[str, ...] = ()  # Expressions that are true of an action that may not be taken.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Architecture":
        schema, values = Schema.from_json(values["schema"]), frozen(values)
        carried = Carried(**values["carried"] | {"past": _past(values["carried"])}) if values.get("carried") else None
        return cls(**values | {"schema": schema, "past": _past(values), "carried": carried})

    @property
    def fields(self) -> tuple[Leaf, ...]:
        return self.schema.leaves

    @property
    def actions(self) -> int:
        return self.schema.actions.count

    @property
    def joined(self) -> int:
        """The advantages among the features: any cost's, and then the reward's."""
        return self.advantages * (1 + bool(self.cost))

    def count_weights(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in build_model(self).parameters())

    def training_bytes(self, batch_size: int) -> int:
        """About the memory that one model trains in."""
        inputs = self.window * sum(math.prod(field.shape) for field in self.fields)
        row = inputs + self.members * (sum(self.hidden) + self.outputs + self.actions)
        # Weights, target, two moments, the gradient twice, and the copy that is saved.
        return 4 * (10 * self.count_weights() + 8 * batch_size * row)


def _past(values: dict[str, Any]) -> Past | None:
    return Past(**values["past"]) if values.get("past") else None


class Model(nn.Module):
    """What a policy asks of either kind."""

    architecture: Architecture
    encoder: Encoder | StateIndex
    head: Head | TableHead | None
    mean: Head | None
    planning: Head | TableHead | None
    cost: Head | TableHead | None
    cloning: Linear | FactoredLogits | Rows | None
    advantage: Advantage | None
    cost_advantage: Advantage | None
    cost_units: Tensor  # As the architecture's ``cost``. As a tensor, they can differ within a population.
    levels: Tensor
    prospects: Tensor  # [2, M, F]: an episode's expected utility and return, at each mix and each first stock.

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.cost:
            self.register_buffer("cost_units", torch.tensor(architecture.cost), persistent=False)
        if architecture.utility:
            self.register_buffer("levels", torch.tensor(architecture.levels or [0.0]), persistent=False)
            self.span = Span(architecture.support)
            self.register_buffer("prospects", torch.zeros(2, len(ROOTS), FLOORS))

    def features(
        self, observation: Sequence[Tensor], padding_mask: Tensor | None, past: Tensor | None = None
    ) -> Tensor:
        """``[E, B, H]``. With a utility, the heads take them only once they are ``stocked``."""
        return self.encoder.forward(observation, padding_mask)

    def level(self, step: Tensor) -> Tensor:
        """``[B]`` the part of the return to come that the step alone gives."""
        return self.levels.index_select(0, step.long().clamp(0, len(self.levels) - 1))

    def beyond_levels(self, reward: Tensor, going: Tensor, step: Tensor, next_step: Tensor) -> Tensor:
        """The scaled rewards whose returns are less those. ``going`` is the discount, or 0 at a termination."""
        return reward + going * self.level(next_step) - self.level(step)

    def stocked(self, features: Tensor, stock: Stock) -> Tensor:
        """The features at that stock. The last is its mix."""
        raise NotImplementedError

    def utilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """``[E, B, A]`` each action's expected utility, and ``[B]`` what one more unit of return would add to it."""
        raise NotImplementedError

    def means(self, features: Tensor) -> Tensor:
        """``[E, B, A]`` expected returns."""
        head = self.mean or self.head
        assert head is not None
        return head.means(features)

    def preferences(self, features: Tensor) -> Tensor:
        """``[E, B, A]``: the values that actions are chosen by."""
        return self.planning.means(features) if self.planning else self.means(features)

    def costs(self, features: Tensor) -> Tensor:
        """``[E, B, A]`` the limited column's values, in spreads of the return. Only their differences have meaning."""
        shape, spread = self.architecture, self.cost_units[1]
        if self.cost:
            return spread * self.cost.means(features)
        known = features[..., -2 * shape.advantages : -shape.advantages]
        return spread * nn.functional.pad(known, (0, shape.actions - shape.advantages))


class Network(Model):
    encoder: Encoder
    head: Head | None
    planning: Head | None
    cost: Head | None

    def __init__(self, architecture: Architecture, custom: nn.Module | None = None) -> None:
        super().__init__(plan := architecture)
        self.encoder = Encoder(
            plan.fields,
            hidden=plan.hidden,
            window=plan.window,
            members=plan.members,
            layer_norm=plan.layer_norm,
            recurrent=plan.encoder == "gru",
            shared_embedding=plan.shared_embedding,
            custom=custom,
            past=PastEncoder(plan.window - 1, plan.actions) if plan.past else None,
        )
        width = self.encoder.size + plan.joined
        if plan.utility:
            deadline = plan.carried.deadline if plan.carried else 0
            self.stock_layers = StockLayers(plan.members, width, deadline, layer_norm=plan.layer_norm)
            width = self.stock_layers.size
        size = HeadSize(plan.members, width, plan.actions, plan.outputs, plan.support, plan.dueling, plan.factors)
        self.head = HEADS[plan.head](size) if plan.head else None
        if plan.cloning and plan.factors:
            self.cloning = FactoredLogits(size._replace(outputs=1))
        else:
            self.cloning = Linear(plan.members, size.features, plan.actions, gain=0.1) if plan.cloning else None
        self.advantage = Advantage(plan.advantages) if plan.advantages else None
        if plan.advantages:
            self.mean = WorthHead(size, plan.advantages)
        else:
            self.mean = MeanHead(size._replace(outputs=1)) if plan.mean_head else None
        self.planning = MeanHead(size._replace(outputs=1)) if plan.planning_head else None
        self.cost = MeanHead(size._replace(outputs=1)) if plan.cost and not plan.advantages else None
        self.cost_advantage = Advantage(plan.advantages) if plan.cost and plan.advantages else None

    def features(
        self, observation: Sequence[Tensor], padding_mask: Tensor | None, past: Tensor | None = None
    ) -> Tensor:
        inputs = self.encoder.prepare(observation, padding_mask, past)
        return self.joined(inputs, [self.encoder.encode(inputs, padding_mask)])[0]

    def stocked(self, features: Tensor, stock: Stock) -> Tensor:
        return self.stock_layers.forward(features, stock, self.span)

    def utilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        assert self.head is not None
        excess = self.head.quantiles(features) + features[..., -2, None, None]
        if self.planning:  # A lapse costs as much whatever the risk.
            excess = excess + (self.preferences(features) - self.means(features))[..., None]
        own, less = (utility(self.architecture.utility, x).mean(3) for x in (excess, excess - SLOPE))
        return own, (own - less).mean((0, 2)) / SLOPE

    def joined(self, inputs: list[Tensor], features: list[Tensor]) -> list[Tensor]:
        """Each of the ``[E, B, H]`` features, followed by any advantages at the encoder's prepared inputs."""
        if self.advantage is None:
            return features
        plain = plain_inputs(self.architecture.fields, inputs, self.architecture.window)
        advantages = torch.cat([x.forward(plain) for x in (self.cost_advantage, self.advantage) if x], 1)
        return [torch.cat([x, advantages.expand(x.shape[0], -1, -1)], 2) for x in features]


class LookupTable(Model):
    encoder: StateIndex
    head: TableHead
    planning: TableHead | None
    cost: TableHead | None
    cloning: Rows | None

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.stocks = architecture.hidden[-1] if architecture.utility else 0
        shape = architecture.hidden[0] * (self.stocks * len(ROOTS) or 1), architecture.actions
        self.encoder = StateIndex(architecture.fields, architecture.hidden[0])
        if architecture.utility:
            self.utility, self.slope = Rows(*shape), Rows(shape[0])
        self.head, self.mean, self.advantage = TableHead(*shape, architecture.outputs), None, None
        self.planning = TableHead(*shape, 0) if architecture.planning_head else None
        self.cost, self.cost_advantage = TableHead(*shape, 0) if architecture.cost else None, None
        self.cloning = Rows(*shape) if architecture.cloning else None

    def stocked(self, features: Tensor, stock: Stock) -> Tensor:
        """A row for each state, each of its nearest stocks, and each mix."""
        nearest = (self.span.place(stock.amount) * (self.stocks - 1)).round()
        row = (features[0, :, 0] * self.stocks + nearest) * len(ROOTS) + nearest_mix(stock.mix)
        return torch.stack([row, stock.mix], 1)[None]

    def utilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.utility(features), self.slope(features)[0]


def build_model(architecture: Architecture, custom: nn.Module | None = None) -> Model:
    return LookupTable(architecture) if architecture.head == "table" else Network(architecture, custom)
