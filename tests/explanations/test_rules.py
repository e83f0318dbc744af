from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from offrl.data.actions import Actions
from offrl.data.schema import Feature, Leaf, Schema
from offrl.explanations.bins import binned, partition, round_number, round_time
from offrl.explanations.conditions import Among, Span
from offrl.explanations.rule_search import fit_rules
from offrl.explanations.rules import Clause, follow, worded
from offrl.explanations.variables import variables
from tests.explanations.sentences import holds, obey

ROWS = 2_000
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RANDOM.uniform(18, 90, ROWS).round(1),
        "dose": RANDOM.choice([0.1, 0.35, 0.7, np.nan], ROWS),  # In float32, 0.7 lies below 0.7.
        "calls": RANDOM.poisson(0.8, ROWS).astype(float),
        "flag": RANDOM.integers(2, size=ROWS).astype(float),
        "city": RANDOM.choice(np.array(["Bonn", "Graz", "Linz", "Oslo", None]), ROWS),
        "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(RANDOM.integers(1_000, size=ROWS), "D"),
    }
)
CITY = Feature(name="city", kind="text", levels=("", "Bonn", "Graz", "Linz", "Oslo"))
FEATURES = {name: Feature(name=name) for name in FRAME} | {"city": CITY, "joined": Feature(name="joined", kind="time")}
COLUMNS = {name: FRAME[name].to_numpy("f4") for name in ("age", "dose", "calls", "flag")} | {
    "city": np.array([CITY.levels.index(x) for x in FRAME.city.fillna("")], "f4"),
    "joined": FRAME.joined.to_numpy("datetime64[s]").astype("f8"),
}
BINS = {name: binned(FEATURES[name], COLUMNS[name]) for name in FRAME}


def fitted(values, allowed=None, most=8, idle=()):
    """The sentences and the actions of the rules for a policy with those ``A`` columns of values."""
    values = np.stack(np.broadcast_arrays(*values), 1).astype("f4")
    allowed = np.ones(values.shape, bool) if allowed is None else allowed
    regrets = (np.where(allowed, values, -np.inf).max(1, keepdims=True) - values) * allowed
    clauses = fit_rules([*idle, *BINS.values()], regrets, allowed, most)
    sentences = worded(clauses, Actions(count=values.shape[1]), ~allowed.all(0))
    return sentences, follow(clauses, COLUMNS, allowed)[0]


@pytest.mark.parametrize(
    ("low", "high", "roundest"),
    [(38.2, 41.7, 40), (40, 47, 45), (41.2, 42.9, 42), (-0.3, 12, 0), (-17, -11, -15), (0.0031, 0.0042, 0.004)],
)
def test_a_threshold_is_the_roundest_number_between_two_values(low, high, roundest):
    assert round_number(low, high) == roundest


def test_a_time_is_rounded_to_the_calendar():
    def between(*moments):
        return str(pd.Timestamp(round_time(*(pd.Timestamp(x).timestamp() for x in moments)), unit="s"))

    assert between("2023-12-20", "2024-02-03") == "2024-01-01 00:00:00"
    assert between("2024-01-01", "2024-02-03") == "2024-02-01 00:00:00"
    assert between("2024-02-03 08:10", "2024-02-03 09:45") == "2024-02-03 09:00:00"


