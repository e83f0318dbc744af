"""The flat files that offrl itself writes."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offrl.data.columns import Column
from offrl.data.dates import as_dates
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import find_fields, read_attributes, require_fields
from offrl.data.log import Log
from offrl.data.schema import Feature, frozen
from offrl.errors import DatasetError

FORMAT_VERSION = 3
_JSON = ("features", "actions", "pins", "formats", "context", "num_states")  # The attributes that hold it.


def read_converted(root: Group, field: Mapping[str, str]) -> Log:
    """A file that offrl wrote. Its actions count from 0 and its conventions are settled."""
    if (version := root.integer("offrl_format")) not in range(1, FORMAT_VERSION + 1):
        raise DatasetError(
            f"It is in version {version} of offrl's format, from a newer release; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade offrl."
        )
    # Names that were chosen in the source mean nothing here.
    fields = find_fields(root, {role: name for role, name in field.items() if not name or name in root})
    require_fields(fields, root.names)
    stored = frozen(_migrated({name: json.loads(text) for name in _JSON if (text := root.text(name))}, root))
    features = tuple(Feature(**feature) for feature in stored["features"])
    if (column := fields.get(("observation",))) is not None and math.prod(column.shape[1:]) == len(features):
        fields["observation",] = replace(column, features=features)
    fields |= {(name,): root.column(name) for name in ("next_missing", "unmeasured") if name in root}
    for place, (role, name, kind) in enumerate(stored.get("context", ())):
        column = replace(root.group("context").column(str(place)), name=name)
        if field.get(role) != "":
            fields["context", role, name] = Column.of(name, as_dates(column.read())) if kind == "time" else column
    log = Log(
        layout="flat",
        fields=fields,
        settled=True,
        action_base=0,
        env_setup=root.text("env_setup"),
        renumbered_from=root.integer("original_action_base"),
        action_labels=stored["actions"]["labels"],
        action_columns=stored["actions"]["columns"],
        pins=stored.get("pins", {}),
        formats=stored.get("formats", {}),
        num_states={key: int(count) for key, count in stored.get("num_states", ())},
    )
    return read_attributes(log, root)


def _migrated(stored: dict[str, Any], root: Group) -> dict[str, Any]:
    """The attributes as today's format has them. Format 1 knew only the names of the features and the actions."""
    features = [{"name": str(name)} for name in json.loads(root.text("feature_names") or "[]")]
    labels = [[name] for name in root.column("action_names").read().tolist()] if "action_names" in root else None
    return {"features": features, "actions": {"labels": labels, "columns": ["action"]}} | stored
