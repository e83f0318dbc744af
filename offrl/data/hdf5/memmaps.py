"""A folder that tensordict's or TorchRL's ``dumps`` wrote, as an HDF5 file whose arrays are stored externally."""

import io
import json
import math
from pathlib import Path

import h5py
import numpy as np

from offrl.errors import DatasetError


def open_memmaps(path: Path) -> h5py.File:
    """From the folder's ``meta.json``. A buffer gives the rows that were written, oldest first."""
    image, folder = io.BytesIO(), path.parent
    with h5py.File(image, "w") as file:
        spans, file.attrs["time_first"] = _written(folder, json.loads(path.read_bytes())["shape"])
        for meta in folder.rglob(path.name):
            for key, entry in json.loads(meta.read_bytes()).items():
                if isinstance(entry, dict) and "dtype" in entry and entry["shape"] and not entry.get("is_nested"):
                    name = (meta.parent.relative_to(folder) / key).as_posix()
                    dtype, (rows, *shape) = np.dtype(str(entry["dtype"]).removeprefix("torch.")), entry["shape"]
                    width, kept = dtype.itemsize * math.prod(shape), spans or [(0, rows)]
                    parts = [(f"{name}.memmap", start * width, count * width) for start, count in kept if count * width]
                    file.create_dataset(name, (sum(count for _, count in kept), *shape), dtype, external=parts or None)
    return h5py.File(image, "r")


def _written(folder: Path, shape: list[int]) -> tuple[list[tuple[int, int]], bool]:
    """A buffer's rows as starts and counts, and whether its axes are time and then environments."""
    if not (storage := folder / "storage_metadata.json").is_file():
        return [], False
    steps = json.loads(storage.read_bytes())["len"]
    writer = json.loads((folder.parent / "writer" / "metadata.json").read_bytes())
    rows = min([writer.get("write_count", steps), *shape[:1]])
    if not shape or steps not in (rows, rows * math.prod(shape[1:2])) or writer["cursor"] > rows:
        raise DatasetError("The order of this buffer's steps is not known. Save them with buffer[:].to_h5(path).")
    return [(writer["cursor"], rows - writer["cursor"]), (0, writer["cursor"])], steps != rows
