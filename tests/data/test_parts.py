"""A large table is read in parts, and must give just what it gives when it is read at once."""

import mmap
import re

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.data import cache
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
    # Only some parts have these.
    log.loc[77, "plan"], log.loc[4_321, "action"], log.loc[999, "x"] = "aa", "apologise", np.nan
    return log


def both(source, monkeypatch, **options):
    options = {"observation": "x,plan", "episode": "customer", **options}
    whole = offrl.load_dataset(source, **options)
    monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    monkeypatch.setattr(cache, "_SCRATCH_BYTES", 2**16)
    return offrl.load_dataset(source, **options), whole


def is_mapped(array):
    return isinstance(array, mmap.mmap) or (array is not None and is_mapped(array.base))


def check_alike(parts, whole):
    assert "read in 6 parts" in parts.warnings[0]
    assert is_mapped(parts.logged.observations[()]) and is_mapped(parts.logged.rewards)
    assert parts.schema == whole.schema and parts.fingerprint() == whole.fingerprint()
    assert np.array_equal(parts.file_rows, whole.file_rows)
    assert np.array_equal(parts.clusters, whole.clusters)
    assert np.array_equal(parts.amounts("cost + (plan == 'aa')"), whole.amounts("cost + (plan == 'aa')"))
    assert np.array_equal(parts.at_starts("customer").text(), whole.at_starts("customer").text())
    times = [data.context.times(data.store.rows) for data in (parts, whole)]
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


def test_rows_with_their_next_observations(frame, tmp_path, monkeypatch):
    later = frame.groupby("customer")[["x", "plan"]].shift(-1).fillna({"x": 0.5, "plan": "a"}).add_prefix("next_")
    frame.fillna(0.5).join(later).to_parquet(path := tmp_path / "log.parquet")
    parts, whole = both(path, monkeypatch, field={"next_observation": "next_x,next_plan"})
    check_alike(parts, whole)
    assert len(parts) == ROWS


def test_a_fault_is_named_by_its_row_in_the_file_and_nothing_is_left_behind(frame, tmp_path, monkeypatch):
    frame.loc[5_432, "x"] = np.inf
    frame.to_parquet(path := tmp_path / "log.parquet")
    monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path / "cache"))
    with pytest.raises(offrl.DatasetError, match=r"x is infinite .* at row 5,432\."):
        offrl.inspect(path, observation="x,plan", episode="customer")
    assert not list((tmp_path / "cache").iterdir())


def test_a_warning_is_given_once(frame, tmp_path, monkeypatch):
    frame.sample(frac=1, random_state=0).to_parquet(path := tmp_path / "log.parquet")
    parts, whole = both(path, monkeypatch)
    assert parts.warnings[1:] == [re.sub(r" \(episode .*?\)", "", text) for text in whole.warnings]
    assert "occurs only once, at row" in parts.warnings[-1]


def test_a_cache_that_cannot_be_written_is_named(frame, tmp_path, monkeypatch):
    frame.to_parquet(path := tmp_path / "log.parquet")
    monkeypatch.setenv("OFFRL_CACHE", str(path / "cache"))
    with pytest.raises(offrl.DatasetError, match="Set OFFRL_CACHE"):
        both(path, monkeypatch)


def test_every_command_takes_the_whole_table(frame, tmp_path, monkeypatch):
    frame.to_parquet(path := tmp_path / "log.parquet")
    reading, results = {"observation": "x,plan", "episode": "customer", "sample": 1}, []
    for name in "whole", "parts":
        policy = offrl.train(path, tmp_path / name, steps=20, folds=0, hidden=(8,), gamma=0.9, adjust=False, **reading)
        offrl.convert(path, tmp_path / f"{name}.h5", **reading)
        summary = offrl.inspect(path, **reading)
        converted = offrl.load_dataset(tmp_path / f"{name}.h5").fingerprint()
        results.append((converted, summary["action_counts"], offrl.evaluate(tmp_path / "whole")["episodes"]))
        monkeypatch.setattr(large, "SAMPLED", (2_000, 10**6))
    assert results[0] == results[1]
    assert policy.run.data.transitions == sum(results[0][1])
