"""Tables as businesses keep them."""

import re
import shlex
import unicodedata

import duckdb
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

import offrl
from offrl import ConfigError, DatasetError, load_dataset
from offrl.data.tables import database, delimited
from offrl.data.writing import write_dataset
from tests.data.logs import assert_same, flat, pairs
from tests.data.tables import DECISIONS, ROLES, WORLD, columns, episodes, said
from tests.evaluation.toys import facts, run


@pytest.fixture(scope="module")
def log():
    return WORLD["export"](months=8, joining=120)


@pytest.mark.parametrize("field", [ROLES, DECISIONS], ids=["named", "guessed"])
def test_every_form_of_a_table_gives_the_same_transitions_in_any_order(log, field, tmp_path):
    expected, mixed = load_dataset(log, field=field), log.sample(frac=1, random_state=1).iloc[:, ::-1]
    mixed.to_csv(tmp_path / "log.csv", index=False)
    mixed.to_csv(tmp_path / "log.tsv.gz", sep="\t", decimal=",")
    table = duckdb.read_csv(tmp_path / "log.csv")
    table.write_parquet(str(tmp_path / "log.parquet"))
    table.write_parquet(str(tmp_path / "parts"), partition_by=["month", "plan"])
    write_dataset(expected, tmp_path / "log.h5")
    forms = [tmp_path / name for name in ("log.csv", "log.tsv.gz", "log.parquet", "parts", "log.h5")]
    forms += [mixed.set_index("customer_id"), mixed.convert_dtypes(), pl.read_csv(forms[0]), pl.scan_parquet(forms[2])]

    assert (len(expected.logged.actions), expected.num_episodes) == (len(log), log.customer_id.nunique())
    assert expected.spec.is_in(expected.transitions())
    for form in forms:
        data = load_dataset(form, field=field)
        assert (data.schema, episodes(data)) == (expected.schema, episodes(expected))
    assert load_dataset(tmp_path / "log.h5").fingerprint() == expected.fingerprint()


def test_a_table_inside_hdf5_is_a_table_too(read):
    tier = h5py.enum_dtype({"low": 1, "high": 2}, "u1")  # An R factor.
    kinds = [("tier", tier), ("visits", "i4"), ("action", "i4"), ("reward", "f8")]
    data = read({"frame": np.array([(1, -(2**31), 0, 1), (2, 3, 10, 0)], kinds)}, one_step=True)

    np.testing.assert_array_equal(data.transitions()["observation"], [[1, np.nan], [0, 3]])
    assert (data.schema.leaves[0].features[0].levels, data.num_actions) == (("high", "low"), 2)


def test_inspect_shows_every_role_and_a_command_that_pins_them(log, tmp_path):
    log.assign(joined="2020-01-01", ticket_id=np.arange(len(log))).to_csv(tmp_path / "my log.csv", index=False)
    options = [word for role, name in DECISIONS.items() for word in ("--field", f"{role}={name}")]
    found = facts("inspect", tmp_path / "my log.csv", *options)
    pinned = facts("inspect", *shlex.split(found["command"])[3:])
    outcomes = {"month": "time", "churned": "terminated", "contact_channel": "action", "discount_pct": "action"}
    outcomes |= {"customer_id": "episode", "revenue": "reward"}
    unused = dict.fromkeys(["discount_cost", "joined", "ticket_id"], "unused")

    assert found["roles"] == pinned["roles"] == dict.fromkeys(WORLD["FEATURES"], "observation") | outcomes | unused
    assert [found["reasons"][name].split()[-1] for name in unused] == ["decision", "clock", "id"]
    assert (found["features"], found["transitions"]) == (pinned["features"], pinned["transitions"])
    assert re.search(
        r"churned +terminated +it is set on last", run("inspect", tmp_path / "my log.csv", *options).stdout
    )


def test_inspect_lists_the_arrays_of_an_hdf5_file(read, tmp_path):
    read(flat() | {"infos/speed": np.ones(6)})
    usual = {"observations": "observation", "actions": "action", "rewards": "reward", "terminals": "terminated"}

    assert facts("inspect", tmp_path / "log.h5")["roles"] == usual | {"timeouts": "truncated", "infos/speed": "unused"}
    read({f"episode_{number}/{name}": x for number in (0, 1) for name, x in flat(notes=np.ones(6)).items()})
    roles = facts("inspect", tmp_path / "log.h5")["roles"]
    assert (len(roles), roles["episode_*/notes"], roles["episode_*/rewards"]) == (6, "unused", "reward")


