"""The layers of a network, and the stems that take each kind of observation to them. Weights have an ``E`` axis."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from offrl.data.schema import Leaf
from offrl.models.features import FeatureEncoder, encoded_sizes, needs_feature_encoder
from offrl.runtime.kernels.ops import dense

EMBEDDING = 64


def uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Linear(nn.Module):
    """``[E or 1, B, inputs]`` to ``[E, B, outputs]``."""

    def __init__(self, members: int, inputs: int, outputs: int, *, gain: float = 1.0) -> None:
        super().__init__()
        self.members, self.layer_norm, self.relu = members, False, False
        self.weight = uniform(members, inputs, outputs, bound=gain * inputs**-0.5)
        self.bias = uniform(members, 1, outputs, bound=gain * inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return dense(x.expand(self.members, -1, -1), self.weight, self.bias, norm=self.layer_norm, relu=self.relu)


class Dense(Linear):
    """A hidden layer: linear, normalised over its units if asked, then ReLU."""

    def __init__(self, members: int, inputs: int, outputs: int, *, layer_norm: bool) -> None:
        super().__init__(members, inputs, outputs)
        self.layer_norm, self.relu = layer_norm, True


class GRU(nn.Module):
    """``[E, B, W, size]`` to the last state, ``[E, B, size]``. Padded steps leave the state as it is."""

    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.from_input = Linear(members, size, 3 * size)
        self.from_state = Linear(members, size, 3 * size)

    def forward(self, x: Tensor, padding_mask: Tensor) -> Tensor:
        gates = self.from_input(x.flatten(1, 2)).unflatten(1, x.shape[1:3])
        state = torch.zeros_like(x[:, :, 0])
        for gate, padded in zip(gates.unbind(2), padding_mask.unbind(1), strict=True):
            (reset, keep, new), remembered = gate.chunk(3, -1), self.from_state(state).chunk(3, -1)
            candidate = (new + (reset + remembered[0]).sigmoid() * remembered[2]).tanh()
            updated = candidate + (keep + remembered[1]).sigmoid() * (state - candidate)
            state = torch.where(padded[:, None], state, updated)
        return state


def grid(field: Leaf) -> tuple[int, int, int, int]:
    """An image's shape as channels before, height, width and channels after."""
    axis, shape = field.grid_axis or 0, field.shape
    return math.prod(shape[:axis]), shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])


class Scaler(nn.Module):
    """Standardises ``[B, W, ...]``, and keeps padding at zero. Integer states pass as they are."""

    mean: Tensor
    gain: Tensor

    def __init__(self, field: Leaf) -> None:
        super().__init__()
        self.is_state = field.states is not None
        # Float32 would lose a small signal on a large offset, such as a timestamp's.
        wide = field.dtype in ("float64", "int64", "uint64") and not self.is_state
        # One mean and spread per feature, or per channel of an image.
        spatial = () if field.grid_axis is None else (field.grid_axis, field.grid_axis + 1)
        shape = [1 if axis in spatial else size for axis, size in enumerate(field.shape)]
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64 if wide else None))
        self.register_buffer("gain", torch.ones(shape))

    def forward(self, x: Tensor, padding_mask: Tensor | None) -> Tensor:
        x = x.long() if self.is_state else (x.to(self.mean.dtype) - self.mean).float() * self.gain
        if padding_mask is None:
            return x
        return x * (~padding_mask).reshape(*padding_mask.shape, *[1] * (x.ndim - 2))


class Flat(nn.Module):
    """``[B, W, ...]`` to ``[1, B, size]``."""

    def __init__(self, field: Leaf, frames: int) -> None:
        super().__init__()
        self.size = frames * math.prod(field.shape)

    def arrange(self, x: Tensor) -> Tensor:
        return x.reshape(1, -1, self.size)

    def forward(self, x: Tensor) -> Tensor:
        return x


class Embedding(nn.Module):
    """``[B, W]`` state numbers to ``[E or 1, B, size]``. Few states are one-hot, and many are learnt vectors."""

    table: Tensor  # Each member's rows, end to end.
    rows: Tensor | None  # Each state's row, if most states have none of their own.

    def __init__(self, field: Leaf, frames: int, members: int) -> None:
        super().__init__()
        self.count, rows = field.states or 0, None
        if seen := field.seen_states:  # Those that never occurred share the last row.
            rows = torch.full((self.count,), len(seen), dtype=torch.int32)
            rows[list(seen)], self.count = torch.arange(len(seen), dtype=torch.int32), len(seen) + 1
        self.register_buffer("rows", rows, persistent=False)
        if self.count <= EMBEDDING:
            self.register_buffer("table", torch.eye(self.count) * self.count**0.5, persistent=False)
        else:
            self.table = nn.Parameter(torch.randn(members * self.count, EMBEDDING))
        self.size = frames * self.table.shape[1]

    def arrange(self, x: Tensor) -> Tensor:
        return x.flatten() if self.rows is None else self.rows.index_select(0, x.flatten()).long()

    def forward(self, x: Tensor) -> Tensor:
        tables = torch.unflatten(self.table, 0, (-1, self.count))
        return tables.index_select(1, x).reshape(tables.shape[0], -1, self.size)


