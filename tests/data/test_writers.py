"""What other libraries write differently from h5py."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict

from offrl import DatasetError, load_dataset
from tests.data.logs import assert_same, flat, pairs, write

LOGICAL = h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2}, "u1")
FACTOR = h5py.enum_dtype({"wait": 1, "buy": 2, "sell": 3}, "u1")
FRAME = pd.DataFrame(
    {
        "obs_温度": [1.0, 2, 3, 4],
        "obs_湿度": [8.0, 7, 6, 5],
        "action": [0, 1, 1, 0],
        "reward": 1.0,
        "done": [0, 0, 1, 1],
    }
)


def named_actions(data):
    return [data.action_names[action] for action in data.logged.actions]


@pytest.mark.parametrize("dtype", ["S3", h5py.string_dtype("ascii"), h5py.string_dtype("utf-8", 3)])
def test_strings_are_utf8_whatever_they_declare(read, dtype):
    actions = np.array([name.encode() for name in "左右左右右左"], dtype)
    assert named_actions(read(flat(actions=actions))) == list("左右左右右左")


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_a_frame_keeps_its_column_names_and_its_index(tmp_path, form):
    FRAME.set_axis(pd.Index([7, 9, 7, 9], name="episode")).to_hdf(tmp_path / "log.h5", key="log", format=form)
    data = load_dataset(tmp_path / "log.h5")

    assert data.feature_names == ("obs_温度", "obs_湿度")
    assert pairs(data) == [(1, 3), (3, None), (2, 4), (4, None)]


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("index", [["episode"], ["time"], ["episode", "time"]])
def test_a_missing_time_names_its_row(tmp_path, form, index):
    times = pd.to_datetime(["2025-01-01", "2025-01-02", None, "2025-01-04"])
    FRAME.assign(episode=[7, 9, 7, 9], time=times).set_index(index).to_hdf(tmp_path / "log.h5", key="log", format=form)
    with pytest.raises(DatasetError, match=r"(time|axis1) is missing at row 2"):
        load_dataset(tmp_path / "log.h5")


@pytest.mark.parametrize(
    "changes",
    [
        {"observations": np.array([1, 2, 3, 4, -(2**31), 6], "i4")},
        {"observations": np.array([1, 2, 3, 4, -(2**63), 6], "i8")},
        {"observations": np.array([1, 2, 3, 1, 0, 2], FACTOR)},
        {"observations": None, "obs_0": np.arange(6.0), "obs_1": np.array([0, 1, 0, 1, 2, 1], LOGICAL)},
        {"rewards": np.array([1, 2, 3, 4, -(2**31), 6], "i4")},
        {"actions": np.array([0, 1, 0, 1, 2, 1], LOGICAL)},
        {"actions": np.array([1, 2, 3, 1, 0, 2], FACTOR)},
    ],
)
def test_rs_na_is_missing_and_names_its_row(read, changes):
    with pytest.raises(DatasetError, match=r"(NaN|nan|empty).* at row 4"):
        read(flat(**changes))


def test_a_factor_names_actions_even_in_a_data_frame(read):
    codes, names = np.array([1, 2, 3, 3, 2, 1], FACTOR), ["wait", "buy", "sell", "sell", "buy", "wait"]
    frame = np.zeros(6, [("state", FACTOR), ("action", FACTOR), ("reward", "i4"), ("done", LOGICAL)])
    frame["state"], frame["action"], frame["done"] = codes, codes, 1
    data = read({"log": frame})

    assert named_actions(read(flat(actions=codes))) == named_actions(data) == names
    (state,) = data.schema.leaves[0].features
    assert state.decode(data.transitions()["observation"].numpy().ravel()).text().tolist() == names


def test_an_enum_from_zero_keeps_its_numbers(read):
    data = read(flat(actions=flat()["actions"].astype(h5py.enum_dtype({"up": 0, "down": 1, "stay": 2}, "u1"))))
    assert (data.action_names, data.logged.actions.tolist()) == (None, [0, 1, 2, 2, 1, 0])


def test_tianshous_info_holds_the_mask_of_the_next_observation(read):
    log, after = flat(), np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], bool)
    meta = dict(zip(["obs", "act", "rew", "terminated", "truncated"], log.values(), strict=True))
    meta |= {"obs_next": np.roll(log["observations"], -1, axis=0), "info/action_mask": after}
    tree = {f"_meta/{name}": np.roll(value, 2, axis=0) for name, value in meta.items()}
    batch = read(tree, {"maxsize": 6, "_size": 6, "_insertion_idx": 2}).transitions()

    assert batch["action_mask"].tolist() == [[True] * 3, *after[:2].tolist(), [True] * 3, *after[3:5].tolist()]
    assert batch["next_action_mask"][-1].tolist() == after[-1].tolist()


def test_links_are_followed_in_a_folder_of_symlinks_but_not_out_of_it(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    main, part = tmp_path / "snapshot" / "log.h5", tmp_path / "snapshot" / "part.h5"
    main.symlink_to(write(tmp_path / "blobs" / "a1", flat(rewards=h5py.ExternalLink("part.h5", "rewards"))))
    part.symlink_to(write(tmp_path / "blobs" / "b2", flat()))
    assert load_dataset(main).logged.rewards.tolist() == [1, 2, 3, 4, 5, 6]

    part.unlink()
    part.symlink_to(write(tmp_path / "private.h5", flat()))
    with pytest.raises(DatasetError, match="outside the dataset's folder"):
        load_dataset(main)
    write(tmp_path / "blobs" / "a1", flat(rewards=h5py.ExternalLink("../blobs/b2", "rewards")))
    with pytest.raises(DatasetError, match="outside the dataset's folder"):
        load_dataset(main)


@pytest.mark.parametrize("mapped", [False, True])
def test_observations_may_be_of_an_array_type(read, tmp_path, request, mapped):
    if mapped:
        request.getfixturevalue("little_memory")
    with h5py.File(write(tmp_path / "typed.h5", flat(observations=None)), "a") as file:
        file.create_dataset("observations", (6,), np.dtype(("f4", (2,))))[...] = flat()["observations"]
    assert_same(load_dataset(tmp_path / "typed.h5"), read(flat()))


@pytest.mark.parametrize(
    ("stored", "buffer", "expected"),
    [
        ([1, 2, 3, 4], None, [1, 2, 3, 4]),
        ([1, 2, 3, 0], (3, 3, 3), [1, 2, 3]),
        ([5, 2, 3, 4], (4, 1, 5), [2, 3, 4, 5]),
        ([[1, 11], [2, 12], [3, 13], [0, 0]], (6, 3, 3), [1, 2, 3, 11, 12, 13]),
    ],
    ids=["tensordict", "part full", "wrapped", "two environments"],
)
def test_a_dumps_folder_gives_its_written_steps_in_order(tmp_path, stored, buffer, expected):
    now = torch.tensor(stored).float()[..., None]
    following = {"observation": now + 1, "reward": now, "done": now < 0, "terminated": now < 0}
    steps = TensorDict({"observation": now, "action": now[..., 0].long() % 2, "next": following}, now.shape[:-1])
    steps.dumps(tmp_path / "storage" if buffer else tmp_path)
    if buffer:
        (tmp_path / "writer").mkdir()
        (tmp_path / "storage/storage_metadata.json").write_text(json.dumps({"len": buffer[0]}))
        (tmp_path / "writer/metadata.json").write_text(json.dumps({"cursor": buffer[1], "write_count": buffer[2]}))

    assert pairs(load_dataset(tmp_path)) == [(value, value + 1) for value in expected]


def test_a_crashed_writer_is_named_with_the_remedy(tmp_path):
    script = "import h5py, os; f = h5py.File('log.h5', 'w', libver='latest'); f.swmr_mode = True; os._exit(0)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(DatasetError, match=r"writer crashed.*h5clear --status"):
        load_dataset(tmp_path / "log.h5")
