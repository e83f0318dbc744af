"""Any column of a log, beside its transitions."""

import os
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from offrl import ConfigError, Dataset, DatasetError, load_dataset
from offrl.data.dataset import aligned
from offrl.data.writing import write_dataset
from offrl.ope.rows import sample
from tests.data.logs import flat
from tests.data.tables import ROLES, WORLD

FIXTURES = Path(__file__).parent / "fixtures"
FIELD = {"episode": "who", "time": "day", "action": "channel,cut", "terminated": "left", "observation": "plan,price"}
# Bob comes first. Ann's last row has no next observation, so it is no transition.
SHUFFLED = pd.DataFrame(
    [
        ("bob", 2, "pro", 2.49, "call", 0, 5, 50, True, "south"),
        ("ann", 3, "basic", 1.99, "mail", 10, 3, 30, False, "east"),
        ("ann", 1, "basic", 1.99, "call", 0, 1, 10, False, None),
        ("bob", 1, "plus", 2.49, "mail", 10, 4, 40, False, "north"),
        ("ann", 2, "basic", 0.99, "mail", 10, 2, None, False, "west"),
    ],
    columns=["who", "day", "plan", "price", "channel", "cut", "reward", "Net cost", "left", "region"],
)


def saved(folder, name, frame=SHUFFLED):
    if name.endswith("parquet"):
        duckdb.from_df(frame).write_parquet(str(folder / name))
    else:
        frame.to_csv(folder / name, index=False)
    return folder / name


@pytest.mark.parametrize(
    "source",
    [
        lambda _: SHUFFLED,
        lambda _: pl.DataFrame(
            {name: column.astype(object).where(column.notna(), None).tolist() for name, column in SHUFFLED.items()}
        ),
        lambda folder: saved(folder, "a.csv"),
        lambda folder: saved(folder, "a.parquet"),
        lambda folder: [saved(folder, f"{who}.csv", SHUFFLED[SHUFFLED.who == who]) for who in ("bob", "ann")],
    ],
)
def test_columns_line_up_with_the_transitions(source, tmp_path):
    data = load_dataset(source(tmp_path), field=FIELD)

    assert data.store.rewards.tolist() == [4, 5, 1, 2]
    assert data.amounts("Net cost").tolist() == data.amounts(" net_COST").tolist() == [40, 50, 10, 0]
    assert data.amounts("-reward").tolist() == [-4, -5, -1, -2]
    assert data.amounts("left").tolist() == [0, 1, 0, 0]
    assert data.amounts("`Net cost` * (channel == 'Call') + cut").tolist() == [10, 50, 10, 10]
    assert data.amounts("price >= 1.99 and plan != 'pro'").tolist() == [1, 0, 1, 0]
    assert data.at_starts("Region").text().tolist() == ["north", ""]
    assert data.at_starts("plan").text().tolist() == ["plus", "basic"]


def test_they_follow_selections_samples_and_another_logs_schema(tmp_path):
    log = WORLD["export"](6, 30).rename(columns={"customer_id": "owner_id"})
    files = [saved(tmp_path, f"{month:%m}.csv", rows) for month, rows in log.groupby("month")]
    data = load_dataset(files, field=ROLES | {"episode": "owner_id"})
    other = load_dataset(log[log.plan != "pro"], field=ROLES | {"episode": "owner_id"})
    chosen = aligned(data.select(np.arange(140)[::-1]), other.schema)
    store = sample(chosen, steps=100, values=10**6, seed=0).store

    assert len(store.actions) < len(chosen)
    np.testing.assert_allclose(data.amounts("revenue", store), store.rewards, rtol=1e-6)
    plans = log.groupby("owner_id").plan.first()[chosen.at_starts("owner_id", store).text()]
    assert chosen.at_starts("plan", store).text().tolist() == plans.tolist()
    assert "pro" in set(plans)  # Though the schema calls it (other).


def test_a_label_that_the_log_lacks_is_pointed_out_once(caplog):
    data = load_dataset(SHUFFLED, field=FIELD)
    data.amounts("(channel == 'MAIL ') + (region != 'north') + (left == 'true') + (cut == '5')")
    assert "is never" not in caplog.text
    for _ in range(2):
        assert data.amounts("channel in ('mail', 'cal')").tolist() == [1, 0, 0, 1]
    assert caplog.text.count("at character 21, channel is never 'cal'. Did you mean 'call'?") == 1


def test_a_label_that_the_log_lacks_is_refused_where_a_run_first_takes_the_expression():
    with pytest.raises(ConfigError, match=r"at character 12, channel is never 'cal'. Did you mean 'call'\?"):
        load_dataset(SHUFFLED, field=FIELD).amounts("channel == 'cal'", strict=True)


def test_a_label_that_the_log_lacks_is_pointed_out_in_a_field_too():
    data = load_dataset(SHUFFLED, field=FIELD | {"reward": "channel in ('mail', 'cal')"})
    assert sum("channel is never 'cal'. Did you mean 'call'?" in warning for warning in data.warnings) == 1


