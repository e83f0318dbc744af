"""A guess that could change the verdict is a question, each of its answers works, and a plain table gets none."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import offrl
from benchmarks.worlds.world import recipe
from offrl import DatasetError, load_dataset
from offrl.data.tables.association import associated, binned, ranks, unexplained
from tests import cases
from tests.data.logs import flat
from tests.data.tables import DECISIONS, WORLD, said
from tests.evaluation.toys import facts, refusal


def case(name, **size):
    return getattr(cases, name)(np.random.default_rng(0), **size)


def asked(frame, **options):
    with pytest.raises(DatasetError, match=r"\?") as question:
        load_dataset(frame, **options)
    return str(question.value)


def doubted(frame, **options):
    return re.findall(r"^  (.+?): ", asked(frame, **options), re.M)


def offered(question, role):
    return [
        shlex.split(x)[0].partition("=")[2].rstrip(",")
        for x in re.findall(rf"--field ((?:\"|'){role}=.*|{role}=[^ \n]*)", question)
    ]


@pytest.fixture(scope="module")
def subscriptions():
    return WORLD["export"](months=10, joining=150).sort_values(["customer_id", "month"]).reset_index(drop=True)


def test_the_analysis_of_variance_worked_by_hand():
    values, groups = np.array([1.0, 3, 3, 7, 11]), np.array([0, 0, 2, 2, 2])

    assert ranks(values).tolist() == [0.1, 0.4, 0.4, 0.7, 0.9]
    assert unexplained(values, groups) == (1 + 1 + 16 + 0 + 16) / (5 - 2)
    # Two groups that explain everything have a chi-square of their size, and the mark is 1 + 4 * sqrt(2) + 8.
    assert [associated(np.arange(n) % 2.0, np.arange(n) % 2) for n in (14, 16)] == [False, True]
    assert np.bincount(binned(np.r_[np.zeros(20), np.arange(1.0, 20), np.nan])).tolist() == [0, 20, 10, 9, 1]


def test_a_baseline_in_the_reward_is_asked_about_and_with_it_the_verdict_is_right(tmp_path):
    case("change_score").to_csv(tmp_path / "log.csv", index=False)
    command = (
        "eval",
        "--dataset",
        tmp_path / "log.csv",
        "--policy-column=rule",
        "--one-step",
        "--field=reward=after - before",
    )

    assert offered(refusal(*command), "observation") == ["age", "age,after", "age,before", "age,after,before"]
    low, high = facts(*command, "--field=observation=age,before")["gain_interval"]
    assert low < -0.5 < high < 0


def test_a_second_outcome_is_asked_about_and_without_it_the_gain_is_found():
    frame, options = case("mailing"), {"one_step": True, "policy_column": "rule"}
    with pytest.raises(DatasetError, match="Was bought known") as question:
        offrl.evaluate(None, data=frame, field={"reward": "spend"}, **options)
    without, _ = offered(str(question.value), "observation")

    low, high = offrl.evaluate(None, data=frame, field={"reward": "spend", "observation": without}, **options)[
        "gain_interval"
    ]
    assert 0 < low < 2.5 < high


def test_a_noisy_copy_of_the_reward_and_what_a_collector_fills_in_later_are_asked_about():
    field = {"episode": "account_ref", "action": "treatment", "terminated": "status != 'OPEN'"}
    field["reward"] = "amount_paid * (not missing(amount_paid)) - contact_cost"

    assert doubted(case("invoices"), one_step=True) == ["invoice"]
    assert doubted(recipe("debts").make_log(600), field=field) == ["balance_after", "days_to_next"]


def by_customer(log, column):
    return log.groupby("customer_id")[column]


@pytest.mark.parametrize(
    "make",
    [
        lambda log: log.revenue * 100,
        lambda log: -np.exp(log.revenue / 9),
        lambda log: pd.qcut(log.revenue.rank(method="first"), 8, labels=list("abcdefgh")).astype(str),
        lambda log: log.churned.map({True: "gone", False: "here"}),
        lambda log: log.usage.fillna(50).mask(log.churned),
        lambda log: by_customer(log, "revenue").transform("sum"),
        lambda log: by_customer(log, "revenue").cumsum(),
        lambda log: by_customer(log, "revenue").shift(-1),
        lambda log: by_customer(log[::-1], "revenue").cumsum(),
        lambda log: by_customer(log, "churned").transform("max"),
        lambda log: by_customer(log, "churned").transform("size"),
        lambda log: log.addon_spend * 50 + log.revenue,
        lambda log: log.contact_channel.str.upper() + " campaign",
    ],
)
def test_whatever_is_computed_from_what_followed_is_asked_about(subscriptions, make):
    frame = subscriptions.assign(extra=make(subscriptions)).sample(frac=1, random_state=0)
    field = DECISIONS | {"terminated": "churned"}

    assert "extra" in doubted(frame, field=field)
    named = load_dataset(frame, field=field | {"observation": "addon_spend,extra"})
    assert "Check that the feature extra was known" in said(named)


def test_the_steps_of_a_funnel_are_asked_about():
    rng = np.random.default_rng(0)
    mail = rng.random(30_000) < 0.5
    opened, visit = mail & (rng.random(30_000) < 0.3), rng.random(30_000) < 0.1 + 0.05 * mail
    spend = visit * (rng.random(30_000) < 0.05 + 0.1 * opened) * rng.gamma(4, 25, 30_000)
    frame = pd.DataFrame({"age": rng.integers(18, 80, 30_000), "opened": opened, "visit": visit, "action": mail})

    assert doubted(frame.assign(reward=spend), one_step=True) == ["opened", "visit"]


def test_a_left_out_column_that_confounds_is_asked_about():
    rng = np.random.default_rng(0)
    clinic = rng.integers(8, size=2_000)
    frame = pd.DataFrame({"age": rng.random(2_000), "action": rng.random(2_000) < 0.1 + clinic / 10})
    frame["reward"] = clinic + rng.normal(size=2_000)

    assert "observation=age,clinic_id --categorical clinic_id" in asked(frame.assign(clinic_id=clinic), one_step=True)
    assert doubted(frame.assign(state=rng.integers(50, size=2_000), size=clinic, z=1), one_step=True) == ["size"]
    assert load_dataset(frame.assign(clinic_id=rng.permutation(clinic)), one_step=True).feature_names == ("age",)


@pytest.mark.parametrize("seed", range(30))
def test_a_plain_table_needs_no_answer(seed):
    """Strong confounders, lagged features, a fee that is paid each month, and running totals of the past."""
    rng = np.random.default_rng(seed)
    count, length, noise = rng.choice([30, 300, 3_000]), rng.choice([1, 3, 12]), rng.uniform(0.5, 2)
    frame = pd.DataFrame({"customer_id": np.arange(count).repeat(length), "step": np.tile(range(length), count)})
    rows, who = len(frame), frame.customer_id
    frame = frame.assign(
        fee=rng.choice([1, 2, 4], count)[who], size=rng.normal(size=count)[who], x=rng.normal(size=rows)
    )
    frame = frame.assign(sick=rng.random(rows) < 0.3, region=rng.choice(list("NSEW"), count)[who])
    frame["action"] = 1 * (rng.random(rows) < 1 / (1 + np.exp(-rng.normal() * frame.x - frame.sick)))
    frame["reward"] = frame.fee + frame.x * (1 + frame.action) / 2 - frame.sick + noise * rng.normal(size=rows)
    frame["last_x"], frame["last_reward"] = (by_customer(frame, name).shift() for name in ("x", "reward"))
    frame["so_far"] = by_customer(frame, "reward").cumsum() - frame.reward
    frame["left"] = (rng.random(rows) < 0.05 + 0.2 * frame.sick) | (frame.step == length - 1)
    frame = frame[by_customer(frame, "left").cumsum() - frame.left == 0].sample(frac=1, random_state=seed)
    data = load_dataset(frame, field={"episode": "customer_id", "terminated": "left"})

    assert {"fee", "size", "x", "sick", "region"} <= set(data.feature_names)


def test_what_the_row_before_showed_is_no_leak(subscriptions):
    steady = subscriptions.assign(fee=by_customer(subscriptions, "addon_spend").transform("first"))
    data = load_dataset(steady.assign(revenue=steady.fee), field=DECISIONS)

    assert "fee" in data.feature_names


def test_censored_is_cut_off_and_deaths_end_an_episode():
    frame, field = case("survival"), {"episode": "id", "action": "treatment", "reward": "-outcome"}
    data = load_dataset(frame, field=field)

    assert (data.store.terminated.sum(), data.store.rewards.sum()) == (frame.outcome.sum(), -frame.outcome.sum())
    assert data.feature_names == ("age", "period")
    assert offered(asked(frame.rename(columns={"censored": "gone"}), field=field), "terminated")[:2] == [
        "gone",
        "outcome",
    ]
    lost = frame.rename(columns={"censored": "dropped_out"}).assign(outcome=frame.age)
    assert "--field truncated=dropped_out" in asked(lost, field=field)


@pytest.mark.parametrize("observation", [{}, {"observation": "age"}])
def test_stops_that_follow_a_pattern_are_asked_about(observation):
    frame = case("survival").drop(columns=["censored", "period"])
    field = {"episode": "id", "action": "treatment", "reward": "gain"} | observation

    for gain in frame.age + 100 * (frame.id != frame.id.shift(-1)), frame.index % 7:
        assert "--episode-end terminated" in asked(frame.drop(columns="outcome").assign(gain=gain), field=field)
    idle = frame.drop(columns="outcome").assign(gain=frame.index % 7, treatment=frame.index % 2)
    assert not load_dataset(idle, field=field).logged.terminated.any()


def test_a_countdown_and_a_time_out_are_asked_about():
    frame, field = case("countdown"), {"episode": "drive", "observation": "down"}

    assert "--field time= to keep the file's order" in asked(frame, field=field, episode_end="terminated")
    field["time"] = ""
    assert "--field truncated= for none" in asked(frame, field=field, episode_end="terminated")
    data = load_dataset(frame, field=field | {"truncated": ""}, episode_end="terminated")
    assert (data.num_episodes, data.store.rewards.tolist()) == (60, frame.reward.tolist())


def test_dates_that_fall_in_a_table_with_no_episodes_are_asked_about():
    frame = pd.DataFrame({"date": pd.date_range("2024", periods=9)[::-1], "obs": 0.5, "action": 0, "reward": 1})

    assert "--field time=date" in asked(frame, episode_end="truncated")


def test_a_lone_letter_as_the_reward_and_a_later_stages_features_are_asked_about():
    frame = case("two_stages")

    assert offered(asked(frame, one_step=True), "reward")[0] == "r"
    assert doubted(frame, one_step=True, field={"reward": "y"}) == ["o21", "o22"]


def test_copies_are_asked_about_and_can_be_counted_once():
    frame = case("tripled")
    once = frame.drop_duplicates()

    for copied in frame, frame.drop(columns="order_id"), pd.concat([once, once[:1]]):
        assert "--duplicates drop" in asked(copied, one_step=True)
    assert "1,200 rows repeat" in asked(frame, one_step=True, field={"episode": "order_id"})
    dropped = load_dataset(frame, one_step=True, duplicates="drop")
    assert dropped.fingerprint() == load_dataset(once, one_step=True).fingerprint()
    assert dropped.file_rows.tolist() == np.flatnonzero(~frame.duplicated()).tolist()
    assert len(load_dataset(frame, one_step=True, duplicates="keep")) == 1_800


def test_rows_that_repeat_by_chance_are_all_kept():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: rng.integers(x, size=3_000) for name, x in {"user_id": 300, "action": 2, "reward": 2}.items()}
    )

    assert len(load_dataset(frame, one_step=True)) == 3_000


def test_one_row_for_each_option_gets_advice_on_reshaping():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"order_id": np.arange(40).repeat(3), "action": list("abc") * 40, "price": rng.random(120)})
    frame["chosen"] = np.eye(3, dtype=int)[rng.integers(3, size=40)].ravel()

    with pytest.raises(DatasetError, match="keep the rows where chosen is set"):
        load_dataset(frame.assign(reward=frame.price.where(frame.chosen == 1)), one_step=True)


def test_every_game_that_was_played_to_its_end_terminates():
    data = load_dataset(case("games"), episode_end="terminated")

    assert (data.num_episodes, data.store.terminated.sum(), len(data)) == (200, 200, 600)
    with pytest.raises(DatasetError, match="shuffled"):
        load_dataset(case("games").sample(frac=1, random_state=0), episode_end="terminated")


@pytest.mark.parametrize("name", ["disc", "discount", "going"])
def test_a_discount_that_varies_is_refused_under_any_name(read, name):
    with pytest.raises(DatasetError, match=rf"{name} varies.*0\.5 at row 1"):
        read(flat(**{name: [1, 0.5, 0, 1, 1, 1]}), field={"not_done": name})


@pytest.mark.parametrize("reward", ["paid - cost", "`paid` - 2 * cost / 2 + 0 * paid"])
def test_the_remedy_for_empty_cells_keeps_the_rest_of_the_expression(reward):
    frame = pd.DataFrame({"obs": 0.5, "action": [0, 1, 0], "paid": [None, 9, 5], "cost": [1, None, 3]})
    with pytest.raises(DatasetError, match="paid must hold numbers") as error:
        load_dataset(frame, one_step=True, field={"reward": reward})
    (remedy,) = offered(str(error.value).replace('". ', '" ').replace("'. ", "' "), "reward")

    assert load_dataset(frame, one_step=True, field={"reward": remedy}).store.rewards.tolist() == [-1, 9, 2]


def test_a_compared_outcome_that_was_never_measured_is_asked_about():
    frame = pd.DataFrame(
        {"episode": list("aabbcc"), "obs": 0.5, "action": 0, "end": [None, "well", None, "ill", None, None]}
    )
    field = {"reward": "end == 'well'"}
    question = asked(frame, field=field, episode_end="terminated").replace('". ', '" ').replace('", ', '" ')
    (false,), (ending,) = offered(question, "reward"), offered(question, "terminated")

    assert load_dataset(frame, field={"reward": false}, episode_end="terminated").returns().tolist() == [1, 0, 0]
    assert load_dataset(frame, field=field | {"terminated": ending}).unmeasured.tolist() == [False, False, True]
