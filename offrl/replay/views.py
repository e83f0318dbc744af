"""Windows over the time axis of ``[B, T, ...]`` tensors and TensorDicts, from oldest step to newest.

A padded result is a TensorDict of ``inputs``, with zeros on the left, and a bool ``padding_mask`` that is
true on them. In a TensorDict, each leaf is replaced by such a pair.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

if TYPE_CHECKING:  # It takes two seconds to import, and training needs only tensors.
    from tensordict import TensorDict

Steps: TypeAlias = "Tensor | TensorDict"

# torch can do little with these types besides converting them, so their bits are moved as signed ones.
WIDE_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def rolling_window(x: Steps, size: int, *, step: int = 1) -> Steps:
    """``[B, (T - size) // step + 1, size, ...]`` windows that share memory with ``x``."""
    _check(x, size)
    batch, length, *rest = x.shape
    if step < 1:
        raise ValueError(f"step must be at least 1, got {step}")
    if size > length:
        raise ValueError(f"size must be at most the {length} steps of x, got {size}; pad x first")
    if isinstance(x, Tensor):
        return x.unfold(1, size, step).movedim(-1, 2)
    windows = {key: rolling_window(leaf, size, step=step) for key, leaf in x.items()}
    return _tensor_dict(windows, [batch, (length - size) // step + 1, size, *rest], x.device)


def pad_last_sequence(x: Steps, size: int) -> TensorDict:
    """``[B, size, ...]``: the last ``size`` steps, padded if ``T < size``."""
    _check(x, size)
    batch, length, *rest = x.shape
    if isinstance(x, Tensor):
        lengths = torch.full((batch,), length, device=x.device)
        steps = x.flatten(0, 1) if length else x.new_zeros(1, *rest)  # Padding too is read from a row.
        inputs, padding = _windows_at(steps, lengths.cumsum(0) - 1, lengths - 1, size)
        return _tensor_dict({"inputs": inputs, "padding_mask": padding}, [batch, size], x.device)
    return _tensor_dict({key: pad_last_sequence(leaf, size) for key, leaf in x.items()}, [batch, size], x.device)


def pad_whole_sequence(x: Steps, size: int) -> TensorDict:
    """``[B, size - 1 + T, ...]``: enough padding that a window of ``size`` ends at every step."""
    _check(x, size)
    return pad_last_sequence(x, size + x.shape[1])[:, 1:].contiguous()


@runtime_checkable
class View(Protocol):
    """A way to give a model ``size`` steps at once."""

    @staticmethod
    def apply_all(x: Steps, size: int) -> Steps:
        """For training: every window, with the batch and time axes merged."""

    @staticmethod
    def apply_last(x: Steps, size: int) -> Steps:
        """For acting: the newest window of each sequence."""

    @staticmethod
    def drop_size(size: int) -> int:
        """How many steps at the start of each sequence end no window of ``apply_all``."""


class RollingWindow(View):
    """Only full windows, with no padding."""

    @staticmethod
    def apply_all(x: Steps, size: int) -> Steps:
        """``[B * (T - size + 1), size, ...]``."""
        return rolling_window(x, size).flatten(0, 1)

    @staticmethod
    def apply_last(x: Steps, size: int) -> Steps:
        """``[B, size, ...]``, or all ``T`` steps while there are fewer."""
        _check(x, size)
        return x[:, -size:]

    @staticmethod
    def drop_size(size: int) -> int:
        return size - 1


class PaddedRollingWindow(View):
    """A window for every step, padded where it reaches back before the first."""

    @staticmethod
    def apply_all(x: Steps, size: int) -> TensorDict:
        """``[B * T, size, ...]``."""
        return RollingWindow.apply_all(pad_whole_sequence(x, size), size)

    @staticmethod
    def apply_last(x: Steps, size: int) -> TensorDict:
        """``[B, size, ...]``."""
        return pad_last_sequence(x, size)

    @staticmethod
    def drop_size(size: int) -> int:
        return 0


METHODS: dict[str, type[View]] = {"padded_rolling_window": PaddedRollingWindow, "rolling_window": RollingWindow}


@dataclass(frozen=True)
class ViewRequirement:
    """A model's need for the current step and the ``shift`` before it. At 0 there is no window axis."""

    shift: int = 0
    method: str = "padded_rolling_window"

    def __post_init__(self) -> None:
        if self.shift < 0:
            raise ValueError(f"shift must be at least 0, got {self.shift}")
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")

    def apply_all(self, key: str | tuple[str, ...], batch: TensorDict) -> Steps:
        """The training view of ``batch[key]``: ``[B * T, ...]`` at ``shift=0``."""
        if self.shift:
            return METHODS[self.method].apply_all(batch[key], self.shift + 1)
        _check(batch[key], 1)
        return batch[key].flatten(0, 1)

    def apply_last(self, key: str | tuple[str, ...], batch: TensorDict) -> Steps:
        """The acting view of ``batch[key]``: ``[B, ...]`` at ``shift=0``."""
        if self.shift:
            return METHODS[self.method].apply_last(batch[key], self.shift + 1)
        _check(batch[key], 1)
        return batch[key][:, -1]

    def apply_at(self, x: Tensor, rows: Tensor, steps: Tensor) -> tuple[Tensor, Tensor | None]:
        """Chosen rows of the padded training view, without making the others, and their padding mask.

        ``x`` is ``[R, ...]`` sequences end to end. Each window ends at one of the ``[B]`` ``rows``, which is
        that one of the ``steps`` of its sequence. At ``shift=0`` there is no mask.
        """
        if not self.shift and x.dtype not in WIDE_UNSIGNED:
            return x.index_select(0, rows), None
        inputs, padding = _windows_at(x, rows, steps, self.shift + 1)
        return (inputs, padding) if self.shift else (inputs.squeeze(1), None)

    @property
    def drop_size(self) -> int:
        """How many steps at the start of each sequence have no row in ``apply_all``."""
        return METHODS[self.method].drop_size(self.shift + 1)


def _check(x: Steps, size: int) -> None:
    if x.ndim < 2:
        raise ValueError(f"x must have a batch and a time axis, [B, T, ...], got shape {list(x.shape)}")
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")


def _windows_at(x: Tensor, rows: Tensor, steps: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Every padded window is made here: ``[B, size, ...]`` inputs and their mask. See ``apply_at``."""
    if x.dtype in WIDE_UNSIGNED:
        inputs, padding = _windows_at(x.view(WIDE_UNSIGNED[x.dtype]), rows, steps, size)
        return inputs.view(x.dtype), padding
    ages = torch.arange(size - 1, -1, -1, device=rows.device)
    padding = ages > steps[:, None]
    inputs = x.index_select(0, (rows[:, None] - ages).clamp(min=0).flatten()).unflatten(0, padding.shape)
    padded = padding.view(*padding.shape, *[1] * (x.ndim - 1))
    # A product is much faster on images, but zero times an infinite float is NaN.
    return inputs.masked_fill_(padded, 0) if x.is_floating_point() else inputs.mul_(~padded), padding


def _tensor_dict(leaves: dict[str, Any], shape: list[int], device: torch.device | None) -> TensorDict:
    from tensordict import TensorDict

    return TensorDict(leaves, shape, device=device)
