"""Writing a file so that readers see the old one or the new one, never a part."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from offrl.errors import OffrlError

SCRATCH_FILES: set[Path] = set()
"""Those being written now, for a signal handler to remove."""


def check_output(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> Path:
    """Refuse, before any long work, a path that cannot be written or that is one of ``inputs``."""
    path = Path(path).expanduser()
    try:
        if path.exists() and not path.is_file():
            raise OffrlError(f"{path} is a folder or a device. Give the name of a file.")
        if any(_same(path, Path(source).expanduser()) for source in inputs):
            raise OffrlError(f"{path} is an input, and writing would replace it. Choose another name.")
        TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise OffrlError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from error
    return path


def _same(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces ``path`` if the block succeeds."""
    path = Path(path)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            SCRATCH_FILES.add(scratch)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
            SCRATCH_FILES.discard(scratch)
    except OSError as error:
        raise OffrlError(
            f"Cannot write {path}: {error.strerror or error}. Whatever was there is unchanged. "
            "Check the path, its permissions and the free space."
        ) from error
