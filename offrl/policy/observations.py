"""Raw observations, in whatever container a caller has them, as checked tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.actions import Actions
from offrl.data.cells import Cells
from offrl.data.columns import index_levels
from offrl.data.names import listing, match_names
from offrl.data.schema import Leaf, align, as_array
from offrl.errors import DatasetError


def leaves_of(observation: Any, leaves: Sequence[Leaf]) -> list[Any]:
    """The part of an array, dict, tuple or TensorDict that each leaf names. Other parts are ignored."""
    parts = []
    for leaf in leaves:
        part = observation
        try:
            for name in leaf.key:
                part = part[int(name)] if isinstance(part, tuple | list) else part[name]
        except (LookupError, TypeError, ValueError):
            known = ", ".join("/".join(leaf.key) for leaf in leaves)
            raise DatasetError(f"{leaf.label} is missing. The policy takes the parts {known}.") from None
        parts.append(part)
    return parts


def unpadded(leaves: list[Any], padding_mask: Any) -> tuple[list[Any], Any]:
    """Take apart the leaves that are a padded view's pairs of ``inputs`` and ``padding_mask``."""
    inputs, masks = [], [] if padding_mask is None else [padding_mask]
    for leaf in leaves:
        if hasattr(leaf, "keys") and set(leaf.keys()) == {"inputs", "padding_mask"}:
            masks.append(leaf["padding_mask"])
            leaf = leaf["inputs"]
        inputs.append(leaf)
    masks = [as_tensor(mask, "padding_mask").bool() for mask in masks]
    if any(not torch.equal(mask, masks[0]) for mask in masks):
        raise DatasetError("The padding masks differ. Give one that holds for every part of the observation.")
    return inputs, masks[0] if masks else None


def as_tensor(value: Any, name: str) -> Tensor:
    if (array := as_array(value)).dtype.kind not in "biuf":
        raise DatasetError(f"{name} must be an array of numbers, got {type(value).__name__}.")
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    # A copy in native order: torch takes neither reversed strides nor swapped bytes.
    return torch.from_numpy(array.astype(np.float64 if wide_unsigned else array.dtype.newbyteorder("="), "C"))


def checked(value: Any, leaf: Leaf, leading: tuple[str | int, ...], advice: str = "") -> Tensor:
    return as_tensor(align(leaf, value, leading, advice), leaf.label)


def with_index(frame: Any) -> Any:
    """With the named levels of a pandas index as columns."""
    levels = index_levels(frame)
    return frame.reset_index(levels) if levels else frame


def mask_in(frame: Any, wanted: str) -> Any:
    """``[B, A]`` from the columns that held the log's masks, if the frame has them."""
    if not wanted or not (names := match_names((x for x in frame.columns if isinstance(x, str)), wanted)):
        return None
    return np.column_stack([Cells.of(name, frame[name]).with_vectors().numbers() for name in names])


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


def checked_past(value: Any, padding_mask: Tensor | None, actions: Actions) -> Tensor:
    """``[B, W - 1, 3]`` with the actions numbered from 0. They are given as the policy answers them."""
    assert padding_mask is not None
    past, real = as_tensor(value, "past").double(), ~padding_mask[:, :-1]
    if past.shape != (*real.shape, 3):
        raise DatasetError(f"past has shape {list(past.shape)}, but must have {[*real.shape, 3]}.")
    matches = past[..., :1] == torch.from_numpy(actions.answers)
    if not (matches.any(2) & past.float().isfinite().all(2) & (past[..., 2] >= 0))[real].all():
        raise DatasetError(
            f"Each earlier step needs one of the actions {listing(actions.answers.tolist())}, a finite reward, and a "
            "gap of 0 or more."
        )
    return torch.cat([matches.long().argmax(2, keepdim=True), past[..., 1:]], 2).where(real[..., None], 0).float()