def test_text_is_categories_and_na_among_countries_is_a_country(table):
    data = table(
        "state,sex,age,country,zip,ok,nps,action,reward,done\n"
        "TX,M,60 - 69,NA,01234,yes,NA,0,1,1\nCA,F,20 - 29,US,99,no,7,1,0,1\n"
        "tx,F,,NA,1234,Yes,,0,1,1\nTX,F,,DE,,no,9,1,1,1\n",
        categorical=["zip"],
    )
    levels = {feature.name: feature.levels or feature.missing for feature in data.schema.leaves[0].features}

    assert levels == {
        "age": ("", "20 - 29", "60 - 69"),
        "country": ("DE", "NA", "US"),
        "nps": True,
        "ok": False,
        "sex": ("F", "M"),
        "state": ("CA", "TX"),
        "zip": ("", "99", "01234", "1234"),
    }
    expected = [[2, 1, np.nan, 1, 1, 1, 2], [1, 2, 7, 0, 0, 0, 1], [0, 1, np.nan, 1, 0, 1, 3], [0, 0, 9, 0, 0, 1, 0]]
    np.testing.assert_array_equal(data.transitions()["observation"], expected)
    assert "'tx' is read as 'TX'" in said(data) and "In zip, codes differ in zeros" in said(data)


def test_next_features_share_their_categories_and_may_be_empty_at_the_end(table):
    data = table("tier,n,next_tier,next_n,action,reward,done\nb,,a,1,0,1,0\na,1,c,,1,1,0\nc,,,,0,1,1\nb,2,d,3,1,0,0\n")

    np.testing.assert_array_equal(data.transitions()["next_observation"], [[1, 0], [np.nan, 2], [0, 0], [3, 3]])
    assert data.num_episodes == 2


def test_shards_unite_their_categories_and_actions(table, tmp_path):
    table("obs_c,obs_x,action,reward,done\nb,1,0,1,1\nc,2,1,1,1\n", "a.csv")
    table("obs_x,obs_c,action,reward,done\n,a,25,1,1\n3,c,0,1,1\n", "b.csv")
    data = load_dataset(tmp_path)

    np.testing.assert_array_equal(data.transitions()["observation"], [[1, 1], [2, 2], [0, np.nan], [2, 3]])
    assert (data.schema.actions.titles, data.store.actions.tolist()) == (("0", "1", "25"), [0, 1, 2, 0])


def test_what_the_sample_of_a_file_does_not_show_is_still_read(table, monkeypatch):
    monkeypatch.setattr(delimited, "_SAMPLED_ROWS", 2)
    monkeypatch.setattr(database, "_FETCHED_CELLS", 8)
    monkeypatch.setattr(database, "_MANY_ROWS", 0)
    rows = ["7,1,0,1,1", "007,NA,1,1,1", '9007199254740993,"1,234.5",0,1,1', "9007199254740992,4,1,1,1"]
    data = table("\n".join(["episode,obs,action,reward,done", *rows]))

    np.testing.assert_array_equal(data.transitions()["observation"].ravel(), [1, np.nan, 1234.5, 4])
    assert data.warnings == []  # So no two ids were merged.


SPARSE = "episode,obs,action,won,cost,done\na,1.5,0,,1,0\na,2.5,1,10,2,1\nb,3.5,0,,3,0\nb,4.5,1,,4,0\n"


def test_a_reward_only_at_the_end_is_zero_before(table):
    data = table(SPARSE, field={"reward": "won - cost"})

    assert data.logged.rewards.tolist() == [-1, 8, -3, -4]
    assert "won is given only on episodes' last rows" in said(data)
    assert data.unmeasured.tolist() == [False, True]
    with pytest.raises(DatasetError, match=r"won must hold numbers.*empty, at row 3.*needs its reward"):
        table(SPARSE.replace("4,0", "4,1"), field={"reward": "won"})


def test_other_empty_rewards_are_refused_with_a_remedy_that_works(table):
    text = SPARSE.replace(",,3", ",5,3")
    with pytest.raises(DatasetError, match="empty, at row 0") as refusal:
        table(text, field={"reward": "won"})

    remedy = re.search(r'"reward=(.*)"', str(refusal.value))[1]
    assert table(text, field={"reward": remedy}).logged.rewards.tolist() == [0, 10, 5, 0]


