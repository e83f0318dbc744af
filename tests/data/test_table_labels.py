"""Tables in which a name, a label or a row could be taken for something else."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from offrl import DatasetError, load_dataset
from offrl.data.summary import roles
from offrl.data.writing import write_dataset
from tests.data.tables import DECISIONS, ROLES, WORLD, columns, episodes, said


def saved(frame, folder):
    frame.to_csv(path := folder / "log.csv", index=False)
    return path


def visits(**given):
    """Ten people with four rows each, oldest first."""
    rows = np.arange(40)
    return pd.DataFrame(
        {"who": rows // 4, "x": rows * 0.5, "y": rows % 3, "action": rows % 2, "reward": rows % 5} | given
    )


@pytest.mark.parametrize("labels", [("1.1", "1.10"), ("1234", "01234"), ("12E3", "12000")])
def test_ids_that_are_the_same_number_stay_apart(tmp_path, labels):
    frame = columns(episode=np.repeat(labels, 3), done=0)
    assert load_dataset(saved(frame, tmp_path)).num_episodes == 2


@pytest.mark.parametrize("labels", [("1.1", "1.10"), ("01234", "1234")])
def test_codes_that_are_the_same_number_stay_apart(tmp_path, labels):
    path = saved(columns(code=[*labels, "7"] * 2), tmp_path)
    data = load_dataset(path, field={"observation": "code,obs_x"}, categorical=["code"])
    assert data.schema.leaves[0].features[0].levels in ((*labels, "7"), ("7", *labels))
    assert len(set(data.transitions()["observation"][:3, 0].tolist())) == 3


def test_none_among_numbers_is_an_action(tmp_path):
    data = load_dataset(saved(columns(action=["none", "10", "25"] * 2), tmp_path))
    assert data.action_names == ("10", "25", "none")


def test_one_hot_columns_are_numbered_actions():
    data = load_dataset(columns(action_0=[1, 0, 0], action_1=[0, 1, 0], action_2=[0, 0, 1]).drop(columns="action"))
    assert (data.action_names, data.schema.actions.answers.tolist()) == (None, [0, 1, 2])


def test_two_letters_that_could_each_mean_no_are_categories():
    data = load_dataset(columns(kind=["F", "N"] * 2), field={"observation": "kind,obs_x"})
    assert data.schema.leaves[0].features[0].levels == ("F", "N")


def test_the_cell_that_is_no_flag_is_named():
    with pytest.raises(DatasetError, match="'maybe', at row 2"):
        load_dataset(columns(done=["yes", "no", "maybe", "yes"]))


def test_a_state_in_an_address_may_be_empty():
    data = load_dataset(columns(state=["CA", None, "NY", "CA"]).rename(columns={"obs_x": "age"}))
    assert data.feature_names == ("age", "state")


def test_a_usual_name_that_hides_other_features_is_pointed_out():
    frame = columns(feature_used=[0, 1, 1, 0], age=[30, 40, 50, 61], plan=list("abab")).rename(columns={"obs_x": "x"})
    assert "and not x, age, plan" in said(load_dataset(frame))
    assert load_dataset(frame, field={"observation": ""}).feature_names == ("age", "feature_used", "plan", "x")


@pytest.mark.parametrize("name", ["t", "steps"])
def test_a_named_time_outranks_a_vague_step(name):
    frame = visits(day=np.arange(40) % 4, **{name: [9, 3, 7, 1] * 10})
    data = load_dataset(frame, field={"episode": "who", "time": "day"}, episode_end="terminated")
    assert name in data.feature_names
    assert data.transitions()["reward"].tolist() == frame.reward.tolist()


@pytest.mark.parametrize(
    "months",
    [[202411, 202412, 202501, 202502], ["w 8", "w 9", "w 10", "w 11"]],
)
def test_periods_out_of_order_are_asked_about_and_then_sorted(months):
    frame = visits(month=months * 10)
    with pytest.raises(DatasetError, match="--field time=month"):
        load_dataset(frame[::-1], field={"episode": "who"})
    options = {"field": {"episode": "who", "time": "month"}, "episode_end": "terminated"}
    assert load_dataset(frame[::-1], **options).transitions()["reward"][:4].tolist() == frame.reward[-4:].tolist()


def test_a_countdown_called_time_moves_no_row():
    data = load_dataset(frame := columns(time=[5, 4, 3, 2, 1], done=[0, 0, 0, 0, 1]))
    assert data.transitions()["reward"].tolist() == frame.reward.tolist()
    assert "--field time=time" in said(data)


def test_a_table_may_be_one_episode_that_goes_on():
    data = load_dataset(columns(obs_x=np.arange(6.0) / 2).drop(columns="done"), episode_end="truncated")
    assert (data.num_episodes, len(data)) == (1, 5)


def test_a_row_of_totals_is_left_out(tmp_path):
    path = saved(frame := columns(obs_x=np.arange(6) / 2), tmp_path)
    path.write_text(path.read_text() + "Total,3,6,\n")
    assert episodes(data := load_dataset(path)) == episodes(load_dataset(frame))
    assert "The last row is left out" in said(data)


def test_a_note_may_have_lines_and_commas_and_a_column_a_year(tmp_path):
    frame = columns(
        note=["Called, no answer,\nwill try again, then write, or visit, or not", "", "", ""], **{"2023": 1}
    )
    path = saved(frame.rename(columns={"action": "offer", "reward": "gain"}), tmp_path)
    assert len(load_dataset(path, field={"action": "offer", "reward": "gain"})) == 4


def test_a_lone_amount_is_no_integer_state():
    frame = columns(age=[30, 41, 52, 63], cell=[0, 1, 2, 3])
    states = [load_dataset(frame, field={"observation": x}).schema.leaves[0].states for x in ("age", "cell")]
    assert states == [None, 4]


def test_an_action_that_the_reward_reads_is_still_the_action():
    frame = columns(cost=[1, 2, 1, 2]).rename(columns={"obs_x": "x"})
    data = load_dataset(frame, field={"reward": "reward - cost * action", "action": "action"})
    assert roles(data)["roles"]["action"] == "action"
    assert "cost, since the field reward reads it" in said(data)


def test_members_of_a_polars_struct_are_columns():
    frame = pl.DataFrame(columns(plan=list("abab")).to_dict("list")).select(
        pl.exclude("plan", "obs_x"), who=pl.struct("plan", x="obs_x")
    )
    assert load_dataset(frame).feature_names == ("who.plan", "who.x")


def test_several_frames_are_refused():
    with pytest.raises(DatasetError, match=r"pandas\.concat"):
        load_dataset([columns(x=[1, 2])] * 2)


@pytest.mark.parametrize("field", [ROLES, DECISIONS], ids=["named", "guessed"])
def test_monthly_files_continue_each_others_episodes(tmp_path, field):
    log = WORLD["export"](months=6, joining=60)
    for month, rows in log.groupby("month"):
        rows.to_csv(tmp_path / f"{str(month)[:7]}.csv", index=False)
    assert episodes(data := load_dataset(tmp_path, field=field)) == episodes(load_dataset(log, field=field))
    assert "read as one table" in said(data)


def test_files_whose_ids_and_steps_start_again_keep_their_episodes(tmp_path):
    for name, bonus in ("a", 0), ("b", 0.5):
        games = visits(step=np.arange(40) % 4).rename(columns={"who": "game"})
        games.assign(reward=games.reward + bonus).to_csv(tmp_path / f"{name}.csv", index=False)
    assert load_dataset(tmp_path, field={"episode": "game"}).num_episodes == 20


def test_a_converted_table_remembers_its_roles(tmp_path):
    data = load_dataset(WORLD["export"](months=4, joining=30), field=ROLES)
    write_dataset(data, tmp_path / "log.h5")
    again = load_dataset(tmp_path / "log.h5")
    assert again.schema.pins == data.schema.pins
    assert roles(again)["roles"]["observations"] == "observation"
