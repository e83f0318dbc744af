"""Decisions as a frame of the caller's kind."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cells import Array, parse_number, spell
from offrl.data.tables.stages import Staged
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


def like(frame: Any, columns: Mapping[str, Array]) -> Any:
    if hasattr(type(frame), "iloc"):
        return type(frame)(columns, index=frame.index)
    return type(frame)({name: x.tolist() if x.dtype == object else x for name, x in columns.items()})
