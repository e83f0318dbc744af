"""A lookup table in a network's place: a row for each situation that the log repeats."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offrl.models.inputs import scaler
from offrl.models.table import needs_table_scaler, table_sizes
from offrl.schema import Leaf


class Situations(nn.Module):
    """An encoder whose one feature, ``[1, B, 1]``, is the number of the nearest logged situation."""

    known: Tensor  # [S, D], scaled. Float64, so that neighbours far from zero stay apart.

    def __init__(self, fields: Sequence[Leaf], count: int) -> None:
        super().__init__()
        self.fields, self.size = tuple(fields), 1
        self.scalers = nn.ModuleList(scaler(field) for field in fields)
        width = sum(sum(table_sizes(x)[:2]) if needs_table_scaler(x) else math.prod(x.shape) for x in fields)
        self.register_buffer("known", torch.zeros(count, width, dtype=torch.float64))

    def forward(self, observation: Sequence[Tensor], padding_mask: Tensor | None = None) -> Tensor:
        distances = self.known.square().sum(1) - 2 * self.scaled(observation) @ self.known.T
        return distances.argmin(1).float()[None, :, None]

    def scaled(self, observation: Sequence[Tensor]) -> Tensor:
        """``[B, D]``."""
        parts = (scale(leaf.unsqueeze(1), None) for scale, leaf in zip(self.scalers, observation, strict=True))
        return torch.cat([part.flatten(1).double() for part in parts], 1)


class Rows(nn.Module):
    """From the features of ``Situations`` to ``[1, B, ...]``."""

    table: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(shape))

    def forward(self, features: Tensor) -> Tensor:
        return self.table.index_select(0, features[0, :, 0].long()).unsqueeze(0)


class TableHead(nn.Module):
    """It answers as a ``Head`` does. Its rows are solved for, so it has no loss."""

    def __init__(self, situations: int, actions: int, outputs: int) -> None:
        super().__init__()
        self.means, self.quantiles = Rows(situations, actions), Rows(situations, actions, outputs)
