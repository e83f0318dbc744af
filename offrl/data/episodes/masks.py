"""Which actions were allowed at each observation."""

import numpy as np

from offrl.data.actions import Actions
from offrl.data.columns import Column
from offrl.data.episodes.labels import Taken
from offrl.data.log import Log, Places, numbers
from offrl.data.names import listing, role_of
from offrl.data.options import ReadOptions
from offrl.data.store import Flags, Indices
from offrl.errors import DatasetError


def mask_width(column: Column) -> int:
    if len(column.shape) < 2:
        raise DatasetError(
            f"{column.name} has one value a row, but a mask needs one column for each action, true where it is "
            "allowed. List them in the actions' order, as in --field action_mask=can_wait,can_call, or leave the "
            "mask out with --field action_mask=."
        )
    return column.shape[-1]


def read_masks(log: Log, taken: Taken, steps: Flags, places: Places) -> Flags:
    """The masks, which must allow every logged action."""
    column, actions, labels = log.fields["action_mask",], taken.values, taken.labels
    masks = _as_flags(column, taken.count, Places() if log.trailing else places)
    if (forbidden := steps & ~masks[log.observation_rows(np.arange(len(log))), actions]).any():
        row = int(forbidden.argmax())
        titles = Actions(count=masks.shape[1], base=taken.base or 0, labels=labels).titles
        order = f" Its columns are taken to be {listing(titles)}: give --actions if they have another order."
        raise DatasetError(
            f"{column.name} forbids the logged action in {forbidden.sum():,} rows; the first is action "
            f"{titles[actions[row]]}, at {places.describe(row)}.{order * bool(labels)} A mask must be true where an "
            "action is allowed: correct it, or leave it out with --field action_mask=."
        )
    return masks


def with_final_masks(log: Log, masks: Flags, inserted: Indices, places: Places) -> Flags:
    """One mask for each row of observations, including the final ones that are inserted after those rows."""
    if len(inserted):
        following = log.fields.get(("next_action_mask",))
        finals = True if following is None else _as_flags(following, masks.shape[1], places)[inserted]
        masks = np.insert(masks, inserted + 1, finals, axis=0)
    return masks | ~masks.any(axis=1, keepdims=True)  # Only a final observation can have no action left.


def may_be_advice(column: Column, options: ReadOptions) -> bool:
    """A mask among the infos or in an observation may be mere advice, as in Taxi, or about something else."""
    parent = column.name.rpartition("/")[0].rpartition("/")[2]
    named = "action_mask" in (options.field or {})
    return not named and (parent in ("info", "infos") or role_of(parent) == "observation")


def _as_flags(column: Column, count: int | None, places: Places) -> Flags:
    if (mask_width(column),) != column.shape[1:] or column.shape[1] != count:
        raise DatasetError(
            f"{column.name} has shape {column.shape}, but needs one column for each of the {count} actions. "
            "Check --num-actions, or leave the masks out with --field action_mask=."
        )
    values = numbers(column)
    places.check(column.name, values, "A mask is 1 where an action is allowed, else 0.", 0, 1, whole=True)
    return values.astype(np.bool_)
