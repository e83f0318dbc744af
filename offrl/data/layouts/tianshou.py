"""Tianshou's ``ReplayBuffer.save_hdf5``: one ring buffer, or several side by side."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offrl.data.columns import Column, concatenate
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import find_fields, pickled, require_fields
from offrl.data.log import Log, end_flags
from offrl.data.store import spread
from offrl.errors import DatasetError


def read_tianshou(root: Group, field: Mapping[str, str]) -> Log:
    meta, capacity = root.group("_meta"), root.integer("maxsize") or 0
    fields = find_fields(meta, field)
    require_fields(fields, meta.names)
    rings = [ring for ring in _rings(root) if ring[1]]
    if not rings:
        raise DatasetError("There are no transitions: the buffer is empty.")
    if any(start < 0 or size < 0 or start + size > capacity for start, size, _ in rings):
        raise DatasetError(f"The buffer's sizes do not fit in its maxsize of {capacity:,}. Save it again.")
    # Each ring from its oldest row to its end, and then from its start.
    spans = []
    for start, size, oldest in rings:
        spans += [(start + oldest % size, start + size), (start, start + oldest % size)]
    for key, column in fields.items():
        parent, _, name = column.name.rpartition("/")
        holder = root.find(parent)
        if isinstance(holder, Group) and holder.text("__data_type__", name) not in (None, "ndarray", "Tensor"):
            fields[key] = pickled(column.name, sum(size for _, size, _ in rings))
        elif column.shape[:1] != (capacity,):
            raise DatasetError(f"{column.name} has shape {column.shape}, but maxsize is {capacity:,}.")
        else:
            fields[key] = concatenate([column.rows(start, stop) for start, stop in spans])
    for role, mask_role in (("observation", "action_mask"), ("next_observation", "next_action_mask")):
        if isinstance(mask := fields.get((role, "mask")), Column) and "action_mask" not in field:
            fields[mask_role,] = fields.get((role, "action_mask"), mask)
    starts, stops = np.array(spans).T
    runs, file_rows = np.array([size for _, size, _ in rings]), spread(starts, stops - starts)
    log = Log(layout="tianshou", fields=fields, runs=runs, file_rows=file_rows, settled=True)
    mask = fields.get(("action_mask",))
    if mask is not None and mask.is_numeric and mask.name.startswith("_meta/info/"):
        log = _with_earlier_masks(log, mask)
    if (frames := root.integer("stack_num") or 1) > 1:
        log = log.warned(f"The buffer stacked {frames} frames when sampling. To do the same: --window {frames}.")
    return log


def _with_earlier_masks(log: Log, following: Column) -> Log:
    """``info`` is what the step returned, so its mask belongs to the next observation."""
    masks = np.roll(following.read(), 1, axis=0)
    masks[np.roll(log.run_ends() | end_flags(log), 1)] = True
    fields = log.fields | {("action_mask",): Column.of(following.name, masks), ("next_action_mask",): following}
    return replace(log, fields=fields).warned(
        f"{following.name} has no mask for the first step of an episode, so every action counts as allowed there."
    )


def _rings(root: Group) -> list[tuple[int, int, int]]:
    """Each ring's start, its size, and the place of its oldest row."""
    if "_lengths" in root:
        starts, sizes, newest = (root.column(name).read().tolist() for name in ("_offset", "_lengths", "last_index"))
        return [(start, size, last - start + 1) for start, size, last in zip(starts, sizes, newest, strict=True)]
    return [(0, root.integer("_size") or 0, root.integer("_insertion_idx") or root.integer("_index") or 0)]
