"""What each action adds to a case's worth, as a sparse sum of thresholds, slopes and their products in pairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offrl.data.schema import Leaf
from offrl.models.features import encoded_sizes, needs_feature_encoder

TERMS = 128  # The others of a fit are all but 0.
MOST_ACTIONS = 64  # A solve holds a matrix for each.


class Terms(NamedTuple):
    """Each of ``K`` terms is the product of two ramps: lines in one input, cut off at 0 and 1. All are ``[2, K]``."""

    columns: Tensor
    gains: Tensor
    offsets: Tensor

    def at(self, inputs: Tensor) -> Tensor:
        """``[B, F]`` to ``[B, K]``."""
        # Whole rows are gathered far sooner than single values.
        chosen = inputs.T.contiguous().index_select(0, self.columns.flatten())
        first, second = (
            torch.addcmul(self.offsets.reshape(-1, 1), chosen, self.gains.reshape(-1, 1)).clamp(0, 1).chunk(2)
        )
        return (first * second).T


class Advantage(nn.Module):
    """``[B, F]`` scaled inputs to ``[B, A]``. It is solved for before the network learns, and so has no gradient."""

    columns: Tensor
    gains: Tensor
    offsets: Tensor
    weights: Tensor  # [K, A]
    error: Tensor  # The standard error of the mean of all the log's steps, which is the unit of caution.

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(2, TERMS, dtype=torch.int64))
        for name, shape in {
            "gains": (2, TERMS),
            "offsets": (2, TERMS),
            "weights": (TERMS, actions),
            "error": (),
        }.items():
            self.register_buffer(name, torch.zeros(shape))

    @property
    def terms(self) -> Terms:
        return Terms(self.columns, self.gains, self.offsets)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.terms.at(inputs) @ self.weights


def takes(fields: Sequence[Leaf], actions: int) -> bool:
    """Whether an advantage can be solved for: from numbers and categories, and not from images or numbered states."""
    plain = all(leaf.states is None and leaf.grid_axis is None for leaf in fields)
    return plain and 1 < actions <= MOST_ACTIONS and sum(map(_width, fields)) > 0


def plain_inputs(fields: Sequence[Leaf], prepared: Sequence[Tensor], window: int) -> Tensor:
    """``[B, F]`` from an encoder's prepared inputs, less the categories that are so large as to have learnt vectors."""
    pairs = zip(fields, prepared, strict=False)
    rows = [x.reshape(-1, window, _width(leaf, learnt=True))[..., : _width(leaf)].flatten(1) for leaf, x in pairs]
    return torch.cat([*rows, *prepared[len(fields) :]], 1)


def _width(leaf: Leaf, *, learnt: bool = False) -> int:
    return sum(encoded_sizes(leaf)[: 1 + learnt]) if needs_feature_encoder(leaf) else math.prod(leaf.shape)
