import numpy as np
import pytest

from offrl.online.calibration import Forecast, calibrate, calibrate_episodes, check_forecast
from offrl.online.rollouts import Episode


def episode(rewards, quantiles, terminated=True, last_value=0.0):
    forecasts = [np.array(quantiles, "f4")] * len(rewards)
    return Episode(rewards=list(rewards), terminated=terminated, quantiles=forecasts, last_value=last_value)


def test_shares_are_counted_below_each_quantile():
    found = calibrate(np.array([[1.5, 2.5]] * 4), np.array([[0.0], [1.0], [2.0], [3.0]]), 1.0, "")

    assert (found.levels, found.below, found.at_or_below) == ([0.25, 0.75], [0.5, 0.75], [0.5, 0.75])
    assert (found.error, found.mean_forecast, found.mean_outcome) == (0.125, 2, 1.5)
    assert found.text().endswith("75% fall below the predicted 75% quantile")


def test_true_quantiles_of_a_bet_are_calibrated_though_its_returns_tie():
    quantiles = np.array([[0.01, 0.99, 1.0, 1.0, 1.01]] * 10)  # It pays 1 with chance 0.8.
    found = calibrate(quantiles, np.array([[0.0]] * 2 + [[1.0]] * 8), 0.4, "")

    assert (found.below, found.at_or_below, found.error) == ([0, 0.2, 0.2, 0.2, 0.2], [0.2, 1, 1, 1, 1], 0)
    assert "20% fall below the predicted 50% quantile, and 80% tie with it" in found.text()


def test_returns_are_discounted_from_each_step():
    # From its three steps the episode returns 3, 4 and 4.
    found = calibrate_episodes([episode([1, 2, 4], [3.5, 4.5])], 0.5, 1.0)

    assert found.below == pytest.approx([1 / 3, 1])


def test_steps_near_a_time_limit_are_left_out_of_every_episode():
    # 0.5 ** 7 is the first power below 1%, so a cut at 10 steps leaves 3 of each. The true return is 2.
    cut = episode([1] * 10, [1.999, 2.001], terminated=False, last_value=2.0)
    found = calibrate_episodes([cut, episode([0] * 8, [-1, 1])], 0.5, 1e-6)

    assert (found.steps, found.below) == (6, [0, 1])


def test_the_forecast_for_the_starts_meets_whole_discounted_returns():
    episodes = [Episode(rewards=rewards, terminated=True, first_value=6.0) for rewards in ([1, 2, 4], [5])]
    found = check_forecast(episodes, 0.5)

    assert (found.forecast, found.value) == (6, 4)  # They return 3 and 5.
    assert check_forecast([*episodes, Episode(rewards=[1, 1])], 0.5) is None


def test_a_forecast_that_runs_high_is_called_so():
    high, near = Forecast(288, 176, (165, 187)), Forecast(180, 176, (165, 187))

    assert (high.miss(), high.is_off) == ("The forecast is too high by 112 (64%).", True)
    assert (near.miss(), near.is_off) == ("The forecast is too high by 4 (2%), which is within the interval.", False)
    assert Forecast(-1, 0.1, (-0.2, 0.4)).miss() == "The forecast is too low by 1.1."


def test_undiscounted_returns_of_truncated_episodes_are_unknown():
    cut, whole = episode([1], [1], terminated=False), episode([1], [1])

    assert calibrate_episodes([cut, whole], 1.0, 1.0) is None
    assert "without 1 truncated" in calibrate_episodes([cut] + [whole] * 30, 1.0, 1.0).basis