def test_a_minus_sign_gives_the_negative_in_any_file(table, read):
    field = {"reward": "-cost", "terminated": "cost in (2, 4)", "action_prob": "1 / 2"}
    data = table(SPARSE, field=field).logged

    assert (data.rewards.tolist(), data.terminated.tolist()) == ([-1, -2, -3, -4], [False, True, False, True])
    assert data.action_probs.tolist() == [0.5] * 4
    assert read(flat(rewards=None, cost=np.arange(6)), field={"reward": "-cost"}).logged.rewards.sum() == -15


@pytest.mark.parametrize("following", ["sp", "s'", "next_s"])
def test_sp_is_the_next_state(following, table):
    assert pairs(table(f"s,a,r,{following}\n1,0,0,2\n2,1,5,3\n1,1,0,4\n")) == [(1, 2), (2, 3), (1, 4)]


def test_a_discount_that_varies_is_refused_by_name(read):
    with pytest.raises(DatasetError, match=r"discount varies.*0\.5 at row 1"):
        read(flat(discount=[1, 0.5, 0, 1, 1, 1]))
    assert len(read(flat(discount=[0.9, 0.9, 0, 0.9, 0.9, 0.9]))) == 5


@pytest.mark.parametrize("field", [{}, {"episode": "person_id"}])
def test_one_row_for_each_person_is_advised_one_step_which_works(field):
    frame = columns(person_id=[4, 5, 6]).drop(columns="done")
    with pytest.raises(DatasetError, match="--one-step"):
        load_dataset(frame, field=field)

    assert load_dataset(frame, field=field, one_step=True).store.terminated.tolist() == [True] * 3
    with pytest.raises(ConfigError, match="episode_end does not apply"):
        load_dataset(frame, one_step=True, episode_end="truncated")


@pytest.mark.parametrize(("end", "expected"), [("terminated", [0, 1, 0, 0, 1]), ("truncated", [0] * 5)])
def test_episode_end_says_what_a_last_row_is(end, expected):
    data = load_dataset(columns(episode=list("aabbb")).drop(columns="done"), episode_end=end)

    assert (data.logged.terminated.tolist(), data.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("given", "choices"),
    [
        ({"student": list("aaabbb"), "session": [1, 2, 3] * 2}, "episode=student or --field episode=session"),
        ({"episode": list("aaabbb"), "term": [0, 1, 1, 0, 0, 1]}, "terminated=term, or --field terminated= for none"),
        (
            {
                "episode": list("ababab"),
                "sent": pd.date_range("2024", periods=6),
                "paid": pd.date_range("2025", periods=6),
            },
            "time=sent or --field time=paid",
        ),
    ],
)
def test_doubt_is_a_question_that_shows_the_choices(given, choices):
    with pytest.raises(DatasetError, match=rf"\?.*--field {choices}"):
        load_dataset(columns(**given).drop(columns="done"))


def test_one_column_is_no_mask():
    with pytest.raises(DatasetError, match="a mask needs one column for each action"):
        load_dataset(columns(available=np.arange(3000) % 2), field={"action_mask": "available"})


@pytest.mark.parametrize("days", [[4, 3, 2, 1], [3, 1, 4, 2]])
def test_a_time_orders_a_table_with_no_episode_column(days):
    frame = columns(obs_x=days, date=[f"2024-01-0{day}" for day in days], done=[day == 4 for day in days])

    assert pairs(load_dataset(frame, field={"time": "date"})) == [(1, 2), (2, 3), (3, 4), (4, None)]


def test_times_with_offsets_are_in_their_true_order(table, tmp_path):
    text = (
        "episode,time,obs,action,reward,done\na,2025-10-26 02:10+01:00,2.5,0,1,1\na,2025-10-26 02:30+02:00,1.5,1,1,0\n"
    )
    expected = table(text)
    duckdb.read_csv(tmp_path / "log.csv").write_parquet(str(tmp_path / "log.parquet"))

    assert pairs(expected) == [(1.5, 2.5), (2.5, None)]
    assert_same(load_dataset(tmp_path / "log.parquet"), expected)


def test_a_repeated_row_is_named_and_unicode_forms_are_one_episode():
    names = [unicodedata.normalize(form, "Zoë") for form in ("NFC", "NFD", "NFC")]
    data = load_dataset(columns(episode=names, time=[1, 2, 2], done=[0, 0, 1]))

    assert data.num_episodes == 1
    assert "the first is row 2, after row 1" in said(data)


