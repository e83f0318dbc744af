"""Forecasts that come true."""

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.policy.advice import at_levels, range_ends
from offrl.policy.recalibration import Recalibration
from offrl.training.ranges import Forecasts, correction


def test_a_range_lies_on_lines_between_the_quantiles():
    assert at_levels(torch.tensor([[0.0, 10, 30, 70]]), (0.1, 0.25, 0.75)).tolist() == [[0, 5, 50]]


def test_a_range_allows_for_the_forecasts_own_error():
    ends = range_ends(torch.tensor([[7.0, 9, 10, 11, 14]] * 2), (0.1, 0.9), torch.tensor([0, 4 / 1.28155]))
    assert ends.flatten().tolist() == pytest.approx([7, 14, 10 - 5, 10 + 32**0.5], abs=1e-3)


def test_a_recalibration_by_hand():
    record = {"steps": [0, 3], "means": [[0, 0], [0.5, 1]], "quantiles": [[0, 0, 0], [1, -1, 2]], "widths": [1, 0.5]}
    own, steps = Recalibration(record | {"errors": [0.5, 2]}), torch.tensor([2.0, 3.0])

    assert own.means(torch.tensor([[1.0, 3], [1, 3]]), steps).tolist() == [[1, 3], [3, 5]]
    assert own.error(steps).tolist() == [0.5, 2]
    quantiles = torch.tensor([[[0.0, 4]], [[0, 4]]])
    assert own.quantiles(quantiles, quantiles.mean((1, 2)), steps).tolist() == [[[0, 4]], [[2, 7]]]


@pytest.mark.parametrize(("doubt", "share"), [(0, 1), (10, 0)])
def test_a_correction_counts_as_far_as_the_log_is_sure(doubt, share):
    returns = np.tile([1.0, 1, 5, 5], 50)
    found = Forecasts(np.zeros((200, 2)), np.tile([0.0, -1, 1], (200, 1)), returns, np.arange(200))

    row = correction(found, doubt, reshape=False)

    assert row["means"].tolist() == [0, 3 * share] and row["quantiles"].tolist() == [0, 2 * share, 4 * share]


@pytest.mark.long
def test_forecasts_know_of_a_deadline_that_no_feature_shows(tmp_path):
    rng, rows = np.random.default_rng(0), 12 * 400
    log = pd.DataFrame({"episode": np.arange(rows) // 12, "step": np.arange(rows) % 12, "x": rng.normal(size=rows)})
    log = log.assign(action=rng.integers(2, size=rows), terminated=log.step == 11)
    policy = offrl.train(log.assign(reward=log.action + rng.normal(0, 0.1, rows)), tmp_path, gamma=1, threads=1)

    first, last = (policy.decide(log[log.step == x], interval=0.8) for x in (0, 11))
    spread = 1.28 * 0.1 * 12**0.5

    assert first[["low", "value", "high"]].mean().tolist() == pytest.approx([12 - spread, 12, 12 + spread], abs=0.25)
    assert last[["low", "value", "high"]].mean().tolist() == pytest.approx([0.87, 1, 1.13], abs=0.1)
    assert policy.quantiles(log[:12])[:, 1].mean(1) == pytest.approx(12 - np.arange(12), abs=0.5)
    assert policy.quantiles(log[log.step == 0])[:, 1].mean() == pytest.approx(12, abs=0.25)
    strictly, with_ties = offrl.evaluate(policy, data=log.assign(reward=log.action + rng.normal(0, 0.1, rows)))[
        "ranges"
    ]["0.8"]
    assert strictly < 0.85 and with_ties > 0.75
    with pytest.raises(offrl.ConfigError, match=r"at most 0\.968"):
        policy.decide(log[:1], interval=0.99)
