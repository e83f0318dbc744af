"""What the releases promised. The files in ``compatibility`` are never written again, only added to."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offrl
from tests.compatibility import pin

HOME = Path(__file__).parent / "compatibility"
OBSERVATIONS = np.array([[1, 0.5], [2, 1.5], [3, 0.5], [4, 2.5], [5, 1.5]])
FORMATS = sorted(HOME.glob("format_*"))
RUNS = sorted(HOME.glob("format_*/runs/*"))
TABLE_RUNS = [run for run in RUNS if (run.parents[1] / "logs" / f"{run.name}.csv").exists()]
# Its members shared one embedding, so a release in which each has its own learns something else from there.
SHARED_EMBEDDING = HOME / "format_1/runs/many_states_ensemble"
RENAMED = {"flattery": "selection_bias", "blind": "high_dimensional", "cells": "basis_size"}  # As the changelog says.


def read(path):
    return json.loads(path.read_text())


def label(path):
    return f"{path.parents[1].name}-{path.stem}"


def logged_steps(run):
    return [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_converted_dataset_reads_as_it_was_written():
    data = offrl.load_dataset(HOME / "converted.h5")
    rows = data.transitions()
    assert (data.action_names, data.feature_names) == (("treat", "wait"), ("obs_age", "obs_dose"))
    assert rows["observation"].tolist() == OBSERVATIONS.tolist()
    assert rows["action"].tolist() == [0, 1, 1, 0, 0]
    assert rows["reward"].tolist() == [0, 1, 0, 2, -1]
    assert rows["terminated"].tolist() == [False, True, False, False, True]


def test_a_stored_run_gives_the_same_answers():
    policy, answers = offrl.load_policy(HOME / "run"), json.loads((HOME / "answers.json").read_text())
    assert policy.predict(OBSERVATIONS).tolist() == answers["actions"]
    np.testing.assert_allclose(policy.quantiles(OBSERVATIONS), answers["quantiles"], atol=1e-5)


def test_a_stored_run_resumes(tmp_path):
    folder = shutil.copytree(HOME / "run", tmp_path / "run")
    before = offrl.load_policy(folder).quantiles(OBSERVATIONS)
    after = offrl.train(HOME / "converted.h5", folder, resume=True, steps=41).quantiles(OBSERVATIONS)
    assert logged_steps(folder) == [40, 41]
    assert 0 < np.abs(after - before).max() < 0.1  # One small update, from the stored weights.


@pytest.fixture
def copied(run, tmp_path, monkeypatch):
    """A copy of the pinned run, with its log where the run remembers it, and what was pinned of it."""
    pinned = read(run / "answers.json")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run.parents[1] / "logs", "logs")
    return shutil.copytree(run, Path("runs", run.name)), Path(pinned["log"]), pinned


def assert_answers(run, log, expected, tolerance):
    found = pin.answers(offrl.load_policy(run, unfinished=True), log, values="q_values" in expected)
    for name, answer in expected.items():
        np.testing.assert_allclose(found[name], answer, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("run", RUNS, ids=label)
def test_a_pinned_run_gives_the_same_answers(copied):
    run, log, pinned = copied
    assert_answers(run, log, pinned["stopped"], 1e-5)


@pytest.mark.parametrize("run", [run for run in RUNS if run != SHARED_EMBEDDING], ids=label)
def test_an_interrupted_run_finds_its_log_and_learns_what_its_release_did_without_the_interruption(copied):
    run, log, pinned = copied
    assert pin.command(f"train --resume --out {run}")["steps"] == logged_steps(run)[-1] == pin.STEPS
    assert_answers(run, log, pinned["finished"], 1e-4)


@pytest.mark.parametrize("run", [SHARED_EMBEDDING], ids=label)
def test_an_ensemble_that_shared_an_embedding_resumes(copied):
    run, log, pinned = copied
    found = pin.answers(offrl.train(out=run, resume=True), log, values=True)["quantiles"]
    stopped, finished = (np.array(pinned[moment]["quantiles"]) for moment in ("stopped", "finished"))
    assert logged_steps(run)[-1] == pin.STEPS
    assert np.linalg.norm(found - finished) < np.linalg.norm(stopped - finished)


@pytest.mark.parametrize("run", TABLE_RUNS, ids=label)
def test_a_run_from_a_table_knows_its_log_and_its_held_out_episodes(copied):
    run, log, pinned = copied
    found, then = pin.command(f"eval {run} --dataset {log} --held-out --unfinished"), pinned["held_out"]
    # The count and the logged return identify the episodes. The value was the guess of an estimator that is gone.
    del then["value"]
    assert found["reason"].startswith(f"There are too few episodes ({then['episodes']},")
    assert {name: found[name] for name in then} == pytest.approx(then, rel=1e-4)


@pytest.mark.parametrize("run", TABLE_RUNS, ids=label)
def test_a_run_from_a_table_predicts_the_same_columns(copied):
    run, log, pinned = copied
    found = pin.predicted_columns(run, log)
    for name, cells in pinned["predicted"].items():
        if name.startswith(("value", "q_", "quantile_")):
            np.testing.assert_allclose(np.array(found[name], float), np.array(cells, float), atol=1e-5, err_msg=name)
        else:
            assert found[name] == cells, name


@pytest.mark.parametrize("run", sorted(HOME.glob("format_*/finished/*")), ids=label)
def test_a_finished_run_decides_as_it_did_and_knows_its_log(copied, hasty_estimator):
    run, log, pinned = copied
    decided, found = pin.decisions(run, log), pin.command(f"eval {run}")

    assert decided["offer"] == pinned["decided"]["offer"]
    np.testing.assert_allclose(decided["value"], pinned["decided"]["value"], atol=1e-4)
    assert (found["episodes"], found["logged_value"]) == pytest.approx((pinned["episodes"], pinned["logged_value"]))


@pytest.mark.parametrize("path", sorted(HOME.glob("format_*/converted/*.h5")), ids=label)
def test_a_pinned_dataset_holds_the_same_transitions(path):
    found = pin.contents(path)
    for name, expected in read(path.with_suffix(".json")).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("home", "line", "keys"),
    [
        pytest.param(home, line, keys, id=f"{home.name}-{line}")
        for home in FORMATS
        for line, keys in read(home / "keys.json").items()
    ],
)
def test_a_command_still_prints_every_key(home, line, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "pins"))
    renamed = {re.sub(r"\w+$", lambda name: RENAMED.get(name[0], name[0]), key) for key in keys}
    assert renamed - pin.keys_of(pin.command(line)) == set()


def test_a_pinned_dataset_keeps_its_formats_times_and_unmeasured_outcomes():
    data = offrl.load_dataset(HOME / "format_3/converted/trial.h5")

    assert dict(data.schema.formats) == {"day": "%d/%m/%Y", "action": ",", "score": ",", "done": ","}
    assert [data.context.label(x) for x in data.context.times(np.arange(2))] == ["2024-01-13", "2024-01-14"]
    assert np.flatnonzero(data.unmeasured).tolist() == [2, 7, 12, 17, 22, 27]


def test_a_pinned_dataset_keeps_its_confounders_and_clusters():
    data = offrl.load_dataset(HOME / "format_3/converted/interleaved.h5")
    table = pd.read_csv(HOME / "format_3/logs/interleaved.csv")

    assert data.clusters.tolist() == table.who.factorize()[0].tolist()
    assert data.context.at("confounder", data.store.rows)[0].values.tolist() == table.dose.tolist()
