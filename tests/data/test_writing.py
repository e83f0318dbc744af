import h5py
import numpy as np
import pytest

from offrl.data.writing import write_batches


def test_batches_are_joined_and_text_is_kept(tmp_path):
    batches = [{"name": np.array(["é"] * size), "values": np.full((size, 2), size)} for size in (2, 1)]
    write_batches(tmp_path / "out.h5", batches, {"risk": "mean", "absent": None})

    with h5py.File(tmp_path / "out.h5") as file:
        assert file["name"].asstr()[:].tolist() == ["é"] * 3
        assert file["values"][:].tolist() == [[2, 2], [2, 2], [1, 1]]
        assert dict(file.attrs) == {"risk": "mean"}


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    def batches():
        yield {"values": np.ones(3)}
        raise KeyboardInterrupt

    (tmp_path / "out.h5").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_batches(tmp_path / "out.h5", batches())

    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
