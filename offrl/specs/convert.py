"""The forms in which specs accept shapes, dtypes and values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

Shape = int | Sequence[int]
DType = torch.dtype | DTypeLike | None
Device = torch.device | str | int | None


def as_shape(shape: Shape) -> torch.Size:
    size = torch.Size(np.atleast_1d(shape).tolist())
    if any(length < 0 for length in size):
        raise ValueError(f"shape must not be negative, got {list(size)}")
    return size


def as_count(n: Any, name: str) -> int:
    if n < 1 or n != int(n):
        raise ValueError(f"{name} must be a whole number of at least 1, got {n}")
    return int(n)


def as_dtype(dtype: DType, default: torch.dtype) -> torch.dtype:
    """The torch dtype for a torch dtype, a NumPy dtype or the name of one."""
    if dtype is None:
        return default
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype == "bfloat16":  # NumPy has none.
        return torch.bfloat16
    return torch.from_numpy(np.empty(0, np.dtype(dtype).name)).dtype


def dtype_name(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def as_array(value: Any) -> NDArray[Any]:
    """``value`` in NumPy, which unlike torch compares every integer dtype. Copies only if it must."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    # The copy is writable, in native byte order and without negative strides, as torch requires.
    return torch.from_numpy(np.array(array, array.dtype.name, order="C"))
