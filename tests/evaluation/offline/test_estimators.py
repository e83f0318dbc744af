"""Each estimator, on logs small enough for a pencil."""

import numpy as np
import pytest

import offrl
from offrl.evaluation.offline import estimate, fitted
from offrl.evaluation.offline.cells import Cells, partition
from offrl.evaluation.offline.decisions import observe
from offrl.evaluation.offline.distribution import cvar, tilt
from offrl.evaluation.offline.intervals import Uncertain, possible, student
from offrl.evaluation.offline.logger import fitted_chances, fitting_ratios, importance_ratios
from tests.evaluation.offline.logs import holds, log, taking, trained


def study(policy, data):
    seen = observe(policy, data.store, timed=False)
    cells = partition(seen, np.random.default_rng(0))
    return seen, cells, fitting_ratios(seen, cells, importance_ratios(seen, cells))


def test_episodes_of_unequal_length_count_alike_when_the_policy_is_the_logger():
    wait, win = (0, 0, 0), (1, 0, 1)
    found = estimate(taking(0, 0), log([wait], [wait, win], [wait] * 4 + [win], probabilities=1.0))

    assert found.estimators == pytest.approx(dict.fromkeys(found.estimators, 2 / 3))
    assert found.support["effective_sample_size"] == pytest.approx(3)


def test_importance_sampling_weights_whole_episodes_or_each_decision():
    # episode   rewards   ratios   weights
    # first     1, 4      2, 2     2, 4
    # second    3, 8      4, 0     4, 0
    # third     2         1        1, and still 1 once it has ended
    episodes = [(0, 0, 1), (1, 0, 4)], [(0, 0, 3), (1, 1, 8)], [(0, 0, 2)]
    found = estimate(taking(0, 0, gamma=0.5), log(*episodes, probabilities=[0.5, 0.5, 0.25, 0.5, 1.0]))

    assert found.estimators["weighted_importance_sampling"] == pytest.approx((4 * 3 + 1 * 2) / 5)
    assert found.estimators["per_decision_importance_sampling"] == pytest.approx((2 + 12 + 2) / 7 + 0.5 * 16 / 5)
    assert found.support["effective_sample_size"] == pytest.approx(5**2 / (16 + 1))


def test_doubly_robust_corrects_a_fit_that_borrowed_from_other_actions():
    # Agreement once: 2/3 of that step's 3, and 1/3 of the mean 2. Its error of 1/3 has all the importance weight.
    found = estimate(taking(0), log([(0, 0, 3)], [(0, 1, 1)], probabilities=0.5))

    assert found.estimators["fitted_q"] == pytest.approx(8 / 3)
    assert found.estimators["doubly_robust"] == pytest.approx(3)
    assert found.support["unsupported_share"] == pytest.approx(1 / 6)


def test_the_fit_joins_steps_that_no_one_episode_took():
    episodes = [[(0, 0, 1), (1, 0, 0)], [(0, 1, 0), (1, 1, 2)]] * 20
    found = estimate(taking(0, 1, gamma=0.5), log(*episodes, probabilities=0.5))

    assert found.value == pytest.approx(1 + 0.5 * 2)
    assert found.estimators["weighted_importance_sampling"] is None


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.999])
def test_a_time_limit_is_not_the_end_and_not_a_gain(gamma):
    found = estimate(taking(0, gamma=gamma), log(*[[(0, 0, 1)] * 5] * 20, cut=True))

    assert found.estimators == pytest.approx(dict.fromkeys(found.estimators, 1 / (1 - gamma)))
    assert found.logged_value == pytest.approx((1 - gamma**5) / (1 - gamma))
    assert found.verdict == "inconclusive"
    assert holds(found.gain_interval, 0)
    assert any("20 of 20 episodes were truncated" in note for note in found.notes)


