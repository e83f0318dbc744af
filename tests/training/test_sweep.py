import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import offrl
from offrl.data.writing import write_dataset
from offrl.errors import Interrupted
from offrl.models.model import Architecture
from offrl.runs.folder import LAST, read_checkpoint
from offrl.runs.run import Run
from offrl.runtime.step import Step
from offrl.training import trainer
from offrl_cli.main import main
from tests.logs import TINY, bandit, random_log

OPTIONS = {**TINY, "steps": 30, "holdout": 0.2}
GRID = {"seeds": [0, 1], "vary": {"lr": [0.001, 0.01]}}


def saved(path):
    """The checkpoint's bits, and the metrics without their clock."""
    tensors = {name: tensor.numpy().tobytes() for name, tensor in read_checkpoint(path / LAST)[0].items()}
    return tensors, [{**row, "seconds": None} for row in Run.open(path).metrics()]


def all_saved(folder):
    return {path.name: saved(path) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    offrl.sweep(random_log(), out := tmp_path_factory.mktemp("sweep"), **GRID, **OPTIONS)
    return all_saved(out)


@pytest.fixture
def sizes(monkeypatch):
    """The number of members in each population that is made."""
    found, build = [], Step.__init__

    def noted(step, learners, *rest):
        found.append(len(learners))
        build(step, learners, *rest)

    monkeypatch.setattr(Step, "__init__", noted)
    return found


def test_each_member_is_the_run_that_train_makes_whatever_its_shape_and_length(tmp_path, sizes):
    data, options = random_log(), {"batch_size": 16, "holdout": 0.2, "device": "cpu"}
    policies = offrl.sweep(
        data, tmp_path / "all", seeds=[4, 5], vary={"hidden": [(8,), (8, 8)], "steps": [9, 20]}, **options
    )
    assert sizes == [4, 4, 2, 2]
    assert [policy.run.path.name for policy in policies[3:5]] == [
        "hidden=8_steps=20_seed=5",
        "hidden=8x8_steps=9_seed=4",
    ]
    for policy in policies[3:5]:
        alone = offrl.train(data, tmp_path / policy.run.path.name, **policy.run.config.given)
        assert saved(alone.run.path) == saved(policy.run.path)
        assert replace(Run.open(alone.run.path), started=policy.run.started, path=policy.run.path) == policy.run


def test_two_threads_each_take_half_and_give_the_same_runs(tmp_path, whole, sizes):
    offrl.sweep(random_log(), tmp_path, threads=2, **GRID, **OPTIONS)
    assert sizes == [2, 2] and all_saved(tmp_path) == whole and torch.get_num_threads() == 1


def test_a_population_too_large_for_memory_runs_in_parts(tmp_path, whole, sizes, monkeypatch):
    monkeypatch.setattr(
        Architecture, "training_bytes", lambda *_: 0.3 * trainer.PART_SHARE * trainer.free_bytes(torch.device("cpu"))
    )
    offrl.sweep(random_log(), tmp_path, **GRID, **OPTIONS)
    assert sizes == [3, 1] and all_saved(tmp_path) == whole


def test_an_interrupted_sweep_resumes_to_the_same_bits_and_can_gain_seeds(tmp_path, whole, monkeypatch):
    update = trainer._repeat
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="--resume"):
        patch.setattr(trainer, "_repeat", lambda *arguments: (update(*arguments), signal.raise_signal(signal.SIGINT)))
        offrl.sweep(random_log(), tmp_path, **{**GRID, "seeds": [1]}, **OPTIONS)
    assert [Run.open(path).saved_steps() for path in tmp_path.iterdir()] == [1, 1]
    offrl.sweep(random_log(), tmp_path, resume=True, **GRID, **OPTIONS)
    assert all_saved(tmp_path) == whole


def test_a_resume_finds_its_runs_in_any_order_and_new_ones_take_their_options(tmp_path, whole):
    offrl.sweep(random_log(), tmp_path, **{**GRID, "seeds": [1]}, **OPTIONS)
    offrl.sweep(random_log(), tmp_path, resume=True, vary={"seed": [0, 1], "lr": GRID["vary"]["lr"]})
    assert {"_".join(sorted(name.split("_"))): run for name, run in all_saved(tmp_path).items()} == whole


@pytest.mark.parametrize(
    ("varied", "named"), [("--vary gamma=0.5,0.9", "--gamma"), ("--seeds 0 --seeds 1", "--split-seed")]
)
def test_models_are_not_dropped_for_scores_that_do_not_compare(tmp_path, varied, named):
    write_dataset(random_log(), tmp_path / "log.h5")
    command = f"sweep --dataset {tmp_path}/log.h5 --out {tmp_path}/all --holdout 0.3 --eval-every 5 --keep 0.5 {varied}"
    assert named in CliRunner().invoke(main, command).stderr
    assert not (tmp_path / "all").exists()


