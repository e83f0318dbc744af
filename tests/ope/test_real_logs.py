"""Logs as people make them: with trends, changes of practice, clusters, weights, hidden state and hidden causes."""

import numpy as np
import pandas as pd
import pytest

import offrl
from benchmarks.worlds import therapy
from benchmarks.worlds.world import recipe
from offrl.ope import Estimator, history
from offrl.ope.practice import _unrest
from offrl.ope.rows import LogRows
from offrl.ope.sensitivity import bias_variance, strength
from tests import cases
from tests.evaluation.toys import facts, refusal, run
from tests.ope.logs import holds
from tests.ope.logs import log as written

debts = recipe("debts")


def judged(log, **options):
    return offrl.evaluate(None, data=log, policy_column="rule", **options)


def once(log, **field):
    return judged(log, one_step=True, field=field)


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize(
    "spelt",
    [
        lambda log: log,
        lambda log: log.assign(date=log.date.dt.strftime("%d/%m/%Y")).sample(frac=1, random_state=0),
        lambda log: log.rename(columns={"date": "Order Date"}),
        lambda log: log.assign(date=log.date.dt.strftime("%Y%m%d").astype(int)),
        lambda log: log.assign(date=(log.date - pd.Timestamp(0)).dt.total_seconds() * 1000),
        lambda log: log.assign(date=(log.date - pd.Timestamp("1899-12-30")).dt.days),
        lambda log: log.rename(columns={"date": "sent_on"}),
        lambda log: log.assign(date=log.date.mask(log.age == 30)),
    ],
)
def test_a_harmful_offer_that_spread_in_a_rising_season_is_not_better(spelt):
    found = once(spelt(cases.rollout(rng()).drop(columns="chance")))

    assert found["verdict"] != "better" and -0.12 < found["gain"] < 0
    assert found["baseline_since"] >= "2025-11-19"


def test_a_time_that_may_be_an_outcome_is_asked_about_and_as_a_feature_is_not_to_be_left_out():
    log = cases.rollout(rng()).drop(columns="chance")
    counted = log.assign(time=(log.date - log.date.min()).dt.days).drop(columns="date")
    with pytest.raises(offrl.DatasetError, match=r"--field time=time, or --field time= for none"):
        once(counted)
    assert once(counted, time="time")["baseline_since"] >= 49
    warnings = offrl.load_dataset(log, one_step=True, field={"observation": "age,date"}).warnings
    assert any("--field time=date" in warning for warning in warnings)


@pytest.mark.parametrize("name", ["delivery_date", "week"])
def test_beside_named_features_a_date_that_goes_with_actions_and_rewards_is_asked_about(name):
    log = cases.rollout(rng())
    log[name] = log.pop("date") if "date" in name else log.pop("date").dt.isocalendar().week.astype(int)
    with pytest.raises(offrl.DatasetError, match=f"--field time={name}"):
        once(log, observation="age")


@pytest.mark.parametrize("kind", cases.BUSY)
def test_an_offer_that_is_made_at_busy_times_is_not_better_and_no_change_of_practice(kind):
    log = cases.routine(rng(), kind)
    found = once(log)

    assert found["verdict"] != "better" and holds(found["gain_interval"], -0.1 * (log.action == "old").mean())
    assert found["baseline_since"] is None


def test_idle_stores_do_not_hide_a_curved_rule_that_made_the_offer_to_the_best_customers():
    errors = []
    for random in map(rng, range(3)):
        log = pd.DataFrame(random.normal(size=(4_000, 4))).add_prefix("x")
        log["store"], worth = [f"s{x}" for x in random.integers(100, size=4_000)], log.x0 * log.x1
        log["action"] = 1 * (random.random(4_000) < np.where(worth > 0, 0.9, 0.1))
        found = once(log.assign(reward=2 * worth - 0.5 * log.action + random.normal(size=4_000), rule=1))
        errors.append(found["gain"] + 0.5 * (1 - log.action.mean()))

    assert abs(np.mean(errors)) < 0.06  # Twice their mean's standard error.


def test_a_coin_that_was_followed_on_the_whole_but_not_on_weekends_is_not_randomised_evidence():
    log = cases.routine(rng(), "weekends")
    share = (log.action == "new").mean()
    found = once(log.assign(coin=np.where(log.action == "new", share, 1 - share)), action_prob="coin")

    assert found["evidence"] == "observational" and holds(found["gain_interval"], -0.1 * (1 - share))


