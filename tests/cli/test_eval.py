import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import offrl
from tests.evaluation.toys import Walk, facts, refusal, run

WALK = ("--env-factory", "tests.evaluation.toys:Walk")
SMALL = ("--steps", 4, "--hidden", 8, "--batch-size", 8)
CARTPOLE = Path(__file__).parents[2] / "datasets/cartpole.h5"


def test_bare_eval_plays_the_newest_run_in_the_environment_that_its_log_names(tmp_path, monkeypatch, hasty_estimator):
    monkeypatch.chdir(tmp_path)
    assert "no run under runs/" in refusal("eval")
    for name in ("b", "a"):
        run("train", "--dataset", CARTPOLE, "--out", f"runs/{name}", *SMALL)
    result = facts("eval", "--episodes", 5)

    assert (result["run"], result["environment"], len(result["returns"])) == ("runs/a", "CartPole-v1", 5)
    assert result["interval"][0] <= result["mean_return"] == np.mean(result["returns"]) <= result["interval"][1]
    assert result["logged_mean_return"] == pytest.approx(25_342 / 600)
    assert "Run: runs/a\n" in run("eval", "--episodes", 5).stdout
    assert "verdict" in facts("eval", "--held-out")


def test_the_risk_changes_what_is_played(bets):
    assert facts("eval", bets / "bold", *WALK, "--episodes", 2)["returns"] == [3, 3]
    assert facts("eval", bets / "bold", *WALK, "--episodes", 2, "--risk", "cvar:0.2")["returns"] == [0, 0]


def test_the_step_cap_is_reported(bets):
    result = run("eval", bets / "bold", "--env-factory", "tests.evaluation.toys:endless", "--max-steps", 7)

    assert "Mean return: 7 " in result.stdout
    assert "100 of 100 episodes had not ended, and were stopped at the step cap of 7" in result.stderr


def test_a_factory_is_found_in_the_current_folder(bets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    Path("my_walk.py").write_text(
        "from tests.evaluation.toys import Walk\nprint('Hello')\nmake = lambda: Walk(length=5)"
    )

    for factory in ("my_walk:make", "my_walk.py:make"):
        assert facts("eval", bets / "bold", "--env-factory", factory, "--episodes", 1)["mean_return"] == 5


def test_without_an_environment_the_held_out_episodes_are_used(bets):
    result = facts("eval", bets / "bold")

    assert (result["episodes"], result["trained_on"], result["verdict"]) == (300, False, "better")
    assert result["interval"][0] < 0.8 < result["interval"][1]
    assert {"value", "logged_value", "gain_interval", "estimators"} <= result.keys()


def test_the_log_that_was_trained_on_is_known_under_any_name(bets, tmp_path):
    copy = shutil.copy(bets / "log.h5", tmp_path / "other.h5")

    def evaluated(*options):
        result = facts("eval", bets / "bold", *options)
        return result["episodes"], result["trained_on"], result["overlap"]

    assert evaluated("--dataset", copy) == (300, False, 0.7)
    assert evaluated("--dataset", copy, "--held-out") == (300, False, 0)
    assert evaluated("--dataset", bets / "fresh.h5") == (1000, False, 0)
    assert evaluated("--dataset", bets / "fresh.h5", "--dataset", bets / "log.h5") == (1300, False, 0.35)


def test_a_new_log_is_read_as_the_run_read_its_own(tmp_path):
    for name, rows in (("log.h5", 60), ("new.h5", 40)):
        with h5py.File(tmp_path / name, "w") as file:
            file.update(observations=np.ones((rows, 1)), actions=np.arange(rows) % 2 + 1, terminals=np.ones(rows))
            file.update(profit=np.full(rows, 2.0), cost=np.full(rows, 5.0))
    reading = ("--action-base", 1, "--field", "reward=profit")
    run("train", "--dataset", tmp_path / "log.h5", "--out", tmp_path / "run", *reading, *SMALL)
    command = ("eval", tmp_path / "run", "--dataset", tmp_path / "new.h5")

    assert facts(*command)["logged_value"] == 2
    assert facts(*command, "--field", "reward=cost")["logged_value"] == 5


def test_python_gives_what_the_command_prints(bets):
    policy = offrl.load_policy(bets / "bold")

    assert offrl.evaluate(policy, env=Walk, episodes=3) == facts("eval", bets / "bold", *WALK, "--episodes", 3) | {
        "environment": "Walk"
    }
    assert offrl.evaluate(bets / "bold") == facts("eval", bets / "bold")
    assert offrl.evaluate(policy, data=offrl.load_dataset(bets / "log.h5"))["overlap"] == 0.7
    with pytest.raises(offrl.ConfigError, match="episodes must be a whole number"):
        offrl.evaluate(policy, env=Walk, episodes=0)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (("--env", "CartPole-v1"), 1, "does not fit the policy"),
        (("--dataset", CARTPOLE), 1, "shape [4]"),
        (("--env-factory", "walk"), 1, "MODULE:FUNCTION"),
        (("--env-factory", "tests.evaluation.toys:Run"), 1, "no attribute 'Run'"),
        (("--risk", "worst"), 1, "cvar:LEVEL"),
        (("--num-actions", 3), 1, "--dataset"),
        ((*WALK, "--dataset", CARTPOLE), 2, "not both"),
        ((*WALK, "--env", "CartPole-v1"), 2, "not both"),
    ],
)
def test_a_mistake_gets_its_cause(bets, options, status, cause):
    assert cause in refusal("eval", bets / "bold", *options, status=status)


def test_training_keeps_the_weights_that_scored_best_in_an_environment(bets, tmp_path):
    options = ("--eval-every", 2, "--eval-env-factory", "tests.evaluation.toys:Walk")
    best = facts("train", "--dataset", bets / "log.h5", "--out", tmp_path / "run", *SMALL, *options)["best"]
    result = facts("eval", tmp_path / "run/best.safetensors", *WALK, "--episodes", 20, "--seed", 2**32 + 1)

    assert result["mean_return"] == best["score"]
    assert result["run"].endswith("best.safetensors")


def test_training_scores_on_held_out_episodes_or_refuses_before_it_starts(bets, tmp_path):
    command = ("train", "--dataset", bets / "log.h5", "--out", tmp_path / "run", *SMALL, "--eval-every", 2)

    assert "nothing to score on" in refusal(*command, "--holdout", 0)
    assert "does not fit" in refusal(*command, "--eval-env", "CartPole-v1")
    assert not (tmp_path / "run").exists()
    assert 0.3 < facts(*command)["best"]["score"] < 0.95  # The two actions are worth 0.4 and 0.8.
