"""Rows that are whole episodes of two decisions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import offrl
from tests import cases
from tests.evaluation.toys import facts

READING = {"stage": ["o11,o12:a1", "r,o21,o22:a2"], "field": {"reward": "y"}}


def log(count=300):
    return cases.two_stages(np.random.default_rng(0), count)


def test_each_row_gives_two_steps_and_neither_sees_the_future():
    rows = log()
    data, later = offrl.load_dataset(rows, **READING), ["r", "o21", "o22"]
    steps = data.transitions()
    first, second = (pd.DataFrame(steps["observation"][k::2].numpy(), columns=data.feature_names) for k in (0, 1))
    changed = rows.assign(r=1 - rows.r, o21=0, o22=rows.o22 + 1, a1=-rows.a1, a2=-rows.a2, y=0.0)

    assert (len(data), data.num_episodes) == (600, 300) and not {"a2", "y", "id"} & {*data.feature_names}
    assert steps["reward"].reshape(-1, 2).numpy() == pytest.approx(np.column_stack([0 * rows.y, rows.y]))
    assert first[later].isna().all().all() and second[later].to_numpy() == pytest.approx(rows[later].to_numpy())
    assert [data.action_names[x] for x in steps["action"][:2]] == [f"a1/{rows.a1[0]}", f"a2/{rows.a2[0]}"]
    other = offrl.load_dataset(changed, **READING).transitions()["observation"][::2]
    np.testing.assert_array_equal(other, steps["observation"][::2])


def test_an_episode_may_end_early_and_its_reward_and_outcomes_count_once():
    rows = log().assign(cost=2.0)
    rows["a2"] = np.where(rows.r == 1, None, np.where(rows.a2 > 0, "switch", "add"))
    data = offrl.load_dataset(rows, **READING | {"field": {"reward": "y - 1"}})

    assert data.store.lengths.tolist() == (2 - rows.r).tolist() and data.returns() == pytest.approx(
        rows.y - 1, abs=1e-5
    )
    assert {*data.action_names} == {"a1/-1", "a1/1", "a2/add", "a2/switch"} and data.amounts("cost").sum() == 600


@pytest.mark.parametrize(
    ("changes", "reading", "said"),
    [
        ({"a1": lambda x: x.a1.mask(x.id == 7)}, {}, "a1 is empty in row 7"),
        ({"y": lambda x: x.y.mask(x.id == 7)}, {}, "row 7"),
        ({}, {"stage": ["o11,o12", "r:a2"]}, "a colon and one action"),
        ({}, {"stage": ["o11,o13:a1", "r:a2"]}, "needs o13"),
        ({}, {"stage": ["o11:a1", "o11,r:a2"]}, "listed twice"),
        ({}, {"stage": ["o11:a1", "r,y:a2"]}, "is the outcome"),
        ({}, {"field": {}}, "--field reward=NAME"),
        ({}, {"one_step": True}, "does not apply"),
    ],
)
def test_stages_that_cannot_be_read_are_refused(changes, reading, said):
    with pytest.raises(offrl.OffrlError, match=said):
        offrl.load_dataset(log().assign(**changes), **READING | reading)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The second action should match the flag r, and the first of 1 raises the outcome by 0.6."""
    folder, rows = tmp_path_factory.mktemp("stages"), log(3_000)
    rows.assign(y=rows.y + rows.a2 * (2 * rows.r - 1)).to_csv(folder / "log.csv", index=False)
    stages = [word for stage in READING["stage"] for word in ("--stage", stage)]
    options = ["--field", "reward=y", "--gamma", 1, "--advantage", "sparse", "--steps", 300, "--lr", 0.02, "--folds", 2]
    facts("train", "--dataset", folder / "log.csv", *stages, *options, "--out", folder / "run")
    return folder


def test_it_learns_both_stages_and_the_estimate_holds(folder):
    found = facts("eval", folder / "run")

    assert found["verdict"] == "better" and found["interval"][0] < 3 + 0.8 + 1 < found["interval"][1]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_a_row_gets_each_stage_that_it_has_reached(folder, library):
    policy, new = offrl.load_policy(folder / "run"), {"o11": [0, 1], "o12": [0.3, -1.0]}
    later = {"a1": [None, -1], "r": [None, 0], "o21": [None, 1], "o22": [None, 0.0]}
    first, both = (policy.decide(library(x)) for x in (new, new | later))

    assert list(first["a1"]) == list(both["a1"]) == [1, 1]
    np.testing.assert_array_equal(np.array([first["a2"], both["a2"]]), [[np.nan, np.nan], [np.nan, -1]])
    assert both["value"][1] == pytest.approx(3 + 1 + 1, abs=0.4)


def test_predict_and_an_export_take_stages(folder, tmp_path):
    log(20).drop(columns=["a2", "y"]).to_csv(tmp_path / "new.csv", index=False)
    facts("predict", folder / "run", "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    out = pd.read_csv(tmp_path / "out.csv")

    assert out.recommended_decision.tolist() == ["a1", "a2"] * 20
    assert out.recommended_action[1::2].tolist() == (2 * log(20).r - 1).tolist()
    assert "stage" in facts("export", folder / "run", "--out", tmp_path / "p.onnx")["inputs"]


@pytest.mark.parametrize("labels", [("no", "yes"), ("A", "S"), ("01", "02"), ("0,5", "1,5")])
def test_an_earlier_action_keeps_its_labels_and_informs_the_next(tmp_path, labels):
    rows = log(400).drop(columns=["o12", "o22"])
    rows = rows.assign(y=1 * (rows.a1 == rows.a2), a1=np.where(rows.a1 > 0, *labels), site="S")
    rows.assign(a2=np.where(rows.a2 > 0, "up", "down")).to_csv(tmp_path / "log.csv", index=False, sep=";")
    reading = READING | {"stage": ["o11:a1", "r:a2"]}
    policy = offrl.train(tmp_path / "log.csv", tmp_path / "run", algo="table", gamma=1, folds=0, **reading)
    found = policy.decide(rows, why=True)

    assert (found.a2 == "up").tolist() == (rows.a1 == labels[0]).tolist() and set(found.a1) <= set(labels)
    assert (
        set(found.why_not) == {""}
        and not any("stage" in x or "limit" in x for x in policy.run.data.warnings)
        and len(policy.decide(rows[:0])) == 0
    )
    assert (policy.decide(rows, capacity={"action == 'up'": 5}).a2 == "up").sum() == 5


@pytest.mark.parametrize("declared", [{"categorical": "member"}, {}])
def test_a_category_of_yes_and_no_has_two_labels(declared):
    rows = pd.DataFrame({"member": ["yes", "no"] * 20, "action": [0, 0, 1, 1] * 10, "reward": np.arange(40.0)})
    data = offrl.load_dataset(rows if declared else rows.astype({"member": "category"}), one_step=True, **declared)

    assert data.transitions()["observation"][:2, 0].tolist() == [1, 0]
