"""Arrays, tensors and lists that are already in memory."""

from typing import Any

import numpy as np

from offrl.data.columns import Column, matched, stack
from offrl.data.layouts.recognition import arrays_log
from offrl.data.limits import MAX_DEPTH
from offrl.data.log import Fields, Log
from offrl.data.names import natural
from offrl.data.schema import Key, as_array, column_names
from offrl.errors import DatasetError


def read_arrays(**named: tuple[str, Any]) -> Log:
    """A log from each role's name and value. A value of ``None`` is absent."""
    fields: Fields = {}
    for role, (name, value) in named.items():
        if value is not None:
            fields |= _leaves((role,), name, value)
    first, following = fields.get(("observation",)), fields.get(("next_observation",))
    if first is not None and following is not None and {*first.features} == {*following.features}:
        fields["next_observation",] = matched(following, first)
    return arrays_log("arrays", fields, oriented=True)


def _leaves(key: Key, name: str, value: Any) -> Fields:
    if len(key) > MAX_DEPTH:
        raise DatasetError(f"{name} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, tuple) and key[0].endswith("observation") and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if (hasattr(value, "keys") and not hasattr(value, "__array__")) or hasattr(value, "batch_size"):
        parts = sorted(((str(part), inner) for part, inner in value.items()), key=lambda pair: natural(pair[0]))
        each = (_leaves((*key, part), f"{name}/{part}", inner) for part, inner in parts)
        return {path: leaf for fields in each for path, leaf in fields.items()}
    if key[0].endswith("observation") and not hasattr(value, "to_frame") and column_names(value):
        columns = [Column.of(str(part), as_array(value[part])) for part in column_names(value)]
        if all(column.is_numeric and len(column.shape) == 1 for column in columns):
            return {key: stack(name, columns)}
    if (array := as_array(value)).dtype == object and not array.shape:
        raise DatasetError(f"{name} is not an array: its rows must all have the same shape.")
    return {key: Column.of(name, array)}