def test_a_routine_does_not_hide_a_change_of_practice():
    log = cases.routine(rng(), "paydays")
    late = (log.timestamp >= "2024-05-10") & (rng(1).random(len(log)) < 0.5)

    assert once(log.assign(action=log.action.mask(late, "old")))["baseline_since"].startswith(
        ("2024-05-09", "2024-05-10")
    )


def test_since_sets_what_todays_practice_is(tmp_path):
    log = cases.rollout(rng()).drop(columns="chance")
    log.to_csv(tmp_path / "log.csv", index=False)
    command = "eval", "--dataset", tmp_path / "log.csv", "--one-step", "--policy-column", "rule", "--since"
    whole, late = facts(*command, "2025-10-01"), facts(*command, "29 Oct 2025")

    assert holds(whole["gain_interval"], -0.15) and whole["verdict"] == "worse"
    assert (late["baseline_since"], late["episodes"]) == ("2025-10-29", (log.date >= "2025-10-29").sum())
    assert late["baseline"] == pytest.approx(log.reward[log.date >= "2025-10-29"].mean())
    assert "Write it as in 2025-10-01" in refusal(*command, "03/11/2025")
    assert "earlier time" in refusal(*command, "2027-01-01")
    with pytest.raises(offrl.ConfigError, match="--field time=NAME"):
        judged(log.drop(columns="date"), one_step=True, since="2025-11-01")


def switching(seed, change, *, n=6000):
    """The offer pays the young. ``change`` says who gets it from week 31 on."""
    random = rng(seed)
    week, age = random.integers(1, 53, n), random.normal(size=n)
    age += week / 26  # The customers change, which is no change of practice.
    chance = np.where(week < 31, np.where(age < 1, 0.3, 0.7), change(age))
    offer = random.random(n) < chance
    reward = offer * np.where(age < 1, 1, -1) + random.normal(size=n)
    columns = {"when": [f"week {x}" for x in week], "age": age, "action": offer, "reward": reward}
    return pd.DataFrame(columns | {"rule": random.random(n) < change(age)})


@pytest.mark.parametrize(
    ("change", "since"),
    [
        (lambda age: np.where(age < 1, 0.3, 0.7), None),
        (lambda age: np.where(age < 1, 0.5, 0.9), "week 31"),
        (lambda age: np.where(age < 1, 0.9, 0.4), "week 31"),
    ],
    ids=["none", "in how many", "in who"],
)
def test_todays_own_rule_gains_nothing_over_todays_practice(change, since):
    found = once(switching(0, change), time="when")

    assert found["baseline_since"] == since and holds(found["gain_interval"], 0)


def test_a_change_in_who_is_chosen_is_found_among_many_features():
    random = rng()
    idle, x, day = random.normal(size=(8000, 10)), random.normal(size=8000), random.integers(100, size=8000)
    log = (
        pd.DataFrame(np.hstack([idle, idle + random.normal(0, 0.3, idle.shape)])).add_prefix("f").assign(x=x, when=day)
    )
    log["action"] = random.random(8000) < np.where(day < 60, 0.5, np.where(x > 0, 0.9, 0.1))
    found = once(log.assign(reward=log.action * x + random.normal(size=8000), rule=x > 0), time="when")

    assert found["baseline_since"] == 60


@pytest.mark.long
def test_a_change_of_strategy_is_found_among_episodes_that_span_it():
    log = debts.make_log(heed=0)
    today = debts.practice("new")(log.assign(_day=0, _note=False, _heed=0, _u=rng().random(len(log))))
    found = judged(log.assign(rule=today), field=debts.FIELDS, per="step")

    assert found["baseline_since"] == "2024-11-16"
    assert found["verdict"] == "inconclusive" and holds(found["gain_interval"], 0)


@pytest.mark.parametrize("field", [{}, {"episode": "school_id"}, {"cluster": "school_id"}])
@pytest.mark.long
def test_schools_that_were_randomised_whole_seldom_get_a_verdict(field):
    found = [once(cases.schools(rng(seed)), **field) for seed in range(12)]

    assert sum(each["verdict"] != "inconclusive" for each in found) <= 1
    assert any("as 40 clusters" in note for note in found[0]["notes"])


@pytest.mark.long
def test_features_that_tell_the_clusters_apart_do_not_hide_their_noise():
    def log(seed):
        frame, traits = cases.schools(rng(seed)), rng(seed).normal(size=(140, 3))
        return frame.assign(**dict(zip(["size", "funding", "staff"], traits[frame.school_id].T, strict=True)))

    assert sum(holds(once(log(seed), cluster="school_id")["gain_interval"], 0) for seed in range(20)) >= 18


