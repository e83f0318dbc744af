"""Writing HDF5 files, whole or not at all."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offrl.data.cells import Array
from offrl.data.columns import BLOCK_BYTES
from offrl.data.dataset import Dataset
from offrl.data.finding import is_table
from offrl.data.layouts.converted import FORMAT_VERSION
from offrl.data.names import CONTEXT_ROLES
from offrl.errors import OffrlError
from offrl.files import atomic_path, check_output

_CHUNK_BYTES = 2**19


def write_dataset(data: Dataset, path: str | os.PathLike[str]) -> None:
    """Write every logged step as one flat file, which reads back as the same dataset with no options."""
    if is_table(Path(path)):
        raise OffrlError(f"{path} is named like a table, but the output is HDF5. End its name in .h5.")
    logged, rows = data.logged, data.logged.rows
    lasts = logged.offsets[1:] - 1
    timeouts, missing, unmeasured = np.zeros((3, len(rows)), np.bool_)
    timeouts[lasts], missing[lasts], unmeasured[lasts] = ~logged.terminated[lasts], ~data.has_final, data.unmeasured
    following = bool(data.has_final.any())
    columns = {
        "actions": logged.actions,
        "rewards": logged.rewards,
        "terminals": logged.terminated,
        "timeouts": timeouts,
        "action_probs": logged.action_probs,
        "next_missing": missing if following and missing.any() else None,
        "unmeasured": unmeasured if unmeasured.any() else None,
        "action_names": data.action_names and np.array(data.action_names, h5py.string_dtype()),
    }
    context = [(role, cells) for role in ("time", *CONTEXT_ROLES) for cells in data.context.at(role, rows)]
    for place, (_, cells) in enumerate(context):
        columns[f"context/{place}"] = np.array(cells.text(), h5py.string_dtype()) if cells.words else cells.values
    observed = {"/".join(("observations", *key)): leaf for key, leaf in logged.observations.items()}
    if logged.action_masks is not None:
        observed["action_masks"] = logged.action_masks
    states = [(leaf.key, leaf.states) for leaf in data.schema.leaves if leaf.states]
    attributes = {
        "offrl_format": FORMAT_VERSION,
        "num_actions": data.num_actions,
        "env_id": data.env_id,
        "env_setup": data.env_setup,
        "original_action_base": data.action_base or None,
        "features": json.dumps([asdict(feature) for leaf in data.schema.leaves for feature in leaf.features]),
        "actions": json.dumps({"labels": data.schema.actions.labels, "columns": data.schema.actions.columns}),
        "pins": json.dumps(dict(data.schema.pins)) if data.schema.pins else None,
        "formats": json.dumps(dict(data.schema.formats)) if data.schema.formats else None,
        "context": json.dumps([(role, cells.name, cells.kind) for role, cells in context]) if context else None,
        "num_states": json.dumps(states) if states else None,
    }
    with _creating(check_output(path, data.sources), attributes) as file:
        for name, column in columns.items():
            if column is not None:
                file.create_dataset(name, data=column, compression="gzip")
        for name, leaf in observed.items():
            # Left in one piece, large observations can be mapped in place.
            packed = following or leaf.nbytes < BLOCK_BYTES
            _write_rows(file, name, leaf, rows, packed=packed)
            if following:
                _write_rows(file, f"next_{name}", leaf, rows + ~missing, packed=True)


def holds_other_data(path: Path) -> bool:
    """Whether this is an HDF5 file that ``write_dataset`` did not write, and so perhaps an only copy."""
    try:
        with h5py.File(path, "r") as file:
            return "offrl_format" not in file.attrs
    except OSError:
        return False


def write_batches(
    path: str | os.PathLike[str], batches: Iterable[Mapping[str, Array]], attributes: Mapping[str, Any] | None = None
) -> None:
    """Write named arrays that arrive as batches of rows, with text as UTF-8, and the attributes that are not None."""
    with _creating(path, attributes or {}) as file:
        for batch in batches:
            for name, rows in batch.items():
                if rows.dtype.kind in "OU":
                    rows = np.array([cell or "" for cell in rows], h5py.string_dtype())
                if name not in file:
                    shape, chunks = rows.shape[1:], _chunks(rows, 4096)
                    file.create_dataset(name, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=chunks)
                if not np.can_cast(rows.dtype, (target := file[name]).dtype):
                    raise OffrlError(
                        f"{name} has empty cells only in later rows, which HDF5 cannot hold. Write a .csv."
                    )
                target.resize(len(target) + len(rows), axis=0)
                target[len(target) - len(rows) :] = rows


def _chunks(array: Array, most: int) -> tuple[int, ...]:
    row_bytes = array.dtype.itemsize * int(np.prod(array.shape[1:]))
    return (min(most, max(1, _CHUNK_BYTES // row_bytes)), *array.shape[1:])


def _write_rows(file: h5py.File, name: str, leaf: Array, rows: Array, *, packed: bool) -> None:
    chunks = _chunks(leaf, len(rows))
    packing = {"chunks": chunks, "compression": "gzip", "compression_opts": 1} if packed else {}
    target = file.create_dataset(name, (len(rows), *leaf.shape[1:]), leaf.dtype, **packing)
    step = chunks[0] * (BLOCK_BYTES // _CHUNK_BYTES)
    for start in range(0, len(rows), step):
        target[start : start + step] = leaf[rows[start : start + step]]


@contextmanager
def _creating(path: str | os.PathLike[str], attributes: Mapping[str, Any]) -> Iterator[h5py.File]:
    with atomic_path(path) as scratch, _PatientFile(scratch, "w+") as raw:
        try:
            with h5py.File(raw, "w", alignment_threshold=4096, alignment_interval=64) as file:
                file.attrs.update({name: value for name, value in attributes.items() if value is not None})
                yield file
        finally:
            if raw.error:
                raise raw.error


class _PatientFile(io.FileIO):
    """Keeps a failure to write until HDF5 has closed the file, because HDF5 can crash on a full disk."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0
