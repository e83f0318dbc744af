"""What ``offrl inspect`` says about each column or array of a file, and the command that pins those roles."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.hdf5.files import HDF5_ERRORS, Files
from offrl.data.hdf5.groups import Group, open_root
from offrl.data.layouts import frames
from offrl.data.limits import MAX_COLUMNS
from offrl.data.log import Use
from offrl.names import join_names, natural


def roles(data: Dataset) -> dict[str, Any]:
    uses = dict(data.uses)
    if not data.is_table and data.sources:
        uses = {name: Use("unused", "") for name in _unused(Path(data.sources[0]), set(uses))} | uses
    return {
        "roles": {name: use.role for name, use in uses.items()},
        "reasons": {name: use.reason for name, use in uses.items() if use.reason},
        "command": _command(data),
    }


def _command(data: Dataset) -> str:
    options = asdict(data.options)
    words = ["offrl", "train", *(word for source in data.sources for word in ("--dataset", source))]
    for role, text in {**(options.pop("field") or {}), **dict(data.schema.pins if data.is_table else ())}.items():
        words += ["--field", f"{role}={text}"]
    for name, value in options.items():
        if value is not None and value is not False:
            text = join_names(value) if isinstance(value, list) else value
            words.append(f"--{name.replace('_', '-')}" + f"={text}" * (value is not True))
    return shlex.join(words)


def _unused(path: Path, used: set[str]) -> list[str]:
    """The arrays of an HDF5 file that were not read. Those of numbered episodes are listed once, with a ``*``."""
    shapes = {_starred(name) for name in used if "*" in name}
    with Files() as files:
        try:
            names = list(_arrays(open_root(files, path, path.parent), set()))
        except HDF5_ERRORS:  # What is not used may be damaged, or be a link that is not followed.
            return []
    unused = [x for x in names if x not in used and _starred(x) not in shapes]
    return list(dict.fromkeys(_starred(name) if shapes else name for name in unused))


def _arrays(group: Group, seen: set[Group]) -> Iterator[str]:
    seen.add(group)
    if group.text("pandas_type") in frames.LAYOUTS:
        yield from frames.frame_columns(group)
        return
    names = sorted(group.names, key=natural)
    if len(names) > 1_000:  # One episode stands for all.
        names = list({_starred(name): name for name in names}.values())[:MAX_COLUMNS]
    for name in names:
        if group.is_group(name):
            yield from () if (inner := group.group(name)) in seen else _arrays(inner, seen)
        elif group.is_records(name):
            yield from frames.record_columns(group.column(name))
        else:
            yield f"{group.name}/{name}".lstrip("/")


def _starred(name: str) -> str:
    return re.sub(r"\d+", "*", name)