def test_a_pupil_who_crosses_over_does_not_hide_the_schools():
    log = cases.schools(rng())
    log.loc[0, "action"] = log.action[log.action != log.action[0]].iloc[0]

    assert offrl.load_dataset(log, one_step=True).num_clusters == 40
    renamed = log.rename(columns={"school_id": "restaurant"})
    assert offrl.load_dataset(renamed, one_step=True, field={"observation": "age"}).num_clusters == 40


def test_a_confounder_whose_numbers_are_codes_is_adjusted_for():
    random = rng()
    store, level = random.integers(30, size=6000), random.normal(size=30)
    action = random.random(6000) < np.where(level > 0, 0.8, 0.2)[store]
    log = pd.DataFrame({"outlet": 100 + store, "action": action, "reward": level[store] + random.normal(size=6000)})

    assert holds(once(log.assign(rule=True), confounder="outlet")["gain_interval"], 0)


def test_few_clusters_give_no_verdict_and_are_found_under_a_plain_name():
    log = cases.schools(rng(), count=6, pupils=200).rename(columns={"school_id": "School"})

    assert once(log)["reason"].startswith("There are too few clusters (6,")


def test_a_confounder_is_adjusted_for_though_it_is_no_feature():
    random = rng()
    ward = random.choice(["North", "north ", "South"], 4000)
    ill = ward == "South"
    treated = random.random(4000) < np.where(ill, 0.8, 0.2)
    log = pd.DataFrame({"ward": ward, "age": random.normal(size=4000), "action": treated, "rule": True})
    log["reward"] = 0.5 * treated - 3 * ill + random.normal(size=4000)
    found = once(log, observation="age", confounder="ward")

    assert once(log, observation="age")["verdict"] == "worse"
    assert found["verdict"] == "better" and holds(found["gain_interval"], 0.5 * 0.6)
    assert next(iter(found["feature_strengths"])) == "ward"


def test_weights_restore_a_log_from_which_most_failures_were_dropped():
    random = rng()
    offer = random.random(60_000) < 0.3
    won = random.random(60_000) < np.where(offer, 0.06, 0.03)
    log = pd.DataFrame({"age": random.normal(size=60_000), "action": offer, "reward": 1 * won, "rule": True})
    kept = log.assign(counts=np.where(won, 1, 10))[won | (random.random(60_000) < 0.1)]
    found = once(kept, weight="counts")

    assert holds(found["interval"], 0.06) and holds(found["gain_interval"], 0.021)
    assert found["logged_value"] == pytest.approx(np.average(kept.reward, weights=kept.counts))
    assert found["tails"]["0.25"]["baseline"] == 0 and found["distribution"]["log"][90] == 0


@pytest.mark.long
def test_a_trial_with_hidden_state_gets_intervals_that_hold():
    def found(seed):
        log = therapy.trial(3000, seed=seed)
        field = {"episode": "patient", "step": "visit", "action": "drug", "observation": therapy.SIGNS}
        return judged(log.assign(rule=therapy.likeliest(log)), field=field, episode_end="terminated", gamma=1)

    results = [found(seed) for seed in range(10)]

    assert {each["verdict"] for each in results} == {"better"}
    assert sum(holds(each["interval"], 57.9) for each in results) >= 8
    assert sum(holds(each["tails"]["0.1"]["interval"], -48) for each in results) >= 9


def test_stopping_a_mail_that_pays_back_faintly_in_later_weeks_is_not_better():
    random, customers, weeks = rng(), 20_000, 10
    mailed, size = random.integers(2, size=(customers, weeks)), random.normal(size=(customers, 1))
    lags = np.arange(weeks) - np.arange(weeks)[:, None]
    effects = np.where(lags > 0, 0.025 * 0.6 ** (lags - 1.0), -0.03 * (lags == 0))
    reward = size / 5 + mailed @ effects + random.normal(size=mailed.shape)
    log = pd.DataFrame({"episode": np.repeat(range(customers), weeks), "size": size.repeat(weeks), "rule": 0})
    log = log.assign(action=mailed.ravel(), reward=reward.ravel())

    found = judged(log, field={"observation": "size"}, episode_end="terminated", gamma=1)

    assert found["verdict"] != "better" and holds(found["gain_interval"], -effects.sum() / 2)


