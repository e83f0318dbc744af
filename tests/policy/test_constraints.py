import pickle
import shlex

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.data.dataset import aligned
from offrl.data.schema import align
from offrl.policy.compliance import breaches, check_choices, check_rules, permitted
from offrl.policy.constraints import Constraints, with_empty_levels
from offrl.replay.transitions import PolicyInput, Transitions
from tests.logs import random_log

# The actions are high/25, low/10 and none/0, in that order.
LOG = pd.DataFrame(
    {
        "ward": ["North", "south", "south", "North"],
        "creatinine": [1.1, 1.2, np.nan, 0.9],
        "smoker": ["yes", "no", "no", "yes"],
        "last dose": ["low", "high", None, "none"],
        "zip": [1234, 99, 99, 1234],
        "dose": ["none", "low", "high", "high"],
        "mg": [0, 10, 25, 25],
        "cost": [0.0, 3.0, 9.0, 9.5],
        "reward": [1.0, 0.0, 2.0, 1.0],
    }
)
ROLES = {"action": "dose,mg", "observation": "ward,creatinine,smoker,last dose,zip"}
DATA = offrl.load_dataset(LOG, field=ROLES, one_step=True, categorical=["zip"])


def forbidden(rule, frame=LOG, schema=DATA.schema):
    """For each row, a word with an x for each forbidden action."""
    schema = with_empty_levels(schema, [rule])
    rows = torch.from_numpy(align(schema.leaves[0], frame))
    mask = pickle.loads(pickle.dumps(Constraints(schema, [rule]))).within(PolicyInput((rows,), None, None))
    return " ".join("".join("." if allowed else "x" for allowed in row) for row in mask)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("dose == 'high'", "x.. x.. x.. x.."),
        ("dose in ('HIGH', ' low') and creatinine > 1.1", "... xx. ... ..."),  # In float32, 1.1 is 1.10000002.
        ("mg > 0 and creatinine >= 1.1", "xx. xx. ... ..."),
        ("mg > 0 and creatinine <= 0.9", "... ... ... xx."),
        ("mg == 10 and creatinine != 1.1", "... .x. ... .x."),  # A comparison with a missing value is false,
        ("mg == 10 and not creatinine == 1.1", "... .x. .x. .x."),  # so its opposite is true.
        ("mg not in (0, 10) and (missing(creatinine) or Ward == 'north')", "x.. ... x.. x.."),
        ("10 < mg * creatinine < 25", ".x. .x. ... x.."),
        ("-mg / 5 < -2 + (zip == 99)", "x.. xx. xx. x.."),
        ("smoker == 'yes' and mg == '25'", "x.. ... ... x.."),
        ("not smoker and mg", "... xx. xx. ..."),
        ("dose == `last dose`", ".x. x.. ... ..x"),
        ("dose != last_dose", "x.x .xx ... xx."),
        ("missing(last_dose) and dose != 'none'", "... ... xx. ..."),
    ],
)
def test_a_rule_forbids_where_it_is_true(rule, expected):
    assert DATA.schema.actions.titles == ("high/25", "low/10", "none/0")
    assert forbidden(rule) == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("ward != 'north' and mg == 25", "x.. x.. ... x.."),
        ("ward == 'north' and mg == 25", "x.. x.. x.. ..."),
        ("not (ward in ('north', 'south') or mg < 25)", "x.. x.. ... ..."),
        ("ward == 'north' and not missing(ward) and mg == 25", "x.. ... x.. ..."),
        ("missing(ward) and mg == 25", "... x.. ... ..."),
        ("not smoker and mg == 25", "x.. x.. x.. ..."),
        ("zip == 99 and mg == 25", "... x.. ... ..."),  # A code has no other spellings.
    ],
)
def test_an_unseen_label_or_a_gap_that_training_never_had_escapes_no_rule(rule, expected):
    frame = LOG.assign(ward=["nrth", None, "NORTH", "south"], smoker=[None, "no", "no", "yes"], zip=[7, 99, 1234, 1234])
    assert forbidden(rule, frame) == expected


@pytest.mark.parametrize(
    ("rule", "forbidding", "allowing"),
    [
        ("dose == 'high' and creatinine > 1.1", "... x.. x.. ...", "... x.. ... ..."),
        ("not (mg < 25 or creatinine <= 1.1)", "... x.. x.. ...", "... x.. ... ..."),
        ("mg == 25 and `last dose` == 'low'", "x.. ... x.. ...", "x.. ... ... ..."),
    ],
)
def test_a_rule_on_a_feature_with_gaps_is_a_question_whose_answers_work(rule, forbidding, allowing):
    with pytest.raises(offrl.DatasetError, match=r"hold where .* is missing\?") as question:
        check_rules(DATA, [rule])
    answers = [shlex.split(line.partition("--forbid")[2])[0] for line in str(question.value).splitlines()[1:]]

    assert list(map(forbidden, answers)) == [forbidding, allowing]
    check_rules(DATA, answers)


