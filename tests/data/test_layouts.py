"""Random episodes, written in each layout, must come back as they were."""

import json

import h5py
import numpy as np
import pytest

from offrl import DatasetError, load_dataset
from offrl.data.writing import write_dataset
from tests.data.logs import assert_same, flat, leaf_specs, pairs, write


def random_episodes(seed):
    """Each has one more observation than steps. Some have a single step, and the first terminates."""
    rng = np.random.default_rng(seed)
    shape, dtype = [((3,), "f4"), ((), "i8"), ((2, 5, 4), "u1"), ((1,), "f8")][seed % 4]
    episodes = []
    for index, length in enumerate([9, *rng.integers(1, 9, 11)]):
        last, ends = np.arange(length) == length - 1, index == 0 or rng.random() < 0.5
        episodes.append(
            {
                "observations": rng.integers(0, 200, (length + 1, *shape)).astype(dtype),
                "actions": rng.integers(0, 4, length),
                "rewards": rng.normal(size=length).astype("f4"),
                "terminals": last & ends,
                "timeouts": last & (not ends or rng.random() < 0.3),
            }
        )
    return episodes


def joined(episodes, *, following=False):
    columns = {name: np.concatenate([e[name][: len(e["actions"])] for e in episodes]) for name in episodes[0]}
    if following:
        columns["next_observations"] = np.concatenate([e["observations"][1:] for e in episodes])
    return columns


def with_final_rows(episodes, *, arrival):
    """The final observation in a row of its own, whose action is junk."""
    columns = {"observations": np.concatenate([e["observations"] for e in episodes])}
    columns["actions"] = np.concatenate([np.append(e["actions"], -1) for e in episodes])
    for name in ("rewards", "terminals", "timeouts"):
        columns[name] = np.concatenate([np.insert(e[name], 0 if arrival else len(e[name]), 0) for e in episodes])
    return columns


def minari(episodes):
    names = {"terminals": "terminations", "timeouts": "truncations"}
    return {f"episode_{i}/{names.get(name, name)}": v for i, e in enumerate(episodes) for name, v in e.items()}


def d3rlpy2(episodes):
    tree = {"columns": [b"observations"], "num_episodes": len(episodes), "version": b"2.1"}
    for i, e in enumerate(episodes):
        tree |= {f"observations_{i}": e["observations"][:-1], f"terminated_{i}": e["terminals"][-1]}
        tree |= {f"actions_{i}": e["actions"][:, None], f"rewards_{i}": e["rewards"][:, None]}
    return tree


def d3rlpy(columns):
    ends = columns["terminals"] | columns.pop("timeouts")
    return columns | {"episode_terminals": ends.astype("f4"), "discrete_action": True}


def ted(episodes):
    c = joined(episodes, following=True)
    flags = {"terminated": c["terminals"], "truncated": c["timeouts"], "done": c["terminals"] | c["timeouts"]}
    return (
        {"pixels": c["observations"], "action": np.eye(4, dtype=int)[c["actions"]], "step_count": c["actions"]}
        | {"next/pixels": c["next_observations"], "next/reward": c["rewards"][:, None], "next/step_count": c["actions"]}
        | {f"next/{name}": flag[:, None] for name, flag in flags.items()}
        | {name: np.zeros_like(flag)[:, None] for name, flag in flags.items()}
    )


def checkpoint(episodes):
    """A buffer that is not full, and so ends in filler."""
    names = {"observations": "observation", "rewards": "reward", "terminals": "terminated", "timeouts": "truncated"}
    filled = [*episodes, episodes[0]]
    tree = {f"traj_{i:02}/{names.get(name, 'action')}": v for i, e in enumerate(filled) for name, v in e.items()}
    return tree | {"_len": len(joined(episodes)["actions"]), "is_full": False, "shift": 0}


