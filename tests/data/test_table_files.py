"""The files that analysts have, and only a table's own rows."""

import json
import zipfile
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import offrl
from offrl import DatasetError, load_dataset
from tests.data.tables import DECISIONS, WORLD, columns, episodes
from tests.evaluation.toys import facts
from tests.logs import TINY

LOG = WORLD["export"](months=6, joining=40).replace({"country": {"FR": "Côte d'Or"}})


def _workbook(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        frame.to_excel(book, sheet_name="Log", index=False, startrow=2, startcol=1)
        book.sheets["Log"]["A1"] = "Offers, by month"


def _zipped(frame, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._log.csv", "\0")
        archive.writestr("README.txt", "Offers")
        archive.writestr("export/log.csv", frame.to_csv(index=False, sep=";", decimal=","))


WRITERS = {
    "log.xlsx": _workbook,
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "log.feather": pd.DataFrame.to_feather,
    "categories.feather": lambda frame, path: frame.astype({"plan": "category"}).to_feather(path),
    "log.csv.zip": _zipped,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_same_transitions(name, tmp_path):
    WRITERS[name](LOG, tmp_path / name)
    data, expected = load_dataset(tmp_path / name, field=DECISIONS), load_dataset(LOG, field=DECISIONS)

    assert (data.schema, episodes(data)) == (expected.schema, episodes(expected))


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_gets_a_message(name, table):
    with pytest.raises(DatasetError, match=r"cannot be (read|unpacked)|not one JSON object"):
        table("obs,action,reward,done\n1,0,1,1\n", name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_by_the_message_and_then_loads(encoding, tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False, encoding=encoding)
    with pytest.raises(DatasetError, match="--encoding"):
        load_dataset(tmp_path / "log.csv", field=DECISIONS)

    data = load_dataset(tmp_path / "log.csv", field=DECISIONS, encoding=encoding)
    assert data.schema == load_dataset(LOG, field=DECISIONS).schema
    with pytest.raises(offrl.ConfigError, match="no encoding"):
        load_dataset(tmp_path / "log.csv", encoding="rot13")


def test_several_sheets_are_a_question(tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        for name, rows in ("May", 3), ("June 2024", 5):
            columns(obs_x=np.arange(rows) / 2).to_excel(book, sheet_name=name, index=False)

    with pytest.raises(DatasetError, match="--sheet 'May' or --sheet 'June 2024'"):
        load_dataset(tmp_path / "log.xlsx")
    with pytest.raises(DatasetError, match="no sheet 'July'"):
        load_dataset(tmp_path / "log.xlsx", sheet="July")
    assert facts("inspect", tmp_path / "log.xlsx", "--sheet", "june 2024")["transitions"] == 5


def test_json_lines_keep_nested_members_gaps_and_the_order_of_dates(table):
    rows = [{"obs": {"x": 1, "day": "03-11-2024"}}, {"obs": {"x": "NA", "day": "03-25-2024"}}, {"obs": {"day": None}}]
    data = table("\n\n".join(json.dumps(row | {"action": 0, "reward": 1, "done": True}) for row in rows), "log.jsonl")

    days = [pd.Timestamp(day).timestamp() for day in ("2024-03-11", "2024-03-25")]
    np.testing.assert_array_equal(data.transitions()["observation"], [[1, days[0]], [np.nan, days[1]], [np.nan] * 2])


def part(folder, name, **given):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    columns(**given).rename(columns={"obs_x": "x"}).to_parquet(folder / name)


def test_a_folder_gives_only_its_own_rows_and_all_of_their_columns(tmp_path):
    folder = tmp_path / "plan=old" / "log"
    part(folder, "region=a%2Fb/part-0.parquet", plan=["pro", "basic"])
    part(folder, "region=__HIVE_DEFAULT_PARTITION__/part-0.parquet", plan=["pro"], score=[7.0])
    for stale in "_temporary/0/region=c", ".ipynb_checkpoints", "region=a%2Fb/.hidden":
        part(folder, f"{stale}/part-0.parquet", plan=["stale"])
    data = load_dataset(folder)

    assert {x.name: x.levels for x in data.schema.leaves[0].features if x.levels} == {
        "plan": ("basic", "pro"),
        "region": ("", "a/b"),
    }
    np.testing.assert_array_equal(
        data.transitions()["observation"], [[1, 0, 7, 0], [1, 1, np.nan, 0], [0, 1, np.nan, 0.5]]
    )
    assert load_dataset(folder / "region=a%2Fb/part-0.parquet").feature_names == ("plan", "x")


@pytest.mark.parametrize("inner", ["", "day=1"])
def test_a_delta_table_is_refused_by_name(tmp_path, inner):
    part(tmp_path, "day=1/part-0.parquet", plan=["pro"])
    (tmp_path / "_delta_log").mkdir()

    with pytest.raises(DatasetError, match="Delta table"):
        load_dataset(tmp_path / inner)


IDS = [612_000_000_000_000_000 + number // 2 for number in range(80)]
LONG = columns(episode=IDS, done=[0, 1] * 40)


def test_long_ids_are_exact_in_and_out(tmp_path):
    duckdb.from_df(LONG).select("* REPLACE (episode::DECIMAL(38, 0) AS episode)").write_parquet(str(tmp_path / "a.pq"))
    LONG.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frames = LONG.assign(episode=list(map(Decimal, IDS))), pl.read_parquet(tmp_path / "a.pq")

    assert [load_dataset(x).num_episodes for x in (tmp_path / "a.pq", tmp_path / "a.jsonl", *frames)] == [40] * 4
    offrl.train(tmp_path / "a.pq", tmp_path / "run", steps=1, **TINY)
    facts("predict", tmp_path / "run", "--dataset", tmp_path / "a.pq", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").input_episode.tolist() == IDS


def test_ids_that_have_lost_digits_are_refused(tmp_path):
    LONG.to_excel(tmp_path / "log.xlsx", index=False)

    for source in LONG.astype({"episode": float}), LONG.assign(episode="6.12E+17"), tmp_path / "log.xlsx":
        with pytest.raises(DatasetError, match="lost their last digits"):
            load_dataset(source)


def test_very_many_columns_and_a_very_long_cell_load(table):
    names = [f"measurement_number_{place}" for place in range(7_000)]
    wide = pd.DataFrame(np.arange(21_000).reshape(3, -1) / 2, columns=names).assign(action=0, reward=1, done=1)
    long = columns(note=["word " * 30_000, "short"])

    assert len(table(wide.to_csv(index=False)).feature_names) == 7_000
    assert len(table(long.to_csv(index=False))) == 2