def test_an_endless_return_is_summed_over_the_longest_episode():
    episodes = [[(0, action, action)] * 5 for action in (0, 1)] * 20
    found = estimate(taking(1), log(*episodes, cut=True))

    assert (found.value, found.logged_value, found.horizon) == pytest.approx((5, 2.5, 5))
    assert found.verdict == "better"
    assert any("truncated at 5 steps" in note for note in found.notes)


def test_a_deadline_that_is_not_observed_is_part_of_the_state():
    # Taken for a one-in-three chance of ending at any step, it would give 1 / (1 - 0.5 * 2 / 3) = 1.5.
    found = estimate(taking(0, gamma=0.5), log(*[[(0, 0, 1)] * 3] * 20))

    assert (found.value, found.horizon) == pytest.approx((1.75, 3))


def test_a_few_steps_without_an_exit_do_not_make_a_trap():
    stuck = [(1, 0, 0), (1, 1, 0)] * 20 + [(1, 1, 1)]
    found = estimate(taking(0, 0), log(stuck, *[[(0, 0, 1)]] * 99))

    assert (found.value, found.horizon) == (pytest.approx(1), None)


def test_two_states_that_seem_to_lead_only_to_each_other_do_not_make_a_trap():
    circling = [(1, 0, 0), (2, 0, 0)] * 20 + [(1, 1, 1)]
    found = estimate(taking(0, 0, 0), log(circling, *[[(0, 0, 1)]] * 99))

    assert (found.value, found.horizon) == (pytest.approx(1), None)


def test_a_log_without_probabilities_gets_a_fitted_logger_and_says_so():
    data = log([(0, 0, 1)], *[[(0, 1, 0)]] * 3, [(1, 1, 3)], [(1, 0, 0)])
    seen, cells, _ = study(taking(0, 1), data)
    found = estimate(taking(0, 1), data)

    assert fitted_chances(seen, cells).tolist() == [0.25] * 4 + [0.5] * 2
    assert found.estimators["weighted_importance_sampling"] == pytest.approx((4 * 1 + 2 * 3) / 6)
    assert any("fitted logging policy" in note for note in found.notes)
    assert not any("fitted" in note for note in estimate(taking(0), log([(0, 0, 1)], probabilities=1.0)).notes)


def test_the_fitted_logger_follows_a_trend_inside_a_cell():
    rng = np.random.default_rng(0)
    trend = rng.normal(size=5_000)
    chances = 1 / (1 + np.exp(-trend))
    seen, cells, _ = study(taking(1), log(*[[(0, int(taken), 0)] for taken in rng.random(5_000) < chances]))

    found = fitted_chances(seen, Cells(cells.index, trend[:, None].astype(np.float32), trends=1))

    assert np.abs(found - chances).max() < 0.03


def test_squaring_sweeping_and_least_squares_reach_the_same_values_and_weights(monkeypatch):
    rng = np.random.default_rng(0)
    episodes = [[(*rng.integers((3, 2)), rng.random()) for _ in range(rng.geometric(0.2))] for _ in range(200)]
    seen, cells, ratios = study(taking(0, 1, 0, gamma=0.9), log(*episodes))
    squared = fitted.fit(seen, cells, ratios)
    monkeypatch.setattr(fitted, "DENSE_CELLS", 0)
    monkeypatch.setattr(fitted, "RIDGES", [(1e-6, 1e-6)])
    features = np.column_stack([np.ones(len(cells.index)), np.eye(3)[cells.index]]).astype(np.float32)

    assert squared.weights @ seen.store.rewards == pytest.approx(squared.value)
    for other in (fitted.fit(seen, cells, ratios), fitted.fit(seen, Cells(cells.index, features), ratios)):
        for name in ("values", "weights", "leverages", "influence"):
            np.testing.assert_allclose(getattr(other, name), getattr(squared, name), atol=1e-5)
    assert other.method == "features"


