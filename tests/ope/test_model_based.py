"""The judge's own networks, and the simulator that sees a policy drift out of the log."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import offrl
from offrl.intervals import Uncertain
from offrl.ope import Estimator, model_based
from offrl.ope.candidates import Choices
from offrl.ope.corrections import corrected
from offrl.ope.misfit import Neighbours
from offrl.ope.networks import Perceptron, cross_entropy
from offrl.ope.verdict import decide
from tests.ope.logs import holds


def test_the_written_out_gradient_is_autograds():
    rng = np.random.default_rng(0)
    network = Perceptron(3, 5, 2, rng)
    network.weights.copy_(torch.from_numpy(rng.normal(size=len(network.weights))))
    inputs, chances = torch.from_numpy(rng.normal(size=(7, 3))).float(), torch.eye(2)[rng.integers(2, size=7)]
    network.differentiate(inputs, torch.arange(7), lambda logits, rows: cross_entropy(logits, chances[rows]))
    a, b, c, d, e, f, g = layers = [layer.clone().requires_grad_() for layer in network._layers]
    logits = ((inputs @ a + b).relu() @ c + d).relu() @ e + inputs @ f + g
    slopes = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, chances, reduction="sum"), layers)

    torch.testing.assert_close(network.slopes, torch.cat([x.flatten() for x in slopes]), atol=1e-4, rtol=1e-4)


def test_the_fitted_behaviour_policy_follows_a_trend():
    rng = np.random.default_rng(0)
    trend = rng.normal(size=(5_000, 1))
    chances = 1 / (1 + np.exp(-trend[:, 0]))
    actions = (rng.random(5_000) < chances).astype(int)
    data = offrl.Dataset.from_arrays(
        observations=trend, actions=actions, rewards=actions * 1.0, terminals=np.ones(5_000)
    )

    assert np.abs(Estimator(data, gamma=1).propensities[:, 1] - chances).mean() < 0.03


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


@pytest.mark.parametrize("wild", [False, True])
def test_what_the_solve_keeps_of_a_wrong_forecast_counts_as_noise_up_to_a_standard_error(climbs, wild):
    estimator = Estimator(climbs, gamma=0.97)
    weights, size = estimator.weigh(estimator.propensities, correcting=True), estimator.log.acted
    wrong = 1_000 * estimator.basis.matrix[:, 1:].sum(1, dtype=np.float64)
    vars(estimator)["model_based"] = SimpleNamespace(
        simulate=lambda *_: model_based.Simulation(np.zeros(2), wrong, np.zeros(size), 0)
    )
    if wild:
        weights = replace(weights, loose=SimpleNamespace(mean=lambda *_: 1e9))
    found, solved = (
        corrected(estimator, Choices(estimator.propensities), weights),
        weights.value(estimator.rewards, forecast=wrong),
    )
    kept = solved.mean - estimator.weigh(estimator.propensities).value(estimator.rewards, forecast=wrong).mean

    assert weights.mean(estimator.rewards, wrong) == pytest.approx(solved.mean)
    assert found.credit < 0.1 < abs(kept)
    added = solved.margin / 2 if wild else (1 - found.credit) * kept
    assert found.value.variance - solved.variance == pytest.approx(added**2)


@pytest.mark.parametrize(("drift", "cause"), [(0.1, "drifts into"), (0.02, "seldom reaches")])
def test_an_interval_that_is_mostly_bias_bound_names_the_larger_cause(drift, cause):
    support = {"unsupported_share": 0, "drift_share": drift, "extrapolated_share": 0.05, "never_logged_steps": 0}
    support |= {"never_logged_actions": [], "effective_episodes": 100}
    gain = Uncertain(5 + np.tile([-1.0, 1], 50), below=6, above=6)
    found = decide(gain, gain.interval(), support, explored=0.5, trained_on=False)

    assert (found.verdict, cause in found.reason, "nearer" in found.advice) == ("inconclusive", True, True)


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
            missed_by_noise += abs(value.mean - truth) > value.margin
            missed += not holds(value.interval(), truth)

    assert missed_by_noise >= 8  # Of 20.
    assert missed <= 4
