"""What ``offrl inspect`` says about each column or array of a file, and the command that pins those roles."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.layouts.extras import array_names, starred
from offrl.data.log import Use
from offrl.data.names import join_names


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
    shapes = {starred(name) for name in used if "*" in name}
    unused = [x for x in array_names(path) if x not in used and starred(x) not in shapes]
    return list(dict.fromkeys(starred(name) if shapes else name for name in unused))
