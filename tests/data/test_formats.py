"""Dates and numbers as people write them, settled once and applied ever after."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl import DatasetError, load_dataset
from tests.data.tables import columns
from tests.evaluation.toys import facts, refusal
from tests.logs import TINY

MONTHS = pd.date_range("2023-09-01", periods=6, freq="MS")
QUARTERS = ["Q3 2023", "Q4 2023", "Q1 2024", "Q2 2024", "Q3 2024", "Q4 2024"]


def visits(times, name):
    """Five customers, whose rows are shuffled and whose reward is the step's number."""
    frame = pd.DataFrame({"who": np.arange(5).repeat(6), name: list(times) * 5, "reward": list(range(6)) * 5})
    return frame.assign(x=np.arange(30) % 4, action=np.arange(30) // 2 % 2).sample(frac=1, random_state=0)


@pytest.mark.parametrize("name", ["month", "time", "billing_date"])
@pytest.mark.parametrize(
    "times",
    [
        *(MONTHS.strftime(form) for form in ("%m.%Y", "%b-%y", "%d-%b-%y", "%m/%Y", "%B %Y")),
        MONTHS.strftime("%m.%Y").astype(float),
        QUARTERS,
        MONTHS.to_period("M").to_timestamp("D", "end").strftime("%m-%d-%Y"),
        (MONTHS - pd.Timestamp("1899-12-30")).days,
        MONTHS.strftime("%Y%m%d"),
    ],
    ids=lambda times: str(times[0]),
)
def test_times_are_put_in_order_and_are_no_feature(table, times, name):
    data = table(visits(times, name).to_csv(index=False), field={"episode": "who"}, episode_end="terminated")

    assert (data.store.rewards.tolist(), data.feature_names) == (list(range(6)) * 5, ("x",))


@pytest.mark.parametrize(
    ("times", "form"),
    [
        (MONTHS.strftime("%d%b%Y"), "%d%b%Y"),
        (pd.date_range("2024-01-25", periods=6, freq="3D").strftime("%b-%d"), "%b-%d"),
        (["11/01/2024", "12/01/2024", "01/02/2024", "02/02/2024", "01/03/2024", "02/03/2024"], "%d/%m/%Y"),
    ],
)
def test_other_times_get_a_message_that_asks_for_their_format(table, times, form):
    text, options = (
        visits(times, "date").to_csv(index=False),
        {"field": {"episode": "who"}, "episode_end": "terminated"},
    )
    with pytest.raises(DatasetError, match="--date-format"):
        table(text, **options)

    assert table(text, date_format=form, **options).store.rewards.tolist() == list(range(6)) * 5


def test_one_column_of_dates_settles_another_and_a_wrong_format_is_named():
    frame, field = columns(joined=["03/11/2024", "04/11/2024"]), {"observation": "joined"}

    def first(frame, **options):
        return str(pd.Timestamp(load_dataset(frame, field=field, **options).store.observations[()][0], unit="s"))[:10]

    with pytest.raises(DatasetError, match=r"day or the month come first in joined, as in 03/11/2024\?"):
        first(frame)
    with pytest.raises(DatasetError, match="fits no column"):
        first(frame, date_format="%Y.%j")
    assert first(frame.assign(seen="12/25/2024")) == first(frame, date_format="%m/%d/%Y") == "2024-03-11"
    assert first(frame.assign(seen="25/12/2024")) == "2024-11-03"


def test_large_amounts_are_features():
    frame = columns(assets=np.random.default_rng(0).integers(10**9, 2 * 10**9, 50)).drop(columns="obs_x")

    assert load_dataset(frame).feature_names == ("assets",)


@pytest.mark.parametrize(("form", "sign"), [("R$ {}", r"R\$"), ("{} €", "€"), ("₹{}", "₹"), ("CHF {}", "CHF")])
def test_a_currency_sign_is_named(form, sign):
    frame = columns(price=[form.format(f"{3420.25 + row:.2f}") for row in range(50)]).drop(columns="obs_x")

    with pytest.raises(DatasetError, match=f"price must hold numbers.*currency sign {sign}"):
        load_dataset(frame)


@pytest.mark.parametrize("singles", [0, 30])
def test_lists_of_codes_are_a_category(table, singles):
    frame = columns(reasons=["3; 8", "1; 2", "1,2", "3; 8", "4; 5; 6", *["3", "8"] * singles])
    data = table(frame.rename(columns={"obs_x": "x"}).to_csv(index=False))

    assert {"1,2", "3; 8"} <= set(data.schema.leaves[0].features[0].levels)
    assert data.transitions()["observation"][1, 1] == 0.5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On month-first dates and decimal commas. An offer pays, but is forbidden from June on and above 2,000."""
    folder, rng = tmp_path_factory.mktemp("formats"), np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(360, size=400), "D")
    frame = pd.DataFrame({"opened": days.strftime("%m/%d/%Y"), "action": rng.choice(["none", "offer"], 400)})
    frame["owed"] = [f"{x:,.1f}".translate(str.maketrans(",.", ".,")) for x in rng.uniform(0, 3_000, 400)]
    frame.assign(reward=1 * (frame.action == "offer")).to_csv(folder / "log.csv", sep=";", index=False)
    rule = "action == 'offer' and (opened >= '2024-06-01' or owed > 2000)"
    options = {"field": {"observation": "opened,owed"}, "one_step": True, "forbid": rule, "steps": 100, "lr": 0.02}
    return offrl.train(folder / "log.csv", folder / "run", **options, **TINY)


ROWS = pd.DataFrame(
    [
        ("03/10/2024", "5", "offer"),
        ("03/11/2024", "1,234", "offer"),
        ("11/03/2024", "5", "none"),
        ("2024-11-03", "5", "none"),
        ("10 Mar 2024", "2.500", "none"),
        ("03/10/2024", "1.999,5", "offer"),
    ],
    columns=["opened", "owed", "expected"],
)


@pytest.mark.parametrize("separator", ";,")
@pytest.mark.parametrize("rows", [*([row] for row in ROWS.index), [0, 1], [0, 1, 2], list(ROWS.index)], ids=str)
def test_later_rows_are_read_as_training_read_them_whatever_comes_with_them(trained, rows, separator, tmp_path):
    (frame := ROWS.loc[rows]).to_csv(tmp_path / "new.csv", sep=separator, index=False)
    facts("predict", trained.run.path, "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")

    assert trained.decide(frame).action.tolist() == frame.expected.tolist()
    assert pd.read_csv(tmp_path / "out.csv").recommended_action.tolist() == frame.expected.tolist()


def test_a_date_that_contradicts_training_is_refused_unless_its_format_is_given(trained, tmp_path):
    (frame := pd.DataFrame({"opened": ["03/11/2024", "25/03/2024"], "owed": 5})).to_csv(tmp_path / "new.csv")
    command = "predict", trained.run.path, "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv"

    with pytest.raises(DatasetError, match="'25/03/2024' at row 1, but its dates were written as %m/%d/%Y"):
        trained.decide(frame)
    assert "--date-format" in refusal(*command)
    facts(*command, "--date-format", "%d/%m/%Y")
    assert pd.read_csv(tmp_path / "out.csv").recommended_action.tolist() == ["none", "offer"]


@pytest.mark.parametrize("converted", [False, True])
def test_a_later_log_is_put_in_order_by_the_format_of_the_first(tmp_path, converted):
    days = pd.date_range("2024-01-20", periods=6, freq="9D").strftime("%m/%d/%Y")
    visits(days, "date").to_csv(source := tmp_path / "log.csv", index=False)
    later = ["01/11/2025", "01/12/2025", "02/01/2025", "02/02/2025", "03/01/2025", "03/02/2025"]
    visits(later, "date").to_csv(tmp_path / "new.csv", index=False)
    options = ["--field=episode=who", "--episode-end=terminated"]
    if converted:
        facts("convert", source, source := tmp_path / "log.h5", *options)
    facts("train", "--dataset", source, "--out", tmp_path / "run", "--steps=1", "--folds=0", *options * (not converted))
    facts("predict", tmp_path / "run", "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv", options[1])

    found = pd.read_csv(tmp_path / "out.csv")
    assert found.date.tolist() == [later[step] for step in found.step]
