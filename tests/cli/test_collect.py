from functools import partial

import numpy as np
import pytest

import offrl
from tests.evaluation.toys import Walk, facts, refusal, run
from tests.logs import TINY

masked = partial(Walk, length=None, actions=3, start=1, mask=[1, 0, 1])


def test_a_random_log_names_its_environment_and_depends_on_the_seed(tmp_path):
    def collect(seed):
        result = facts("collect", "--env", "CartPole-v1", "--out", tmp_path / "log.h5", "--episodes", 4, "--seed", seed)
        data = offrl.load_dataset(tmp_path / "log.h5")
        assert (data.num_episodes, len(data), data.env_id) == (4, result["transitions"], "CartPole-v1")
        assert set(data.store.action_probs) == {0.5}
        return data.fingerprint()

    assert collect(0) == collect(0) != collect(1)


def test_masks_action_numbers_and_final_observations_are_kept(tmp_path):
    options = ("--env-factory", "tests.cli.test_collect:masked", "--episodes", 5, "--max-steps", 4)
    assert "step cap of 4" in run("collect", "--out", tmp_path / "log.h5", *options).stderr
    data = offrl.load_dataset(tmp_path / "log.h5")
    steps = data.transitions()

    assert (data.action_base, data.num_actions, data.env_id) == (1, 3, None)
    assert steps["observation"][:, 0].tolist() == [0, 1, 2, 3] * 5
    assert steps["next_observation"][:, 0].tolist() == [1, 2, 3, 4] * 5
    assert steps["action_mask"].tolist() == steps["next_action_mask"].tolist() == [[True, False, True]] * 20
    assert (set(steps["action"].tolist()), set(steps["action_prob"].tolist())) == ({0, 2}, {0.5})
    assert not steps["terminated"].any()


def test_the_probabilities_of_an_exploring_policy_are_its_real_ones(bets, tmp_path):
    options = ("--env-factory", "tests.evaluation.toys:Walk", "--policy", bets / "bold", "--episodes", 400)
    run("collect", "--out", tmp_path / "log.h5", *options, "--epsilon", 0.4)
    store = offrl.load_dataset(tmp_path / "log.h5").store

    np.testing.assert_allclose(store.action_probs, np.where(store.actions, 0.8, 0.2))
    assert store.actions.mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(("env", "states"), [("FrozenLake-v1", [16]), ("Blackjack-v1", [32, 11, 2])])
def test_a_log_of_states_declares_them_all_and_its_policy_can_play(tmp_path, env, states):
    run("collect", "--env", env, "--out", tmp_path / "log.h5", "--episodes", 3)
    run("train", "--dataset", tmp_path / "log.h5", "--out", tmp_path / "run", "--steps", 1, "--hidden", 8)

    assert [leaf.states for leaf in offrl.load_dataset(tmp_path / "log.h5").schema.leaves if leaf.states] == states
    assert facts("eval", tmp_path / "run", "--episodes", 20)["environment"] == env


def test_mistakes_are_refused_before_anything_is_played(bets, tmp_path):
    Walk.made.clear()
    command = ("collect", "--env-factory", "tests.evaluation.toys:Walk", "--out")

    assert "is a folder" in refusal(*command, tmp_path)
    assert "Cannot write" in refusal(*command, bets / "log.h5" / "new.h5")
    assert "is an input" in refusal(*command, bets / "log.h5", "--policy", bets / "bold")
    assert "from 0 to 1" in refusal(*command, tmp_path / "log.h5", "--policy", bets / "bold", "--epsilon", "nan")
    assert "needs --policy" in refusal(*command, tmp_path / "log.h5", "--epsilon", 0.1, status=2)
    assert not Walk.made


def test_random_actions_keep_the_policys_rules(bets, tmp_path):
    offrl.train(bets / "log.h5", tmp_path / "run", steps=1, forbid="action == 1 and observation_0 >= 1", **TINY)
    walk = ("--env-factory", "tests.evaluation.toys:Walk", "--episodes", 20, "--epsilon", 1)
    facts("collect", *walk, "--policy", tmp_path / "run", "--out", tmp_path / "log.h5")
    store = offrl.load_dataset(tmp_path / "log.h5").store

    assert set(store.actions[store.steps == 0]) == {0, 1}
    assert set(store.actions[store.steps > 0]) == {0}
    assert store.action_probs.tolist() == [0.5, 1, 1] * 20
