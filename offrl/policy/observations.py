"""Raw observations, in whatever container a caller has them, as checked tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.features import feature_order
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


def by_name(observations: Any, feature_names: Sequence[str]) -> Any:
    """A data frame's named columns, in the order of ``feature_names``. Anything else passes as it is."""
    columns = list(getattr(observations, "columns", ())) if feature_names else []
    if not columns or not all(isinstance(name, str) for name in columns):
        return observations
    return np.stack([observations[columns[place]] for place in feature_order(columns, feature_names)], axis=-1)


def unpadded(leaves: list[Any], padding_mask: Any) -> tuple[list[Any], Any]:
    """Take apart the leaves that are a padded view's pairs of ``inputs`` and ``padding_mask``."""
    inputs, masks = [], [] if padding_mask is None else [padding_mask]
    for leaf in leaves:
        if hasattr(leaf, "keys") and set(leaf.keys()) == {"inputs", "padding_mask"}:
            masks.append(leaf["padding_mask"])
            leaf = leaf["inputs"]
        inputs.append(leaf)
    masks = [as_tensor(mask, "padding_mask").bool().cpu() for mask in masks]
    if any(not torch.equal(mask, masks[0]) for mask in masks):
        raise DatasetError("The padding masks differ. Give one that holds for every part of the observation.")
    return inputs, masks[0] if masks else None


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
