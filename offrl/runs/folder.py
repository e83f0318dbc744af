"""The files of a run folder. A checkpoint is safetensors with checksums, so loading one runs no code."""

import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from offrl.errors import RunError, require
from offrl.files import atomic_path
from offrl.runs.migrations import current_name

LOCK = ".lock"
RUNS = Path("runs")
RECORD, METRICS, LAST, BEST = "run.json", "metrics.jsonl", "checkpoint.safetensors", "best.safetensors"
FINGERPRINTS, FOLDS, SEARCH = "episodes.safetensors", "folds", "search"


def check_out(path: Path, *, resume: bool) -> None:
    """Refuse a folder that holds anything but the run that is to be resumed."""
    if (path / RECORD).exists():
        if not resume:
            raise RunError(f"{path} already holds a run. Continue it with --resume, or choose another --out.")
    elif path.exists() and (not path.is_dir() or any(not _ours(entry) for entry in path.iterdir())):
        raise RunError(f"{path} exists and is not an empty folder. Choose another --out.")


def check_sweep_out(path: Path, *, resume: bool) -> None:
    """Refuse a folder that holds anything but the runs of the sweep that is to be resumed."""
    if path.exists() and (not path.is_dir() or (path / RECORD).exists()):
        raise RunError(f"{path} is a file or a single run, and a sweep needs a folder. Choose another --out.")
    if path.exists() and not resume and any(path.iterdir()):
        raise RunError(f"{path} is not empty. Continue its sweep with --resume, or choose another --out.")


def new_name() -> Path:
    """A path under ``runs/`` that is free, named for the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    paths = (RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}") for attempt in count(1))
    return next(path for path in paths if not os.path.lexists(path))


@contextmanager
def claim(path: Path | None) -> Iterator[Path]:
    """Make the folder, or a new one under ``runs/``, and keep other processes from writing it.

    The system lets go of the lock when the process ends, however it ends.
    """
    with ExitStack() as stack:
        try:
            path = path or _new_folder()
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / LOCK, timeout=0))
        except Timeout:
            raise RunError(f"Another process is writing {path}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise RunError(f"Cannot write {path or RUNS}: {error.strerror}. Choose another --out.") from error
        for leftover in path.glob(".partial-*"):
            leftover.unlink()
        yield path


def copy_run(source: Path, target: Path, finish: Callable[[Path], None], checkpoint: str) -> None:
    """To an empty place, or over a run that is whole until the copy is. ``finish`` may change the copy first."""
    if checkpoint != LAST:
        raise RunError(f"Only a whole run can be saved. Load {source}, and then open {BEST} in its copy.")
    check_out(target, resume=True)
    if target.resolve().is_relative_to(source.resolve()):
        raise RunError(f"{target} lies inside the run itself. Choose another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            finish(copied := Path(shutil.copytree(source, Path(scratch, "new"), ignore=shutil.ignore_patterns(".*"))))
            if target.exists():
                target.rename(Path(scratch, "old"))
            copied.rename(target)
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error.strerror or error}. Choose another name.") from error


class MetricsFile:
    """Appends to the earlier ``rows``, without those past ``step``, which a resumed run will write again."""

    def __init__(self, folder: Path, rows: list[dict[str, float]], step: int, *, tensorboard: bool) -> None:
        self.path, kept = folder / METRICS, [row for row in rows if row["step"] <= step]
        with atomic_path(self.path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in kept), "utf-8")
        self.board = None
        if tensorboard:
            board = require("torch.utils.tensorboard", extra="tensorboard", purpose="--tensorboard")
            self.board = board.SummaryWriter(folder / "tensorboard", purge_step=step + 1)

    def append(self, row: dict[str, float]) -> None:
        with self._open() as descriptor:
            line = (json.dumps(row) + "\n").encode()
            while line:
                line = line[os.write(descriptor, line) :]
        if self.board:
            for name in row.keys() - {"step", "seconds"}:
                self.board.add_scalar(name, row[name], row["step"])

    def sync(self) -> None:
        """Put the rows on the disk, before a checkpoint that counts on them."""
        with self._open() as descriptor:
            os.fsync(descriptor)

    def close(self) -> None:
        if self.board:
            self.board.close()

    @contextmanager
    def _open(self) -> Iterator[int]:
        try:
            with self.path.open("ab", buffering=0) as file:
                yield file.fileno()
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path}: {error.strerror}. Free some space, and go on with --resume."
            ) from error


def _ours(entry: Path) -> bool:
    return entry.name == LOCK or entry.name.startswith(".partial-")


def _new_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):  # Another process took the name first.
            (path := new_name()).mkdir()
            return path


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    own = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = {**facts, "checksums": {name: _checksum(tensor) for name, tensor in own.items()}}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(own, {"offrl": json.dumps(metadata)}))


def read_checkpoint(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names begin with ``prefix``, without it, and the facts saved beside them."""
    with _opened(path) as file:
        facts = json.loads(file.metadata()["offrl"])
        checksums = dict(facts.pop("checksums"))
        tensors = {name: file.get_tensor(name) for name in checksums}
        for name, tensor in tensors.items():
            if _checksum(tensor) != checksums[name]:
                raise ValueError(f"{name} fails its checksum")
    return {current_name(name).removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}, facts


def read_facts(path: Path) -> dict[str, Any]:
    """Without reading the tensors."""
    with _opened(path) as file:
        return dict(json.loads(file.metadata()["offrl"]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"{path} is damaged ({error}). Copy the run again, or train a new one.") from error


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)