def test_a_name_with_brackets_is_found_in_any_letter_case():
    data = load_dataset(SHUFFLED.rename(columns={"Net cost": "Cost (USD)"}), field=FIELD)
    assert data.at_starts("cost (usd)").numbers().tolist() == [40, 10]


def test_a_vector_without_names_has_the_columns_that_rules_and_explanations_give_it():
    steps = {"actions": [0, 1, 0], "rewards": [0, 0, 0], "terminals": [0, 1, 1]}
    data = Dataset.from_arrays(observations=[[0.5, 1.1], [0.5, 2.2], [0.5, 3.3]], **steps)

    assert data.amounts("observation_1 >= 2.2").tolist() == [0, 1, 1]
    assert data.at_starts("observation_1").numbers().tolist() == pytest.approx([1.1, 3.3])
    assert not data.lookup.follows_decision("observation_1")


def test_outcomes_lie_where_the_rewards_do(table):
    text = "episode,obs,action,reward,cost,site,done\n0,0.5,0,0,0,a,0\n0,1.5,1,1,10,b,0\n0,2.5,0,2,20,c,1\n"
    data = table(text, reward_alignment="arrival")

    assert (data.store.rewards.tolist(), data.amounts("cost + action + obs").tolist()) == ([1, 2], [10.5, 22.5])
    assert data.at_starts("site").text().tolist() == ["a"]


def test_empty_cells_are_counted_and_decimal_commas_read(table, caplog):
    data = table("obs;action;reward;cost;done\n0,5;0;1;1,25;0\n1,5;1;2;;1\n")

    assert data.amounts("cost").tolist() == [1.25, 0]
    assert "cost is empty in 1 of 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("regoin == 'east'", DatasetError, "Did you mean 'region'"),
        ("region", DatasetError, "region must hold numbers"),
        ("reward / cut", DatasetError, "in 2 rows; the first is row 0"),
        ("reward +", ConfigError, "at character"),
        (" ", ConfigError, "is empty"),
    ],
)
def test_a_mistake_is_named(expression, error, message):
    with pytest.raises(error, match=message):
        load_dataset(SHUFFLED, field=FIELD).amounts(expression)


def test_an_hdf5_logs_other_arrays_are_read_when_asked_for(read, tmp_path):
    data = read(flat(**{"infos/cost": np.arange(6) * 10, "site": [b"a"] * 3 + [b"b"] * 3}))

    assert data.amounts("infos/cost").tolist() == [0, 10, 20, 30, 40]
    assert data.select([1]).amounts("cost + rewards * (actions == 1)").tolist() == [30, 45]
    assert data.at_starts("site").text().tolist() == ["a", "b"]
    with pytest.raises(DatasetError, match="observations does not hold one value for each step"):
        data.amounts("observations")
    os.utime(tmp_path / "log.h5", (0, 0))
    with pytest.raises(DatasetError, match="has changed since it was loaded"):
        data.amounts("cost")


def test_an_array_with_one_more_row_in_each_episode_says_what_a_step_led_to(read):
    steps = {"observations": [0.5, 1.5, 2.5], "actions": [0, 1], "rewards": [1, 2], "terminals": [0, 1]}
    costs = {"episode_0/cost": [7, 1, 2], "episode_1/cost": [8, 3, 4]}
    data = read({f"episode_{e}/{name}": x for e in range(2) for name, x in steps.items()} | costs)

    assert data.amounts("cost").tolist() == [1, 2, 3, 4]
    assert data.at_starts("cost").values.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("d3rlpy_v2.h5", "rewards"),
        ("matlab_v73.mat", "rewards"),
        ("minari/cartpole-v0", "rewards"),
        ("robomimic.hdf5", "rewards"),
        ("tianshou_wrapped.hdf5", "rew"),
        ("torchrl_ted_batched.h5", "next/reward"),
    ],
)
def test_each_layout_lines_its_arrays_up(name, array):
    data = load_dataset(FIXTURES / name)
    ends = {"rew": "done", "next/reward": "next/terminated"}.get(array)

    assert data.amounts(array).tolist() == data.store.rewards.tolist()
    assert not ends or data.amounts(ends)[data.store.terminated].all()


def test_arrays_and_converted_files_offer_their_features_and_roles(tmp_path):
    write_dataset(load_dataset(SHUFFLED, field=FIELD), tmp_path / "log.h5")
    converted, given = load_dataset(tmp_path / "log.h5"), Dataset.from_arrays(**flat())

    assert converted.amounts("left + cut * (plan == 'basic')").tolist() == [0, 1, 0, 10]
    assert given.amounts("reward * (action == 2) + terminated").tolist() == [0, 0, 4, 4, 0]
    with pytest.raises(DatasetError, match=r"no column 'region'. The columns are .*plan"):
        converted.at_starts("region")
