"""Writing a run folder: claiming it, and keeping its record and metrics."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from offrl.errors import RunError, require
from offrl.files import atomic_path
from offrl.runs.run import BEST, FOLDS, LAST, METRICS, RECORD, RUNS, Run

LOCK = ".lock"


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
def claim(path: Path | None, *, resume: bool) -> Iterator[Path]:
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
        check_out(path, resume=resume)
        for leftover in path.glob(".partial-*"):
            leftover.unlink()
        yield path


def write_record(run: Run) -> None:
    with atomic_path(run.path / RECORD) as scratch:
        scratch.write_text(json.dumps(run.to_json(), indent=1) + "\n", "utf-8")


def start_again(run: Run) -> None:
    """Leave only the record, and the memory of the episodes."""
    shutil.rmtree(run.path / FOLDS, ignore_errors=True)
    for name in LAST, BEST, METRICS:
        (run.path / name).unlink(missing_ok=True)
    write_record(run)


class MetricsFile:
    """Appends rows, having dropped those past ``step``, which a resumed run will write again."""

    def __init__(self, run: Run, step: int) -> None:
        self.path = run.path / METRICS
        kept = [row for row in run.metrics() if row["step"] <= step]
        with atomic_path(self.path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in kept), "utf-8")
        self.board = None
        if run.plan.tensorboard:
            board = require("torch.utils.tensorboard", extra="tensorboard", purpose="--tensorboard")
            self.board = board.SummaryWriter(run.path / "tensorboard", purge_step=step + 1)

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