class TableStem(nn.Module):
    """A ``FeatureEncoder``'s ``[B, W, ...]`` to ``[E or 1, B, size]``, with a learnt vector for each large category."""

    def __init__(self, field: Leaf, frames: int, members: int) -> None:
        super().__init__()
        self.inputs, categories, rows = encoded_sizes(field)
        self.flat = Flat(replace(field, shape=(self.inputs,)), frames)
        self.embedding = Embedding(replace(field, states=rows), frames * categories, members)
        nn.init.zeros_(self.embedding.table)  # A level says nothing until its rows have taught it.
        self.size = self.flat.size + self.embedding.size

    def arrange(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor) -> Tensor:
        learnt = self.embedding(self.embedding.arrange(x[..., self.inputs :].long()))
        return torch.cat([self.flat.arrange(x[..., : self.inputs]).expand(len(learnt), -1, -1), learnt], 2)


class Convolution(nn.Module):
    """``[B, W, ...]`` images, their frames stacked as channels, to ``[E, B, size]``."""

    def __init__(self, field: Leaf, frames: int, members: int) -> None:
        super().__init__()
        self.grid, self.members = grid(field), members
        before, height, width, after = self.grid
        self.layers = nn.ModuleList()
        channels, groups = frames * before * after, 1  # The members share the first layer's input.
        for filters, kernel, stride in _filters(min(height, width)):
            (height, above), (width, left) = _covered(height, kernel, stride), _covered(width, kernel, stride)
            self.layers.append(nn.Conv2d(channels, members * filters, kernel, stride, (above, left), groups=groups))
            channels, groups = members * filters, members
        self.size = height * width * channels // members

    def arrange(self, x: Tensor) -> Tensor:
        before, height, width, after = self.grid
        x = x.reshape(-1, x.shape[1] * before, height, width, after)
        # Channels stay last in memory, which is the fast form on both CPU and GPU.
        return x.permute(0, 2, 3, 1, 4).flatten(3).contiguous().permute(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu_()
        return torch.unflatten(x, 1, (self.members, -1)).permute(1, 0, 3, 4, 2).flatten(2)


def scaler(field: Leaf) -> Scaler | FeatureEncoder:
    return FeatureEncoder(field) if needs_feature_encoder(field) else Scaler(field)


def stem(
    field: Leaf, frames: int, members: int, shared_embedding: bool = False
) -> Flat | Embedding | TableStem | Convolution:
    """The first layers for ``frames`` stacked steps of ``field``: ``arrange``, then the module itself."""
    if field.states is not None:
        return Embedding(field, frames, 1 if shared_embedding else members)
    if needs_feature_encoder(field):
        inputs, categories, _ = encoded_sizes(field)
        return TableStem(field, frames, members) if categories else Flat(replace(field, shape=(inputs,)), frames)
    if field.grid_axis is not None and min(grid(field)[1:3]) >= 5:
        return Convolution(field, frames, members)
    return Flat(field, frames)


def _covered(side: int, kernel: int, stride: int) -> tuple[int, int]:
    """The output's side, and the padding without which the last stride would stop short of the edge."""
    padding = math.ceil((kernel - side) % stride / 2)
    return (side + 2 * padding - kernel) // stride + 1, padding


def _filters(side: int) -> list[tuple[int, int, int]]:
    """Filters, kernel and stride of each layer."""
    if side >= 48:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # Mnih et al. 2015
    if side >= 20:
        return [(16, 4, 2), (32, 3, 2)]
    return [(16, 3, 1)]  # Young and Tian 2019


def grid_axis(shape: tuple[int, ...], floats: bool, channels: str | None) -> int | None:
    """The axis of an image's height, or None where the leaf is a plain array of features."""
    if len(shape) < 2:
        return None
    if len(shape) == 2:
        # A narrow table of floats is rows of unlike features, each of which needs its own scale.
        return None if floats and shape[0] != shape[1] and min(shape) < 20 else 0
    if channels:
        return len(shape) - (2 if channels == "first" else 3)
    # A square pair of axes, else the pair with the longest short side. A tie goes to channels first.
    pairs = [(a == b > 1, min(a, b), axis) for axis, (a, b) in enumerate(pairwise(shape))]
    _, side, axis = max(pairs, key=lambda pair: (pair[0] and pair[1] >= 5, *pair[1:]))
    return axis if side > 1 else None
