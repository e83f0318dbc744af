import numpy as np
import pytest
import torch

import offrl
from offrl.data.splits import held_out, into_folds, others
from offrl.models.layers import grid_axis
from offrl.training.architecture import return_scale, returns_to_go
from tests.logs import bandit, learner, random_log


def chain(rewards, terminal, observations=None):
    last = np.arange(len(rewards)) == len(rewards) - 1
    seen = np.zeros((len(rewards), 1), "f4") if observations is None else observations
    return offrl.Dataset.from_arrays(
        observations=seen,
        next_observations=np.roll(seen, -1, 0),
        actions=np.zeros(len(rewards), int),
        rewards=np.array(rewards),
        terminals=last & terminal,
        timeouts=last & (not terminal),
    )


def test_returns_to_go_are_discounted():
    assert returns_to_go(chain([1, 2, 4, 8, 16], True).store, 0.5).tolist() == [5, 8, 12, 16, 16]


def test_an_episode_that_is_cut_off_goes_on_at_the_mean():
    assert returns_to_go(chain([1] * 5, False).store, 0.9) == pytest.approx([10] * 5)


def test_the_scale_is_the_spread_and_the_support_ends_where_the_rewards_do():
    center, scale, support, _ = return_scale(bandit(np.zeros(5, int), np.array([0, 1, 1, 1, 1])).store, 1.0)
    assert (center, scale, *support) == pytest.approx((0.8, 0.4, -2, 0.5))


@pytest.mark.parametrize(("gamma", "expected"), [(0.5, (-2, 5)), (0.9, (-10, 20)), (1.0, (-np.inf, np.inf))])
def test_the_limits_are_the_worst_and_best_that_the_rewards_allow(gamma, expected):
    # For ever -1, for ever 2, or 5 and the end.
    center, scale, _, limits = return_scale(chain([-1, 2, 5], True).store, gamma)
    assert np.clip(center + scale * np.array(limits), -1e9, 1e9) == pytest.approx(np.clip(expected, -1e9, 1e9))


@pytest.mark.parametrize("reward", [0.0, 7.0])
def test_equal_returns_still_get_a_scale_and_a_support(reward):
    center, scale, (low, high), _ = return_scale(bandit(np.zeros(5, int), np.full(5, reward)).store, 1.0)
    assert center == reward and scale > 0 and low <= 0 <= high and low < high


@pytest.mark.parametrize(
    ("shape", "floats", "axis"),
    [
        ((4,), False, None),
        ((5, 3), True, None),
        ((6, 7), False, 0),
        ((84, 84), True, 0),
        ((10, 10, 4), False, 0),
        ((4, 84, 84), False, 1),
        ((210, 160, 3), False, 0),
        ((3, 210, 160), False, 1),
        ((10, 10, 10), False, 1),
        ((8, 8, 17), False, 0),
        ((17, 8, 8), False, 1),
        ((4, 84, 84, 1), False, 1),
        ((1, 1, 9), True, None),
    ],
)
def test_an_images_axes_are_found_from_its_shape(shape, floats, axis):
    assert grid_axis(shape, floats, None) == axis


def test_features_are_standardised_whatever_their_offset():
    raw = np.stack([1_700_000_000 + np.array([0, 0, 2, 2]), np.full(4, 7), np.array([-3000, 3000] * 2)], 1)
    encoder = learner(chain([0, 0, 0, 1], True, raw)).objective.online.encoder
    scaled = encoder.prepare([torch.from_numpy(raw)], None)[0][0]
    torch.testing.assert_close(scaled, torch.tensor([[-1.0, 0, -1], [-1, 0, 1], [1, 0, -1], [1, 0, 1]]))


@pytest.mark.parametrize(
    ("shape", "actions", "channels", "trailing"),
    [
        ((2, 3, 3), 9, None, 1),
        ((3, 3, 2), 10, None, 2),
        ((9,), 9, None, 1),
        ((3, 3, 3), 9, "last", 3),
        ((2, 4), 8, None, 1),
    ],
)
def test_the_board_is_found_by_the_number_of_actions(shape, actions, channels, trailing):
    parts = learner(random_log(shape, actions=actions), augment=True, channels=channels)
    assert parts.augment.trailing == (trailing,)


@pytest.mark.parametrize(("shape", "named"), [((3, 3, 3), "--channels"), ((4, 4), "a cell for each action")])
def test_a_board_that_is_absent_or_in_doubt_is_refused(shape, named):
    with pytest.raises(offrl.ConfigError, match=named):
        learner(random_log(shape, actions=9), augment=True)


def test_the_holdout_is_a_seeded_share_of_whole_episodes():
    trained = others(40, held := held_out(np.arange(40), 0.25, seed=0))
    assert len(held) == 10 and sorted([*trained, *held]) == list(range(40))
    assert (
        held_out(np.arange(40), 0.25, seed=0).tolist()
        == held.tolist()
        != held_out(np.arange(40), 0.25, seed=1).tolist()
    )
    with pytest.raises(offrl.ConfigError, match="leaves none"):
        held_out(np.arange(1), 0.5, seed=0)


def test_folds_are_of_equal_size_and_without_a_seed_take_turns():
    assert np.bincount(into_folds(np.arange(10), 4, seed=3)).tolist() == [3, 3, 2, 2]
    clusters = np.arange(12) % 4
    assert len(set(zip(clusters, into_folds(clusters, 2, seed=0), strict=True))) == 4
    assert len(held := held_out(clusters, 0.25, seed=0)) == 3 and len(set(clusters[held])) == 1
