"""What holds for every command that writes a file from a run."""

import resource
import sys

import pytest

from tests.evaluation.toys import facts, refusal


def commands(bets):
    return {
        "out.h5": ("predict", bets / "bold", "--dataset", bets / "fresh.h5"),
        "out.csv": ("predict", bets / "bold", "--dataset", bets / "fresh.h5"),
        "out.pt2": ("export", bets / "bold"),
        "out.html": ("report", bets / "bold"),
        "log.h5": ("collect", "--env", "CartPole-v1", "--episodes", 20),
    }


@pytest.mark.parametrize("name", ["out.h5", "out.csv", "out.pt2", "out.html", "log.h5"])
def test_a_full_disk_leaves_the_old_file(bets, tmp_path, name):
    command = (*commands(bets)[name], "--out", tmp_path / name)
    assert facts(*command)["out"] == str(tmp_path / name)
    before, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = refusal(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert "Cannot write" in message
    assert "free space" in message
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_no_output_replaces_an_input(bets):
    for name in ("out.h5", "out.pt2", "out.html"):
        for target in ("log.h5", "bold/run.json", "bold/../bold/checkpoint.safetensors"):
            assert "is an input" in refusal(*commands(bets)[name], "--out", bets / target)
    assert "is an input" in refusal(*commands(bets)["out.h5"], "--out", bets / "fresh.h5")


def test_an_unknown_extension_is_refused(bets, tmp_path):
    assert ".h5 or .csv" in refusal(*commands(bets)["out.h5"], "--out", tmp_path / "out.xlsx")
    assert ".onnx or .pt2" in refusal(*commands(bets)["out.pt2"], "--out", tmp_path / "out.pt")


def test_a_missing_extra_gives_the_install_command(bets, tmp_path, monkeypatch):
    for module in ("onnxscript", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)

    assert '".[onnx]"' in refusal("export", bets / "bold", "--out", tmp_path / "out.onnx")
    assert '".[report]"' in refusal("report", bets / "bold", "--out", tmp_path / "out.html")
