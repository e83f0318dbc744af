"""A large table is read with its cells on the disk, and must give just what it gives in memory."""

import mmap

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data import scratch
from offrl.data.tables import large

ROWS, CUSTOMERS = 6_000, 1_000


@pytest.fixture
def frame():
    rng, place = np.random.default_rng(0), np.arange(ROWS)
    customer, month = rng.permutation(CUSTOMERS)[place % CUSTOMERS], place // CUSTOMERS
    log = pd.DataFrame({"customer": [f"c{x}" for x in customer], "month": month, "x": rng.normal(size=ROWS)})
    log["date"] = [f"{x + 11}/{x + 1:02}/2024" for x in month]
    log["plan"], log["action"] = rng.choice(["a", "b"], ROWS), rng.choice(["call", "wait"], ROWS)
    log["shop"], log["cost"] = customer % 50, rng.random(ROWS)
    log["reward"], log["terminated"] = rng.normal(size=ROWS), (month == 5) & (customer % 3 > 0)
    log.loc[77, "plan"], log.loc[4_321, "action"], log.loc[999, "x"] = "aa", "apologise", np.nan
    return log


def both(source, monkeypatch, **options):
    options = {"observation": "x,plan", "episode": "customer", **options}
    held = offrl.load_dataset(source, **options)
    monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    monkeypatch.setattr(large, "LARGE_BYTES", 1)
    monkeypatch.setattr(scratch, "FILE_BYTES", 2**16)
    return offrl.load_dataset(source, **options), held


def is_mapped(array):
    return isinstance(array, mmap.mmap) or (array is not None and is_mapped(array.base))


def check_alike(mapped, held):
    assert is_mapped(mapped.logged.observations[()]) and not is_mapped(held.logged.observations[()])
    assert mapped.warnings == held.warnings
    assert mapped.schema == held.schema and mapped.fingerprint() == held.fingerprint()
    assert np.array_equal(mapped.file_rows, held.file_rows)
    assert np.array_equal(mapped.clusters, held.clusters)
    assert np.array_equal(mapped.amounts("cost + (plan == 'aa')"), held.amounts("cost + (plan == 'aa')"))
    assert np.array_equal(mapped.at_starts("customer").text(), held.at_starts("customer").text())
    times = [data.context.times(data.store.rows) for data in (mapped, held)]
    assert np.array_equal(*times)


@pytest.mark.parametrize("options", [{}, {"field": {"cluster": "shop"}, "step": "month"}, {"one_step": True}])
@pytest.mark.parametrize("shuffled", [False, True])
def test_one_file(frame, tmp_path, monkeypatch, options, shuffled):
    (frame.sample(frac=1, random_state=0) if shuffled else frame).to_parquet(path := tmp_path / "log.parquet")
    check_alike(*both(path, monkeypatch, **options))


def test_a_folder_of_partitions(frame, tmp_path, monkeypatch):
    frame.to_parquet(tmp_path / "log", partition_cols=["plan"])
    check_alike(*both(tmp_path / "log", monkeypatch))


@pytest.mark.parametrize("by", ["month", "shop"])
def test_files_that_continue_each_others_episodes_or_do_not(frame, tmp_path, monkeypatch, by):
    (folder := tmp_path / "log").mkdir()
    for name, rows in frame.groupby(frame[by] > 2):
        rows.to_parquet(folder / f"{name}.parquet", index=False)
    check_alike(*both(folder, monkeypatch))


def test_one_repeated_time_does_not_part_the_files_episodes(frame, tmp_path):
    frame = frame.assign(when=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.month, "D")).drop(columns="date")
    frame[frame.month < 3].to_csv(tmp_path / "a.csv")
    pd.concat([frame[frame.month == 2][:1].assign(x=9), frame[frame.month >= 3]]).to_csv(tmp_path / "b.csv")
    assert offrl.load_dataset(tmp_path, observation="x", episode="customer", time="when").num_episodes == CUSTOMERS


def test_rows_with_their_next_observations(frame, tmp_path, monkeypatch):
    later = frame.groupby("customer")[["x", "plan"]].shift(-1).fillna({"x": 0.5, "plan": "a"}).add_prefix("next_")
    frame.fillna(0.5).join(later).to_parquet(path := tmp_path / "log.parquet")
    mapped, held = both(path, monkeypatch, field={"next_observation": "next_x,next_plan"})
    check_alike(mapped, held)
    assert len(mapped) == ROWS


def test_a_fault_is_named_by_its_row_in_the_file_and_nothing_is_left_behind(frame, tmp_path, monkeypatch):
    frame.loc[5_432, "x"] = np.inf
    frame.to_parquet(path := tmp_path / "log.parquet")
    monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path / "cache"))
    with pytest.raises(offrl.DatasetError, match=r"x is infinite .* at row 5,432\."):
        offrl.inspect(path, observation="x,plan", episode="customer")
    assert not list((tmp_path / "cache").iterdir())


def test_text(frame, tmp_path, monkeypatch):
    frame.to_csv(path := tmp_path / "log.csv", sep=";", decimal=",")
    check_alike(*both(path, monkeypatch))


def test_a_cache_that_cannot_be_written_is_named(frame, tmp_path, monkeypatch):
    frame.to_parquet(path := tmp_path / "log.parquet")
    monkeypatch.setenv("OFFRL_CACHE", str(path / "cache"))
    with pytest.raises(offrl.DatasetError, match="Set OFFRL_CACHE"):
        both(path, monkeypatch)


def test_every_command_takes_the_whole_table(frame, tmp_path, monkeypatch):
    frame.to_parquet(path := tmp_path / "log.parquet")
    reading, results = {"observation": "x,plan", "episode": "customer", "sample": 1}, []
    for name in "whole", "mapped":
        policy = offrl.train(path, tmp_path / name, steps=20, folds=0, hidden=(8,), gamma=0.9, adjust=False, **reading)
        offrl.convert(path, tmp_path / f"{name}.h5", **reading)
        summary = offrl.inspect(path, **reading)
        converted = offrl.load_dataset(tmp_path / f"{name}.h5").fingerprint()
        results.append((converted, summary["action_counts"], offrl.evaluate(tmp_path / "whole")["episodes"]))
        monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    assert results[0] == results[1]
    assert policy.run.data.transitions == sum(results[0][1])
