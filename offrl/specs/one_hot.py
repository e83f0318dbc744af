"""Specs of one-hot vectors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.specs.base import TensorSpec, pick
from offrl.specs.convert import Device, DType, Shape, as_array, as_count, as_shape, as_tensor
from offrl.specs.ranges import BoundedTensorSpec, vector_shape


class OneHotSpec(TensorSpec):
    """``K`` one-hot vectors end to end, which stand for indices of ``index_shape``: ``[K]``, or ``[]``."""

    _noun = "vectors"

    def __init__(
        self, sizes: list[int], index_shape: tuple[int, ...], shape: Shape | None, device: Device, dtype: DType
    ) -> None:
        super().__init__(vector_shape(shape, sum(sizes)), device, dtype, whole=True)
        self._sizes = sizes
        self._starts = [0, *accumulate(sizes[:-1])]
        highest = np.reshape(sizes, index_shape) - 1
        self._indices = BoundedTensorSpec(0, highest, (*self.shape[:-1], *index_shape), device, torch.int64)
        self._single = not index_shape

    def encode(self, value: Any) -> Tensor:
        """The one-hot form of indices."""
        indices = self._indices.encode(value)
        return self._scatter(indices[..., None] if self._single else indices)

    def to_numpy(self, value: Any, safe: bool = True) -> NDArray[np.int64]:
        """The indices that ``value`` stands for. ``safe=False`` skips the check."""
        if safe:
            self.assert_is_in(value)
        indices = self._argmax(value)
        return as_array(indices[..., 0] if self._single else indices)

    def index(self, index: Any, tensor: Any) -> Tensor:
        """One entry of ``tensor`` for each one-hot vector, shaped as ``to_numpy`` shapes the indices."""
        self.assert_is_in(index, "index")
        indices = self._argmax(index)
        picked = pick(indices + indices.new_tensor(self._starts), as_tensor(tensor), self.shape[-1])
        return picked[..., 0] if self._single else picked

    def project(self, value: Any) -> Tensor:
        """A 1 at each vector's largest entry: the first among equals, and never a NaN before a number."""
        return self._scatter(self._argmax(value))

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        return self.encode(self._indices.rand(as_shape(shape), generator=generator))

    def _argmax(self, value: Any) -> Tensor:
        tensor = as_tensor(value)
        self._check_shape(tensor.shape)
        parts = tensor.double().nan_to_num(nan=-math.inf).split(self._sizes, -1)
        return torch.stack([part.argmax(-1) for part in parts], -1)

    def _scatter(self, indices: Tensor) -> Tensor:
        zeros = indices.new_zeros((*indices.shape[:-1], self.shape[-1]), dtype=torch.bool)
        return zeros.scatter_(-1, indices + indices.new_tensor(self._starts), True).to(self.dtype)

    def _valid(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        ones = rows == 1
        # Anything but 0 and 1 counts twice, so a sum of 1 is a single 1 among zeros.
        sums = np.add.reduceat((rows != 0) * np.uint8(2) - ones, self._starts, axis=-1, dtype=np.int32)
        return np.asarray((sums == 1).all(-1))

    def _fault(self, example: NDArray[Any]) -> str:
        return "not one-hot" if self._single else f"not one-hot in parts of {self._sizes}"


class OneHotDiscreteTensorSpec(OneHotSpec):
    """A vector of ``n`` zeros but for a single 1."""

    def __init__(self, n: int, shape: Shape | None = None, device: Device = None, dtype: DType = torch.int64) -> None:
        self.n = as_count(n, "n")
        super().__init__([self.n], (), shape, device, dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n}


class MultOneHotDiscreteTensorSpec(OneHotSpec):
    """One-hot vectors of the lengths ``nvec``, end to end."""

    def __init__(
        self, nvec: Sequence[int], shape: Shape | None = None, device: Device = None, dtype: DType = torch.int64
    ) -> None:
        self.nvec = tuple(as_count(n, "each of nvec") for n in nvec)
        if not self.nvec:
            raise ValueError("nvec must hold at least one length, got none")
        super().__init__(list(self.nvec), (len(self.nvec),), shape, device, dtype)

    def _arguments(self) -> dict[str, Any]:
        return {"nvec": list(self.nvec)}
