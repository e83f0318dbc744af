import sys
from functools import partial

import gymnasium
import numpy as np
import pytest

import offrl
from offrl.intervals import mean_interval
from offrl.online.environments import given_environment, logged_environment
from offrl.online.rollouts import Schedule, play
from offrl.online.scores import score
from tests.evaluation.toys import Walk, constant_policy, endless
from tests.logs import TINY, random_log

SECOND = [[0.0, 0.0], [1.0, 1.0]]  # Prefers the second action.


def returns(env, policy, **schedule):
    return [sum(episode.rewards) for episode in play(given_environment(env), policy, Schedule(**schedule))]


def test_the_interval_is_students():
    # Mean 3, standard error sqrt(2.5 / 5), and t(4) = 2.776.
    assert mean_interval([1, 2, 3, 4, 5]) == pytest.approx((3 - 1.963, 3 + 1.963), abs=0.005)
    assert mean_interval([1]) is None


def test_an_episode_depends_on_its_seed_and_not_on_how_many_are_played_at_once():
    policy, shared = constant_policy(SECOND, shape=(4,)), gymnasium.make("CartPole-v1")
    wide = returns("CartPole-v1", policy, episodes=12)

    assert len(set(wide)) > 1
    assert returns("CartPole-v1", policy, episodes=9, parallel=2) == wide[:9]
    assert returns(lambda: gymnasium.Wrapper(shared), policy, episodes=12) == wide
    assert returns("CartPole-v1", policy, episodes=12, seed=1) != wide


def test_instances_are_closed_unless_they_are_shared():
    Walk.made.clear()
    returns(Walk, constant_policy(SECOND), episodes=3)
    assert [env.closed for env in Walk.made] == [True] * 3

    own = Walk()
    for episodes in (1, 3, 3):
        assert returns(own, constant_policy(SECOND), episodes=episodes) == [3] * episodes


@pytest.mark.parametrize("encoder", ["stack", "gru"])
def test_a_window_policy_plays_as_its_actor_does(tmp_path, encoder):
    policy = offrl.train(random_log((4,), actions=2), tmp_path, steps=2, window=3, encoder=encoder, **TINY)
    episodes = play(
        given_environment("CartPole-v1"), policy, Schedule(episodes=7, parallel=3), record=True, forecasts=True
    )

    actor = policy.actor()
    for episode in episodes:
        actor.reset()
        assert [actor.act(observation) for observation in episode.observations[:-1]] == episode.actions
        window = np.stack([np.zeros(4, "f4"), *episode.observations[:2]])[None]
        expected = policy.quantiles(window, padding_mask=[[True, False, False]])[0, episode.actions[1]]
        np.testing.assert_allclose(episode.quantiles[1], expected, atol=1e-5)


def test_a_mask_in_the_info_or_the_observation_is_obeyed():
    def beside():
        return gymnasium.wrappers.TransformObservation(Walk(), lambda x: {"board": x, "action_mask": [1, 0]}, None)

    for env in (partial(Walk, mask=[1, 0]), beside):
        assert returns(env, constant_policy(SECOND), episodes=2) == [0, 0]


@pytest.mark.parametrize(("base", "start"), [(0, 0), (1, 1), (1, 0), (0, -1)])
def test_actions_are_matched_to_the_space_in_order(base, start):
    env = Walk(start=start)
    returns(env, constant_policy(SECOND, action_base=base), episodes=1)

    assert env.taken == [start + 1] * 3


def test_an_endless_episode_stops_at_the_cap_and_says_so():
    played = score(given_environment(endless), constant_policy(SECOND), Schedule(episodes=2, max_steps=50))

    assert (played.returns, played.capped, played.calibration) == ([50, 50], 2, None)
    assert "step cap of 50" in played.warnings[0]
    assert returns(endless, None, episodes=1)[0] == pytest.approx(5_000, abs=250)  # Half of the default cap.


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("CartPole-v1", r"shape \[4\], but the policy takes \[2\]"),
        (partial(Walk, actions=3), "3 actions, and the policy 2.*--num-actions 3"),
        (partial(Walk, mask=[0, 0]), "allows no action"),
        (lambda: gymnasium.wrappers.TransformObservation(Walk(), lambda x: x * np.nan, None), "holds nan"),
        (lambda: gymnasium.wrappers.TransformReward(Walk(), lambda _: np.nan), "reward must be finite"),
        ("Pendulum-v1", "needs a Discrete one"),
        ("CartPol-v1", "Did you mean"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "must give one Gymnasium environment"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused_with_the_cause(env, cause):
    with pytest.raises(offrl.ConfigError, match=cause):
        returns(env, constant_policy(SECOND), episodes=2)


def test_only_a_name_that_the_user_typed_is_imported(tmp_path, monkeypatch):
    (tmp_path / "walks.py").write_text(
        "import gymnasium\ngymnasium.register('Walk-v7', 'tests.evaluation.toys:Walk', disable_env_checker=True)"
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert logged_environment("walks:Walk-v7") is None
    assert "walks" not in sys.modules
    try:
        assert returns("walks:Walk-v7", constant_policy(SECOND), episodes=1) == [3]
        assert logged_environment("Walk-v7").id == "Walk-v7"
    finally:
        del sys.modules["walks"], gymnasium.registry["Walk-v7"]
