"""Decisions as a frame of the caller's kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cells import Array, Cells, parse_number, spell
from offrl.data.columns import is_frame
from offrl.data.tables.stages import Staged
from offrl.data.tables.table import Table, read_frame
from offrl.policy.advice import Advice


def decision_columns(advice: Advice, actions: Actions, *, chances: bool, why: bool) -> dict[str, Array]:
    columns = {name: labels[advice.action.numpy()] for name, labels in actions.by_column().items()}
    if advice.value is not None:
        columns["expected_value" if "value" in columns else "value"] = advice.value.numpy()
    if advice.low is not None and advice.high is not None:
        prefix = "return_" * bool(columns.keys() & {"low", "high"})
        columns |= {f"{prefix}low": advice.low.numpy(), f"{prefix}high": advice.high.numpy()}
    if chances:
        columns["action_prob"] = advice.chance.numpy()
    return columns | (advice.why_not(actions) if why else {})


def widened(columns: Mapping[str, Array], long: Staged) -> dict[str, Array]:
    """A column for each stage's action, which is empty until the row reaches it. The others are of its last stage."""
    last, wide = long.table.columns["terminated"].values, dict[str, Array]()
    for place, name in enumerate(long.table.columns["decision"].words or ()):
        own = long.stages == place
        labels = columns["action"][own]
        # They are text if any stage's are.
        if labels.dtype == object and all(x and spell(parse_number(x)) == x for x in map(str, set(labels))):
            labels = labels.astype(np.float64)
        if own.sum() < last.sum():
            wide[name] = np.full(last.sum(), None if labels.dtype == object else np.nan)
            wide[name][long.rows[own]] = labels
        else:
            wide[name] = labels
    return wide | {name: x[last] for name, x in columns.items() if name not in ("decision", "action")}


class Records:
    """Dicts, one for each row, in a frame's place. A key that only some have is an empty cell in the others."""

    def __init__(self, rows: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> None:
        """With no rows, it has those ``names``."""
        keys = dict.fromkeys(key for row in rows for key in row) if rows else names
        self.table = Table(
            layout="records",
            columns={str(x): Cells.of(str(x), np.array([row.get(x) for row in rows], object)) for x in keys},
        )
        self._count = len(rows)

    @property
    def columns(self) -> list[str]:
        return list(self.table.columns)

    def __getitem__(self, name: str) -> Cells:
        return self.table.columns[name]

    def __len__(self) -> int:
        return self._count


def as_frame(rows: Any, names: Sequence[str] = ()) -> Any:
    """From a frame or a list of dicts. None for anything else."""
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return Records(rows, names)
    return (rows.collect() if hasattr(type(rows), "collect") else rows) if is_frame(rows) else None


def table_of(frame: Any) -> Table:
    return frame.table if isinstance(frame, Records) else read_frame(frame)


def like(frame: Any, columns: Mapping[str, Array]) -> Any:
    if isinstance(frame, Records):
        return [
            dict(zip(columns, row, strict=True)) for row in zip(*(x.tolist() for x in columns.values()), strict=True)
        ]
    if hasattr(type(frame), "iloc"):
        return type(frame)(columns, index=frame.index)
    return type(frame)({name: x.tolist() if x.dtype == object else x for name, x in columns.items()})
