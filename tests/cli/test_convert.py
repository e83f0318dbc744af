import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from offrl import load_dataset
from offrl_cli.main import main
from tests.data.logs import assert_same, flat, write


def convert(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)])


def test_the_output_is_a_plain_flat_file_that_needs_no_options(tmp_path):
    source = write(tmp_path / "log.h5", flat(actions=flat()["actions"] + 1), {"env_id": "Walk-v0"})
    result = convert(source, tmp_path / "flat.h5", "--action-base", "1", "--num-actions", "5", "--json")

    assert json.loads(result.stdout)["transitions"] == 5
    assert "action 4, 5" in result.stderr
    assert_same(load_dataset(tmp_path / "flat.h5"), load_dataset(source, action_base=1, num_actions=5))
    with h5py.File(tmp_path / "flat.h5") as file:
        assert {name: file[name][:].tolist() for name in file} == {name: v.tolist() for name, v in flat().items()}


def test_a_table_keeps_its_action_names(tmp_path):
    (tmp_path / "log.csv").write_text("x;Offer;reward;done\n1,5;café;1;0\n2;tea;2;1\n", encoding="utf-8")
    convert(tmp_path / "log.csv", tmp_path / "flat.h5", "--field", "observation=x", "--field", "action=offer")
    data = load_dataset(tmp_path / "flat.h5", field={"observation": "x", "action": "offer"})

    assert (data.action_names, data.transitions()["observation"].tolist()) == (("café", "tea"), [1.5, 2])


def test_neither_an_input_nor_a_forgotten_shard_is_replaced(tmp_path):
    first, second = (write(tmp_path / name, flat()) for name in ("a.h5", "b.h5"))
    convert(first, tmp_path / "flat.h5")
    (tmp_path / "alias.h5").symlink_to(tmp_path / "flat.h5")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    assert "did not write" in convert(first, second).stderr
    assert "is an input" in convert(tmp_path / "alias.h5", tmp_path / "flat.h5").stderr
    assert "End its name in .h5" in convert(first, tmp_path / "out.csv").stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs a cap on file size")
@pytest.mark.parametrize("cap", [100, 9_000, 200_000])
def test_running_out_of_room_gives_a_message_and_keeps_the_old_file(cap, tmp_path):
    source = write(tmp_path / "log.h5", flat(observations=np.random.default_rng(0).random((6, 10_000))))
    (tmp_path / "flat.h5").write_bytes(b"old")
    script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({cap}, {cap})); import offrl.__main__"
    command = [sys.executable, "-B", "-c", script, "convert", source, tmp_path / "flat.h5"]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot write")
    assert len(result.stderr.splitlines()) == 1
    assert (tmp_path / "flat.h5").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flat.h5", "log.h5"]
