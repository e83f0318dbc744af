"""Learning allows for what the actions depended on and the policy does not see, and for clusters and weights."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.ope.adjustment import adjustment, overlap
from offrl.replay.sampler import resampled
from tests import cases
from tests.logs import TINY

QUICK = {"one_step": True, "steps": 500, "algo": "dqn", "hidden": (8,), "lr": 0.01, "folds": 0, "threads": 1}


def offered(log, tmp_path, field, **options):
    policy = offrl.train(log, tmp_path / "run", field={"observation": "age"} | field, **QUICK | options)
    return (policy.decide(log).action == "new").mean()


def test_overlap_is_worked_by_hand():
    usual, full = np.full((3, 2), 0.5, np.float32), np.float32([[0.5, 0.5], [0.8, 0.2], [1, 0]])

    assert overlap(usual, full) == pytest.approx([1, 2 / (0.625 + 2.5), 0], abs=1e-6)


def test_rows_are_repeated_as_their_weights_say():
    assert resampled(np.array([0, 2, 3]), np.array([1.0, 9, 2, 5]), 8).tolist() == [0, 2, 2, 3, 3, 3, 3, 3]


@pytest.mark.parametrize(
    "field",
    [{}, {"action_prob": "chance"}, {"action_prob": "chance", "time": ""}, {"confounder": "week", "time": ""}],
    ids=["time", "both", "chances", "confounder"],
)
def test_a_harmful_offer_that_spread_in_a_rising_season_goes_to_nobody(field, tmp_path):
    log = cases.rollout(np.random.default_rng(0)).assign(week=lambda x: x.date.dt.strftime("w%U"))

    assert offered(log, tmp_path, field) == 0


def test_an_offer_that_is_made_at_busy_times_goes_to_few(tmp_path):
    log = cases.routine(np.random.default_rng(0), "weekends", 30_000)

    assert offered(log, tmp_path, {}) < 0.1


def test_without_adjusting_it_goes_to_nearly_all(tmp_path):
    assert offered(cases.rollout(np.random.default_rng(0)), tmp_path, {}, adjust=False) > 0.9


def test_a_lookup_table_adjusts_too(tmp_path):
    log = cases.rollout(np.random.default_rng(0)).assign(age=lambda x: x.age // 30)

    assert offered(log, tmp_path, {}, algo="table", steps=None, hidden=None, lr=None) == 0


@pytest.mark.long
def test_the_tuned_default_gives_it_to_nobody(tmp_path):
    log = cases.rollout(np.random.default_rng(0)).drop(columns="rule")
    policy = offrl.train(log, tmp_path / "run", one_step=True, field={"action_prob": "chance"}, folds=0)

    assert (policy.decide(log).action == "new").mean() == 0


def test_an_offer_that_came_only_with_the_high_season_is_judged_within_it(tmp_path):
    log, rng = cases.rollout(np.random.default_rng(0)), np.random.default_rng(1)
    late = log.date >= "2025-11-12"
    new = late & (rng.random(len(log)) < 0.5)
    log = log.assign(action=np.where(new, "new", "old"), reward=3 * late - 0.5 * new + rng.normal(size=len(log)))

    assert offered(log, tmp_path, {}) == 0


def test_a_time_that_the_actions_ignore_changes_no_weight():
    log = cases.rollout(np.random.default_rng(0))
    log["action"] = np.random.default_rng(1).permutation(log.action)

    assert adjustment(offrl.load_dataset(log, one_step=True, field={"observation": "age"}), 1) is None


def test_those_who_count_more_decide_the_policy(tmp_path):
    rng = np.random.default_rng(0)
    big, new = rng.random(4000) < 0.2, rng.random(4000) < 0.5
    log = pd.DataFrame({"age": 1.0, "action": np.where(new, "new", "old"), "size": np.where(big, 20, 1)})
    log["reward"] = new * np.where(big, 1, -1) + rng.normal(size=4000)

    assert offered(log, tmp_path / "a", {"weight": "size"}) == 1 and offered(log, tmp_path / "b", {}) == 0


@pytest.mark.parametrize("split", [{"folds": 4, "holdout": None}, {"folds": 0, "holdout": 0.25}])
def test_a_cluster_stays_in_one_fold_and_a_later_run_keeps_it_there(split, tmp_path):
    log, reading = cases.schools(np.random.default_rng(0)).drop(columns="rule"), {"one_step": True}
    old = offrl.train(log[::2], tmp_path / "old", **reading, **TINY | split).run
    new = offrl.train(log, tmp_path / "new", from_run=old.path, steps=2).run

    def sides(run, schools):
        folds = run.data.folds or np.isin(np.arange(len(schools)), run.data.held_out)
        return set(zip(schools, folds, strict=False))

    assert len(sides(old, log.school_id[::2])) == 40 and sides(new, log.school_id) == sides(old, log.school_id[::2])
