import h5py
import numpy as np
import pytest

from offrl.data.hdf5.files import Files
from offrl.data.hdf5.groups import Group, open_root

DTYPES = ["<f4", ">f4", "f2", "f8", "i1", "u1", ">i8", "<i8", "?"]


@pytest.mark.parametrize("settings", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_the_shortcut_reads_what_hdf5_reads(settings, tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "many.h5"
    with h5py.File(path, "w", **settings) as file:
        for index in range(180):
            values = rng.integers(0, 3, rng.integers(1, 5, index % 4)).astype(DTYPES[index % 9])
            file[f"plain_{index}"] = values
        file.create_dataset("z_packed", data=np.arange(9.0), compression="gzip")
        file.create_dataset("z_unwritten", (4,), "f8", fillvalue=7)
        file["z_empty"] = np.zeros((0, 3))
    opened, slow = [], Group._column
    monkeypatch.setattr(Group, "_column", lambda *arguments: opened.append(1) or slow(*arguments))

    with Files() as files, h5py.File(path) as file:
        root = open_root(files, path, tmp_path)
        for name in file:
            np.testing.assert_array_equal(root[name].read(), file[name][...], strict=True)

    assert len(opened) == (183 if settings else len(DTYPES) + 3)