def test_the_best_rule_for_a_funnel_is_better():
    found = judged(cases.funnel(rng()), field={"episode": "customer", "observation": "stage"})

    assert (found["verdict"], found["value"]) == ("better", pytest.approx(0.99**23))
    assert np.ptp(found["interval"]) < 0.05


def test_a_click_rate_on_a_thin_log_lies_within_what_the_rewards_allow():
    random = rng()
    age = random.normal(size=600)
    shown = random.random(600) < np.where(age > 0, 0.01, 0.2)
    found = once(pd.DataFrame({"age": age, "action": shown, "reward": random.random(600) < 0.05, "rule": True}))

    assert 0 <= found["interval"][0] <= found["interval"][1] <= 1


def trial(chances, actions=2, n=1500):
    random = rng()
    score = chances(random, n)
    action = (random.random(n) < score) * random.integers(1, actions, n)
    log = pd.DataFrame({"age": random.normal(size=n), "action": action, "rule": 1, "score": score})
    own = np.where(action, score / (actions - 1), 1 - score)
    return log.assign(reward=(action == 1) + random.normal(size=n), own=own)


@pytest.mark.parametrize("actions", [2, 3])
@pytest.mark.parametrize("chances", [lambda _, n: np.full(n, 0.6), lambda random, n: random.uniform(0.3, 0.7, n)])
def test_only_the_chance_of_the_action_that_was_taken_is_randomised_evidence(chances, actions):
    log = trial(chances, actions)
    with pytest.raises(offrl.DatasetError, match="1 - score"):
        once(log, action_prob="score", observation="age")
    keys = "evidence", "recommendation"
    randomised, observed = once(log, action_prob="own", observation="age"), once(log, observation="age")

    assert [randomised[key] for key in (*keys, "robustness")] == ["randomised", "launch", None]
    assert [observed[key] for key in keys] == ["observational", "test"]


def test_a_propensity_that_nobody_vouched_for_launches_nothing():
    log = (
        trial(lambda random, n: random.uniform(0.3, 0.7, n)).drop(columns="score").rename(columns={"own": "propensity"})
    )

    assert [once(log, **field)["recommendation"] for field in ({}, {"action_prob": "propensity"})] == ["test", "launch"]


def test_a_coin_that_the_actions_did_not_follow_is_not_randomised_evidence():
    log = trial(lambda _, n: np.full(n, 0.5), actions=3)
    log["action"] = np.where(
        rng(1).random(len(log)) < 0.5, np.digitize(log.age, [-0.43, 0.43]), rng(2).integers(3, size=len(log))
    )

    assert once(log.assign(own=1 / 3), action_prob="own", observation="age")["evidence"] == "observational"


def test_the_bound_for_a_hidden_factor_is_worked_by_hand():
    # Treating all of four cases, of which two were: the gain's weights are 1/4 and -1/4, and the errors 2 and -2.
    weights, ratios = np.array([1, 1, -1, -1]) / 4, np.array([2.0, 2, 0, 0])

    assert bias_variance(np.ones(4), weights, ratios, np.array([2.0, -2, 0, 0])) == pytest.approx(4, rel=1e-5)
    assert strength(1, 2) == pytest.approx(0.5)  # 0.5 * 0.5 / (1 - 0.5) * 2 = 1
    assert strength(0, 2) == 0


def test_a_factor_that_made_the_whole_gain_has_about_the_strength_that_would_overturn_it(tmp_path):
    random = rng()
    note = random.choice([-1, 1], 20_000)
    action = random.random(20_000) < 0.5 + 0.25 * note  # It explains a quarter of the actions, and of the rewards.
    log = pd.DataFrame({"age": random.normal(size=20_000), "note": note, "action": action, "rule": True})
    log["reward"] = note + random.normal(0, 3**0.5, 20_000)
    hidden, known = once(log, observation="age"), once(log, observation="age,note")

    assert (hidden["verdict"], hidden["recommendation"]) == ("better", "test")
    assert hidden["robustness"] == pytest.approx(0.23, abs=0.03)
    assert known["feature_strengths"] == pytest.approx({"note": 0.23, "age": 0}, abs=0.03)
    log.drop(columns="note").to_csv(tmp_path / "log.csv", index=False)
    text = run("eval", "--dataset", tmp_path / "log.csv", "--one-step", "--policy-column", "rule").stdout
    assert "test it first" in text and "A hidden factor that explained 2" in text


