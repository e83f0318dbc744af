"""Policies that were not trained here: a function, or a column of what a rule would do."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from offrl.data.actions import Actions
from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.dates import as_dates
from offrl.data.loading import read_dataset
from offrl.data.lookup import as_written
from offrl.data.names import match_names
from offrl.data.schema import Key, as_array
from offrl.data.store import Indices, Matrix
from offrl.errors import ConfigError
from offrl.ope.candidates import Candidate, given
from offrl.ope.rows import chunks

Rule = Callable[[Any], Any]


def from_column(data: Dataset, names: str) -> Candidate:
    """``names`` is one column, or with commas one for each part of the action. A table must have ``kept`` them."""
    if data.is_table:
        if not (found := match_names(data.kept, names)):
            raise ConfigError(f"The dataset was loaded without the column {names}. Give its path or its frame.")
        columns = [data.kept[name] for name in found]
    else:  # Any layout can read another array as its actions.
        options = replace(data.options, field={**(data.options.field or {}), "action": names, "action_prob": ""})
        other = read_dataset(data.sources, options)
        columns = [np.array(other.schema.actions.titles, object)[other.logged.actions]]
    by_row = np.zeros(data.logged.rows.max() + 1, np.int64)
    by_row[data.logged.rows] = data.schema.actions.numbers_in(columns, f"The column {names} holds")
    sure = np.eye(data.num_actions, dtype=np.float32)
    return given(lambda rows: sure[by_row[rows]])


def from_function(data: Dataset, function: Rule, library: str | None = None) -> Candidate:
    """It gets the features: a frame of ``library`` for a table, else an array, or a dict of them."""

    def probabilities(rows: Indices) -> Matrix:
        width = sum(leaf[:1].size for leaf in data.store.observations.values()) // 16
        parts, actions = (rows[part] for part in chunks(len(rows), width)), data.schema.actions
        return np.concatenate([_probabilities(function(_features(data, x, library)), len(x), actions) for x in parts])

    return given(probabilities)


def _features(data: Dataset, rows: Indices, library: str | None) -> Any:
    leaves, features = data.store.observations, data.schema.leaves[0].features
    if not (data.is_table and features):
        return _nested({key: leaf[rows] for key, leaf in leaves.items()})
    library = library or next((name for name in ("pandas", "polars") if find_spec(name)), None)
    if library is None:
        raise ConfigError("A function gets a table's features as a data frame. Run: pip install pandas")
    columns: dict[str, Any] = {}
    for feature, values in zip(features, leaves[()][rows].reshape(len(rows), -1).T, strict=True):
        cells = feature.decode(values)
        if feature.kind == "text":
            columns[feature.name] = [word or None for word in cells.text()]
        elif feature.kind == "time":
            columns[feature.name] = as_dates(values)
        else:
            columns[feature.name] = cells.numbers() if feature.levels else as_written(values)
    frame = import_module(library).DataFrame(columns)
    return frame.fill_nan(None) if library == "polars" else frame


def _nested(leaves: dict[Key, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    names = dict.fromkeys(key[0] for key in leaves)
    return {name: _nested({key[1:]: x for key, x in leaves.items() if key[0] == name}) for name in names}


def _probabilities(answer: Any, rows: int, actions: Actions) -> Matrix:
    """``[B, A]`` from labels in one column or several, or from probabilities."""
    names = list(answer.columns if is_frame(answer) else answer if isinstance(answer, dict) else ())
    if set(actions.columns) <= set(names) or len(names) == 1:
        columns = [answer[name] for name in (actions.columns if len(names) > 1 else names)]
    else:
        array = np.array(answer, object) if isinstance(answer, list) else as_array(answer)
        if array.shape == (rows, actions.count) and actions.count > 1:
            with suppress(TypeError, ValueError):  # Then they are labels.
                shares = array.astype(np.float32)
                totals = shares.sum(1, keepdims=True)
                if (shares >= 0).all() and (np.abs(totals - 1) < 1e-3).all():
                    return np.asarray(shares / totals)
        columns = list(array.T) if array.shape == (rows, len(actions.columns)) else [array]
    if any(np.shape(column) != (rows,) for column in columns):
        raise ConfigError(
            f"For {rows:,} rows, the function gave shape {list(np.shape(columns[0]))}. It must give one action for "
            f"each row, or [{rows}, {actions.count}] probabilities that are not negative and add up to 1 in each row."
        )
    sure: Matrix = np.eye(actions.count, dtype=np.float32)[actions.numbers_in(columns, "The function gave")]
    return sure