def tianshou(episodes):
    """Two rings, the first of which has wrapped and the second of which has room left."""
    names = dict(
        zip(joined(episodes, following=True), ["obs", "act", "rew", "terminated", "truncated", "obs_next"], strict=True)
    )
    first, second = joined(episodes[:5], following=True), joined(episodes[5:], following=True)
    sizes = [len(first["actions"]), len(second["actions"])]
    tree = {
        f"_meta/{short}": np.concatenate([np.roll(first[name], 4, axis=0), second[name], first[name][:3]])
        for name, short in names.items()
    }
    return tree | {"_offset": [0, sizes[0]], "_lengths": sizes, "last_index": [3, sum(sizes) - 1]}


def one_env(columns):
    """A rollout whose last column holds no step."""
    return {name: np.concatenate([value, np.zeros_like(value[:1])])[None] for name, value in columns.items()}


def interleaved(episodes):
    columns = joined(episodes, following=True)
    columns["episode"] = np.concatenate([np.full(len(e["actions"]), 99 - i) for i, e in enumerate(episodes)])
    order = np.argsort(np.concatenate([np.arange(len(e["actions"])) for e in episodes]), kind="stable")
    return {name: value[order] for name, value in columns.items()}


# The writer, its reading options, and whether it stores the observation after a time limit.
LAYOUTS = {
    "flat": (joined, {}, False),
    "flat with next": (lambda e: joined(e, following=True), {}, True),
    "flat, next step": (lambda e: with_final_rows(e, arrival=False), {"autoreset": "next_step"}, True),
    "flat, arrival": (lambda e: with_final_rows(e, arrival=True), {"reward_alignment": "arrival"}, True),
    "interleaved": (interleaved, {}, True),
    "minari": (minari, {}, True),
    "d3rlpy0": (lambda e: d3rlpy(with_final_rows(e, arrival=True)), {}, True),
    "d3rlpy0, unshifted": (lambda e: d3rlpy(joined(e)), {"reward_alignment": "step"}, False),
    "d3rlpy1": (lambda e: d3rlpy(joined(e)) | {"version": b"1.0"}, {}, False),
    "d3rlpy2": (d3rlpy2, {}, False),
    "ted": (ted, {}, True),
    "checkpoint": (checkpoint, {}, True),
    "tianshou": (tianshou, {}, True),
    "rollout, same step": (lambda e: one_env(joined(e)), {"autoreset": "same_step"}, False),
    "rollout, arrival": (
        lambda e: {name: value[None] for name, value in with_final_rows(e, arrival=True).items()},
        {"reward_alignment": "arrival"},
        True,
    ),
}


