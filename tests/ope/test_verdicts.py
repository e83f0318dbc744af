"""Verdicts and intervals, against MDPs whose values are known."""

import itertools
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import offrl
from benchmarks.worlds.mdps import KINDS, MDPS
from offrl.ope import constants, difference, quick_estimator, quick_value
from tests.ope.logs import estimate, holds, log, taking, trained


def mixed(mdp, table, share):
    return share * table + (1 - share) / mdp.moves.shape[1]


@cache
def clone(name, kind, sign):
    """A policy near the best (1) or the worst (-1), with its exact value."""
    mdp = MDPS[name]
    lessons = mdp.log(mixed(mdp, mdp.extreme(sign), 0.7), 150, kind, np.random.default_rng(0))
    policy = trained(lessons, algo="bc", gamma=mdp.gamma)
    return policy, mdp.value(mdp.table_of(policy, kind))


def random_log(name, kind, episodes, seed=1, **options):
    mdp = MDPS[name]
    return mdp.log(mixed(mdp, mdp.extreme(1), 0), episodes, kind, np.random.default_rng(seed), **options)


@pytest.mark.parametrize("probabilities", [True, False])
@pytest.mark.parametrize(
    ("name", "kind"), [*(("short", kind) for kind in KINDS), ("long", "integer"), ("ridge", "noisy")]
)
def test_a_clear_gain_on_a_well_covered_log_is_found(name, kind, probabilities):
    policy, truth = clone(name, kind, 1)
    found = estimate(policy, random_log(name, kind, 1_000 if name == "short" else 300, probabilities=probabilities))

    assert found.verdict == "better"
    assert found.value == pytest.approx(truth, rel=0.15)
    assert found.text().startswith("Verdict: better.")


def test_a_clear_loss_is_found():
    assert estimate(clone("short", "integer", -1)[0], random_log("short", "integer", 1_000)).verdict == "worse"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("short", "one-hot"),
        pytest.param("short", "noisy", marks=pytest.mark.long),  # Learnt features, as tables get.
        ("ledge", "integer"),
        ("deadline", "integer"),
    ],
)
def test_intervals_hold_the_truth_and_are_not_needlessly_wide(name, kind):
    mdp, (policy, truth) = MDPS[name], clone(name, kind, 1)
    gain = truth - mdp.value(mixed(mdp, mdp.extreme(1), 0))
    found = [estimate(policy, random_log(name, kind, 400, seed), distribution=False) for seed in range(40)]

    assert sum(holds(each.interval, truth) for each in found) >= 35
    assert sum(holds(each.gain_interval, gain) for each in found) >= 35
    assert np.median([np.ptp(each.interval) for each in found]) < 8 * np.std([each.value for each in found])


def test_an_action_that_was_never_logged_withholds_the_verdict():
    found = estimate(taking(1), log(*[[(0, 0, 1)]] * 200))

    assert found.verdict == "inconclusive"
    assert "never logged (1)" in found.reason
    assert holds(found.interval, 0.1)
    assert holds(found.interval, 1.9)


def test_an_action_shunned_in_one_state_cannot_hide_behind_a_gain_in_another():
    # Action 1 pays in state 0. The logger never takes it in state 1, where it may lose everything.
    episodes = [[(0, action, action), *[(2, 0, 0)] * 20, (1, 0, won * 10)] for action in (0, 1) for won in (0, 1)]
    found = estimate(taking(1, 1, 0), log(*episodes * 100))

    assert found.verdict == "inconclusive"
    assert "support" in found.reason
    assert holds(found.interval, 1)


def test_a_few_lucky_steps_are_not_a_gain():
    found = estimate(taking(1), log(*[[(0, 0, 0)], [(0, 0, 1)]] * 250, *[[(0, 1, 1)]] * 4))

    assert found.verdict == "inconclusive"
    assert "support" in found.reason
    assert "exploration" in found.advice


