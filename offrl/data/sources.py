"""From what the user named to the files that hold the data."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from offrl.data.roles import natural
from offrl.errors import DatasetError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".jld2")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES)


def find_files(paths: Paths) -> list[Path]:
    """Files, the shards in folders, and the files of Minari folders and local Minari ids."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise DatasetError("No dataset was given. Name a file or a folder.")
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
    for folder in (path / "data", path):
        if (folder / "main_data.hdf5").is_file():
            return [folder / "main_data.hdf5"]
    if (path / "data" / "metadata.json").is_file():
        raise DatasetError(
            f"{name} is a Minari dataset with no main_data.hdf5. If its data_format is arrow or parquet, "
            'create it again with data_format="hdf5".'
        )
    entries = [entry for entry in path.iterdir() if entry.name[0] not in "._" and not entry.is_dir()]
    tables = tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".txt")
    for suffixes in (HDF5_SUFFIXES, tables):
        if shards := [entry for entry in entries if entry.name.lower().endswith(suffixes)]:
            return sorted(shards, key=lambda shard: natural(shard.name))
    raise DatasetError(f"The folder {name} holds no HDF5, CSV or Parquet files. Name the folder that does.")
