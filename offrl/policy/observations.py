"""Raw observations, in whatever container a caller has them, as checked tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.errors import DatasetError
from offrl.models.inputs import Field


def leaves_of(observation: Any, fields: Sequence[Field]) -> list[Any]:
    """The part of an array, dict, tuple or TensorDict that each field names. Other parts are ignored."""
    leaves = []
    for field in fields:
        leaf = observation
        try:
            for name in field.key:
                leaf = leaf[int(name)] if isinstance(leaf, tuple | list) else leaf[name]
        except (LookupError, TypeError, ValueError):
            parts = ", ".join("/".join(field.key) for field in fields)
            raise DatasetError(f"{label(field)} is missing. The policy takes the parts {parts}.") from None
        leaves.append(leaf)
    return leaves


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
        wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
        # A copy in native order: torch takes neither reversed strides nor swapped bytes.
        return torch.from_numpy(array.astype(np.float64 if wide_unsigned else array.dtype.newbyteorder("="), "C"))
    except (TypeError, ValueError):
        raise DatasetError(f"{name} must be an array of numbers, got {type(value).__name__}.") from None


def checked(value: Any, field: Field, leading: tuple[str | int, ...], advice: str = "") -> Tensor:
    """One leaf with the ``leading`` axes in front of the field's own, all its values usable."""
    name = label(field)
    leaf = as_tensor(value, name)
    wanted = (*leading, *field.shape)
    if field.shape in ((), (1,)) and leaf.ndim >= len(leading) and leaf.shape[len(leading) :] in ((), (1,)):
        leaf = leaf.reshape(leaf.shape[: len(leading)] + field.shape)  # A scalar, with or without its axis.
    if leaf.ndim != len(wanted) or any(
        size not in ("B", found) for size, found in zip(wanted, leaf.shape, strict=True)
    ):
        shape = ", ".join(map(str, wanted))
        raise DatasetError(f"{name} has shape {list(leaf.shape)}, but the policy takes [{shape}]. {advice}".strip())
    if field.states is not None:
        number = leaf.double()
        bad = (number < 0) | (number >= field.states) | (number != number.floor())
        rule = f"is not one of the states 0..{field.states - 1} that the policy knows"
    elif leaf.is_floating_point():
        bad, rule = ~leaf.float().isfinite(), "is not a finite float32 number"
    else:
        return leaf
    if bad.any():
        place = bad.nonzero()[0].tolist()
        raise DatasetError(f"{name} holds {leaf[tuple(place)].item()} at index {place}, which {rule}.")
    return leaf


def checked_mask(value: Any, shape: tuple[int, ...]) -> Tensor:
    """An action mask as bools, with an allowed action in each row."""
    mask = as_tensor(value, "action_mask")
    if mask.shape != shape:
        raise DatasetError(f"action_mask has shape {list(mask.shape)}, but must have {list(shape)}.")
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise DatasetError("action_mask must hold only true or 1 (allowed) and false or 0.")
    empty = ~mask.bool().reshape(-1, shape[-1]).any(1)
    if empty.any():
        raise DatasetError(f"action_mask allows no action in row {int(empty.nonzero()[0])}.")
    return mask.bool()


def label(field: Field) -> str:
    return "/".join(("observation", *field.key))
