"""The lookup table. ``test_learning.py`` holds it to known values and quantiles."""

import numpy as np
import pytest
import torch

import offrl
from offrl.training.tally import PRIORS, Tally
from tests.logs import random_log


def cells_of(cell, states, actions):
    counts, zeros = np.bincount(cell, minlength=states * actions).reshape(states, actions), 0 * cell
    return Tally(cell=cell, node=zeros, going=0.0 * zeros, counts=counts, states=zeros[:1])


def one_step(seen, taken, paid, **others):
    return offrl.Dataset.from_arrays(
        observations=seen, actions=taken, rewards=paid, terminals=np.ones(len(paid)), **others
    )


def test_a_cell_is_drawn_towards_its_state_and_its_action_by_hand():
    cells = cells_of(np.array([0, 0, 0, 1]), 1, 3)
    values = cells.shrunk(cells.totals(np.array([0.0, 0, 0, 8])), prior=1)
    # The state's mean is 2, and the actions lie -6 and 6 above it in all, over 3 and 1 rows and two thirds more.
    assert (
        values[0] == pytest.approx([(2 - 6 / (11 / 3)) / 4, (8 + 2 + 6 / (5 / 3)) / 2, 2], abs=1e-3)
        and values[0, 2] < 2
    )


def test_draws_have_the_mean_that_is_shrunk_to_the_states():
    cells, targets = cells_of(np.array([0, 0, 0, 1, 2, 3]), 2, 2), np.array([0.0, 0, 0, 8, 1, 5])
    drawn = targets[cells.draw(np.arange(4).repeat(20_000), 1.0, np.random.default_rng(0))].reshape(4, -1)
    assert drawn.mean(1) == pytest.approx([0.5, 5, 2, 4], abs=0.1)


@pytest.mark.parametrize("noise", [0, 0.5, 2])
def test_the_prior_is_the_one_that_leaving_each_row_out_finds(noise):
    rng = np.random.default_rng(0)
    cell = np.sort(np.append(np.arange(12).repeat(2), rng.integers(12, size=60)))
    targets, others = rng.normal(size=12)[cell] + noise * rng.normal(size=84), ~np.eye(84, dtype=bool)
    same, near = ((x[:, None] == x) & others for x in (cell, cell // 3))
    forecasts = [(same @ targets + k * (near @ targets) / near.sum(1)) / (same.sum(1) + k) for k in PRIORS]
    assert cells_of(cell, 4, 3).prior(targets) == PRIORS[np.square(forecasts - targets).sum(1).argmin()]


def test_a_new_observation_gets_the_nearest_row_in_python_and_when_exported(tmp_path):
    rows = np.arange(120)
    seen = np.stack([1e6 + rows % 3, 0 * rows], 1).astype("f4")
    policy = offrl.train(one_step(seen, rows // 3 % 3, rows % 3 == rows // 3 % 3), tmp_path / "run", algo="table")
    asked = np.array([[1e6 - 9, 0], [1e6 + 1.25, 0], [1e6 + 1.75, 0]], "f4")
    offrl.export(policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(asked))[0]
    assert policy.predict(asked).tolist() == exported.tolist() == [0, 1, 2]


def test_the_next_steps_mask_counts_although_the_state_is_the_same(tmp_path):
    kind, choice = np.array([(0, 0), (0, 1), (1, 0)] * 50).T
    data = offrl.Dataset.from_arrays(
        observations=np.stack([kind, np.full(150, 2)], 1).ravel(),
        actions=np.stack([0 * choice, choice], 1).ravel(),
        rewards=np.stack([0 * choice, 1 + 99 * choice], 1).ravel(),
        action_masks=np.stack([np.ones(300), np.stack([0 * kind, 1 - kind], 1).ravel()], 1),
        terminals=np.arange(300) % 2,
    )
    policy = offrl.train(data, tmp_path, algo="table", gamma=0.9)
    assert policy.q_values(np.arange(2))[:, 0] == pytest.approx([90, 0.9], abs=0.01)


def test_it_is_judged_by_its_folds_extended_and_carried_on(tmp_path):
    data = random_log(shape=(), dtype="int64", rows=600)
    before = offrl.train(data, tmp_path / "a", algo="table").q_values(np.arange(5))
    extended = offrl.train(data, tmp_path / "a", resume=True, steps=3)
    assert not offrl.evaluate(extended, data=data)["trained_on"]
    for policy in extended, offrl.train(data, tmp_path / "b", from_run=tmp_path / "a"):
        np.testing.assert_array_equal(policy.q_values(np.arange(5)), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "at most 4,096 distinct"), ({"window": 2}, "no network"), ({"risk": "cvar:.5"}, "at most 4,096")],
)
def test_what_a_table_cannot_do_is_refused(tmp_path, options, cause):
    with pytest.raises(offrl.ConfigError, match=cause):
        offrl.train(random_log(rows=6000), tmp_path / "run", algo="table", **options)
    assert not (tmp_path / "run").exists()


def test_a_state_that_was_never_seen_gets_the_average_and_not_its_neighbours(tmp_path):
    state, taken = np.array([0, 1, 2, 4]).repeat(20), np.arange(80) % 2
    policy = offrl.train(one_step(state, taken, taken * np.where(state < 2, 3, -1)), tmp_path, algo="table", folds=0)
    assert policy.q_values(np.array([2, 3]))[:, 1] == pytest.approx([-1, 1], abs=0.01)
