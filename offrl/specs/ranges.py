"""Specs that allow each element a range of its own: bounded, unbounded, discrete and binary."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.specs.base import TensorSpec, pick
from offrl.specs.convert import Device, DType, Shape, as_array, as_count, as_shape, as_tensor, dtype_name


class RangeSpec(TensorSpec):
    """Finite numbers from ``minimum`` to ``maximum``: whole ones if ``whole``, or if the dtype says so."""

    def __init__(
        self, minimum: Any, maximum: Any, shape: Shape, device: Device, dtype: DType, *, whole: bool = False
    ) -> None:
        super().__init__(shape, device, dtype, whole=whole)
        self._whole = whole or not self.dtype.is_floating_point
        self._low, self._high = self._bound(minimum, "minimum"), self._bound(maximum, "maximum")
        if not ((self._low <= self._high) & (self._low < math.inf) & (self._high > -math.inf)).all():
            raise ValueError(f"no finite value lies between minimum {minimum} and maximum {maximum}")

    def project(self, value: Any) -> Tensor:
        """The nearest valid value, as a new tensor of this spec's dtype. NaN is treated as 0."""
        tensor = as_tensor(value)
        self._check_shape(tensor.shape)
        low, high = self._low.to(tensor.device), self._high.to(tensor.device)
        if not self._whole:
            return tensor.to(self.dtype).nan_to_num().clamp(low.to(self.dtype), high.to(self.dtype))
        if not tensor.is_floating_point() and tensor.dtype != torch.uint64:
            return tensor.long().clamp(low, high).to(self.dtype)
        rounded = tensor.double().nan_to_num().round()
        # Clamping before the cast would not do: the largest int64 overflows once it is a float.
        return torch.where(rounded >= high, high, torch.where(rounded <= low, low, rounded.long())).to(self.dtype)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        """Uniform between finite bounds, half-normal beyond a single one, and otherwise normal."""
        size = as_shape(shape) + self.shape
        low, high = self._low.to(self.device, torch.float64), self._high.to(self.device, torch.float64)
        uniform = torch.rand(size, generator=generator, dtype=torch.float64, device=self.device)
        if self._whole:
            return self.project((low + uniform * (high - low + 1)).floor())
        normal = torch.randn(size, generator=generator, dtype=torch.float64, device=self.device)
        above = torch.where(high.isfinite(), low * (1 - uniform) + high * uniform, low + normal.abs())
        below = torch.where(high.isfinite(), high - normal.abs(), normal)
        return self.project(torch.where(low.isfinite(), above, below))

    def _bound(self, value: Any, name: str) -> Tensor:
        """A bound as int64, or as float64 rounded to the dtype; one number if all elements share it."""
        bound = as_array(value)
        if bound.dtype.kind == "U":  # JSON spells infinity as text.
            bound = bound.astype(np.float64)
        if np.broadcast_shapes(bound.shape, self.shape) != self.shape:
            raise ValueError(f"{name} of shape {list(bound.shape)} does not fit shape {list(self.shape)}")
        shared = bound.size and (bound == bound.flat[0]).all()
        bound = np.asarray(bound.flat[0]) if shared else np.broadcast_to(bound, self.shape)
        if not self._whole:
            return as_tensor(bound).to(self.dtype).double()
        lowest, highest = _integer_range(self.dtype)
        numbers = [{-math.inf: lowest, math.inf: highest}.get(x, x) for x in bound.ravel().tolist()]
        if not all(lowest <= x <= highest and x == int(x) for x in numbers):
            raise ValueError(f"{name} must be a whole number that {dtype_name(self.dtype)} holds, got {value}")
        return torch.tensor([int(x) for x in numbers], dtype=torch.int64).reshape(bound.shape)

    def _valid(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        low, high = self._low.numpy(), self._high.numpy()
        valid = np.ones(rows.shape, np.bool_)
        if rows.dtype.kind == "f":
            valid &= np.isfinite(rows)
            if self._whole:
                valid &= rows == np.floor(rows)
        # Most blocks are clean, and their extremes prove it sooner than a comparison of every value.
        if not rows.size or (rows.min() >= low.max() and rows.max() <= high.min()):
            return valid
        if not self._whole:  # At the bounds' precision, or 0.7 would exceed a float32 maximum of 0.7.
            rows = as_array(as_tensor(rows).to(self.dtype))
        valid &= (rows >= low) & (rows <= high)
        return valid

    def _fault(self, example: NDArray[Any]) -> str:
        if self._low.isinf().all() and self._high.isinf().all():
            return "not finite"
        bounds = "the bounds"
        if not self._low.ndim and not self._high.ndim:
            dtype = torch.int64 if self._whole else self.dtype
            bounds = f"{as_array(self._low.to(dtype))!s}..{as_array(self._high.to(dtype))!s}"
        if self._whole and np.isfinite(example) and example != int(example):
            return f"not among the integers in {bounds}"
        return f"outside {bounds}"


class BoundedTensorSpec(RangeSpec):
    """Finite values within inclusive bounds, scalar or per element. ``shape`` defaults to the bounds'."""

    def __init__(
        self, minimum: Any, maximum: Any, shape: Shape | None = None, device: Device = None, dtype: DType = None
    ) -> None:
        if shape is None:
            shape = np.broadcast_shapes(as_array(minimum).shape, as_array(maximum).shape)
        super().__init__(minimum, maximum, shape, device, dtype)

    @property
    def minimum(self) -> Tensor:
        """Each element's lower bound."""
        return self._low.to(self.device, self.dtype, copy=True).expand(self.shape)

    @property
    def maximum(self) -> Tensor:
        """Each element's upper bound."""
        return self._high.to(self.device, self.dtype, copy=True).expand(self.shape)

    def _arguments(self) -> dict[str, Any]:
        return {"minimum": _strict(self._low.tolist()), "maximum": _strict(self._high.tolist())}


class UnboundedContinuousTensorSpec(RangeSpec):
    """Any finite value. With an integer dtype, any whole number that it holds."""

    def __init__(self, shape: Shape = (), device: Device = None, dtype: DType = None) -> None:
        super().__init__(-math.inf, math.inf, shape, device, dtype)


class NumbersOrMissingSpec(UnboundedContinuousTensorSpec):
    """The features of a table with empty cells: the one spec that holds NaN."""

    def _valid(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(~np.isinf(rows))


class DiscreteTensorSpec(RangeSpec):
    """Integers from 0 to ``n - 1``."""

    def __init__(self, n: int, shape: Shape = (), device: Device = None, dtype: DType = torch.int64) -> None:
        self.n = as_count(n, "n")
        super().__init__(0, self.n - 1, shape, device, dtype, whole=True)

    def index(self, index: Any, tensor: Any) -> Tensor:
        """``[...]`` or ``[..., K]`` indices into ``[..., n]`` give a result of their own shape."""
        self.assert_is_in(index, "index")
        index, tensor = as_tensor(index), as_tensor(tensor)
        if self.shape or index.ndim == tensor.ndim:
            return pick(index, tensor, self.n)
        return pick(index[..., None], tensor, self.n)[..., 0]

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n}


class BinaryDiscreteTensorSpec(RangeSpec):
    """``n`` flags, each 0 or 1."""

    def __init__(self, n: int, shape: Shape | None = None, device: Device = None, dtype: DType = torch.int64) -> None:
        self.n = as_count(n, "n")
        super().__init__(0, 1, vector_shape(shape, self.n), device, dtype, whole=True)

    def index(self, index: Any, tensor: Any) -> Tensor:
        """The ``[..., K]`` flagged entries of ``[..., n]``. Every row must flag the same number ``K``."""
        self.assert_is_in(index, "index")
        flags = as_tensor(index).bool()
        counts = flags.sum(-1).unique().tolist()
        if len(counts) > 1:
            raise ValueError(f"index: every row must set as many flags as the others, got counts {counts}")
        return pick(flags.nonzero()[:, -1].reshape(*flags.shape[:-1], sum(counts)), as_tensor(tensor), self.n)

    def _arguments(self) -> dict[str, Any]:
        return {"n": self.n}


def vector_shape(shape: Shape | None, width: int) -> torch.Size:
    """``shape``, which must end in ``width``, or else ``[width]``."""
    size = as_shape(width if shape is None else shape)
    if size[-1:] != (width,):
        raise ValueError(f"shape must end in {width}, got {list(size)}")
    return size


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    """The run of integers that both ``dtype`` and int64 hold exactly."""
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point:
        highest = int(2 / torch.finfo(dtype).eps)
        return -highest, highest
    return torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, torch.iinfo(torch.int64).max)


def _strict(bound: Any) -> Any:
    """Nested lists with infinities as text, since JSON has no number for them."""
    if isinstance(bound, list):
        return [_strict(item) for item in bound]
    return str(bound) if math.isinf(bound) else bound