@pytest.mark.parametrize("name", FRAME)
def test_a_condition_says_just_the_rows_of_its_bins(name):
    bins = BINS[name]
    if name == "city":
        sets = [set(some) for size in range(1, bins.count) for some in combinations(range(bins.count), size)]
    else:
        ends = sorted({*range(0, bins.count, 1 + bins.count // 8), bins.count - 1})
        sets = [set(range(*pair)) for pair in combinations(ends, 2)]
        sets += [some | {bins.count - 1} for some in [set(), *sets] if len(some) < bins.count - 1]
    for some in sets:
        condition, rows = bins.condition(some), np.isin(bins.codes, list(some))
        assert (condition.holds(COLUMNS[name]) == rows).all(), condition.text
        assert (holds(condition.text, FRAME) == rows).all(), condition.text


@pytest.mark.parametrize(
    ("name", "bins", "text"),
    [
        ("calls", {0}, "calls is 0"),
        ("calls", {1, 2}, "calls is at least 1 but below 3"),
        ("flag", {1}, "flag is 1"),
        ("dose", {0, 3}, "dose is below 0.2 (or missing)"),
        ("dose", {3}, "dose is missing"),
        ("dose", {0, 1, 2}, "dose is not missing"),
        ("city", {0, 1, 4}, "city is 'Bonn', 'Oslo' or missing"),
        ("city", {0, 1, 2, 3}, "city is not 'Oslo' (or is missing)"),
    ],
)
def test_conditions_are_said_plainly(name, bins, text):
    assert BINS[name].condition(bins).text == text


def test_a_bound_holds_for_the_number_as_the_table_wrote_it():
    assert Span(feature=FEATURES["dose"], low=0.7).holds(np.array([0.69, 0.7], "f4")).tolist() == [False, True]


def test_a_large_bound_is_easy_to_read():
    assert Span(feature=FEATURES["dose"], low=2020.0, high=2.5e6).text == "dose is at least 2020 but below 2,500,000"


def test_rare_labels_are_never_left_unsaid():
    feature = Feature(name="store", kind="code", levels=tuple(map(str, range(100))))
    values = np.r_[np.arange(100), np.arange(24)]
    bins = binned(feature, values)
    assert bins.condition({24, *range(2, 24)}) == Among(feature=feature, levels=(0, 1), negated=True)
    assert bins.condition(set(range(24))).holds(values).sum() == 48


@pytest.mark.parametrize("name", FRAME)
def test_each_row_is_in_one_group(name):
    conditions = partition(BINS[name])
    assert 2 <= len(conditions) <= 6
    assert (sum(condition.holds(COLUMNS[name]) for condition in conditions) == 1).all()


def test_a_policy_that_is_a_short_list_is_found_again():
    first = FRAME.city.isin(["Bonn", "Oslo"]) & (FRAME.calls >= 2)
    second = (FRAME.age >= 40) & (FRAME.age < 60) & FRAME.dose.isna()
    sentences, chosen = fitted([0.0, np.where(first, 2, -1), np.where(second, 1, -1)])
    assert sentences[:2] == [
        "If calls is at least 2 and city is 'Bonn' or 'Oslo', choose action 1.",
        "Otherwise, if age is at least 40 but below 60 and dose is missing, choose action 2.",
    ]
    assert len(sentences) == 3
    assert (chosen == np.select([first, second], [1, 2])).all()


def test_a_few_costly_rows_outweigh_many_near_ties():
    costly = FRAME.calls >= 4
    values = [0.0, np.where(costly, 100, -1), np.where(FRAME.flag, 0.01, -0.01)]
    assert costly.mean() < 0.02
    assert fitted(values, most=2)[0][0] == "If calls is at least 4, choose action 1."


def test_a_rule_that_gains_next_to_nothing_is_left_out():
    sentences, _ = fitted([0.0, np.where(FRAME.calls >= 2, 1, -1), np.where(FRAME.flag, 1e-4, -1e-4)])
    assert len(sentences) == 2


def test_the_features_that_matter_are_found_among_many():
    idle = [binned(Feature(name=f"x{i}"), np.random.default_rng(i).random(ROWS)) for i in range(20)]
    values = [0.0, np.where((FRAME.city == "Graz") & (FRAME.joined < "2022-01-01"), 1, -1)]
    sentences, _ = fitted(values, idle=idle)
    assert sentences[0] == "If city is 'Graz' and joined is before 2022-01-01, choose action 1."


def test_rules_choose_only_what_is_allowed_and_say_so():
    allowed = np.random.default_rng(1).random((ROWS, 4)) < [0.5, 0.5, 0.5, 1]
    sentences, chosen = fitted([np.where(FRAME.flag, 3, -3), 2.0, 1.0, 0.0], allowed)
    assert (chosen == np.where(allowed & (FRAME.flag.to_numpy()[:, None] >= [1, 0, 0, 0]), 1, 0).argmax(1)).all()
    assert (obey(sentences, FRAME, lambda x: allowed[:, int(x[-1])]) == [f"action {x}" for x in chosen]).all()


def test_a_row_that_no_rule_can_decide_gets_an_allowed_action():
    assert follow([Clause((), (0,))], {}, np.array([[True, True, True], [False, False, True]]))[0].tolist() == [0, 2]


def test_actions_are_called_by_their_columns_and_labels():
    actions = Actions(count=2, labels=(("call", 25), ("none", None)), columns=("channel", "cut"))
    (sentence,) = worded([Clause((), (0, 1))], actions, np.array([True, False]))
    assert sentence == (
        "Always choose channel 'call' with cut 25 if that is allowed, or else channel 'none' with cut empty."
    )
    assert worded([Clause((), (0,))], Actions(count=2, base=1), np.zeros(2)) == ["Always choose action 1."]


@pytest.mark.parametrize(
    ("leaf", "names", "single"),
    [
        ({"shape": (2,)}, ["observation_0", "observation_1"], True),
        ({"shape": (1, 2), "key": ("arm", "grid")}, ["arm_grid[0, 0]", "arm_grid[0, 1]"], True),
        ({"shape": (), "states": 4}, ["observation"], True),
        ({"shape": (500,)}, ["observation"], False),
        ({"shape": (10, 10, 2), "grid_axis": 0}, ["observation[:, :, 0]", "observation[:, :, 1]"], False),
        ({"shape": (2, 10, 10), "grid_axis": 1}, ["observation[0, :, :]", "observation[1, :, :]"], False),
    ],
)
def test_features_without_names_are_called_by_their_place(leaf, names, single):
    found = variables(Schema(leaves=(Leaf(**{"key": (), "dtype": "float32"} | leaf),), actions=Actions(count=2)))
    assert [(variable.feature.name, variable.single) for variable in found] == [(name, single) for name in names]


def test_among_many_actions_the_rules_name_those_that_matter():
    values = [-np.ones(ROWS)] * 300
    values[17], values[250] = np.zeros(ROWS), np.where(FRAME.flag == 1, 5.0, -9.0)
    assert np.array_equal(fitted(values)[1], np.where(FRAME.flag == 1, 250, 17))
