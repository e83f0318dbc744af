"""Cases that were cut off bias neither what is learnt nor what is estimated."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data.writing import write_dataset
from tests import cases
from tests.logs import TINY

OFFERS = {"episode": "customer_id", "action": "offer", "reward": "revenue"}
TRIAL = {"episode": "patient", "reward": "score", "terminated": "finished"}


def hazards(data):
    """By action, the share of the steps that terminate."""
    store = data.learnable.store
    return np.bincount(store.actions, store.terminated) / np.bincount(store.actions)


def test_the_last_period_of_an_export_is_left_out_for_everyone():
    frame = cases.short_export(np.random.default_rng(0), 2_000)
    store, early = offrl.load_dataset(frame, field=OFFERS).learnable.store, frame[frame.month < "2024-03"]

    assert (store.rewards.tolist(), store.terminated.tolist()) == (early.revenue.tolist(), early.churned.tolist())


@pytest.mark.parametrize("options", [{"algo": "table"}, {"steps": 1_500, "lr": 0.01, "batch_size": 512, "polyak": 0.1}])
def test_a_short_export_teaches_the_true_values_and_the_upgrade(tmp_path, options):
    frame = cases.short_export(np.random.default_rng(0), 100_000)
    policy = offrl.train(frame, tmp_path, field=OFFERS, holdout=0, **{**TINY, "hidden": (32,), "tune": False} | options)
    decided = policy.decide(pd.DataFrame({"tier": ["basic", "gold"]}))

    assert decided.offer.tolist() == ["upgrade", "none"]
    assert decided.value.tolist() == pytest.approx([10.35, 18.35], abs=1)


@pytest.mark.parametrize("losses", [(0.2, 0.2), (0.02, 0.4)])
def test_losses_to_follow_up_leave_each_actions_hazard_as_it_is(losses):
    rng, rows = np.random.default_rng(0), 200_000
    actions = rng.integers(2, size=rows)
    died = rng.random(rows) < 0.1
    lost = ~died & (rng.random(rows) < np.take(losses, actions))
    data = offrl.Dataset.from_arrays(
        observations=rng.random((rows, 1)), actions=actions, rewards=-1.0 * died, terminals=died, timeouts=lost
    )

    assert hazards(data) == pytest.approx([0.1, 0.1], abs=0.004)


def test_open_cases_at_the_end_of_an_export_do_not_make_the_others_seem_quicker():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"episode": np.arange(9_000).repeat(3), "time": np.tile([0, 1, 2], 9_000), "obs": 0.5})
    frame = frame.assign(time=frame.time + frame.episode % 3, action=0, done=rng.random(27_000) < 0.2)
    frame = frame[(frame.groupby("episode").done.cumsum() - frame.done == 0) & (frame.time < 3)]

    assert hazards(offrl.load_dataset(frame.assign(reward=frame.done.map({True: 1})))) == pytest.approx(0.2, abs=0.012)


def test_a_prize_at_a_deadline_is_learnt_from_those_who_missed_it_too():
    won = np.tile([False, False, True, False, False, False], 50)
    frame = pd.DataFrame({"episode": np.arange(100).repeat(3), "obs": 0.5, "action": 0, "reward": 1 * won})
    store = offrl.load_dataset(frame).learnable.store

    assert store.rewards[store.terminated].tolist() == [1, 0] * 50


@pytest.mark.parametrize("patients", [2_000, 20_000])
def test_an_outcome_that_was_never_measured_is_unknown_and_not_zero(patients):
    frame = cases.dropouts(np.random.default_rng(0), patients)
    found = offrl.evaluate(None, data=frame, policy_column="rule", field=TRIAL, gamma=1)

    assert found["verdict"] == "better"
    assert found["gain_interval"][0] < 3 < found["gain_interval"][1]
    assert found["baseline"] == pytest.approx(53, abs=0.2 * (20_000 / patients) ** 0.5)


def test_a_converted_file_is_cut_as_its_table_is(tmp_path):
    trial = offrl.load_dataset(cases.dropouts(np.random.default_rng(0), 300), field=TRIAL)
    for data in trial, offrl.load_dataset(cases.short_export(np.random.default_rng(0), 300), field=OFFERS):
        write_dataset(data, tmp_path / "log.h5")

        assert offrl.load_dataset(tmp_path / "log.h5").learnable.fingerprint() == data.learnable.fingerprint()