@pytest.mark.parametrize("kind", ["integer", "noisy"])
@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_handful_of_episodes_is_inconclusive_and_still_strict_json(kind, count):
    found = estimate(clone("short", kind, 1)[0], random_log("short", kind, 50), episodes=range(count))

    assert (found.verdict, found.episodes) == ("inconclusive", count)
    assert "too few episodes" in found.reason
    assert np.isfinite(json.loads(json.dumps(found.to_json(), allow_nan=False))["interval"]).all()
    assert "inconclusive" in found.text()


def test_a_state_that_the_observation_hides_is_found_in_the_past_actions():
    # The second reward repeats the first action, of which the second observation shows nothing.
    episodes = [[(0, first, 0), (1, second, first)] for first in (0, 1) for second in (0, 1)]
    found = estimate(taking(1, 0), log(*episodes * 100, probabilities=0.5))

    assert found.value == pytest.approx(1, abs=0.02) and holds(found.interval, 1)
    assert "The estimates adjust for past actions." in found.notes


def test_a_past_that_the_state_leaves_out_is_caught_by_the_importance_weights(monkeypatch):
    monkeypatch.setattr("offrl.ope.history.past", lambda *_: {})
    episodes = [[(0, first, 0), (1, second, first)] for first in (0, 1) for second in (0, 1)]
    found = estimate(taking(1, 0), log(*episodes * 100, probabilities=0.5))

    assert (found.estimators["fitted_q"], found.value) == pytest.approx((0.5, 1))
    assert any("disagree" in note for note in found.notes)


def test_logged_probabilities_undo_what_the_behaviour_policy_knew_and_did_not_record():
    # Half the patients recover whatever is done, and the logger treats those four times as often.
    episodes = [[(0, 1, 1)]] * 4 + [[(0, 0, 1)]] + [[(0, 1, 0)]] + [[(0, 0, 0)]] * 4
    found = estimate(taking(1), log(*episodes * 50, probabilities=([0.8] * 4 + [0.2] * 2 + [0.8] * 4) * 50))

    assert (found.value, found.verdict) == (pytest.approx(0.5), "inconclusive")


def test_the_luck_that_a_policy_was_trained_on_is_not_a_gain():
    rng = np.random.default_rng(0)
    states, actions, rewards = rng.integers(40, size=4_000), rng.integers(2, size=4_000), rng.normal(size=4_000)
    means = np.bincount(2 * states + actions, rewards) / np.bincount(2 * states + actions)
    policy = taking(*means.reshape(40, 2).argmax(1).tolist())
    data = log(*[[step] for step in zip(states, actions, rewards, strict=True)])
    found = estimate(policy, data, trained_on=True)

    assert estimate(policy, data).verdict == "better"
    assert found.verdict == "inconclusive"
    assert any("trained on" in note for note in found.notes)


@pytest.mark.parametrize(
    ("kind", "unit", "tolerance"),
    # Learning amplifies the rounding of float32 rewards, of which a power of two has none.
    [("integer", 1e-6, 1e-4), ("integer", 1e6, 1e-4), ("noisy", 2.0**-20, 1e-4), ("noisy", 1e6, 1e-2)],
)
def test_the_rewards_unit_changes_only_the_unit_of_the_result(kind, unit, tolerance):
    policy, data = clone("short", kind, 1)[0], random_log("short", kind, 300)
    scaled = replace(data, logged=replace(data.logged, rewards=data.logged.rewards * np.float32(unit)))

    assert np.divide(estimate(policy, scaled).interval, unit) == pytest.approx(
        estimate(policy, data).interval, rel=tolerance
    )


def test_a_paired_difference_tells_policies_apart_whose_intervals_overlap():
    rng = np.random.default_rng(0)
    luck, actions = 5 * rng.normal(size=2_000), rng.integers(2, size=2_000)
    data = log(*[[(0, 0, pay), (1, action, 0.3 * action)] for pay, action in zip(luck, actions, strict=True)])
    first, second = (estimate(taking(0, action), data) for action in (1, 0))

    assert first.interval[0] < second.interval[1]
    assert 0 < difference(first, second)[0] < 0.3 < difference(first, second)[1]
    assert holds(difference(first, first), 0)