def test_times_keep_their_seconds_beside_decimals():
    days = pd.to_datetime(["2024-01-01 00:00:00", "2024-01-01 00:00:01", "2024-01-01 00:00:02", "2023-12-31 23:59:59"])
    frame = LOG.assign(joined=days)
    data = offrl.load_dataset(frame, field={"action": "dose,mg", "observation": "joined,creatinine"}, one_step=True)
    assert data.schema.leaves[0].dtype == "float64"
    assert forbidden("joined > '2024-01-01' and mg == 25", frame, data.schema) == "... x.. x.. ..."
    narrowed = frame.astype({"creatinine": "float32"})  # As an ONNX graph is given it.
    assert forbidden("creatinine > 1.1 and mg == 25", narrowed, data.schema) == "... x.. ... ..."
    for rule in ("joined > 2024", "2024-10-11 < joined", "joined > '01/02/2024'"):
        with pytest.raises(offrl.ConfigError, match="needs a date for joined, in quotes and year first"):
            forbidden(f"{rule} and mg == 25", frame, data.schema)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("mg > 0 and creatinin > 1", "at character 12, 'creatinin' matches nothing. Did you mean 'creatinine'"),
        ("ward == 'né' or WRD and mg", "at character 17, 'WRD' matches nothing. Did you mean 'ward'"),
        ("mg > 0 and ward == 'nort'", "at character 20, ward is never 'nort'. Did you mean 'North'"),
        ("dose in ('high', 'maximum')", "at character 18, dose is never 'maximum'. It is one of high, low, none"),
        ("mg == 20", "mg is never '20'. It is one of 25, 10, 0"),
        ("mg and zip == 98", "zip is never '98'"),
        ("mg and last_dose == ''", r"write missing\(last dose\)"),
        ("mg and zip > 100", "uses zip as a number, but its labels are only equal or not, at character 8"),
        ("dose > 'low'", "uses dose as a number"),
        ("mg and creatinine == 'high'", "compares creatinine, which holds numbers, with text, at character 22"),
        ("dose == creatinine", "compares creatinine, which holds numbers, with labels"),
        ("mg > 0 and cost > 5", "names cost, which is no feature.*--field observation"),
        ("creatinine > 1", "names no action. Add a condition on dose or mg"),
        ("dose = 'high'", "cannot be read, at character 6"),
    ],
)
def test_a_mistake_is_shown_with_its_place(rule, message):
    with pytest.raises(offrl.OffrlError, match=message):
        check_rules(DATA, [rule])


def test_a_row_that_allows_nothing_is_named_with_its_values_and_the_rules_that_apply():
    rules = ["mg > 0 and creatinine > 1.1", "mg == 25 and ward == 'north'", "mg == 0 and ward == 'south'"]
    with pytest.raises(offrl.DatasetError) as error:
        check_choices(DATA, rules)
    assert "row 1 of the log (counting from 0), where creatinine is 1.2, ward is south" in str(error.value)
    assert [rule in str(error.value) for rule in rules] == [True, False, True]


def test_a_rule_holds_for_a_table_that_spells_its_columns_in_another_way():
    upper = offrl.load_dataset(
        LOG.rename(columns={"ward": "WARD"}),
        field=ROLES | {"observation": "WARD,creatinine,smoker,last dose,zip"},
        one_step=True,
    )
    with pytest.raises(offrl.DatasetError, match=r"row 1 .* ward is south"):
        check_choices(aligned(upper, DATA.schema), ["Ward == 'south' and mg >= 0"])


def test_logged_rows_that_break_a_rule_are_counted():
    rule = "mg > 0 and ward == 'south'"
    assert breaches(DATA, [rule]) == {rule: {"rows": 4, "applies": 2, "broken": 2}}


def test_columns_without_names_go_by_their_place_and_a_window_by_its_last_step():
    constraints = Constraints(random_log().schema, ["observation_1 > 2 and action >= 2"])
    windows = torch.tensor([[[0.0, 3, 0], [0, 1, 0]], [[0, 1, 0], [0, 3, 0]]])
    given = PolicyInput((windows,), torch.zeros(2, 2, dtype=torch.bool), torch.tensor([[False, True, True, True]] * 2))
    assert constraints.within(given).tolist() == [[False, True, True, True], [False, True, False, False]]
    with pytest.raises(offrl.ConfigError, match=r"observation_2\. The log names no features"):
        check_choices(random_log(), ["speed > 2 and action >= 2"])


def test_only_the_next_choice_is_masked_and_a_return_stops_before_a_forbidden_action():
    data = offrl.Dataset.from_arrays(
        observations=np.arange(4.0)[:, None], actions=[0, 0, 1, 0], rewards=[1, 2, 4, 8], terminals=[0, 0, 0, 1]
    )
    allowed = permitted(data, ["action == 1 and observation_0 >= 2"])
    batch = Transitions(data.store, n_step=4, permitted=allowed)(torch.arange(4))
    assert batch.reward.tolist() == [1 + 2, 2, 4 + 8, 8]
    assert batch.terminated.tolist() == [False, False, True, True]
    assert batch.after.action_mask[:2].tolist() == [[True, False]] * 2
    assert batch.before.action_mask is None
    assert batch.permitted[:, 1].tolist() == [True, True, False, False]
