"""Minari 0.3 and later."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.data.cells import Array
from offrl.data.columns import Column
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import find_fields
from offrl.data.layouts.grouped import episodic_log
from offrl.data.limits import MAX_ROW_BYTES
from offrl.data.log import CONTINUOUS, SEVERAL_PARTS, Log
from offrl.data.names import natural
from offrl.data.schema import Key
from offrl.errors import DatasetError, require

Json = dict[str, Any]
_SMALLEST_JPEG = 32  # Minari 0.5.4 encodes nothing narrower.


def read_minari(root: Group, field: Mapping[str, str]) -> Log:
    metadata = _metadata(root)
    actions = metadata["action_space"]
    if actions.get("type") == "Box":
        raise DatasetError(f"The action space is a Box, so the actions are continuous. {CONTINUOUS}")
    if actions.get("type", "Discrete") != "Discrete":
        raise DatasetError(f"The action space is a {actions['type']}. {SEVERAL_PARTS}")
    spaces = {} if "observation" in field else dict(_leaf_spaces((), metadata["observation_space"]))
    names = sorted((name for name in root.names if name.startswith("episode_")), key=natural)
    episodes = [find_fields(root.group(name), field) for name in names]
    for fields in episodes:
        for key, column in fields.items():
            if key[0] == "observation" and _is_jpeg(column, space := spaces.get(key[1:], {})):
                fields[key] = _decoded(column, space)
    log = episodic_log("minari", episodes, settled=True)
    if (declared := metadata.get("total_episodes", len(names))) != len(names):
        log = log.warned(f"The metadata counts {declared} episodes, but {len(names):,} are stored.")
    if actions:
        log = replace(log, num_actions=int(actions["n"]), action_base=int(actions.get("start", 0)))
    states = {
        key: int(space["n"] + space.get("start", 0))
        for key, space in spaces.items()
        if space.get("type") == "Discrete" and space.get("start", 0) >= 0
    }
    if (spec := metadata["env_spec"]).get("id"):
        setup = {name: spec[name] for name in ("kwargs", "max_episode_steps", "additional_wrappers") if name in spec}
        log = replace(log, env_id=str(spec["id"]), env_setup=json.dumps(setup, sort_keys=True))
    return replace(log, num_states=states)


def _metadata(root: Group) -> Json:
    """From ``metadata.json`` or, in 0.4, the root's attributes. Some of its values are JSON themselves."""
    nested = ("action_space", "observation_space", "env_spec")
    path = root.path.with_name("metadata.json")
    try:
        metadata: Json = {name: root.text(name) for name in nested}
        if root.path.name == "main_data.hdf5" and path.is_file():
            metadata |= json.loads(root.files.note(path).read_bytes())
        for name in nested:
            value = metadata[name]
            metadata[name] = dict((json.loads(value) if isinstance(value, str) else value) or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise DatasetError(f"Its metadata.json, or its spaces, are not valid: {error}. Restore them.") from error
    return metadata


def _leaf_spaces(key: Key, space: Json) -> Iterator[tuple[Key, Json]]:
    if (parts := space.get("subspaces")) is None:
        yield key, space
        return
    for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _leaf_spaces((*key, str(name)), dict(part))


def _is_jpeg(column: Column, space: Json) -> bool:
    """By the bytes, since older raw files do not say that they are raw."""
    if not 1 <= len(column.shape) <= 2 or column.dtype not in (np.uint8, object) or not len(column):
        return False
    if column.dtype == np.uint8 and list(column.shape[1:]) == space.get("shape"):
        return False
    first = column.read(0, 1)[0] if column.shape[1:] or column.dtype == object else column.read(0, 3)
    return isinstance(first, np.ndarray) and first[:3].tobytes() == b"\xff\xd8\xff"


def _decoded(column: Column, space: Json) -> Column:
    images = require("PIL.Image", extra="jpeg", purpose="Reading JPEG frames")

    def decode(encoded: Array) -> Array:
        try:
            with images.open(io.BytesIO(encoded.tobytes()), formats=["JPEG"]) as image:
                if 3 * image.width * image.height > MAX_ROW_BYTES:
                    raise OSError(f"it declares {image.width:,} by {image.height:,} pixels")
                return np.asarray(image)
        except (OSError, images.DecompressionBombError) as error:
            raise DatasetError(f"{column.name} holds a damaged JPEG frame: {error}. Copy it again.") from error

    whole = column.dtype == np.uint8 and not column.shape[1:]  # All the rows were encoded as one picture.
    shape = tuple(space.get("shape") or (() if whole else decode(column.read(0, 1)[0]).shape))
    if len(shape) < 2 or min(shape[:2]) < _SMALLEST_JPEG or np.max(space.get("high", 255)) != 255:
        raise DatasetError(
            f"{column.name} is not an image (its shape is {shape}), but was stored as lossy JPEG, a fault of "
            "Minari 0.5.3. The true observations cannot be recovered: collect them again with 0.5.4 or later."
        )
    # Blocks are sized by the decoded rows, so that none is too large to hold.
    return column.map(lambda rows: np.stack([decode(row).reshape(shape) for row in rows]), shape, np.uint8)