def check_round_trip(layout, seed, tmp_path):
    writer, options, keeps_finals = LAYOUTS[layout]
    # One environment's integer states would be a row vector, which is the flat layout.
    episodes = random_episodes(7 if layout.startswith("rollout") and seed == 1 else seed)
    tree = writer(episodes)
    attributes = {"maxsize": len(tree["_meta/act"])} if layout == "tianshou" else {}
    data = load_dataset(write(tmp_path / "log.h5", tree, attributes), **options)
    batch = data.transitions()
    expected = [
        (index, step, episode)
        for index, episode in enumerate(episodes)
        for step in range(len(episode["actions"]) - (not keeps_finals and not episode["terminals"][-1]))
    ]

    assert (data.num_episodes, len(data)) == (len(episodes), len(expected))
    assert list(zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True)) == [e[:2] for e in expected]
    for key, name in {"action": "actions", "reward": "rewards", "terminated": "terminals"}.items():
        assert np.array_equal(batch[key], [episode[name][step] for _, step, episode in expected])
    now, after = (np.array([e["observations"][step + k] for _, step, e in expected]) for k in (0, 1))
    going = ~batch["terminated"].numpy()
    assert np.array_equal(batch["observation"], now)
    assert np.array_equal(batch["next_observation"].numpy()[going], after[going])
    write_dataset(data, tmp_path / "flat.h5")
    assert_same(load_dataset(tmp_path / "flat.h5"), data)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_episodes_come_back_and_survive_conversion(layout, seed, tmp_path):
    check_round_trip(layout, seed, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_do_so_when_larger_than_memory(layout, tmp_path, little_memory):
    check_round_trip(layout, 4, tmp_path)


def rollout(**changes):
    """Two environments of three steps. The first times out at step 1, and the second at step 2."""
    tree = {
        "obs": np.array([[0, 1, 2, 3], [10, 11, 12, 13]], float)[..., None],
        "actions": np.array([[0, 1, 0], [1, 0, 1]]),
        "rewards": np.array([[1, 1, 0], [1, 1, 1]]),
        "terminated": np.zeros((2, 3)),
        "truncated": np.array([[0, 1, 0], [0, 0, 1]]),
    }
    return tree | changes


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(
    ("autoreset", "expected"),
    [
        ("same_step", [(0, 1), (2, 3), (10, 11), (11, 12)]),
        ("next_step", [(0, 1), (1, 2), (10, 11), (11, 12), (12, 13)]),
    ],
)
def test_a_rollout_with_longer_observations_follows_its_convention(autoreset, expected, time_major, read, tmp_path):
    data = read({name: v.swapaxes(0, 1) if time_major else v for name, v in rollout().items()}, autoreset=autoreset)
    write_dataset(data, tmp_path / "flat.h5")

    assert pairs(data) == expected
    assert_same(load_dataset(tmp_path / "flat.h5"), data)


def test_a_rollout_with_no_reset_needs_no_option(read):
    assert len(read(rollout(truncated=np.zeros((2, 3))))) == 6


def test_the_wrong_convention_is_pointed_out(read):
    assert "Is it same_step?" in read(rollout(rewards=np.ones((2, 3))), autoreset="next_step").warnings[0]
    with pytest.raises(DatasetError, match="Is it same_step"):
        read(rollout(truncated=np.array([[1, 1, 0], [0, 0, 0]])), autoreset="next_step")


def test_an_unmarked_limit_counts_the_row_of_the_final_observation(read):
    data = read(flat(terminals=np.zeros(6), timeouts=None), autoreset="next_step", max_episode_steps=2)

    assert pairs(data) == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_d3rlpy_2_0_2_stacks_its_episodes(read):
    stacked = {name: flat()[name].reshape(2, 3, -1) for name in ("observations", "actions", "rewards")}
    data = read(stacked | {"terminated": [True, False], "columns": [b"x"], "total_size": 2, "version": b"2.0"})

    assert pairs(data) == [(0, 1), (1, 2), (2, None), (10, 11), (11, 12)]


def test_an_old_d3rlpy_file_with_unshifted_rewards_is_pointed_out(read):
    assert "--reward-alignment step" in read(d3rlpy(flat())).warnings[0]


def test_minari_0_2_names_its_environment(read):
    tree = flat(terminations=flat()["terminals"], truncations=flat()["timeouts"], timeouts=None)
    data = read(tree | {"discrete_action": True, "environment_name": b"CartPole-v1"})

    assert (data.layout, data.env_id, len(data)) == ("minari", "CartPole-v1", 5)


def minari_folder(folder, action_space, tree):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "metadata.json").write_text(json.dumps({"action_space": json.dumps(action_space)}))
    return write(folder / "data" / "main_data.hdf5", tree)


def test_minari_is_found_by_folder_file_or_id_and_keeps_its_first_action(tmp_path, monkeypatch):
    episodes = random_episodes(0)
    tree = minari([episode | {"actions": episode["actions"] - 2} for episode in episodes])
    file = minari_folder(tmp_path / "team" / "walk-v1", {"type": "Discrete", "n": 6, "start": -2}, tree)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_dataset(load_dataset(file), tmp_path / "flat.h5")

    for path in (file, file.parent, file.parent.parent, "team/walk-v1", tmp_path / "flat.h5"):
        data = load_dataset(path)
        assert (data.num_actions, data.action_base) == (6, -2)
        assert np.array_equal(data.store.actions, joined(episodes)["actions"])
    with pytest.raises(DatasetError, match="minari download run-v0"):
        load_dataset("run-v0")


def test_minari_episodes_may_be_links_to_a_neighbour_that_has_moved_with_them(tmp_path):
    links = {f"episode_{i}": h5py.ExternalLink("/gone/data/more.hdf5", f"episode_{i}") for i in range(12)}
    file = minari_folder(tmp_path, {"type": "Discrete", "n": 4}, links)
    write(file.with_name("more.hdf5"), minari(random_episodes(0)))

    assert len(load_dataset(file)) == len(joined(random_episodes(0))["actions"])


