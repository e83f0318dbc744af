"""CSV and Parquet."""

import re

import duckdb
import pytest

from offrl import DatasetError, load_dataset
from tests.data.logs import assert_same

# Two patients, whose visits are interleaved.
CLEAN = """\
episode,step,obs_dose,obs_age,action,reward,terminated
ann,0,0.5,61,wait,-1.25,false
bob,0,1500.5,47,treat,0,false
bob,1,2.5,48,wait,3,true
ann,1,1.5,62,treat,2,false
ann,2,0.25,63,wait,10,true
"""
HEADER, _, BODY = CLEAN.partition("\n")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def test_a_table_gives_its_episodes(table):
    data = table(CLEAN)
    batch = data.transitions()

    assert batch["observation"].tolist() == [[0.5, 61], [1.5, 62], [0.25, 63], [1500.5, 47], [2.5, 48]]
    assert data.feature_names == ("obs_dose", "obs_age")
    assert batch["reward"].tolist() == [-1.25, 2, 10, 0, 3]
    assert batch["terminated"].tolist() == [False, False, True, False, True]
    assert (data.action_names, batch["action"].tolist()) == (("treat", "wait"), [1, 0, 1, 0, 1])
    assert data.file_rows.tolist() == [0, 3, 4, 1, 2]
    assert data.warnings == []


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "European thousands": EUROPEAN.replace("1500", "1.500"),
    "thousands": CLEAN.replace("1500.5", '"1,500.5"'),
    "accountants' negatives": CLEAN.replace("-1.25", "(1.25)"),
    "a ledger's negatives": CLEAN.replace("-1.25", "1.25-"),
    "full-width digits": CLEAN.replace("61", "\uff16\uff11"),
    "an action with a full stop": CLEAN.replace("48,wait", "48,wait."),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "capitals": f"{HEADER.upper()}\n{BODY.replace('true', 'TRUE').replace('false', 'No')}",
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\nbob", "\n\n,,,,,,\nbob") + "\n\n",
    "a title": "Visits, by action\n\n" + CLEAN,
    "a padded title": "Visits;;;;;;\n;;;;;;\n" + EUROPEAN,
    "a repeated header": CLEAN.replace("ann,1", f"{HEADER}\nann,1"),
    "an unnamed index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "a column of notes": CLEAN.replace("\n", ',"it\'s; ""fine"""\n'),
    "notes that start with an apostrophe": CLEAN.replace("\n", ",'tis\n"),
    "a price cut": CLEAN.replace("\n", ",10%\n").replace("terminated,10%", "done,Discount"),
    "dates for steps": re.sub(r"(ann|bob),(\d)", r"\1,2024-01-1\2", CLEAN.replace("step", "timestamp")),
    "newest first": "\n".join([HEADER, *(BODY.splitlines()[row] for row in (4, 3, 2, 1, 0))]),
    "flags only where true": CLEAN.replace("false", ""),
    "episodes as floats": CLEAN.replace("ann", "7").replace("bob", "8").replace("7,1,", "7.0,1,"),
    "local dates, newest first": re.sub(
        r"(ann|bob),(\d)",
        lambda cell: f"{cell[1]},{('31/01', '01/02', '02/03')[int(cell[2])]}/2024",
        "\n".join([HEADER.replace("step", "Date"), *BODY.splitlines()[::-1]]),
    ),
    "actions in other case": CLEAN.replace("48,wait", "48,Wait"),
}  # fmt: skip


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_spreadsheets_save_it_gives_the_same_result(form, table):
    assert_same(table(SAVED[form], "saved [1].csv"), table(CLEAN))


def test_field_picks_columns_whatever_they_are_called(table):
    header = 'Patient,Visit,"Dose ""mg""; --",Age,Choice,Outcome,Left'
    field = {
        "episode": "patient",
        "step": "visit",
        "observation": "dose*,age",
        "action": "choice",
        "reward": "outcome",
        "terminated": "left",
    }

    assert_same(table(f"{header}\n{BODY}", field=field), table(CLEAN))


def test_vectors_may_be_written_as_lists(table):
    data = table('obs,action,reward,done\n"[1, 2.5]",0,1,0\n[ 3.  -4.e-01],1,1,0\n"(5, 6)",1,1,1\n')

    assert data.transitions()["observation"].ravel().tolist() == pytest.approx([1, 2.5, 3, -0.4, 5, 6])


