"""From what the user named to the files that hold the log."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from offrl.data.columns import is_frame
from offrl.data.dataset import Dataset
from offrl.data.names import natural
from offrl.data.tables.columnar import parts_of, refuse_versioned
from offrl.data.tables.files import TABLE_SUFFIXES
from offrl.errors import DatasetError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Source = Paths | Any  # Or a data frame, whose libraries are optional.

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".jld2")


def files_of(source: Dataset | Source | None) -> list[Path]:
    """Those that it is read from, which no output may replace."""
    if isinstance(source, Dataset):
        return list(map(Path, source.sources))
    return [] if source is None or is_frame(source) else list(find_files(source))


def is_table(path: Path) -> bool:
    return bool(parts_of(path)) if path.is_dir() else path.name.lower().endswith(TABLE_SUFFIXES)


def find_files(paths: Paths) -> list[Path]:
    """Files, the shards in folders, and the files of Minari folders and local Minari ids."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise DatasetError("No dataset was given. Name a file or a folder.")
    if any(map(is_frame, named)):
        raise DatasetError("Several data frames are not read as one. Join them first, as pandas.concat does.")
    try:
        files = [file for path in named for file in _expand(os.fspath(path))]
    except OSError as error:
        raise DatasetError(f"Cannot read {error.filename}: {error.strerror}.") from error
    seen: dict[Path, int] = {}
    for index, file in enumerate(files):
        if seen.setdefault(file.resolve(), index) != index:
            raise DatasetError(f"{file} is given twice, which would count its episodes twice. Name it once.")
    return files


def _expand(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if not path.exists() and re.fullmatch(r"[\w./-]+-v\d+", name):
        root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
        if not (path := root / name).exists():
            raise DatasetError(
                f"{name} does not exist, as a path or as a Minari dataset under {root}. "
                f"Check the name, or fetch it with: minari download {name}"
            )
    if not path.exists():
        raise DatasetError(f"{name} does not exist. Check the path.")
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DatasetError(f"{name} is not a regular file. Save the data to one first.")
    for inner in ("data/main_data.hdf5", "main_data.hdf5", "storage/checkpoint.h5"):
        if (path / inner).is_file():
            return [path / inner]
    for folder in (path / "storage", path):
        if (folder / "meta.json").is_file() and any(folder.glob("*.memmap")):
            return [folder / "meta.json"]
    if (path / "data" / "metadata.json").is_file():
        raise DatasetError(
            f"{name} is a Minari dataset with no main_data.hdf5. If its data_format is arrow or parquet, "
            'create it again with data_format="hdf5".'
        )
    refuse_versioned(path)
    if parts_of(path):
        return [path]
    entries = [entry for entry in path.iterdir() if entry.name[0] not in "._~" and not entry.is_dir()]
    # Beside CSV or Parquet shards, a workbook or an archive is likelier to be notes or a backup than one more shard.
    usual = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")
    for suffixes in (HDF5_SUFFIXES, usual, tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".txt")):
        if shards := [entry for entry in entries if entry.name.lower().endswith(suffixes)]:
            return sorted(shards, key=lambda shard: natural(shard.name))
    raise DatasetError(f"The folder {name} holds no HDF5 files and no tables. Name the folder that does.")
