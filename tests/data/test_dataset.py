import numpy as np
import pytest
import torch
from tensordict import TensorDict

from offrl import ConfigError, Dataset, DatasetError, load_dataset
from offrl.data.writing import write_dataset
from offrl.specs import BoundedTensorSpec, DiscreteTensorSpec, UnboundedContinuousTensorSpec
from tests.data.logs import assert_same, flat, leaf_specs, pairs


def make(**changes):
    return Dataset.from_arrays(**flat(**changes))


def test_the_last_transition_of_a_truncated_episode_is_kept_and_bootstraps():
    data = Dataset.from_arrays(
        observations=[0.0, 1, 2, 3], actions=[0, 1, 0], rewards=[0, 0, 5], terminals=[0, 0, 0], timeouts=[0, 0, 1]
    )

    assert pairs(data) == [(0, 1), (1, 2), (2, 3)]
    assert data.transitions()["reward"].tolist() == [0, 0, 5]


def test_no_step_crosses_a_reset():
    data = make(terminals=np.zeros(6), timeouts=[0, 0, 1, 0, 0, 1])

    assert pairs(data) == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_an_unfinished_tail_is_kept_as_truncated_with_a_warning():
    data = make(terminals=[0, 1, 0, 0, 0, 0], timeouts=None)

    assert pairs(data) == [(0, 1), (1, None), (2, 10), (10, 11), (11, 12)]
    assert "from row 2 " in data.warnings[0]


def test_a_step_with_both_flags_is_terminal():
    assert pairs(make(timeouts=[0, 0, 1, 0, 0, 1]))[2] == (2, None)


def test_declared_actions_survive_conversion_and_unseen_ones_are_reported(tmp_path):
    write_dataset(make(actions=[0, 1, 0, 1, 0, 1], num_actions=5), tmp_path / "flat.h5")
    data = load_dataset(tmp_path / "flat.h5")

    assert data.num_actions == 5
    assert "action 2, 3, 4" in data.warnings[0]


def test_a_constant_feature_gets_a_warning():
    assert "constant in column 1" in make(observations=np.c_[np.arange(6.0), np.ones(6)]).warnings[0]


def test_returns_include_the_reward_of_a_left_out_step():
    # 1 + 2/2 + 3/4, and 4 + 5/2 + 6/4.
    assert make().returns(0.5).tolist() == [2.75, 8]
    assert make().returns().tolist() == [6, 15]
    assert make().returns(0).tolist() == [1, 4]


def test_an_episode_with_no_usable_step_is_counted_but_not_stored():
    data = make(timeouts=[1, 0, 0, 0, 0, 1])

    assert (data.num_episodes, data.store.lengths.tolist()) == (3, [2, 2])
    assert data.transitions()["episode"].tolist() == [1, 1, 2, 2]
    assert data.returns().tolist() == [5, 15]
    assert pairs(data.select([0])) == [(1, 2), (2, None)]


def test_a_selection_shares_observations_and_keeps_its_order():
    data = make()
    chosen = data.select([1, 0])

    assert chosen.store.observations[()] is data.store.observations[()]
    assert pairs(chosen) == [(10, 11), (11, 12), (0, 1), (1, 2), (2, None)]
    assert chosen.returns().tolist() == [15, 6]
    assert chosen.file_rows.tolist() == [3, 4, 5, 0, 1, 2]
    assert len(data.select([])) == len(data.select([]).returns()) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"rewards": [1, 2, 3, 4, 9, 6]},
        {"actions": [0, 1, 2, 2, 0, 0]},
        {"observations": flat()["observations"] + np.eye(6, 2, k=-5)},  # Only ever a next observation.
        {"terminals": np.zeros(6), "timeouts": [0, 0, 1, 0, 0, 1]},
        {"action_probs": np.full(6, 0.5)},
    ],
)
def test_the_fingerprint_follows_the_content(change):
    assert make(**change).fingerprint() != make().fingerprint()