def test_the_quick_value_ranks_policies_and_repeats_itself():
    data, episodes = random_log("short", "noisy", 600), np.arange(500)
    (best, high), (worst, low) = (clone("short", "noisy", sign) for sign in (1, -1))

    one, other = (quick_estimator(policy, data.select(episodes)) for policy in (best, worst))

    assert [quick_value(one, policy) for policy in (best, worst)] == pytest.approx([high, low], rel=0.2)
    assert quick_value(one, best) == quick_value(other, best)


def test_a_large_log_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(constants, "LARGEST", (1_000, 2**31))
    many = estimate(taking(0, gamma=0.5), log(*[[(0, 0, 1)] * 2] * 2_000))
    long = estimate(taking(0, gamma=0.5), log(*[[(0, 0, 1)] * 2_000] * 2, cut=True))

    assert (many.episodes, many.value, long.episodes, long.value) == pytest.approx((500, 1.5, 2, 2))
    assert all(any("1,000 of the 4,000 steps" in note for note in each.notes) for each in (many, long))


def hazard_log(episodes, hazards, pays, *, limit=np.inf, cuts=0.0, finals=False):
    """Each action ends the episode with its own chance, and pays only then. The logger tosses a coin."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        for step in itertools.count(1):
            action = rng.integers(2)
            ended = rng.random() < hazards[action]
            cut = not ended and (step == limit or rng.random() < cuts)
            rows.append((action, ended * pays[action], ended, cut))
            if ended or cut:
                break
    states = rng.integers(2, size=len(rows) + 1)
    names = ("actions", "rewards", "terminals", "timeouts")
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return offrl.Dataset.from_arrays(
        observations=states[:-1], next_observations=states[1:] if finals else None, **columns
    )


@pytest.mark.parametrize("finals", [False, True])
@pytest.mark.parametrize("ending", [{"limit": 6}, {"cuts": 0.2}])
def test_where_the_log_was_cut_changes_neither_the_value_nor_the_verdict(ending, finals):
    data = hazard_log(5_000, (0.05, 0.3), (1.0, 0.6), finals=finals, **ending)
    found = estimate(taking(0, 0, gamma=0.9), data)
    # A step pays p and goes on with chance 1 - h, so the value is p / (1 - 0.9 (1 - h)).
    truth, logger = 0.05 / (1 - 0.9 * 0.95), 0.115 / (1 - 0.9 * 0.825)
    assert holds(found.interval, truth) and holds(found.gain_interval, truth - logger)
    assert found.baseline == pytest.approx(logger, abs=0.015)
    assert (found.verdict, found.horizon) == ("worse", None)
    assert f"{5_000 - data.logged.terminated.sum():,} of 5,000 episodes were truncated" in found.text()
    assert "up to the cuts" in found.text() and "random sample" not in found.text()


def test_an_outcome_that_only_the_last_step_gives_is_a_deadline():
    actions = np.random.default_rng(0).integers(2, size=900)
    last = np.arange(900) % 3 == 2
    won = last & (actions == 1)
    data = offrl.Dataset.from_arrays(
        observations=np.arange(900) % 2, actions=actions, rewards=won * 1.0, terminals=won, timeouts=last & ~won
    )
    found = estimate(taking(1, 1), data)
    assert (found.verdict, found.horizon) == ("better", 3)
    assert (found.value, found.baseline) == pytest.approx((1, won.sum() / 300), abs=1e-3)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.long
def test_a_behaviour_policy_that_acts_on_what_pays_gives_a_crude_policy_no_gain(probabilities):
    def draw(seed):
        rng = np.random.default_rng(seed)
        features = rng.standard_normal((3_000, 20), "f4")
        chances = 1 / (1 + np.exp(-2 * features[:, 0]))
        actions = rng.random(3_000) < chances
        return offrl.Dataset.from_arrays(
            observations=features,
            actions=actions.astype(int),
            rewards=features[:, 0] + rng.normal(0, 0.3, 3_000),  # No action changes it.
            terminals=np.arange(3_000) % 5 == 4,
            action_probs=np.where(actions, chances, 1 - chances) if probabilities else None,
        )

    policy = trained(draw(99), hidden=(16,), steps=100, lr=1e-3)
    verdicts = [estimate(policy, draw(seed), distribution=False).verdict for seed in range(10)]
    assert verdicts.count("inconclusive") >= 9


def test_eight_times_the_episodes_give_about_a_third_of_the_width():
    policy = clone("long", "integer", 1)[0]
    widths = [
        np.ptp(estimate(policy, random_log("long", "integer", n), distribution=False).gain_interval) for n in (100, 800)
    ]

    assert 0.25 < widths[1] / widths[0] < 0.45


def test_an_inconclusive_verdict_says_what_would_help_most():
    coins = [[(0, action, won + 0.1 * action)] for action in (0, 1) for won in (0, 1)]
    small = estimate(taking(1), log(*coins * 10))
    stray = estimate(taking(2, num_actions=3), log(*coins * 50, num_actions=3))
    rigid = estimate(taking(1), log(*coins[:2] * 100))

    assert "More episodes" in small.advice and f"{small.episodes_needed:,}" in small.text().splitlines()[1]
    assert estimate(taking(1), log(*coins * (small.episodes_needed // 4))).verdict == "better"
    assert estimate(taking(1), log(*coins * (small.episodes_needed // 8))).verdict == "inconclusive"
    assert ("nearer" in stray.advice, "exploration" in rigid.advice) == (True, True)
    assert stray.episodes_needed is rigid.episodes_needed is None


def confounded(chances):
    """A hidden coin makes action 1's chance 0.8 or 0.2, and is all that the reward depends on."""
    rng = np.random.default_rng(0)
    coin = rng.integers(2, size=2_000)
    score = np.where(coin, 0.8, 0.2)
    actions = (rng.random(2_000) < score).astype(int)
    steps = [[(0, action, 1 - hidden)] for action, hidden in zip(actions, coin, strict=True)]
    return log(*steps, probabilities=chances(score, actions))


