"""Each estimator, on logs small enough for a pencil."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.intervals import Uncertain, student
from offrl.ope import Estimator
from offrl.ope.basis import Features
from offrl.ope.candidates import trained as candidate
from offrl.ope.importance import importance_sampling
from offrl.ope.rows import LogRows, possible, span
from offrl.ope.solver import solve
from offrl.ope.state import ahead
from offrl.ope.tails import cvars, tilt
from offrl.ope.verdict import episodes_needed
from tests.ope.logs import estimate, holds, log, taking, trained


def study(policy, data):
    estimator = Estimator(data, gamma=policy.gamma)
    return estimator, estimator.weigh(candidate(policy).choose(estimator.log).chances)


def wandering(episodes, ending, seed):
    rng = np.random.default_rng(seed)
    return log(
        *[[(*rng.integers((3, 2)), rng.random()) for _ in range(rng.geometric(ending))] for _ in range(episodes)]
    )


def test_episodes_of_unequal_length_count_alike_when_the_policy_is_the_behaviour_policy():
    wait, win = (0, 0, 0), (1, 0, 1)
    found = estimate(taking(0, 0), log([wait], [wait, win], [wait] * 4 + [win], probabilities=1.0))

    assert found.estimators.pop("simulated") == pytest.approx(2 / 3, abs=0.02)
    assert found.estimators == pytest.approx(dict.fromkeys(found.estimators, 2 / 3))
    assert found.support["effective_sample_size"] == pytest.approx(3)


def test_importance_sampling_weights_whole_episodes_or_each_decision():
    # episode   rewards   ratios   weights
    # first     1, 4      2, 2     2, 4
    # second    3, 8      4, 0     4, 0
    # third     2         1        1, and still 1 once it has ended
    episodes = [(0, 0, 1), (1, 0, 4)], [(0, 0, 3), (1, 1, 8)], [(0, 0, 2)]
    points = LogRows.of(log(*episodes), gamma=0.5)
    found = importance_sampling(points, np.array([2.0, 2, 4, 0, 1]), np.array([1.0, 4, 3, 8, 2]), np.ones(5))

    assert found.weighted == pytest.approx((4 * 3 + 1 * 2) / 5)
    assert found.per_decision == pytest.approx((2 + 12 + 2) / 7 + 0.5 * 16 / 5)
    # With every value at 1, the errors are 0.5, 3, 2.5, 7 and 1.
    assert found.doubly_robust == pytest.approx(1 + (2 * 0.5 + 4 * 2.5 + 1) / 7 + 0.5 * 4 * 3 / 5)
    assert found.effective_sample_size == pytest.approx(5**2 / (16 + 1))


def test_importance_sampling_that_rests_on_one_episode_is_left_out():
    strays = [[(0, first, 0), (1, 1 - first, 1)] for first in (0, 1)] * 20
    found = estimate(taking(0, 0), log([(0, 0, 0), (1, 0, 1)], *strays, probabilities=0.5))

    assert found.support["effective_sample_size"] == pytest.approx(1)
    assert [name for name, value in found.estimators.items() if value is not None] == ["fitted_q", "simulated"]
    assert "weighted" not in found.text(details=True)


def test_the_behaviour_policy_stands_in_for_what_truncating_the_ratios_cuts_off():
    # Of 16 steps, one takes the policy's action. Its ratio of 16 is cut to 4, so 3/4 goes to the log's mean of 1.
    estimator, weights = study(taking(1), log([(0, 1, 16)], *[[(0, 0, 0)]] * 15))
    value = weights.value(estimator.rewards)

    assert weights.ratios.used == pytest.approx([4.75] + [0.75] * 15)
    assert value.mean == pytest.approx(16 / 4 + 3 / 4)
    assert value.below == value.above == pytest.approx(0.75 * 2 * 15**0.5, rel=1e-4)  # Two standard deviations.


def test_what_an_unsupported_step_may_cost_is_at_least_all_that_is_usually_earned():
    points = LogRows.of(log([(0, 0, 1)] * 2, cut=True), gamma=0.9)

    assert span(points, np.ones(2)) == pytest.approx(10)


def test_the_variance_that_errors_cannot_show():
    # Two steps, each with half the weight and half the leverage, and errors of 1 and -1: the pooled noise is 2.
    _, weights = study(taking(0), log([(0, 0, 3)], [(0, 0, 1)]))

    assert weights._unseen(weights.steps, np.array([1.0, -1])) == pytest.approx(2 * 0.25 * (2 * 0.5 + 0.5))


def test_one_estimator_values_any_reward_column_from_any_episodes():
    episodes = [[(start, action, 0), (2, 0, 0)] for start in (0, 1) for action in (0, 1)] * 10
    estimator, weights = study(policy := taking(1, 0, 0, gamma=0.5), log(*episodes))
    store = estimator.log.store
    cost, first = np.where(store.steps, 2.0, 10.0 * store.actions), store.observations[()][store.first_rows] == 0
    parts = [estimator.within(inside[estimator.log.episodes]) for inside in (first, ~first)]
    values = [part.weigh(candidate(policy).choose(part.log).chances, forecast=weights).value(cost) for part in parts]

    assert [value.mean for value in (weights.value(cost), *values)] == pytest.approx([6, 11, 1])
    assert parts[0].baseline(cost).mean == pytest.approx(6)
    assert np.ptp(values[0].terms) == pytest.approx(0, abs=1e-9)


def test_the_sums_of_rewards_to_come_stop_with_their_episode():
    points = LogRows.of(log([(0, 0, 1), (0, 0, 2), (0, 0, 4)], [(0, 0, 8)]), gamma=1)

    assert ahead(points, 0.5).tolist() == [3, 4, 4, 8]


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


def test_a_log_without_probabilities_gets_a_fitted_behaviour_policy_and_says_so():
    data = log([(0, 0, 1)], *[[(0, 1, 0)]] * 3, [(1, 1, 3)], [(1, 0, 0)])
    found = estimate(taking(0, 1), data)

    assert study(taking(0, 1), data)[1].ratios.plain.tolist() == [4, 0, 0, 0, 2, 0]
    assert any("fitted logging policy" in note for note in found.notes)
    assert not any("fitted" in note for note in estimate(taking(0), log([(0, 0, 1)], probabilities=1.0)).notes)


def spanning(estimator):
    index = estimator.state.basis.index
    columns = np.column_stack([np.ones(len(index)), np.eye(3)[index, 1:]]).astype(np.float32)
    return Features(columns[:, :2], columns[:, 2:])


def test_features_that_span_the_table_give_its_values_and_weights(monkeypatch):
    monkeypatch.setattr("offrl.ope.solver.PENALTY", 1e-9)
    estimator, table = study(taking(0, 1, 0, gamma=0.9), wandering(200, 0.2, 0))
    points, rewards = estimator.log, estimator.rewards
    # Whatever the forecast is, the solve corrects it in full.
    forecast = solve(points, spanning(estimator), np.ones(points.acted))
    other = solve(points, spanning(estimator), table.ratios.used, forecast)

    assert table.steps @ rewards == pytest.approx(table.mean(table.solution.fit(rewards)))
    np.testing.assert_allclose(other.fit(rewards).values, table.solution.fit(rewards).values, rtol=1e-4)
    np.testing.assert_allclose(other.visits(points.beginnings), table.visits, rtol=1e-4)


def test_a_surprise_is_the_error_of_values_that_were_fitted_without_its_fold(monkeypatch):
    monkeypatch.setattr("offrl.ope.solver.PENALTY", 1e-9)
    estimator, table = study(taking(0, 1, 0, gamma=0.9), wandering(200, 0.2, 0))
    points, basis, inside = estimator.log, spanning(estimator), estimator.log.folds == 2
    whole, rest = (solve(x, basis, table.ratios.used).fit(estimator.rewards) for x in (points, points.within(~inside)))

    np.testing.assert_allclose(whole.surprises[inside], rest.errors[inside], atol=1e-4)


def test_what_a_heavy_penalty_leaves_to_the_forecast_still_has_its_influence(monkeypatch):
    estimator, table = study(taking(0, 1, 0, gamma=0.9), wandering(200, 0.2, 0))
    points, rewards, solutions = estimator.log, estimator.rewards, [None]
    for penalty, ratios in (1e-9, np.ones(points.acted)), (1e3, table.ratios.used):
        monkeypatch.setattr("offrl.ope.solver.PENALTY", penalty)
        solutions.append(solve(points, spanning(estimator), ratios, solutions[-1]))
    solution, nudge = solutions[-1], np.eye(points.acted)[np.flatnonzero(table.ratios.used == 0)[0]]
    weights, fitted = solution.visits(points.beginnings) * table.ratios.used, solution.fit(rewards)
    moved = points.beginnings @ (solution.fit(rewards + nudge).values - fitted.values)

    # The policy would not take this step, so it counts only through the behaviour policy's values.
    influence = solution.influence(points.beginnings, weights, fitted) @ nudge
    assert influence / (fitted.forecast.surprises @ nudge) == pytest.approx(moved, rel=0.02)
    assert abs(moved) > 1e-6


def test_under_a_deadline_a_policy_may_meet_a_state_sooner_than_the_log_did():
    # Action 1 climbs, and the last of four steps pays the height. No logged episode climbs at both of its first steps.
    climbs = [(1, 0, 1), (0, 1, 1), (1, 0, 0), (0, 0, 1), (0, 1, 0), (0, 0, 0)]
    episodes = [[(min(sum(x[:t]), 2), (*x, 1)[t], sum(x) * (t == 3)) for t in range(4)] for x in climbs]
    estimator = Estimator(log(*episodes, [(2, 1, 0)] * 3 + [(2, 1, 2)]), gamma=1)
    weights = estimator.weigh(np.tile(np.float32([0, 1]), (28, 1)))

    assert weights.value(estimator.rewards).mean == pytest.approx(2)
    assert (weights.steps.sum(), weights.unsupported) == pytest.approx((4, 0))


def test_a_rule_that_goes_by_the_step_is_not_averaged_over_the_steps():
    # Only the first of three steps' action 1 and the others' action 0 are taken. Action 1 pays 1, at any step.
    actions = np.random.default_rng(0).integers(2, size=900)
    frame = pd.DataFrame({"episode": np.arange(900) // 3, "step": np.arange(900) % 3, "state": 0, "action": actions})
    frame = frame.assign(reward=actions, done=frame.step == 2, rule=1 * (frame.step == 0))

    assert offrl.evaluate(None, data=frame, policy_column="rule", gamma=0.5)["value"] == pytest.approx(1)


def test_an_episodes_influence_is_what_leaving_it_out_would_change():
    def value(data):
        estimator, weights = study(taking(0, 1, 0, gamma=0.9), data)
        return weights.value(estimator.rewards)

    data = wandering(500, 0.3, 1)
    whole = value(data)

    for episode in range(5):
        rest = value(data.select(np.delete(np.arange(500), episode)))
        assert 499 * (whole.mean - rest.mean) == pytest.approx(whole.terms[episode] - whole.mean, abs=0.06)


def test_the_episodes_needed_shrink_the_margin_to_the_gain_that_bias_leaves():
    # A margin of 1.98 * 0.1005 = 0.1994 must shrink to 0.15 - 0.05, which takes 398 episodes.
    terms = np.tile([1.15, -0.85], 50)

    assert episodes_needed(Uncertain(terms, below=0.05), 100, 100) == 400
    assert episodes_needed(Uncertain(-terms, above=0.05), 100, 100) == 400
    assert episodes_needed(Uncertain(terms, below=0.2), 100, 100) is None


@pytest.mark.parametrize(("freedom", "point"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (1e9, 1.96)])
def test_students_points_match_the_tables(freedom, point):
    assert student(freedom) == pytest.approx(point, abs=5e-4)


def test_an_interval_adds_unseen_variance_under_the_root():
    # The mean 1 of (0, 2, 0, 2) has variance 1/3. With 2/3 more it is 1, and t(3) is 3.182, or 5.841 at 99%.
    found = Uncertain(np.array([0.0, 2, 0, 2]), variance=2 / 3)

    assert found.interval() == pytest.approx((1 - 3.182, 1 + 3.182), abs=0.001)
    assert found.interval(level=0.99) == pytest.approx((1 - 5.841, 1 + 5.841), abs=0.001)


@pytest.mark.parametrize(("bias", "reach"), [(0, 1.96), (0.5, 2.181), (1, 2.646), (100, 101.645), (np.inf, np.inf)])
def test_an_end_reaches_as_far_as_noise_and_bias_do_together(bias, reach):
    # With a standard error of 1 and a bias of 0.5: P(Z > 1.681) + P(Z < -2.681) = 0.0464 + 0.0037 = 5%.
    interval = Uncertain(np.zeros(100_000), variance=1, above=bias).interval()

    assert interval == pytest.approx((-1.96, reach), abs=0.001)


def test_the_possible_returns_follow_from_the_rewards():
    # The least is to end at once with -3, and the most to earn 2 for ever.
    seen = LogRows.of(log([(0, 0, 2), (0, 0, -1), (0, 0, -3)]), gamma=0.5)

    assert possible(seen, seen.store.rewards) == (-3, 4)


def test_cvar_counts_the_part_of_an_outcome_that_lies_in_the_tail():
    assert cvars(np.array([1.0, 0.0]), np.array([0.8, 0.2])) == pytest.approx([0, 0, 0.05 / 0.25])


def test_tilting_moves_the_mean_and_keeps_the_outcomes():
    assert tilt(np.array([0.0, 0, 1, 1]), 0.8) == pytest.approx([0.1, 0.1, 0.4, 0.4], rel=1e-5)


def test_the_distribution_is_the_policys_and_not_the_logs():
    # The policy flips two fair coins, each paying 1. The log's other action ends at once with nothing.
    flips = [[(0, 0, first), (1, 0, second)] for first in (0, 1) for second in (0, 1)]
    found = estimate(taking(0, 0), log(*(flips + [[(0, 1, 0)]] * 4) * 10)).distribution

    assert [found["policy"][place] for place in (20, 30, 70, 80)] == [0, 1, 1, 2]
    assert [found["log"][place] for place in (60, 65, 85, 90)] == [0, 1, 1, 2]
    assert found["cvar"]["policy"] == pytest.approx([0, 0, 0], abs=0.05)


def test_the_distribution_keeps_a_deadline_between_features():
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
    monkeypatch.setattr("offrl.ope.constants.LARGEST", (100, 10**6))
    notes = " ".join(estimate(taking(0, gamma=0.9), log(*[[(0, 0, 1)] * 50] * 10)).notes)

    assert "were truncated" not in notes
    assert "Long episodes were sampled" in notes
