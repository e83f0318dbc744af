"""Which run a command takes, and when it refuses one."""

import shutil
from pathlib import Path

import pytest

import offrl
from offrl.data.writing import write_dataset
from offrl.runs.opening import open_trained
from tests.compatibility.pin import train_until_stopped
from tests.evaluation.toys import facts, refusal
from tests.logs import TINY, random_log


@pytest.fixture
def stopped(tmp_path, monkeypatch, hasty_estimator):
    monkeypatch.chdir(tmp_path)
    write_dataset(random_log(), "log.h5")
    offrl.train("log.h5", "runs/whole", steps=2, **TINY)
    train_until_stopped("log.h5", "runs/stopped", {**TINY, "steps": 40, "checkpoint_every": 10})


@pytest.mark.parametrize(
    "command",
    [
        "eval",
        "explain runs/stopped",
        "predict runs/stopped --dataset log.h5 --out out.csv",
        "export runs/stopped --out out.pt2",
        "report runs/stopped --out out.html",
        "compare runs/whole runs/stopped",
        "train --from runs/stopped --out next --steps 2",
    ],
)
def test_an_unfinished_run_is_refused_with_both_ways_on(stopped, command):
    said = refusal(*command.split())

    assert all(x in said for x in ("10 of its 40", "offrl train --resume --out runs/stopped", "--unfinished"))
    assert not list(Path().glob("out.*"))
    assert facts(*command.split(), "--unfinished")


def test_python_refuses_it_too_until_it_is_finished(stopped):
    for use in offrl.load_policy, offrl.evaluate, offrl.explain:
        with pytest.raises(offrl.RunError, match="unfinished=True"):
            use("runs/stopped")
        assert use("runs/stopped", unfinished=True)

    offrl.train(out="runs/stopped", resume=True)
    assert offrl.load_policy("runs/stopped").num_actions == 4


def test_a_copy_is_not_taken_for_the_run_that_was_trained_last(stopped):
    offrl.train(out="runs/whole", resume=True, steps=3)
    for name in "stopped", "whole":
        shutil.copytree(f"runs/{name}", f"runs/z-{name}", copy_function=shutil.copy)
    shutil.copytree(Path(__file__).parents[1] / "compatibility/run", "runs/old", copy_function=shutil.copy)

    assert open_trained(None).path.name == "whole"
