"""Files that people write with their own scripts."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from offrl import Dataset, DatasetError, load_dataset
from offrl.data.writing import write_dataset
from tests.data.logs import assert_same, flat, pairs, write

OBSERVATIONS, ACTIONS, REWARDS, TERMINALS, TIMEOUTS = flat().values()
PAIRS = [(0, 1), (1, 2), (2, None), (10, 11), (11, 12)]
RECORD = [(name, value.dtype, value.shape[1:]) for name, value in flat().items()]
BARE = {"terminals": None, "timeouts": None}


def by_episode(pattern, **changes):
    return {
        pattern.format(name=name, episode=episode): value[rows]
        for episode, rows in ((2, slice(3)), (10, slice(3, 6)))
        for name, value in flat(**changes).items()
    }


def renamed(names):
    return dict(zip(names.split(), flat().values(), strict=True))


SAME = {
    "short names": renamed("obs act rew term trunc"),
    "capitals": renamed("States ACTION Reward isTerminal Time_Limit"),
    "buffers": renamed("obs_buf act_buf rew_buf done_buf timeout_buf"),
    "letters": renamed("s a r done truncated"),
    "as in a paper": renamed("current_state a_t r_t done_t truncated"),
    "inside a group": {f"run/data/{name}": value for name, value in flat().items()} | {"config/lr": 0.1},
    "beside lookalikes": flat(states=REWARDS, obs_dim=2, episodes=2, timesteps=6, action_space="x", length=6),
    "beside a list of episodes": flat(episode_returns=[6, 15], episode=[0, 1]),
    "group per episode": by_episode("episode_{episode}/{name}"),
    "nested groups": by_episode("trajectories/{episode}/steps/{name}"),
    "demos of states": by_episode("data/demo_{episode}/{name}", observations=None, states=OBSERVATIONS),
    "numbered arrays": by_episode("{name}_{episode}"),
    "group per field": by_episode("{name}/{episode}"),
    "a flag per episode": by_episode("ep{episode}/{name}", **BARE) | {"ep2/terminated": True, "ep10/terminated": 0},
    "episode column": flat(timeouts=None, episode_id=[7, 7, 7, 3, 3, 3]),
    "episode names": flat(timeouts=None, Episode=[b"x"] * 3 + [b"a"] * 3),
    "episode lengths": flat(timeouts=None, episode_lengths=[3, 3]),
    "episode ends": flat(timeouts=None, episode_ends=[3, 6]),
    "step column": flat(timeouts=None, step=[0, 1, 2, 0, 1, 2]),
    "interleaved": {name: np.array(v)[[0, 3, 1, 4, 2, 5]] for name, v in flat(episode=[0] * 3 + [1] * 3).items()},
    "shuffled": {
        name: np.array(value)[[2, 5, 0, 3, 4, 1]]
        for name, value in flat(episode=[0] * 3 + [1] * 3, t=[0, 1, 2] * 2).items()
    },
    "a clock that is not one": flat(episode=[0] * 3 + [1] * 3, time=[23, 0, 1, 5, 6, 7]),
    "one-hot actions": flat(actions=np.eye(3, dtype=np.float32)[ACTIONS]),
    "named actions": flat(actions=np.array([b"a", b"b", b"c"])[ACTIONS]),
    "column vectors": {name: value.reshape(6, -1) for name, value in flat().items()},
    "row vectors": {name: value.reshape(6, -1).T for name, value in flat().items()},
    "only the flags in rows": flat(terminals=TERMINALS[None], timeouts=TIMEOUTS[None]),
    "reversed axes": flat(observations=OBSERVATIONS.T, actions=np.eye(3)[ACTIONS].T),
    "big-endian": {name: value.astype(">f8") for name, value in flat().items()},
    "half precision": {name: value.astype("f2") for name, value in flat().items()},
    "small integers": flat(actions=ACTIONS.astype("u1"), rewards=REWARDS.astype("i1")),
    "feature columns": flat(observations=None, obs_2=OBSERVATIONS[:, 0], obs_10=OBSERVATIONS[:, 1]),
    "done beside terminated": flat(**BARE, done=TERMINALS | TIMEOUTS, terminated=TERMINALS),
    "done as the union": flat(terminals=None, dones=TERMINALS | TIMEOUTS),
    "done as terminated": flat(terminals=None, dones=TERMINALS),
    "not done": flat(terminals=None, not_done=1.0 - TERMINALS),
    "discount": flat(**BARE, discount=0.99 * ~TERMINALS, is_last=TERMINALS | TIMEOUTS),
    "masks beside dones": flat(**BARE, masks=1.0 - TERMINALS, dones_float=1.0 * (TERMINALS | TIMEOUTS)),
    "a mask about something else": flat(terminals=None, done=TERMINALS, mask=np.ones(6)),
    "gamma in every row": flat(terminals=None, done=TERMINALS, discounts=np.full(6, 0.99)),
    "time limits among the infos": flat(**BARE, done=TERMINALS | TIMEOUTS) | {"infos/TimeLimit.truncated": TIMEOUTS},
    "records": {"log": np.array(list(zip(*flat().values(), strict=True)), RECORD)},
    "unused end of a buffer": {name: np.concatenate([v, np.zeros_like(v)]) for name, v in flat().items()},
    "padded episodes": {
        name: np.concatenate([v.reshape(2, 3, *v.shape[1:])] * 2, axis=1) for name, v in flat().items()
    } | {"lengths": [3, 3]},
    "masked episodes": {
        name: np.concatenate([v.reshape(2, 3, *v.shape[1:])] * 2, axis=1) for name, v in flat().items()
    } | {"mask": [[1, 1, 1, 0, 0, 0]] * 2},
    "a line per episode": {name: value.reshape(2, 3, *value.shape[1:]) for name, value in flat().items()},
}  # fmt: skip


@pytest.mark.parametrize("kind", SAME)
def test_another_way_of_saving_gives_the_same_transitions(kind, read):
    data = read(SAME[kind])

    assert pairs(data) == PAIRS
    assert data.fingerprint() == Dataset.from_arrays(**flat()).fingerprint()
    assert data.returns().tolist() == [6, 15]


@pytest.mark.parametrize("kind", SAME)
def test_it_does_so_when_larger_than_memory(kind, read, little_memory):
    assert read(SAME[kind]).fingerprint() == Dataset.from_arrays(**flat()).fingerprint()


@pytest.mark.parametrize("packing", [hdf5plugin.Blosc(), hdf5plugin.Zstd(), {"compression": "lzf"}])
def test_compressed_arrays_are_read(packing, tmp_path):
    long = {name: np.concatenate([value] * 500) for name, value in flat().items()}

    assert_same(load_dataset(write(tmp_path / "log.h5", long, **packing)), Dataset.from_arrays(**long))


@pytest.mark.parametrize("name", ["next_observations", "nextObs", "next_states", "obs_next", "new_obs", "s_prime"])
def test_next_observations_rescue_the_last_step(name, read):
    assert pairs(read(flat(**{name: OBSERVATIONS[[1, 2, 2, 4, 5, 0]]}))) == [*PAIRS, (12, 0)]


def test_a_next_observation_that_the_next_row_contradicts_ends_the_episode(read):
    data = read(flat(terminals=np.zeros(6), timeouts=None, next_obs=OBSERVATIONS[[1, 2, 0, 4, 5, 3]]))

    assert pairs(data) == [(0, 1), (1, 2), (2, 0), (10, 11), (11, 12), (12, 10)]
    assert data.num_episodes == 2
    assert "the first is row 2" in data.warnings[0]


def test_shuffled_transitions_stay_whole_and_are_pointed_out(read):
    order = [4, 0, 3, 2, 1, 5]
    data = read({name: value[order] for name, value in flat(next_obs=OBSERVATIONS[[1, 2, 2, 4, 5, 0]]).items()})

    assert pairs(data) == [[*PAIRS, (12, 0)][row] for row in order]
    assert "shuffled" in data.warnings[0]


def test_a_next_observation_may_be_nan_at_an_episodes_end(read):
    following = OBSERVATIONS[[1, 2, 2, 4, 5, 0]]
    following[[2, 5]] = np.nan

    assert pairs(read(flat(next_obs=following))) == PAIRS


def test_fields_can_be_chosen_by_name_and_path(read):
    tree = {"sensors/x": OBSERVATIONS[:, 0], "sensors/y": OBSERVATIONS[:, 1], "u": ACTIONS, "money/Profit": REWARDS}
    field = {"observations": "sensors/x,sensors/y", "action": "U", "reward": "money/Profit", "terminals": "over"}

    assert_same(read(tree | {"over": TERMINALS}, field=field), Dataset.from_arrays(**flat()))


def test_one_of_two_splits_can_be_chosen(read):
    tree = {f"{split}/{name}": value for split in ("train", "test") for name, value in flat().items()}
    tree["train/rewards"] = -REWARDS

    with pytest.raises(DatasetError, match=r"several logs: test, train.*--field"):
        read(tree)
    assert read(tree, field={"reward": "train/rewards"}).returns().tolist() == [-6, -15]


def test_chosen_observations_are_not_paired_with_other_next_observations(read):
    data = read(flat(next_obs=OBSERVATIONS, sensors=OBSERVATIONS + 1), field={"observation": "sensors"})

    assert pairs(data) == [(1, 2), (2, 3), (3, None), (11, 12), (12, 13)]


def test_actions_from_one_are_pointed_out_and_renumbered_on_request(read):
    assert "--action-base 1" in read(flat(actions=ACTIONS + 1)).warnings[0]

    data = read(flat(actions=ACTIONS + 1), action_base=1)
    assert (data.store.actions.tolist(), data.num_actions, data.action_base) == ([0, 1, 2, 2, 1], 3, 1)


def test_rewards_on_arrival_move_back_to_their_actions(read):
    data = read(flat(rewards=[0, 1, 2, 0, 3, 4], actions=[0, 1, -1, 1, 0, -1]), reward_alignment="arrival")

    assert pairs(data) == [(0, 1), (1, None), (10, 11), (11, 12)]
    assert data.store.rewards.tolist() == [1, 2, 3, 4]


def test_a_reward_of_zero_after_every_flag_is_pointed_out(read):
    tree = {name: np.concatenate([value] * 5) for name, value in flat(rewards=[0, 1, 1] * 2).items()}
    tree["timeouts"] = tree["terminals"] = np.arange(30) % 5 == 4
    tree["rewards"] = np.arange(30) % 5

    assert "--reward-alignment arrival" in read(tree).warnings[0]
    assert read(tree, reward_alignment="step").warnings == []


def test_an_episode_number_that_is_used_again_starts_a_new_episode(read):
    twice = {name: np.concatenate([value] * 2) for name, value in flat(episode=[0] * 3 + [1] * 3).items()}

    assert pairs(read(twice)) == PAIRS * 2
    assert sorted(read(twice | {"step": [0, 1, 2] * 4, "timeouts": None}).returns()) == [6, 6, 15, 15]


def test_an_episode_is_cut_where_a_step_is_missing(read):
    data = read(flat(episode=[0] * 3 + [1] * 3, step=[0, 2, 3, 0, 1, 2]))

    assert pairs(data) == PAIRS[1:]
    assert "skips ahead" in data.warnings[0]


def test_a_square_array_is_read_by_rows_with_a_warning(read):
    data = read(flat(observations=np.arange(36.0).reshape(6, 6)))

    assert pairs(data)[0] == (0, 6)
    assert "either axis could be time" in data.warnings[0]


def test_matlab_axes_are_reversed_even_when_square(tmp_path):
    path = tmp_path / "log.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in flat(observations=np.arange(36.0).reshape(6, 6)).items():
            file[f"data/{name}"] = value.reshape(6, -1).T.astype(float)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")

    assert pairs(load_dataset(path))[0] == (0, 6)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (flat(obs=OBSERVATIONS), "Both 'obs' and 'observations'.*--field observation="),
        (flat(**BARE), "terminals is missing"),
        (flat(terminals=np.array([0, 2, 1, 0, 0, 0], h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2}))), "row 1"),
        (flat(rewards=h5py.Empty("f")), "rewards has 0 rows"),
        (flat(rewards=REWARDS.astype(complex)), "rewards must hold numbers"),
        (flat(episode=[0] * 6, step=[0, 1, 2, 3, 3, 4]), "step at row 4 repeats"),
        (flat(episode=[0] * 6, step=[4, 1, 3, 2, 3, 0]), "step at row 4 repeats"),
        (SAME["interleaved"] | {"rewards": [0, np.nan, 0, 0, 0, 0]}, r"row 1 \(episode 1, step 0\)"),
        (SAME["group per episode"] | {"episode_10/rewards": None}, "no rewards.*episode_10/"),
        (SAME["group per episode"] | {"episode_10/rewards": [1, 2]}, "episode_10/rewards has 2 rows"),
        (SAME["group per episode"] | {"episode_10/observations": np.ones((3, 5))}, "episode_10/observations"),
        (SAME["group per episode"] | {"episode_10/rewards": [1, np.nan, 3]}, r"episode_\*/rewards.*episode 1, step 1"),
        ({"model_weights/dense/kernel": np.ones((2, 2))}, "Keras"),
        ({"set/x": np.ones(3), "y": np.ones(3)}, "no observations and no actions.*set/x"),
    ],
)
def test_an_ambiguous_or_faulty_file_names_the_cause(tree, words, read):
    with pytest.raises(DatasetError, match=words):
        read(tree)


def test_groups_that_hold_several_episodes_keep_them_apart(read):
    run = flat(terminals=np.arange(6) == 5, timeouts=None, episode=[0, 0, 0, 1, 1, 1])
    data = read({f"run_{index}/{name}": value for index in range(2) for name, value in run.items()})

    assert pairs(data) == [(0, 1), (1, 2), (10, 11), (11, 12), (12, None)] * 2


def test_a_groups_attribute_may_say_how_its_episode_ended(tmp_path):
    path = write(tmp_path / "log.h5", by_episode("ep{episode}/{name}", **BARE))
    with h5py.File(path, "a") as file:
        file["ep2"].attrs["Done"], file["ep10"].attrs["finished"] = True, "on Monday"

    assert pairs(load_dataset(path)) == PAIRS


def test_reversed_axes_are_found_even_in_an_episode_as_long_as_it_is_wide(read):
    tree = {
        f"{index}/{name}": value[rows].T
        for index, rows in enumerate((slice(1, 3), slice(3, 6)))
        for name, value in flat().items()
    }

    assert pairs(read(tree)) == PAIRS[1:]


def test_a_squeezed_episode_has_one_step(read):
    squeezed = {"last/observations": [[7.0, 7.0]], "last/actions": 1, "last/rewards": 2.0, "last/terminals": True}

    assert pairs(read(SAME["group per episode"] | squeezed)) == [*PAIRS, (7, None)]


def test_a_file_with_time_limits_but_no_terminals_is_pointed_out(read):
    tree = flat(terminals=None, dead=TERMINALS)

    assert "--field terminated=NAME" in read(tree).warnings[0]
    assert read(tree, field={"terminated": ""}).warnings == []


def test_a_next_observation_among_the_observations_is_pointed_out(read):
    data = read(flat(observations=None, obs0=OBSERVATIONS, obs1=np.roll(OBSERVATIONS, -1, axis=0)))

    assert "obs1 holds the next row of obs0" in data.warnings[0]


def test_a_mask_among_the_infos_that_the_behaviour_policy_ignored_is_left_out(read):
    masks = np.tile([1, 0, 1], (6, 1))
    data = read(flat() | {"infos/action_mask": masks})

    assert (pairs(data), data.store.action_masks) == (PAIRS, None)
    assert "not used as a mask" in data.warnings[0]
    assert read(flat() | {"infos/action_mask": np.ones((6, 3))}).store.action_masks.all()
    with pytest.raises(DatasetError, match="forbids the logged action"):
        read(flat(action_masks=masks))


@pytest.mark.parametrize("following", [False, True])
def test_timestamps_keep_their_double_precision(following, read, tmp_path):
    times = np.stack([1.7e9 + 2 * np.arange(7), np.arange(7) / 10], axis=1)
    data = read(flat(observations=times[:-1], next_observations=times[1:] if following else None))
    write_dataset(data, tmp_path / "flat.h5")

    assert np.array_equal(data.transitions()["observation"], times[: len(data)])
    assert data.transitions()["next_observation"][-1, 0] == times[len(data), 0]
    assert_same(load_dataset(tmp_path / "flat.h5"), data)


@pytest.mark.parametrize(("offset", "step", "dtype"), [(0, 0.1, "f4"), (0.1, 0, "f4"), (52.5, 1e-6, "f8")])
def test_doubles_are_narrowed_only_if_that_loses_nothing_that_matters(offset, step, dtype, read):
    assert read(flat(observations=offset + step * np.arange(6))).store.observations[()].dtype == dtype


def test_one_of_two_splits_of_episodes_can_be_chosen(read):
    tree = by_episode("train/{episode}/{name}", rewards=-REWARDS) | by_episode("test/{episode}/{name}")

    with pytest.raises(DatasetError, match=r"--field reward=test/\*/rewards"):
        read(tree)
    assert read(tree, field={"reward": "train/*/rewards"}).returns().tolist() == [-6, -15]


def test_a_hidden_time_limit_is_not_mistaken_for_its_multiple():
    # Episodes of 10 steps drift, and start again from 0. Every sixth hardly moves, and so shows no jump.
    slopes = np.arange(120) % 6 > 0
    observations = (slopes[:, None] * np.arange(10.0) + 0.01 * (np.arange(10) % 2)).reshape(-1, 1)
    steps = np.arange(1200)
    data = Dataset.from_arrays(
        observations=observations, actions=steps % 2, rewards=steps % 3, terminals=(steps % 40 == 39) & (steps > 40)
    )
    assert any(warning.endswith("--max-episode-steps 10.") for warning in data.warnings)
