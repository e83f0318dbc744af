import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl import Dataset, load_dataset
from offrl.data.names import find_roles
from tests.data.logs import flat, write
from tests.logs import TINY

FRAME = pd.DataFrame({"age": [1.0, 2, 3, 4], "dose": [40, 30, 20, 10]})
STEPS = {"actions": [0, 1, 0, 1], "rewards": [1, 0, 0, 1], "terminals": [1, 1, 1, 1]}


def test_a_flat_file_passes_through_at_most_twelve_source_files(tmp_path):
    path, package, visited = write(tmp_path / "log.h5", flat()), Path(offrl.__file__).parent, set()
    find_roles.cache_clear()
    sys.setprofile(lambda frame, *_: visited.add(Path(frame.f_code.co_filename)))
    try:
        load_dataset(path)
    finally:
        sys.setprofile(None)

    own = sorted(file.name for file in visited if package in file.parents)
    assert 5 < len(own) <= 12, own


def test_episodes_of_records_are_matched_by_name(read):
    first = np.array([(1, 2, 0, 1, 1)], [(name, "f4") for name in ("obs_a", "obs_b", "action", "reward", "done")])
    second = np.array([(4, 3, 1, 1, 1)], [(name, "f4") for name in ("obs_b", "obs_a", "action", "reward", "done")])
    data = read({"episode_0": first, "episode_1": second})

    assert (data.feature_names, data.transitions()["observation"].tolist()) == (("obs_a", "obs_b"), [[1, 2], [3, 4]])


def test_next_observations_in_a_frame_are_matched_by_name():
    following = FRAME.shift(-1, fill_value=7)[["dose", "age"]]
    data = Dataset.from_arrays(observations=FRAME, next_observations=following, **STEPS)

    assert data.transitions()["next_observation"].tolist() == [[2, 30], [3, 20], [4, 10], [7, 7]]


@pytest.mark.parametrize("given", [FRAME, FRAME.to_records(index=False)], ids=["frame", "records"])
def test_every_container_with_names_is_matched_by_them(given, tmp_path):
    policy = offrl.train(Dataset.from_arrays(observations=given, **STEPS), tmp_path, steps=100, lr=0.02, **TINY)
    swapped, expected = FRAME[["dose", "age"]], policy.q_values(FRAME.to_numpy())
    actions = policy.predict(FRAME.to_numpy()).tolist()

    for rows in swapped, swapped.to_records(index=False), swapped.to_dict("list"):
        np.testing.assert_array_equal(policy.q_values(rows), expected)
    assert [policy.actor().act(row) for _, row in swapped.iterrows()] == actions
    assert [policy.actor().act(row) for row in swapped.to_records(index=False)] == actions
    assert policy.predict(swapped.to_numpy()).tolist() != actions
    with pytest.raises(offrl.DatasetError, match="age, dose, but these are dose, weight"):
        policy.actor().act(pd.Series({"dose": 1, "weight": 2}))
