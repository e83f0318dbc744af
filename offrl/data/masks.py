"""Which actions were allowed at each observation."""

import numpy as np

from offrl.data.actions import Actions, read_actions
from offrl.data.columns import Column
from offrl.data.log import Log
from offrl.data.options import ReadOptions
from offrl.data.roles import role_of
from offrl.data.values import Flags, Indices, Places, numbers
from offrl.errors import DatasetError


def read_masks(log: Log, actions: Actions, steps: Flags, inserted: Indices, places: Places) -> Flags | None:
    """One mask for each row of observations, including the final ones that are inserted after those rows."""
    if "action_mask" not in log.roles:
        return None
    masks = _obeyed(log, actions, steps, places)
    if len(inserted):
        following = log.fields.get(("next_action_mask",))
        finals = True if following is None else _as_flags(following, actions.count, places)[inserted]
        masks = np.insert(masks, inserted + 1, finals, axis=0)
    masks[~masks.any(axis=1)] = True  # Only a final observation can have no action left.
    return masks


def leave_out_unfit_masks(log: Log, options: ReadOptions, steps: Flags) -> None:
    """A mask among the infos or in an observation may be mere advice, as in Taxi, or about something else."""
    column = log.fields.get(("action_mask",))
    if column is None or "action_mask" in (options.field or {}):
        return
    parent = column.name.rpartition("/")[0].rpartition("/")[2]
    if parent in ("info", "infos") or role_of(parent) == "observation":
        try:
            _obeyed(log, read_actions(log, options, steps, Places()), steps, Places())
        except DatasetError:
            del log.fields["action_mask",]
            log.warnings.append(f"{column.name} does not fit the logged actions, so it is not used as a mask.")


def _obeyed(log: Log, actions: Actions, steps: Flags, places: Places) -> Flags:
    """The masks, which must allow every logged action."""
    column = log.fields["action_mask",]
    masks = _as_flags(column, actions.count, Places() if log.trailing else places)
    if (forbidden := steps & ~masks[log.observation_rows(np.arange(len(log))), actions.values]).any():
        row = int(forbidden.argmax())
        raise DatasetError(
            f"{column.name} forbids the logged action in {forbidden.sum():,} rows; the first is action "
            f"{actions.values[row] + actions.base}, at {places.describe(row)}. A mask must be true where an "
            "action is allowed: correct it, or leave it out with --field action_mask=."
        )
    return masks


def _as_flags(column: Column, count: int | None, places: Places) -> Flags:
    if column.shape[1:] != (count,):
        raise DatasetError(
            f"{column.name} has shape {column.shape}, but needs one column for each of the {count} actions. "
            "Check --num-actions, or leave the masks out with --field action_mask=."
        )
    values = numbers(column)
    places.check(column.name, values, "A mask is 1 where an action is allowed, else 0.", 0, 1, whole=True)
    return values.astype(np.bool_)
