"""A lookup table in a network's place: a row for each state that the log repeats."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from offrl.data.cells import Array
from offrl.data.schema import Leaf
from offrl.data.store import Store
from offrl.models.features import encoded_sizes, needs_feature_encoder
from offrl.models.layers import scaler

MOST_TABLE_STATES = 4_096
MOST_STOCKED_CELLS = 512  # States times actions. Each has a row for every stock and mix.
MOST_VALUES = 2**27  # Observed numbers in the whole log, which are sorted.


class StateIndex(nn.Module):
    """An encoder whose one feature, ``[1, B, 1]``, is the number of the nearest logged state.

    States and the codes of large categories are not near one another. One that differs gets the last row, the average.
    """

    known: Tensor  # [S - 1, D], scaled. Float64, so that neighbours far from zero stay apart.
    codes: Tensor  # [D], true for those.

    def __init__(self, fields: Sequence[Leaf], rows: int) -> None:
        super().__init__()
        self.fields, self.size = tuple(fields), 1
        self.scalers = nn.ModuleList(scaler(field) for field in fields)
        codes: list[bool] = []
        for leaf in fields:
            plain, large, _ = encoded_sizes(leaf) if needs_feature_encoder(leaf) else (math.prod(leaf.shape), 0, 0)
            codes += [leaf.states is not None] * plain + [True] * large
        self.register_buffer("codes", torch.tensor(codes), persistent=False)
        self.register_buffer("known", torch.zeros(rows - 1, len(codes), dtype=torch.float64))

    def forward(self, observation: Sequence[Tensor], padding_mask: Tensor | None = None) -> Tensor:
        nearest = self.nearest(inputs := self.scaled(observation))
        strange = ((self.known.index_select(0, nearest) != inputs) & self.codes).any(1)
        return torch.where(strange, self.known.shape[0], nearest).float()[None, :, None]

    def nearest(self, inputs: Tensor) -> Tensor:
        return (self.known.square().sum(1) - 2 * inputs @ self.known.T).argmin(1)

    def scaled(self, observation: Sequence[Tensor]) -> Tensor:
        """``[B, D]``."""
        parts = (scale(leaf.unsqueeze(1), None) for scale, leaf in zip(self.scalers, observation, strict=True))
        return torch.cat([part.flatten(1).double() for part in parts], 1)


class Rows(nn.Module):
    """From the features of ``StateIndex`` to ``[1, B, ...]``."""

    table: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(shape))

    def forward(self, features: Tensor) -> Tensor:
        return self.table.index_select(0, features[0, :, 0].long()).unsqueeze(0)


class TableHead(nn.Module):
    """It answers as a ``Head`` does. Its rows are solved for, so it has no loss."""

    def __init__(self, states: int, actions: int, outputs: int) -> None:
        super().__init__()
        self.means, self.quantiles = Rows(states, actions), Rows(states, actions, outputs)

    def quantiles_of(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        whole = self.quantiles(features)
        return whole[:, torch.arange(len(action)), action], whole.mean((2, 3))


def table_stocks(states: int, actions: int) -> int:
    """How many a table with a risk keeps, or 0 if it would be too large."""
    return min(64 * MOST_STOCKED_CELLS // (states * actions), 256) if states * actions <= MOST_STOCKED_CELLS else 0


def distinct(arrays: Iterable[Array], rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The place in ``rows`` of one example of each distinct row of the arrays, and which of those each row is."""
    content = np.concatenate([array[rows].reshape(len(rows), -1).view(np.uint8) for array in arrays], 1)
    _, firsts, kinds = np.unique(content.view(f"V{content.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return firsts, kinds


def state_counts(store: Store) -> NDArray[np.int64] | None:
    """How often each distinct observation was acted on. None if they are too many, or too large, for a table."""
    leaves, rows = store.observations.values(), store.rows
    if len(rows) * sum(leaf[:1].size for leaf in leaves) > MOST_VALUES:
        return None
    for some in rows[: 2 * MOST_TABLE_STATES], rows:  # The first rows are enough to rule most logs out.
        if len(counts := np.bincount(distinct(leaves, some)[1])) > MOST_TABLE_STATES:
            return None
    return counts