def test_a_member_that_diverges_is_reported_and_stops_alone(tmp_path, whole, caplog, sizes):
    options = {**OPTIONS, "checkpoint_every": 10}
    policies = offrl.sweep(random_log(), tmp_path, seeds=[0], vary={"lr": [0.001, 1e30, 0.01]}, **options)
    assert "lr=1e+30_seed=0 diverged" in caplog.text and sizes == [3, 2]
    assert [saved(policy.run.path) for policy in policies] == [whole["lr=0.001_seed=0"], whole["lr=0.01_seed=0"]]
    with pytest.raises(offrl.RunError, match="Every model diverged"):
        offrl.sweep(random_log(), tmp_path / "none", seeds=[0, 1], lr=1e30, **OPTIONS)


def test_the_worst_are_dropped_and_a_resume_does_not_bring_them_back(tmp_path, whole, sizes):
    def score(policy):
        return policy.run.plan.lr + policy.run.plan.seed

    for _ in range(2):
        policies = offrl.sweep(
            random_log(), tmp_path, keep=0.5, eval_every=10, score=score, resume=True, **GRID, **OPTIONS
        )
        assert [policy.run.saved_steps() for policy in policies] == [10, 20, 10, 30] and sizes == [4, 2, 1]
    assert saved(policies[3].run.path)[0] == whole["lr=0.01_seed=1"][0]


def test_custom_encoders_train_in_turn_as_each_would_alone(tmp_path):
    encoder = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2))
    policies = offrl.sweep(random_log(), tmp_path / "all", seeds=[0, 1], encoder=encoder, **OPTIONS)
    offrl.train(random_log(), tmp_path / "alone", seed=1, encoder=encoder, **OPTIONS)
    assert saved(policies[1].run.path) == saved(tmp_path / "alone")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "nothing to sweep"),
        ({"vary": {"lrr": [1]}}, "Did you mean 'lr'"),
        ({"vary": {"lr": [0.1, -1]}}, "--lr must be a number"),
        ({"vary": {"lr": 0.1}}, "a list of values for --lr"),
        ({"vary": {"lr": "0.1,1e-1"}}, "hold one twice"),
        ({"vary": {"threads": [1, 2]}}, "cannot be varied"),
        ({"vary": {"algo": ["dqn", "bc"]}, "cql_weight": 1}, "bc learns none"),
        ({"vary": {"ensemble": [1, 2]}, "augment": True}, "--augment needs one board"),
        ({"seeds": [0, 1], "seed": 3}, "--seed is set twice"),
        ({"seeds": range(200), "vary": {"lr": np.linspace(0.1, 1, 200)}}, "40,000 runs"),
        ({"seeds": range(10**12)}, "more values than"),
        ({"vary": {"hidden": ["8x8", (8, 8)]}, "hidden": None}, "hold one twice"),
        ({"seeds": [0, 1], "keep": 0.5}, "--eval-every"),
        ({"seeds": [0, 1], "keep": 2}, "--keep must be"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, options, named):
    with pytest.raises(offrl.ConfigError, match=named):
        offrl.sweep(random_log(), tmp_path / "a", **OPTIONS | options)
    assert not (tmp_path / "a").exists()


def test_the_command_makes_runs_that_compare_ranks_with_a_mean_over_seeds(tmp_path):
    actions, out = np.arange(600) % 3 % 2, str(tmp_path / "all")  # The rarer action pays.
    write_dataset(bandit(actions, actions + np.arange(600) % 7 / 10), tmp_path / "log.h5")
    command = f"sweep --dataset {tmp_path}/log.h5 --out {out} --seeds 0,1,2 --vary behavior-weight=100,0.05 --json"
    command += " --vary lr=0.01,1e30 --steps 100 --hidden 8 --batch-size 32 --split-seed 7 --holdout 0.3"
    summary = json.loads(CliRunner().invoke(main, command).stdout)
    assert (len(summary["runs"]), len(summary["diverged"]), summary["updates"]) == (6, 6, 1200)
    assert summary["updates_per_second"] > summary["updates"] / summary["seconds"]
    assert "--resume" in CliRunner().invoke(main, command).stderr

    result = CliRunner().invoke(main, ["compare", out, "--json"])
    comparison = json.loads(result.stdout)
    best, worst = comparison["settings"]
    assert result.stderr.count("is left out") == 6 and comparison["evidence"].startswith("180 held-out")
    assert (best["options"], best["runs"]) == ({"behavior_weight": 0.05}, summary["runs"][3:])
    assert best["value"] - worst["value"] == pytest.approx(1, abs=0.1)