def test_an_episodes_influence_is_what_leaving_it_out_would_change():
    rng = np.random.default_rng(1)
    episodes = [[(*rng.integers((3, 2)), rng.random()) for _ in range(rng.geometric(0.3))] for _ in range(500)]
    data, policy = log(*episodes), taking(0, 1, 0, gamma=0.9)
    whole = fitted.fit(*study(policy, data))

    for episode in range(5):
        rest = fitted.fit(*study(policy, data.select(np.delete(np.arange(500), episode))))
        assert 499 * (whole.value - rest.value) == pytest.approx(whole.influence[episode] - whole.value, abs=0.06)


@pytest.mark.parametrize(("freedom", "point"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (1e9, 1.96)])
def test_students_points_match_the_tables(freedom, point):
    assert student(freedom) == pytest.approx(point, rel=0.01)


def test_an_interval_adds_unseen_variance_under_the_root_and_bias_outside_it():
    # The mean 1 of (0, 2, 0, 2) has variance 1/3. With 2/3 more, the margin is t(3) = 3.18.
    interval = Uncertain(np.array([0.0, 2, 0, 2]), variance=2 / 3, below=1, above=2).interval()

    assert interval == pytest.approx((1 - 3.18 - 1, 1 + 3.18 + 2), abs=0.01)


def test_the_possible_returns_follow_from_the_rewards():
    # The least is to end at once with -3, and the most to earn 2 for ever.
    seen = observe(taking(0, gamma=0.5), log([(0, 0, 2), (0, 0, -1), (0, 0, -3)]).store, timed=False)

    assert possible(seen) == (-3, 4)


def test_cvar_counts_the_part_of_an_outcome_that_lies_in_the_tail():
    assert cvar(np.array([1.0, 0.0]), np.array([0.8, 0.2]), 0.25) == pytest.approx(0.05 / 0.25)


def test_tilting_moves_the_mean_and_keeps_the_outcomes():
    assert tilt(np.array([0.0, 0, 1, 1]), 0.8) == pytest.approx([0.1, 0.1, 0.4, 0.4])


def test_the_distribution_is_the_policys_and_not_the_logs():
    # The policy flips two fair coins, each paying 1. The log's other action ends at once with nothing.
    flips = [[(0, 0, first), (1, 0, second)] for first in (0, 1) for second in (0, 1)]
    found = estimate(taking(0, 0), log(*(flips + [[(0, 1, 0)]] * 4) * 10)).distribution

    assert [found["policy"][place] for place in (20, 30, 70, 80)] == [0, 1, 1, 2]
    assert [found["log"][place] for place in (60, 65, 85, 90)] == [0, 1, 1, 2]
    assert found["cvar"]["policy"] == pytest.approx([0, 0, 0], abs=0.05)


def test_the_distribution_keeps_a_deadline_between_clusters():
    rng = np.random.default_rng(0)
    data = offrl.Dataset.from_arrays(
        observations=rng.normal(size=(2_000, 2)),
        actions=rng.integers(2, size=2_000),
        rewards=np.ones(2_000),
        terminals=np.arange(2_000) % 10 == 9,
    )
    found = estimate(trained(data, steps=2, gamma=1.0), data)

    assert found.support["method"] == "features"
    assert found.value == pytest.approx(10, rel=0.02)
    assert set(found.distribution["policy"]) == {10}


def test_one_endless_episode_at_gamma_1_is_inconclusive_and_no_error():
    found = estimate(taking(0), log([(0, 0, 1)] * 999 + [(0, 1, 1)], cut=True))

    assert (found.verdict, found.horizon) == ("inconclusive", 1_000)


def test_episodes_that_only_the_sample_cuts_are_not_called_truncated(monkeypatch):
    monkeypatch.setattr("offrl.evaluation.offline.judging.FULL", (100, 10**6))
    notes = " ".join(estimate(taking(0, gamma=0.9), log(*[[(0, 0, 1)] * 50] * 10)).notes)

    assert "were truncated" not in notes
    assert "Long episodes were sampled" in notes
