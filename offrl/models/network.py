"""The whole network: an encoder under heads for returns, a head that clones the log, or both."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from offrl.data.schema import Leaf, Schema, frozen
from offrl.models.encoder import Encoder
from offrl.models.heads import HEADS, Head, HeadSize, MeanHead
from offrl.models.layers import Linear
from offrl.models.lookup import Rows, StateIndex, TableHead


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is needed to build a network again. It is made of JSON values."""

    schema: Schema
    hidden: tuple[int, ...]  # For a table, its number of rows.
    head: str | None  # A key of HEADS, or "table".
    outputs: int = 1  # Quantiles, atoms or mixture components.
    cloning: bool = False
    mean_head: bool = False  # Whether the mean is learnt apart from the distribution.
    planning_head: bool = False  # Whether actions are chosen by other values than those that are forecast.
    window: int = 1
    members: int = 1
    layer_norm: bool = False
    dueling: bool = False
    encoder: str = "stack"  # Or "gru", or "custom".
    shared_embedding: bool = False  # Whether the members have one table of integer states, as in run format 1.
    # A return in the rewards' own units is `center + scale * value`.
    center: float = 0.0
    scale: float = 1.0
    support: tuple[float, float] = (-1.0, 1.0)  # In scaled units, as are the limits.
    limits: tuple[float, float] = (-1e30, 1e30)  # Of what the rewards can add up to.
    forbid: tuple[str, ...] = ()  # Expressions that are true of an action that may not be taken.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Architecture":
        return cls(**frozen(values) | {"schema": Schema.from_json(values["schema"])})

    @property
    def fields(self) -> tuple[Leaf, ...]:
        return self.schema.leaves

    @property
    def actions(self) -> int:
        return self.schema.actions.count


class Network(nn.Module):
    encoder: Encoder | StateIndex
    head: Head | TableHead | None
    mean: Head | None
    planning: Head | TableHead | None
    cloning: Linear | Rows | None

    def __init__(self, architecture: Architecture, custom: nn.Module | None = None) -> None:
        super().__init__()
        self.architecture = plan = architecture
        if plan.head == "table":
            shape = plan.hidden[0], plan.actions
            self.encoder, self.head, self.mean = (
                StateIndex(plan.fields, shape[0]),
                TableHead(*shape, plan.outputs),
                None,
            )
            self.planning = TableHead(*shape, 0) if plan.planning_head else None
            self.cloning = Rows(*shape) if plan.cloning else None
            return
        self.encoder = Encoder(
            plan.fields,
            hidden=plan.hidden,
            window=plan.window,
            members=plan.members,
            layer_norm=plan.layer_norm,
            recurrent=plan.encoder == "gru",
            shared_embedding=plan.shared_embedding,
            custom=custom,
        )
        size = HeadSize(plan.members, self.encoder.size, plan.actions, plan.outputs, plan.support, plan.dueling)
        self.head = HEADS[plan.head](size) if plan.head else None
        self.cloning = Linear(plan.members, size.features, plan.actions, gain=0.1) if plan.cloning else None
        self.mean = MeanHead(size._replace(outputs=1)) if plan.mean_head else None
        self.planning = MeanHead(size._replace(outputs=1)) if plan.planning_head else None

    @property
    def layers(self) -> Encoder:
        """Its encoder, where that is known not to be a table's."""
        assert isinstance(self.encoder, Encoder)
        return self.encoder

    def means(self, features: Tensor) -> Tensor:
        """``[E, B, A]`` expected returns."""
        head = self.mean or self.head
        assert head is not None
        return head.means(features)

    def preferences(self, features: Tensor) -> Tensor:
        """``[E, B, A]``: the values that actions are chosen by."""
        return self.planning.means(features) if self.planning else self.means(features)