def test_tensors_dicts_and_tuples_are_accepted():
    images, states = torch.arange(6 * 8, dtype=torch.uint8).reshape(6, 2, 2, 2), torch.arange(6)
    speeds = torch.arange(6.0, requires_grad=True)[:, None]
    data = make(observations={"image": images, "rest": (states, speeds)}, actions=torch.tensor([0, 1] * 3))
    nested = TensorDict({"image": images, "rest": {"0": states, "1": speeds}}, [6])

    assert leaf_specs(data) == {
        ("image",): BoundedTensorSpec(0, 255, (2, 2, 2), dtype=torch.uint8),
        ("rest", "0"): DiscreteTensorSpec(6),
        ("rest", "1"): UnboundedContinuousTensorSpec((1,)),
    }
    assert data.transitions()["next_observation", "rest", "0"].tolist() == [1, 2, 0, 4, 5]
    assert_same(make(observations=nested, actions=[0, 1] * 3), data)


def test_masks_and_probabilities_stay_with_their_steps(tmp_path):
    masks = np.eye(3, dtype=bool)[flat()["actions"]]
    policy = np.tile([0.5, 0.3, 0.2], (6, 1))
    following = np.roll(flat()["observations"], -1, axis=0)
    data = make(action_masks=masks, action_probs=policy, next_observations=following)
    batch = data.transitions()
    write_dataset(data, tmp_path / "flat.h5")

    assert batch["action_mask"].tolist() == masks.tolist()
    assert batch["next_action_mask"][[0, 5]].tolist() == [[False, True, False], [True, True, True]]
    assert batch["action_prob"].tolist() == pytest.approx([0.5, 0.3, 0.2, 0.2, 0.3, 0.5])
    assert_same(load_dataset(tmp_path / "flat.h5"), data)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"actions": np.full((6, 2), 2.0)}, r"actions has shape \(6, 2\) and is not one-hot"),
        ({"actions": [0, 1, 0.5, 0, 0, 0]}, "continuous.*0.5, at row 2"),
        ({"actions": [0, 1, np.nan, 0, 0, 0]}, "actions.*NaN, at row 2"),
        ({"actions": {"a": np.zeros(6), "b": np.zeros(6)}}, "ravel_multi_index"),
        ({"num_actions": 2}, r"outside 0..1; the first is 2, at row 2 \(episode 0, step 2\)"),
        ({"action_base": 1}, "outside 1"),
        ({"rewards": [1, 2, 3, np.inf, 5, 6]}, r"rewards.*inf, at row 3 \(episode 1, step 0\)"),
        ({"rewards": np.ones((6, 3))}, "rewards must hold one number"),
        ({"rewards": 1.0}, "rewards is a single value"),
        ({"observations": np.zeros((7, 2))}, "observations has 7 rows, but actions has 6"),
        ({"observations": np.full((6, 2), 1e300)}, "observations.*1e\\+300"),
        ({"observations": [[1], [1, 2], [], [], [], []]}, "observations is not an array"),
        ({"observations": list("abcdef")}, "text"),
        ({"next_observations": np.zeros((6, 3))}, "next observations.*do not match"),
        ({"next_observations": np.full((6, 2), np.nan)}, "next_observations: NaN.*row 0"),
        ({"action_probs": [0.5, 0, 1, 1, 1, 1]}, "action_probs.*at row 1"),
        ({"action_probs": np.full(6, 50.0)}, "action_probs.*50"),
        ({"action_masks": np.eye(6, 3)}, "forbids the logged action.*row 3"),
        ({"action_masks": np.ones((6, 4)), "num_actions": 3}, "each of the 3 actions"),
        ({"terminals": np.zeros(6), "timeouts": np.ones(6)}, "no usable transitions"),
    ],
)
def test_a_faulty_field_is_named(change, words):
    with pytest.raises(DatasetError, match=words):
        make(**change)


@pytest.mark.parametrize(
    "options",
    [
        {"num_actions": 0},
        {"num_actions": 10**9},
        {"max_episode_steps": 2.5},
        {"autoreset": "never"},
        {"field": {"colour": "x"}},
        {"field": ["reward=x"]},
        {"autoreset": "same_step", "reward_alignment": "arrival"},
    ],
)
def test_an_invalid_option_is_refused(options):
    with pytest.raises(ConfigError):
        make(**options)
