"""The environment that a log names is played as it was logged, or not at all."""

import json

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec

import offrl
from offrl.data.writing import write_dataset
from offrl.online.environments import logged_environment
from tests.data.logs import write
from tests.logs import TINY

WALK = {"observations": [0, 4, 8, 9, 13, 14, 15], "actions": [1, 1, 2, 1, 2, 2], "rewards": [0, 0, 0, 0, 0, 1]}


def minari(path, env):
    """The safe way across the lake, in Minari 0.4's layout."""
    episode = WALK | {"terminations": np.arange(6) == 5, "truncations": np.zeros(6, bool)}
    tree = {f"episode_{index}/{name}": value for index in range(30) for name, value in episode.items()}
    spaces = {"action_space": '{"type": "Discrete", "n": 4}', "observation_space": '{"type": "Discrete", "n": 16}'}
    return write(path, tree, {"env_spec": env.spec.to_json(), **spaces})


def made(env_id, **setup):
    environment = logged_environment(env_id, json.dumps(setup))
    return environment and environment.factory()


def test_a_lake_that_was_logged_without_slipping_is_played_so_even_after_converting(tmp_path):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=9)
    source = minari(tmp_path / "log.h5", gymnasium.wrappers.RecordEpisodeStatistics(lake))
    write_dataset(offrl.load_dataset(source), tmp_path / "flat.h5")
    data = offrl.load_dataset(tmp_path / "flat.h5")
    offrl.train(data, tmp_path / "run", algo="bc", steps=60, lr=0.05, hidden=TINY["hidden"], batch_size=32)

    assert offrl.evaluate(tmp_path / "run", episodes=10)["mean_return"] == 1
    assert logged_environment(data.env_id, data.env_setup).factory().spec.max_episode_steps == 9


def test_a_wrapped_environment_is_named_and_the_log_is_used(tmp_path, caplog):
    wrapped = gymnasium.wrappers.ClipReward(gymnasium.make("FrozenLake-v1"), 0, 0.5)
    policy = offrl.train(minari(tmp_path / "log.h5", wrapped), tmp_path / "run", steps=2, holdout=0.5, **TINY)

    assert "held-out" in offrl.evaluate(policy)["source"]
    assert "wrapper 'ClipReward' cannot be rebuilt" in caplog.text


def test_logs_with_different_arguments_name_no_environment(tmp_path):
    paths = [minari(tmp_path / f"{x}.h5", gymnasium.make("FrozenLake-v1", is_slippery=x)) for x in (False, True)]
    data = offrl.load_dataset(paths)

    assert (data.env_id, data.env_setup) == (None, None)
    assert "different environments or arguments" in "".join(data.warnings)


def test_robomimics_arguments_are_used_but_open_no_window(tmp_path):
    demo = {"obs/flat": [0, 4], "actions": [1, 1], "rewards": [0, 1], "dones": [0, 1]}
    path = write(tmp_path / "log.h5", {f"data/demo_0/{name}": value for name, value in demo.items()})
    with h5py.File(path, "a") as file:
        kwargs = {"map_name": "8x8", "render_mode": "human"}
        file["data"].attrs["env_args"] = json.dumps({"env_name": "FrozenLake-v1", "type": 2, "env_kwargs": kwargs})
    data = offrl.load_dataset(path)
    env = logged_environment(data.env_id, data.env_setup).factory()

    assert (env.observation_space.n, env.render_mode, env.spec.max_episode_steps) == (64, None, 100)


@pytest.mark.parametrize("kwargs", [{"model": "arm.xml"}, {"parts": [["os"]]}, {"use_GUI": True}])
def test_other_packages_get_numbers_but_nothing_that_could_reach_out(kwargs, monkeypatch, caplog):
    calls = []
    spec = EnvSpec("Arm-v0", lambda **given: calls.append(given) or CartPoleEnv(), kwargs={"mode": "easy"})
    monkeypatch.setitem(gymnasium.registry, "Arm-v0", spec)

    assert (made("Arm-v0", kwargs=kwargs), calls) == (None, [])
    assert "could open a window, a file or a module" in caplog.text
    assert made("Arm-v0", kwargs={"mode": "easy", "size": [2, 3]})
    assert calls[-1] == {"mode": "easy", "size": [2, 3]}
