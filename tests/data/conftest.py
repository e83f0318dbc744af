import pytest

from offrl import load_dataset
from offrl.data import columns
from tests.data.logs import write


@pytest.fixture
def read(tmp_path):
    """Write names and arrays as a file, and load it."""
    return lambda tree, attributes=None, **options: load_dataset(
        write(tmp_path / "log.h5", tree, attributes), **options
    )


@pytest.fixture
def table(tmp_path):
    def load(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load_dataset(tmp_path / name, **options)

    return load


@pytest.fixture
def little_memory(tmp_path, monkeypatch):
    """Treat every file as larger than memory, and read it in many blocks. Gives the cache's folder."""
    monkeypatch.setattr(columns, "MEMORY_BYTES", 0)
    monkeypatch.setattr(columns, "BLOCK_BYTES", 40)
    monkeypatch.setattr("offrl.data.hdf5.groups._SMALL_BYTES", 0)
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
