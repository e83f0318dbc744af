"""The base of every spec, and the sentence that reports a failed check."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.errors import DatasetError
from offrl.specs.convert import Device, DType, Shape, as_array, as_dtype, as_shape, as_tensor, dtype_name

Locate = Callable[[int], str]
"""Says where a row is, such as ``"episode 12, step 40"``."""

BLOCK = 1 << 17  # Values checked at a time, so that temporaries stay in the cache.


class SpecError(DatasetError, AssertionError):
    """A value is not in its spec."""


class TensorSpec:
    """The values that a field may hold.

    ``shape`` is that of one value. Every method also takes a batch, with any axes in front of it.
    """

    _noun: ClassVar[str] = "values"  # What `_valid` has one entry for.
    _classes: ClassVar[dict[str, type["TensorSpec"]]] = {}  # By name, for `from_json`.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        TensorSpec._classes.setdefault(cls.__name__, cls)

    def __init__(self, shape: Shape, device: Device, dtype: DType, *, whole: bool) -> None:
        self.shape = as_shape(shape)
        self.device = torch.device("cpu" if device is None else device)
        self.dtype = as_dtype(dtype, torch.int64 if whole else torch.get_default_dtype())

    def is_in(self, value: Any) -> bool:
        """Whether ``value`` has the trailing shape and only allowed values, whatever its dtype."""
        try:
            self.assert_is_in(value)
        except SpecError:
            return False
        return True

    def assert_is_in(
        self, value: Any, name: str = "value", *, first_row: int = 0, locate: Locate | None = None
    ) -> None:
        """Raise an error that counts the bad values and says where the first is.

        Args:
            value: An array or tensor, with rows along its first axis.
            name: The field's name, which starts the message.
            first_row: The number of the first row, if ``value`` is part of something longer.
            locate: Given the bad row's number, returns words to put in brackets after it.
        """
        check_chunks(self, [value], name, first_row=first_row, locate=locate)

    def type_check(self, value: Any, name: str = "value") -> None:
        """Raise ``TypeError`` unless the array or tensor has this spec's dtype."""
        found = dtype_name(getattr(value, "dtype", type(value).__name__))
        if found != dtype_name(self.dtype):
            raise TypeError(f"{name}: expected dtype {dtype_name(self.dtype)}, got {found}")

    def encode(self, value: Any) -> Any:
        """Check numbers, lists or an array, and return a tensor of this spec's dtype and device."""
        if self.shape == (1,) and not as_array(value).ndim:
            value = as_tensor(value)[None]
        self.assert_is_in(value)
        encoded = as_tensor(value).to(self.device, self.dtype)
        self.assert_is_in(encoded)  # A narrower float may have overflowed.
        return encoded

    def to_numpy(self, value: Any, safe: bool = True) -> Any:
        """The inverse of ``encode``. ``safe=False`` skips the check."""
        if safe:
            self.assert_is_in(value)
        return as_array(value)

    def index(self, index: Any, tensor: Any) -> Any:
        """The entries along the last axis of ``tensor`` that ``index``, a value of this spec, selects."""
        raise NotImplementedError(f"{type(self).__name__} cannot index: use a discrete or one-hot spec")

    def project(self, value: Any) -> Any:
        """The nearest valid value, as a new tensor of this spec's dtype."""
        raise NotImplementedError

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Any:
        """Random valid values, ``[*shape, *self.shape]``."""
        raise NotImplementedError

    def to(self, dest: torch.dtype | Device) -> Self:
        """A copy with another dtype, or on another device."""
        options: dict[str, Any] = {"shape": self.shape, "dtype": self.dtype, "device": self.device}
        options["dtype" if isinstance(dest, torch.dtype) else "device"] = dest
        return type(self)(**self._arguments(), **options)

    def to_json(self) -> dict[str, Any]:
        """A dict of strict JSON values for ``from_json``. The device is not part of it."""
        common = {"shape": list(self.shape), "dtype": dtype_name(self.dtype)}
        return {"type": type(self).__name__, **self._arguments(), **common}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "TensorSpec":
        """The spec that ``to_json`` described, on the CPU."""
        try:
            arguments = dict(data)
            return TensorSpec._classes[arguments.pop("type")]._from_arguments(arguments)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"not the JSON of a spec: {data!r:.200}") from error

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        fields = self.to_json()
        name = fields.pop("type")
        return f"{name}({', '.join(f'{key}={value}' for key, value in fields.items())})"

    def _arguments(self) -> dict[str, Any]:
        """The constructor's own arguments, as JSON values."""
        return {}

    def _valid(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of ``rows`` are allowed: the same shape, or without the last axis for vectors."""
        raise NotImplementedError

    def _fault(self, example: NDArray[Any]) -> str:
        """What is wrong with ``example``, to follow "is" or "are"."""
        raise NotImplementedError

    def _check_shape(self, shape: tuple[int, ...], name: str = "value") -> None:
        if len(shape) < len(self.shape) or shape[len(shape) - len(self.shape) :] != self.shape:
            raise SpecError(f"{name}: expected a shape that ends in {list(self.shape)}, got {list(shape)}")


def check_chunks(
    spec: TensorSpec, chunks: Iterable[Any], name: str, *, first_row: int = 0, locate: Locate | None = None
) -> None:
    """``assert_is_in`` for a field that arrives as consecutive runs of rows, counted over all of them."""
    bad = total = 0
    ending = ""
    for chunk in chunks:
        array = _numbers(chunk, name)
        spec._check_shape(array.shape, name)
        batched = array.ndim > len(spec.shape)
        rows = array if batched else array[None]
        stride = max(1, BLOCK // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), stride):
            valid = spec._valid(rows[start : start + stride])
            total += valid.size
            bad += valid.size - int(np.count_nonzero(valid))
            if bad and not ending:
                row, *inner = map(int, np.unravel_index(valid.argmin(), valid.shape))
                example = rows[start + row, *inner]
                place = _place(first_row + start + row if batched else None, inner, locate)
                ending = f"{spec._fault(example)}; the first is {_show(example)}{place}"
        first_row += len(rows)
    if bad:
        raise SpecError(f"{name}: {bad:,} of {total:,} {spec._noun} {'is' if bad == 1 else 'are'} {ending}")


def pick(indices: Tensor, tensor: Tensor, width: int) -> Tensor:
    """``[..., K]`` entries of ``[..., width]``, by indices for each row or one ``[K]`` for all rows."""
    if tensor.shape[-1:] != (width,) or indices.shape[:-1] not in ((), tensor.shape[:-1]):
        expected = [*(indices.shape[:-1] or ["..."]), width]
        raise ValueError(f"tensor: expected shape [{', '.join(map(str, expected))}], got {list(tensor.shape)}")
    return tensor.gather(-1, indices.to(tensor.device, torch.int64).expand(*tensor.shape[:-1], -1))


def _numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise SpecError(f"{name}: expected an array of numbers, got a {type(value).__name__}") from error
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{name}: expected real numbers, got dtype {array.dtype}")
    return array


def _place(row: int | None, inner: list[int], locate: Locate | None) -> str:
    place = "" if row is None else f", at row {row:,}" + (f" ({locate(row)})" if locate else "")
    if inner:
        place += f", in column {inner[0]}" if len(inner) == 1 else f", in element {inner}"
    return place


def _show(example: NDArray[Any]) -> str:
    return np.array2string(example, separator=", ", threshold=20, formatter={"all": str}).replace("nan", "NaN")