def test_the_summaries_of_the_past_are_worked_by_hand():
    log = LogRows.of(written([(0, 1, 1), (0, 0, 2), (0, 1, 4), (0, 1, 0)], [(0, 1, 8)], cut=True), gamma=1)
    repeats = history.repeats(log, np.tile(np.float32([0, 1]), (5, 1)), [0, 0.6, 0.95])

    assert history.traces(log, log.store.rewards[:, None], 0.5)[:, 0].tolist() == [0, 1, 2.5, 5.25, 0, 2.625, 8]
    assert repeats[3] == pytest.approx([1, 1 + 0.6**2, 1 + 0.95**2, 1, 1 + 0.95**2])
    assert repeats[2] == pytest.approx([0, 0.6, 0.95, 1, 0.95])
    assert not repeats[4].any()
    assert history.ramps(log, log.steps)[5].tolist() == [1, 1, 1]  # Step 4 is as the last that was acted at.


def test_a_trend_widens_the_value_by_its_spread_at_each_step_after_the_log():
    # Episodes begin on each of 40 days, and a day pays its number. They are cut with 0.5 + 0.25 + ... steps to come.
    rows = [(case, step, case // 20 + step) for case in range(800) for step in range(2)]
    log = pd.DataFrame(rows, columns=["episode", "step", "time"]).assign(action=0, state=0)
    estimator = Estimator(offrl.load_dataset(log.assign(reward=log.time), episode_end="truncated"), gamma=0.5)

    assert estimator.drift(estimator.rewards) == pytest.approx(np.arange(40).std(), rel=0.01)
    assert estimator.drift(0 * estimator.rewards + 3) == pytest.approx(0, abs=0.01)


def test_those_who_left_at_once_still_count_among_the_starts():
    # Half of those in state 1 stop before their first step is whole. A state pays its number at each of two steps.
    rows = [(case, step, case % 2) for case in range(400) for step in range(1 if case % 4 == 1 else 2)]
    log = pd.DataFrame(rows, columns=["episode", "step", "state"]).assign(action=0, rule=0)
    found = judged(log.assign(reward=log.state, done=log.step == 1), gamma=1)

    assert (found["value"], found["baseline"]) == pytest.approx((1, 1))


def test_a_log_of_more_than_300_000_steps_is_used_whole():
    actions = rng().integers(2, size=320_000)
    data = offrl.Dataset.from_arrays(
        observations=0 * actions, actions=actions, rewards=actions, terminals=1 + 0 * actions
    )

    assert Estimator(data, gamma=1).log.acted == 320_000


@pytest.mark.parametrize(
    "inside",
    [
        lambda x: x[:, 0] > 0.2,
        lambda x: x[:, 0] ** 2 + x[:, 1] ** 2 < 1.4,
        lambda x: (x[:, 0] > 0) ^ (x[:, 1] > 0),
        lambda x: x[:, 0] + x[:, 1] - x[:, 2] > 0.2,
    ],
    ids=["threshold", "ring", "xor", "diagonal"],
)
def test_a_useless_offer_that_went_to_a_better_tier_is_not_better(inside):
    random = rng()
    tier = inside(x := random.normal(size=(4_000, 5)))
    action = 1 * (random.random(len(x)) < np.where(tier, 0.9, 0.1))
    log = pd.DataFrame(x, columns=list("uvwyz")).assign(action=action, reward=4 * tier + random.normal(size=len(x)))

    found = once(log.assign(rule=1))

    assert holds(found["gain_interval"], 0) and abs(found["gain"]) < 0.3  # The plain difference is about 1.7.
    assert "The estimates adjust for sharp boundaries." in found["notes"]


@pytest.mark.parametrize("shift", [0, 0.3])
def test_campaigns_on_odd_days_are_no_change_of_practice_and_hide_none(shift):
    random = rng()
    day, campaign = random.integers(120, size=6_000), random.random(120) < 0.25
    action = 1 * (random.random(len(day)) < np.where(campaign[day], 0.6, 0.2) + shift * (day >= 80))
    log = pd.DataFrame({"date": pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D"), "action": action, "rule": 1})

    since = once(log.assign(age=random.normal(size=len(day)), reward=random.normal(size=len(day))))["baseline_since"]

    assert "2025-03-12" <= since <= "2025-04-01" if shift else since is None


def test_the_unrest_between_stretches_leaves_out_the_two_largest_moves():
    means, counts = np.array([[0.0], [1], [0], [9], [0]]), np.full(5, 4)

    assert _unrest(means * 4, counts) == pytest.approx([1 / (1 / 4 + 1 / 4)])
