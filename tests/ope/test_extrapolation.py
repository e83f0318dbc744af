"""The estimator's networks, and policies that go where the log seldom does."""

import numpy as np
import pytest

import offrl
from offrl.intervals import Uncertain
from offrl.ope import Estimator
from offrl.ope.bias import Neighbours
from tests.ope.logs import holds


def test_the_fitted_behaviour_policy_follows_a_trend():
    rng = np.random.default_rng(0)
    trend = rng.normal(size=(5_000, 1))
    chances = 1 / (1 + np.exp(-trend[:, 0]))
    actions = (rng.random(5_000) < chances).astype(int)
    data = offrl.Dataset.from_arrays(
        observations=trend, actions=actions, rewards=actions * 1.0, terminals=np.ones(5_000)
    )

    assert np.abs(Estimator(data, gamma=1).state.propensities[:, 1] - chances).mean() < 0.03


def moved(heights, ups, rng):
    return 0.9 * heights + 0.05 * (2 * ups - 1) + rng.normal(0, 0.01, len(heights))


@pytest.fixture(scope="module")
def climbs():
    """A coin moves a height that sinks back towards 0, and going up pays. Of great heights the log says nothing."""
    rng = np.random.default_rng(0)
    actions, heights = rng.integers(2, size=(200, 30)), [rng.normal(0, 0.1, 200)]
    for ups in actions.T:
        heights.append(moved(heights[-1], ups, rng))
    seen = np.stack([np.transpose(heights), rng.normal(size=(200, 31))], 2)
    return offrl.Dataset.from_arrays(
        observations=seen[:, :-1].reshape(-1, 2),
        next_observations=seen[:, 1:].reshape(-1, 2),
        actions=actions.ravel(),
        rewards=actions.ravel() * 1.0,
        terminals=np.zeros(6_000),
        timeouts=np.arange(6_000) % 30 == 29,
    )


def test_a_policy_that_leaves_the_log_by_supported_steps_is_not_better(climbs):
    found = offrl.evaluate(lambda seen: np.ones(len(seen), int), data=climbs, gamma=0.97)

    assert found["support"]["unsupported_share"] < 0.01 < 0.15 < found["support"]["drift_share"]
    assert (found["verdict"], "drifts" in found["reason"], "nearer" in found["advice"]) == ("inconclusive", True, True)


def test_a_policy_that_stays_inside_the_log_is_valued(climbs):
    found = offrl.evaluate(lambda seen: (seen[:, 0] < 0.15).astype(int), data=climbs, gamma=0.9)
    rng, truth = np.random.default_rng(1), 0
    heights = rng.normal(0, 0.1, 10_000)
    for step in range(100):
        truth += 0.9**step * np.mean(heights < 0.15)
        heights = moved(heights, heights < 0.15, rng)

    assert (found["verdict"], holds(found["interval"], truth)) == ("better", True)
    assert found["estimators"]["simulated"] == pytest.approx(truth, rel=0.05)


def test_misfit_is_the_error_that_like_steps_of_other_episodes_share():
    # Two distant places, each met twice in each of 50 episodes. The 200 steps weigh alike.
    places, episodes, ones = np.tile([0.0, 0, 9, 9], 50), np.arange(200) // 4, np.ones(200)
    near = Neighbours.of(places[:, None].astype(np.float32), episodes, ones, ones)

    # Every term is 2 / 200, so their sum is 2 and its standard error 2 / sqrt(200).
    assert near.misfit(np.where(places > 0, 2.0, -2.0)) == pytest.approx(2 - 2 / 200**0.5)
    assert near.misfit(np.where(episodes == 7, 5.0, 0)) == 0


def test_the_solve_alone_bounds_its_error_where_it_extrapolates(climbs):
    def pays(heights):
        return np.stack([np.cos(20 * heights), np.cos(40 * heights), heights > 0.2, np.abs(heights - 0.175) < 0.075])

    estimator, rng, missed_by_noise, missed = Estimator(climbs, gamma=0.9), np.random.default_rng(1), 0, 0
    logged = estimator.log.store.observations[()][estimator.log.rows[: estimator.log.acted], 0].astype(np.float64)
    for top in 0.0, 0.15, 0.2, 0.25, 0.3:
        weights = estimator.weigh(np.eye(2, dtype=np.float32)[(logged < top).astype(int)])
        heights, truths = rng.normal(0, 0.1, 2_000), 0
        for step in range(80):
            truths += 0.9**step * pays(heights).mean(1)
            heights = moved(heights, heights < top, rng)
        for value, truth in zip(map(weights.value, pays(logged)), truths, strict=True):
            missed_by_noise += abs(value.mean - truth) > Uncertain(value.terms).margin
            missed += not holds(value.interval(), truth)

    assert missed_by_noise >= 4  # Of 20.
    assert missed <= 1