@pytest.mark.parametrize(
    "observations",
    ["obs_dose, obs_age", "[obs_dose, obs_age] AS observation", "{'dose': obs_dose, 'age': obs_age} AS obs"],
)
def test_parquet_gives_the_same_result(observations, table, tmp_path):
    expected = table(CLEAN)
    columns = f"episode, step, {observations}, action, reward::DECIMAL(9, 2) AS reward, terminated"
    duckdb.read_csv(tmp_path / "log.csv").select(columns).write_parquet(str(tmp_path / "log.parquet"))

    assert_same(load_dataset(tmp_path / "log.parquet"), expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("2.5,48", "high,48"), "obs_dose must hold numbers.*'high', at row 2.*--categorical obs_dose"),
        (CLEAN.replace("wait,3", "wait,"), "reward must hold numbers.*empty, at row 2"),
        (CLEAN.replace("48,wait", "48,"), "action is empty at row 2"),
        ("obs,action,reward,done\n1.5,0,1,0\n2.5,NA,1,1\n", "action must hold numbers.*'NA', at row 1"),
        (CLEAN.replace("bob,1", ",1"), "episode is missing at row 2"),
        (CLEAN.replace("1500.5", "1,500.5"), "Row 1 has more cells"),
        (CLEAN.replace("\n", ",x\n").replace("false,x", 'false,"x', 2), "row 0 opens a quote"),
        (CLEAN.replace("0.25", '"0,25"'), "mixes decimal points"),
        (CLEAN.replace("obs_age", "reward"), "More than one column is called 'reward'"),
        (CLEAN.replace("episode", "user_id"), "whose row it is.*--field episode=user_id"),
        (CLEAN + "ann,2,0.25,63,wait,11,true\n", "repeats a step"),
        (CLEAN + "ann,2,0.25,63,wait,10,true\n", "row 5, a copy of row 4"),
        ("obs_0;obs_1;action;reward;done\n1.234;1;0;1;1\n", "1.234 in obs_0 could set off decimals or thousands"),
        ("obs_0,obs_1,action,reward,done\n$5,1,0,1,1\n", r"obs_0 must hold numbers.*\$5"),
        (CLEAN.replace("ann", "Zoë").encode("cp1252"), "UTF-8"),
        (CLEAN.replace(",", " "), "could not be split into columns"),
        (CLEAN.replace("48,wait", '48,"wait'), "quote"),
        (HEADER, "no transitions"),
        ("", "empty"),
    ],
)
def test_a_faulty_or_ambiguous_table_names_the_cause(text, words, table):
    with pytest.raises(DatasetError, match=words):
        table(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("bob,1", "Bob,1"), "episode differ only in letter case"),
        (CLEAN.replace("48,wait", "48,NA"), "'NA', first at row 2.*not as a missing one"),
        (CLEAN.replace("wait", "0").replace("treat", "l"), "'l' among numbers"),
        (CLEAN.replace("episode", "who"), "step repeats or falls.*--field episode=NAME"),
        (CLEAN.replace("false", "true"), "3 rows have an end flag although their value of episode goes on"),
    ],
)
def test_a_table_that_may_mean_something_else_is_pointed_out(text, words, table):
    assert re.search(words, " ".join(table(text).warnings))


@pytest.mark.parametrize(("field", "order"), [(None, [2, 1]), ({"observation": "obs_a,obs_z"}, [1, 2])])
def test_next_features_are_paired_by_name(field, order, table):
    batch = table("obs_z,obs_a,next_obs_a,next_obs_z,action,reward\n2,1,10,20,0,1\n", field=field).transitions()

    assert batch["observation"].tolist() == [order]
    assert batch["next_observation"].tolist() == [[10 * value for value in order]]


def test_numbered_features_go_by_their_numbers(table):
    assert table("obs_10,Obs_2,action,reward,done\n1,2,0,1,1\n").feature_names == ("Obs_2", "obs_10")


def test_shards_are_matched_by_name_and_refused_if_their_features_differ(table, tmp_path):
    table("obs_a,obs_b,action,reward,done\n1,2,0,1,1\n", "a.csv")
    table("obs_b,obs_a,action,reward,done\n4,3,1,1,1\n", "b.csv")
    assert load_dataset(tmp_path).transitions()["observation"].tolist() == [[1, 2], [3, 4]]

    table("obs_b,obs_c,action,reward,done\n4,3,1,1,1\n", "b.csv")
    with pytest.raises(DatasetError, match=r"b\.csv.*features obs_a, obs_b, but these are obs_b, obs_c"):
        load_dataset(tmp_path)
