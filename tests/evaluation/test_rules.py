"""Functions and columns, evaluated like any policy."""

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

import offrl
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY

READING = ("--one-step", "--field", "action=channel,percent")
OPTIONS = {"one_step": True, "field": {"action": "channel,percent"}}


def table():
    """A call pays 3 if there is a ticket, and otherwise costs 1. The rule earns 1.5, and the log 0.5."""
    rows = [
        (plan, tickets, price, channel, 10 * (channel == "call"), (channel == "call") * (4.0 * tickets - 1))
        for plan in ("basic", "NA")
        for tickets in (0, 1)
        for price in (1.99, np.nan)
        for channel in ("call", "none")
    ]
    frame = pd.DataFrame(rows * 20, columns=["plan", "tickets", "price", "channel", "percent", "reward"])
    return frame.assign(rule=np.where(frame.tickets, "call", "none"), rule_percent=10.0 * frame.tickets, idle="none/0")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    table().to_csv(path := tmp_path_factory.mktemp("rules") / "log.csv", index=False)
    return path


def test_a_column_is_evaluated_with_no_run(path):
    command = ("eval", "--dataset", path, *READING, "--policy-column", "rule,rule_percent", "--gamma", 1)
    found, printed = facts(*command), run(*command)

    assert (found["value"], found["baseline"], found["verdict"]) == (pytest.approx(1.5), pytest.approx(0.5), "better")
    assert (found["run"], found["overlap"], found["trained_on"]) == (None, 0, False)
    assert [line.split()[0] for line in printed.stdout.splitlines()[1:5] if line] == [
        "Verdict:",
        "Recommendation:",
        "Gain",
    ]
    assert "rule" not in printed.stderr  # It is not guessed to be a feature.
    assert "Estimators" not in printed.stdout and "Estimators" in run(*command, "--details").stdout
    assert (
        offrl.evaluate(None, data=table(), policy_column=["rule", "rule_percent"], **OPTIONS)["gain"] == found["gain"]
    )


def test_columns_are_ranked_beside_runs(path, tmp_path):
    field = {**OPTIONS["field"], "observation": "plan,tickets,price"}
    offrl.train(path, tmp_path / "run", one_step=True, field=field, steps=80, lr=0.02, **TINY | {"folds": 2})
    columns = ("--policy-column", "idle", "--policy-column", "rule,rule_percent")
    ranks = {entry["run"]: entry["rank"] for entry in facts("compare", tmp_path / "run", *columns)["runs"]}

    assert ranks == {str(tmp_path / "run"): 1, "rule,rule_percent": 1, "idle": 3}
    assert len(facts("compare", "--dataset", path, *READING, *columns)["runs"]) == 2


def test_an_array_of_an_hdf5_file_is_a_column_too(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(observations=np.ones((40, 1)), actions=np.arange(40) % 2, rewards=np.arange(40) % 2 * 2.0)
        file.update(terminals=np.ones(40), proposal=np.ones(40, int))

    assert facts("eval", "--dataset", tmp_path / "log.h5", "--policy-column", "proposal")["gain"] == pytest.approx(1)


def calling(frame):
    return np.asarray(frame["tickets"]) > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pd.DataFrame({"percent": 10 * calling(x), "channel": np.where(calling(x), "call", "none")}),
        lambda x: np.where(calling(x), "call/10", "none/0"),
        lambda x: [("call", 10) if call else ("none", 0) for call in calling(x)],
        lambda x: np.column_stack([calling(x), ~calling(x)]),
    ],
    ids=["frame", "titles", "tuples", "probabilities"],
)
@pytest.mark.parametrize("library", [pd, pl], ids=lambda library: library.__name__)
def test_a_function_may_answer_in_labels_or_in_probabilities(function, library):
    frame = library.DataFrame(table().iloc[:, :6].to_dict("list"))

    assert offrl.evaluate(function, data=frame, gamma=1, **OPTIONS)["value"] == pytest.approx(1.5)


def test_a_function_gets_the_tables_own_values_and_may_act_at_random():
    def coin(frame):
        assert set(frame.plan) == {"basic", "NA"} and set(frame.price.dropna()) == {1.99}
        assert frame.price.isna().mean() == 0.5
        return np.full((len(frame), 2), 0.5)

    found = offrl.evaluate(coin, data=table().iloc[:, :6], gamma=1, **OPTIONS)

    assert (found["gain"], found["verdict"]) == (pytest.approx(0), "inconclusive")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ["visit/0"] * len(x), "'visit/0', but the log's actions are 'call/10', 'none/0'"),
        (lambda x: [None] * len(x), "an empty action"),
        (lambda x: "call/10", "one action for each row"),
        (lambda x: np.ones((len(x), 3)), "add up to 1"),
    ],
)
def test_an_answer_that_is_no_action_is_refused(function, cause):
    with pytest.raises(offrl.OffrlError, match=cause):
        offrl.evaluate(function, data=table(), **OPTIONS)


def test_a_mistake_with_a_column_gets_its_cause(path):
    assert "no column 'rules'" in refusal("eval", "--dataset", path, *READING, "--policy-column", "rules")
    assert "Give --dataset" in refusal("eval", "--policy-column", "rule")
    assert "--gamma must be" in refusal("eval", "--dataset", path, "--policy-column", "rule", "--gamma", 2)
    assert "offrl compare" in refusal("eval", "runs/a", "--policy-column", "rule", status=2)