def test_a_propensity_score_is_not_taken_for_the_logged_actions_chance():
    with pytest.raises(offrl.DatasetError, match=r"do not fit the actions.*1 - score"):
        estimate(taking(0), confounded(lambda score, _: score))
    found = estimate(taking(0), confounded(lambda score, actions: np.where(actions, score, 1 - score)))

    assert (found.verdict, holds(found.interval, 0.5)) == ("inconclusive", True)


def test_chances_of_one_beside_varied_actions_are_not_believed():
    found = estimate(taking(0), confounded(lambda *_: 1.0))

    assert found.support["logging_policy"] == "fitted"
    assert any("too high" in note for note in found.notes)


def test_the_tails_of_a_bold_policy_and_of_its_careful_twin_lie_in_their_intervals():
    # Two steps. Action 0 pays 0.4, and action 1 pays 1 four times in five: 0 in 4% of episodes, and 1 in 32%.
    truths = {0: [0.8] * 3, 1: [0.01 / 0.05, 0.06 / 0.1, 0.21 / 0.25]}
    held = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(500, 2))
        pays = np.where(actions, rng.random((500, 2)) < 0.8, 0.4)
        data = log(*[list(zip((0, 1), *each, strict=True)) for each in zip(actions, pays, strict=True)])
        for action, truth in truths.items():
            tails = estimate(taking(action, action), data).tails
            held += [holds(tail["interval"], x) for tail, x in zip(tails.values(), truth, strict=True)]

    assert list(tails) == ["0.05", "0.1", "0.25"]
    assert np.ptp(tails["0.25"]["interval"]) < 0.6
    assert np.mean(held) >= 0.9