def test_a_german_export_is_settled_by_other_cells_or_refused(table):
    text = "obs\taction\treward\tdone\n1.919\t0\t1\t1\n"

    assert pairs(table(text + "2\t1\t0,5\t1\n"))[0][0] == 1919
    assert pairs(table(text + "2\t1\t0.5\t1\n"))[0][0] == pytest.approx(1.919)
    with pytest.raises(DatasetError, match="could set off decimals or thousands"):
        table(text)


@pytest.mark.parametrize("separator", "\t;")
def test_a_list_in_a_cell_is_not_split_at_its_commas(separator, table):
    text = "obs action reward done\n[1,_2] 0 1 0\n[3,_4] 1 1 1\n".replace(" ", separator).replace("_", " ")

    assert table(text).transitions()["observation"].tolist() == [[1, 2], [3, 4]]


def test_parquet_types_are_named_and_the_exact_name_wins(tmp_path):
    odd = {"clock": [pd.Timestamp("10:00").time()], "raw": [b"\0"], "deep": [{"inner": {"x": 1}}]}
    pl.DataFrame({"V": [1.5], "v": [2.5], "action": [0], "reward": [1], "done": [1]} | odd).write_parquet(
        tmp_path / "t.pq"
    )

    for name, value in ("V", 1.5), ("v", 2.5):
        assert pairs(load_dataset(tmp_path / "t.pq", field={"observation": name})) == [(value, None)]
    for name, kind in ("clock", "TIME"), ("raw", "BLOB"), ("deep.inner", "STRUCT"):
        with pytest.raises(DatasetError, match=f"{name} is of type {kind}"):
            load_dataset(tmp_path / "t.pq", field={"observation": name})
    assert load_dataset(tmp_path / "t.pq").feature_names == ("V", "v")


def test_no_header_and_no_roles_get_the_cause_and_the_options(table, log):
    with pytest.raises(DatasetError, match="no header row"):
        table("7,basic,0.5,1\n7,pro,1.5,0\n")
    with pytest.raises(DatasetError, match=r"--field action=NAME.*field=\{'action'.*could be.*contact_channel"):
        offrl.train(log)


def test_one_huge_reward_is_named_and_a_rare_prize_is_not():
    rewards = np.random.default_rng(0).random(500)

    assert "1e+09, at row 17" in said(load_dataset(columns(reward=np.where(np.arange(500) == 17, 1e9, rewards))))
    assert not load_dataset(columns(reward=np.where(np.arange(500) == 17, 200, rewards))).warnings


@pytest.mark.parametrize(
    ("make", "leak"),
    [
        (lambda log: "x" + log.customer_id, "an id"),
        (lambda log: np.arange(len(log)), "an id"),
        (lambda log: log.month.astype(str), "a clock"),
    ],
)
def test_an_id_or_a_clock_is_left_out_of_guessed_features_and_pointed_out_if_named(log, make, leak):
    frame, field = log.assign(extra=make(log)), {role: name for role, name in ROLES.items() if role != "observation"}

    assert load_dataset(frame, field=field).feature_names == tuple(sorted(WORLD["FEATURES"]))
    assert f"extra looks like {leak}" in said(load_dataset(frame, field=field | {"observation": "usage,extra"}))
    assert "looks like" not in said(load_dataset(frame, field=ROLES))


def test_a_history_is_continued_by_months_that_log_their_chances(tmp_path):
    log = WORLD["export"](4, 20)
    early, late = log[log.month < "2024-03"], log[log.month >= "2024-03"].assign(action_prob=0.5)
    early.to_csv(tmp_path / "history.csv", index=False)
    late.rename(columns=str.upper).to_csv(tmp_path / "since.csv", index=False)
    files = load_dataset([tmp_path / "history.csv", tmp_path / "since.csv"], field=ROLES)
    frame = load_dataset(pd.concat([early, late]), field=ROLES)

    assert episodes(files) == episodes(frame) == episodes(load_dataset(log, field=ROLES))
    assert files.store.action_probs is frame.store.action_probs is None
    assert "Only some of the files have ACTION_PROB" in said(files)
    assert f"action_prob is empty in {len(early)} of {len(log)} rows" in said(frame)
