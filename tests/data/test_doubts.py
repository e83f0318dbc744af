"""Other names and shapes of the doubts that lead to a question, and the right reading after each answer."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.errors import Question
from tests.logs import TINY

ROWS = 3_000


def single_decisions(confounder=0):
    rng = np.random.default_rng(0)
    treated = rng.random(ROWS) < 0.15 + 0.35 * confounder
    reward = (3 * confounder - 0.5 * treated + 2 * rng.normal(size=ROWS)).round(2)
    return pd.DataFrame({"age": rng.integers(18, 80, ROWS), "action": np.where(treated, "b", "a"), "reward": reward})


def panel():
    """The rows, and the flags of those where a case ends and where a record is cut off."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(lives := rng.geometric(0.2, 400), rng.integers(4, 13, 400))
    frame = pd.DataFrame({"episode": np.arange(400).repeat(lengths)})
    frame = frame.assign(t=frame.groupby("episode").cumcount(), x=rng.normal(size=len(frame)).round(2))
    frame = frame.assign(action=rng.integers(2, size=len(frame)), reward=rng.normal(size=len(frame)).round(2))
    ended = frame.t + 1 == lives[frame.episode]
    return frame, ended, ~frame.episode.duplicated(keep="last") & ~ended


@pytest.mark.parametrize("name", ["end_of_study", "in_progress", "unresolved", "not_closed", "flag_7", "censored"])
def test_a_flag_on_last_rows_is_an_end_only_if_its_name_or_the_other_rows_say_so(name):
    frame, ended, cut = panel()
    with pytest.raises(Question, match=name):
        offrl.load_dataset(frame.assign(**{name: cut}))
    data = offrl.load_dataset(frame.assign(**{name: cut}), field={"truncated": name}, episode_end="terminated")

    assert data.logged.terminated.tolist() == ended.tolist()


def test_a_flag_of_any_name_is_an_end_if_all_other_records_stop_with_the_log():
    frame, ended, _ = panel()
    early = frame.t < 4

    assert offrl.load_dataset(frame.assign(flag_7=ended)[early]).logged.terminated.tolist() == ended[early].tolist()


@pytest.mark.parametrize(("going", "gone", "said"), [("active", "churned", "'churned'"), (1, 0, "0")])
def test_a_status_that_marks_the_end_is_offered_as_an_expression_and_is_no_feature(going, gone, said):
    frame, ended, _ = panel()
    frame["status"] = np.where(ended, gone, going)
    with pytest.raises(Question, match=rf"terminated=status in \({said}\)"):
        offrl.load_dataset(frame)
    with pytest.raises(Question, match="Was status known"):
        offrl.load_dataset(frame, episode_end="terminated")
    data = offrl.load_dataset(frame, field={"terminated": f"status in ({said})"})

    assert (data.logged.terminated.tolist(), data.feature_names) == (ended.tolist(), ("x",))


@pytest.mark.parametrize("name", ["term", "time", "env", "step"])
def test_a_roles_name_does_not_drop_a_feature_of_single_decisions(name):
    level = np.arange(ROWS) % 3
    values = np.array([12, 36, 60] if name in ("term", "step") else ["web", "ios", "android"])

    assert (
        name in offrl.load_dataset(single_decisions(level).assign(**{name: values[level]}), one_step=True).feature_names
    )


def test_a_confounder_is_not_left_out_in_silence_for_being_a_date_or_an_amount():
    frame = single_decisions(level := np.arange(ROWS) % 3)
    with pytest.raises(Question, match="date_of_birth"):
        offrl.load_dataset(frame.assign(date_of_birth=[f"{1950 + 20 * x}-01-01" for x in level]), one_step=True)
    with pytest.raises(offrl.DatasetError, match="currency sign USD"):
        offrl.load_dataset(frame.assign(income=[f"USD {20_000 + x:,}" for x in range(ROWS)]), one_step=True)


@pytest.mark.parametrize(
    "reward",
    [lambda a, b: (a - b) + 10 * (np.arange(ROWS) < 5), lambda a, b: 100 * (a - b) / b, lambda a, b: 1.0 * (a - b > 2)],
)
def test_two_columns_that_the_reward_follows_from_are_asked_about(reward):
    rng = np.random.default_rng(1)
    after = (before := rng.normal(90, 5, ROWS).round(1)) + rng.normal(0, 3, ROWS).round(1)
    frame = single_decisions().assign(before=before, after=after, reward=reward(after, before).round(1))
    with pytest.raises(Question, match="after, before"):
        offrl.load_dataset(frame, one_step=True)


def test_a_second_outcome_is_asked_about_when_the_cost_varies():
    rng, frame = np.random.default_rng(1), single_decisions()
    bought = rng.random(ROWS) < np.where(frame.action == "b", 0.2, 0.08)
    profit = bought * rng.lognormal(3, 0.4, ROWS) - (frame.action == "b") * rng.uniform(0.3, 0.8, ROWS)
    with pytest.raises(Question, match="bought"):
        offrl.load_dataset(frame.assign(bought=bought, reward=profit.round(2)), one_step=True)


def test_files_whose_steps_go_on_are_one_table(tmp_path):
    frame, ended, _ = panel()
    for name, part in frame.assign(done=ended).groupby(frame.t < 3):
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    data = offrl.load_dataset(tmp_path)

    assert sorted(data.logged.lengths) == sorted(frame.groupby("episode").size())


def test_exports_that_overlap_count_each_decision_once(tmp_path):
    frame = single_decisions().assign(order_id=range(ROWS))
    frame[:2_000].to_csv(tmp_path / "a.csv", index=False)
    frame[1_000:].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(Question, match="1,000 rows repeat"):
        offrl.load_dataset(tmp_path, one_step=True)

    assert len(offrl.load_dataset(tmp_path, one_step=True, duplicates="drop")) == ROWS


def test_copies_from_a_join_may_differ_in_another_column():
    frame = pd.concat([single_decisions().assign(order_id=range(ROWS), tag=tag) for tag in "xyz"])
    with pytest.raises(Question, match="even in order_id"):
        offrl.load_dataset(frame, one_step=True)

    assert len(offrl.load_dataset(frame, one_step=True, duplicates="drop")) == ROWS


def test_a_short_year_may_come_first():
    frame, ended, _ = panel()
    days = pd.Timestamp("2023-08-20") + pd.to_timedelta(31 * frame.t, "D")
    frame = frame.assign(reward=frame.t, done=ended).drop(columns="t")
    with pytest.raises(Question, match="--date-format %y/%m/%d"):
        offrl.load_dataset(frame.assign(date=days.dt.strftime("%y/%m/%d")))
    for form, given in ("%y/%m/%d", "%y/%m/%d"), ("%d-%m-%y", None):
        logged = offrl.load_dataset(frame.assign(date=days.dt.strftime(form))[::-1], date_format=given).logged
        assert logged.rewards.tolist() == logged.steps.tolist()


@pytest.mark.parametrize("spelt", [20241001, "20241001", 45566, "10.01.2024"])
def test_a_date_that_is_served_in_a_doubtful_form_is_refused(tmp_path, spelt):
    frame = single_decisions().assign(signup=["03/25/2024", "01/02/2024"] * (ROWS // 2))
    policy = offrl.train(frame, tmp_path, one_step=True, field={"observation": "signup"}, steps=1, **TINY)
    with pytest.raises(offrl.DatasetError, match="signup"):
        policy.decide(pd.DataFrame({"signup": [spelt]}))
