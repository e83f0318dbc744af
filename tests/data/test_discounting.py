"""A discount for each step, from the time that passes or from a column: by hand, in training and in the estimates."""

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.data.discounting import discounted
from offrl.data.store import decays, highest_return
from offrl.errors import Question
from offrl.ope.rows import LogRows
from offrl.replay.transitions import Transitions
from tests.evaluation.toys import facts, refusal

DATES = ["2024-01-01", "2024-01-02", "2024-01-04", "2024-03-01", "2024-03-04"]
SMALL = pd.DataFrame({"episode": [0, 0, 0, 1, 1], "date": DATES, "x": [0.0, 1, 2, 3, 4], "action": [0, 1, 0, 1, 0]})
SMALL = SMALL.assign(reward=[1.0, 2, 8, 0, 8], terminated=[0, 0, 1, 0, 1])


@pytest.mark.parametrize(
    ("changes", "gamma", "per"),
    [
        ({}, 0.5, "day"),
        ({}, 0.5**7, "week"),
        ({}, 0.5 ** (1 / 24), "hour"),
        ({"date": pd.to_datetime(DATES)}, 0.5, "day"),
        ({"date": ["01/01/2024", "02/01/2024", "04/01/2024", "13/03/2024", "16/03/2024"]}, 0.5, "day"),
        ({"date": [20240101, 20240102, 20240104, 20240301, 20240304]}, 0.5, "day"),
        ({"date": [10, 10.5, 11.5, 3, 4.5]}, 0.25, "unit"),
    ],
)
def test_returns_by_the_time_that_passes_by_hand(changes, gamma, per):
    data = discounted(offrl.load_dataset(SMALL.assign(**changes)[::-1], field={"observation": "x"}), per)
    log = LogRows.of(data, gamma=gamma)

    assert sorted(data.returns(gamma)) == pytest.approx([8 / 8, 1 + 2 / 2 + 8 / 8])
    assert sorted(log.returns(log.store.rewards)) == pytest.approx([1, 3])


def test_a_column_of_discounts_and_several_steps_by_hand(tmp_path):
    SMALL.assign(g=[0.5, 0.25, None, 0.125, None]).to_csv(tmp_path / "log.csv", index=False)
    facts("convert", tmp_path / "log.csv", tmp_path / "log.h5", "--field", "observation=x", "--field", "gamma=g")
    data = offrl.load_dataset(tmp_path / "log.h5")
    batch = Transitions(data.store, gamma=0.99, n_step=2)(torch.tensor([0]))

    assert data.returns(0.99).tolist() == [3, 1]
    assert (batch.reward.item(), batch.discount.item()) == (1 + 0.5 * 2, 0.5 * 0.25)


def test_decays_and_the_highest_return_by_hand():
    assert decays(np.array([0.5, 0, 0.3, 1, 0.2, 0.5, 0.1]), np.array([0, 1, 2, 0, 1, 2, 3])).tolist() == [
        *(1, 0.5, 0),
        *(1, 1, 0.2, 0.1),
    ]
    going, discounts = np.zeros(2, bool), np.array([0.5, 0.75])
    assert [highest_return(sign * np.ones(2), going, discounts) for sign in (1, -1)] == [4, -2]


def waits(count=1_500, seed=0):
    """Waiting 30 days pays 1 and a reminder the next day pays nothing. The debt, 10, is then paid."""
    random = np.random.default_rng(seed)
    wait, start = (
        random.random(count) < 0.5,
        pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(300, size=count), "D"),
    )
    first = pd.DataFrame(
        {"episode": range(count), "date": start, "late": 0.0, "action": np.where(wait, "wait", "remind")}
    )
    second = first.assign(date=start + pd.to_timedelta(np.where(wait, 30, 1), "D"), late=1.5, reward=10.0, terminated=1)
    second["action"] = random.choice(["wait", "remind"], count)
    log = pd.concat([first.assign(reward=1.0 * wait, terminated=0), second], ignore_index=True)
    return log.assign(reward=log.reward + random.normal(0, 0.3, len(log)))


@pytest.mark.parametrize(
    "options",
    [{"algo": "table"}, {"steps": 500, "hidden": 16, "lr": 0.02}, {"advantage": "sparse", "steps": 500, "lr": 0.02}],
)
def test_by_the_day_it_does_not_stall_and_the_estimate_agrees(tmp_path, options):
    log, case = waits(), pd.DataFrame({"late": [0.0]})
    policy = offrl.train(
        log, tmp_path, field={"observation": "late"}, gamma=0.98, per="day", polyak=0.2, folds=2, **options
    )
    found = offrl.evaluate(policy, data=log)

    assert policy.decide(case).action[0] == "remind" and policy.decide(case).value[0] == pytest.approx(9.8, abs=0.15)
    assert found["per"] == "day" and found["value"] == pytest.approx(9.8, abs=0.1)
    assert found["baseline"] == pytest.approx((9.8 + 1 + 10 * 0.98**30) / 2, abs=0.1)
    assert found["tails"]["0.1"]["baseline"] == pytest.approx(1 + 10 * 0.98**30 - 0.5, abs=0.15)
    assert offrl.evaluate(policy, data=log, per="step")["baseline"] == pytest.approx(10.3, abs=0.1)


def test_it_asks_what_gamma_is_for_only_where_the_gaps_depend_on_the_action(tmp_path):
    log, options = waits(300), {"field": {"observation": "late"}, "algo": "table", "folds": 0}
    with pytest.raises(Question, match=r"1 days after remind and 30 after wait.*--per day.*--per step"):
        offrl.train(log, tmp_path / "asked", **options)
    with pytest.raises(Question, match="--per day"):
        offrl.evaluate(None, data=log.assign(rule="wait"), policy_column="rule", field=options["field"])
    monthly = log.assign(date=pd.to_datetime(np.where(log.late, "2024-03-01", "2024-02-01")))
    for number, (data, more) in enumerate([(log, {"per": "step"}), (log, {"gamma": 1}), (monthly, {})]):
        assert offrl.train(data, tmp_path / str(number), **options, **more).decide(log[:1]).action[0] == "wait"
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({}, ["--per", "unit"], "holds dates"),
        ({"date": [1, 2, 3, 1, 2]}, ["--per", "day"], "Give --per unit"),
        ({}, ["--per", "day", "--field", "time="], "--field time=NAME"),
        ({"g": 0.9}, ["--per", "day", "--field", "gamma=g"], "Give --per step, or none"),
        ({"g": 0.9}, ["--gamma", "0.9", "--field", "gamma=g"], "Leave --gamma out"),
        ({"g": [0.9, 1.5, 1, 1, 1]}, ["--field", "gamma=g"], "is 1.5 at row 1"),
        ({"g": [0.9, None, 1, 1, 1]}, ["--field", "gamma=g"], "is nan at row 1"),
        (
            {"step": [0, 1, 2, 0, 1], "date": [DATES[1], *DATES[:1], *DATES[2:]]},
            ["--per", "day"],
            "goes back after row 0",
        ),
    ],
)
def test_a_discount_that_cannot_be_worked_out_is_refused(tmp_path, changes, flags, said):
    SMALL.assign(**changes).to_csv(tmp_path / "log.csv", index=False)
    flags = [*flags, "--field", "observation=x", "--steps", 1, "--out", tmp_path / "run"]
    assert said in refusal("train", "--dataset", tmp_path / "log.csv", *flags)