def test_minari_actions_with_several_parts_are_refused(tmp_path):
    with pytest.raises(DatasetError, match=r"MultiDiscrete.*combine"):
        load_dataset(minari_folder(tmp_path, {"type": "MultiDiscrete", "nvec": [2, 2]}, minari(random_episodes(0))))


def test_a_run_of_robomimic_successes_is_one_episode(read):
    demo = {"obs/x": np.arange(4.0), "actions": [0, 1, 0, 1], "rewards": [0, 1, 1, 1], "dones": [0, 1, 1, 1]}
    data = read({f"data/demo_0/{name}": value for name, value in demo.items()})

    assert data.store.terminated.tolist() == [False, False, False, True]
    assert "2 steps before" in data.warnings[0]


def test_a_pickled_tianshou_leaf_is_left_out(tmp_path):
    names = ["obs/x", "act", "rew", "terminated", "truncated"]
    tree = {f"_meta/{name}": value for name, value in zip(names, flat().values(), strict=True)}
    path = write(tmp_path / "log.h5", tree | {"_meta/obs/note": np.ones(6, "i1")}, {"maxsize": 6, "_size": 6})
    with h5py.File(path, "a") as file:
        file["_meta/obs/note"].attrs["__data_type__"] = "pickled_ndarray"
    data = load_dataset(path)

    assert list(leaf_specs(data)) == [("x",)]
    assert "pickle" in data.warnings[0]


def test_padded_torchrl_trajectories_lose_their_padding(read):
    steps = np.arange(6.0).reshape(2, 3, 1)
    done = np.array([[0, 1, 0], [0, 0, 1]], bool)[..., None]
    tree = {"x": steps, "y": -steps, "action": np.array([[0, 1, 0]] * 2), "collector/mask": steps[..., 0] != 2}
    data = read(tree | {"next/x": steps + 1, "next/y": -steps - 1, "next/reward": steps, "next/done": done})

    assert data.transitions()["observation", "y"].ravel().tolist() == [0, -1, -3, -4, -5]
    assert data.returns().tolist() == [1, 12]


def test_every_torchrl_observation_is_kept_whatever_its_name(read):
    steps = np.arange(3.0)[:, None]
    observed = {"position": steps, "time": -steps, "traj_count": steps}
    tree = observed | {f"next/{name}": value + 1 for name, value in observed.items()}
    data = read(tree | {"action": [0, 1, 0], "next/reward": steps, "next/done": steps == 2})

    assert list(leaf_specs(data)) == [("position",), ("time",)]


def test_a_flag_on_arrival_in_the_first_column_is_no_step(read):
    tree = rollout(actions=np.zeros((2, 4)), rewards=np.zeros((2, 4)), truncated=None, terminated=np.eye(2, 4))

    assert pairs(read(tree, reward_alignment="arrival")) == [(1, 2), (2, 3), (10, None), (12, 13)]


@pytest.mark.parametrize("time_major", [False, True])
def test_next_observations_show_which_axis_is_time(time_major, read):
    tree = rollout(obs=rollout()["obs"][:, :-1], next_obs=rollout()["obs"][:, 1:])
    data = read({name: value.swapaxes(0, 1) if time_major else value for name, value in tree.items()})

    assert pairs(data) == [(0, 1), (1, 2), (2, 3), (10, 11), (11, 12), (12, 13)]
    assert data.num_episodes == 3


def test_a_frames_features_keep_its_order_across_blocks(tmp_path):
    names = ["obs_z", "obs_a", "obs_m", "action", "reward", "done"]
    tree = {"axis0": np.array(names, "S"), "axis1": [0]}
    tree |= {"block0_items": np.array(names[::2], "S"), "block0_values": [[1.5, 3.5, 1]]}
    tree |= {"block1_items": np.array(names[1::2], "S"), "block1_values": [[2, 0, 1]]}
    path = write(tmp_path / "log.h5", tree, {"pandas_type": "frame", "nblocks": 2})

    assert load_dataset(path).transitions()["observation"].tolist() == [[1.5, 2, 3.5]]
