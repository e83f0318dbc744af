"""A table's features are matched to a run's by name."""

import numpy as np
import pytest

import offrl
from offrl.data.schema import feature_order
from tests.cli.test_predict import read
from tests.evaluation.toys import facts, refusal
from tests.logs import TINY

FEATURES = np.random.default_rng(0).normal(size=(30, 2)).round(2)


def table(path, header, features):
    rows = "".join(f"{a},{b},{row % 2},{row % 3},1\n" for row, (a, b) in enumerate(features))
    path.write_text(f"{header},action,reward,done\n{rows}")
    return path


@pytest.fixture
def policy(tmp_path):
    return offrl.train(table(tmp_path / "log.csv", "obs_age,obs_dose", FEATURES), tmp_path / "run", steps=3, **TINY)


@pytest.fixture
def swapped(tmp_path):
    return table(tmp_path / "swapped.csv", "Obs Dose,OBS_AGE", FEATURES[:, ::-1])


def test_swapped_and_renamed_columns_are_scored_as_in_training(tmp_path, policy, swapped):
    facts("convert", swapped, tmp_path / "swapped.h5")
    renamed = table(tmp_path / "renamed.csv", "obs_mg,obs_years", FEATURES[:, ::-1])
    command = ("predict", tmp_path / "run", "--out", tmp_path / "out.h5", "--dataset")
    for source in [swapped], [tmp_path / "swapped.h5"], [renamed, "--field", "observation=obs_years,obs_mg"]:
        facts(*command, *source)
        np.testing.assert_allclose(read(tmp_path / "out.h5")["q_values"], policy.q_values(FEATURES), atol=1e-5)
    assert "obs_age, obs_dose, but these are obs_mg, obs_years" in refusal(*command, renamed)


def test_a_log_with_swapped_columns_is_the_same_log(tmp_path, policy, swapped):
    first, second = (offrl.evaluate(policy, data=source) for source in (tmp_path / "log.csv", swapped))
    assert second["trained_on"] and second["value"] == first["value"]
    (tmp_path / "log.csv").unlink()
    facts("train", "--resume", "--out", tmp_path / "run", "--dataset", swapped, "--steps", 4)
    assert facts("train", "--resume", "--out", tmp_path / "run", "--steps", 5)["steps"] == 5  # It knows the new file.


def test_a_data_frame_is_matched_by_name(policy):
    class Frame(dict):
        columns = property(list)

    frame = Frame(note=["x"] * 30, obs_dose=FEATURES[:, 1], obs_age=FEATURES[:, 0])
    np.testing.assert_array_equal(policy.q_values(frame), policy.q_values(FEATURES))


def test_other_names_count_by_place_only_if_numbered_alike_or_listed_without_a_known_one_moving():
    assert feature_order(["state_0", "state_1"], ["obs_0", "obs_1"]) == [0, 1]
    assert feature_order(["x_t", "x"], ["x", "x_t"]) == [1, 0]
    assert feature_order(["age", "mg"], ["age", "dose"], renamed=True) == [0, 1]
    with pytest.raises(offrl.DatasetError, match="takes the features"):
        feature_order(["mg", "age"], ["age", "dose"], renamed=True)
