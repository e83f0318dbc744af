import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import offrl
from offrl.models.model import Network
from offrl.policy.advice import REASONS, advise
from offrl.policy.explorer import Explorer
from offrl.policy.readout import Readout
from offrl.policy.rule import Rule
from offrl.replay.transitions import PolicyInput
from offrl_cli.main import main
from tests.logs import TINY, learner, random_log

# A dose earns its size, in each of two months. So the best total is 4, or 2 where the high one is forbidden.
SIZES = {"high": 2.0, "low": 1.0, "none": 0.0}
RULES = ["dose == 'high' and creatinine > 1.1", "ward == 'south' and creatinine > 5 and dose != 'high'"]
RULES = [f"{rule} and not missing(creatinine)" for rule in RULES]
ROLES = {"episode": "patient", "time": "month", "action": "dose", "reward": "relief", "observation": "ward,creatinine"}
NEXT = pd.DataFrame({"patient": range(4), "ward": ["north", "south", "east", "south"], "month": 0})
NEXT = NEXT.assign(creatinine=[1.1, 2.0, 2.0, np.nan])
STUCK = NEXT.assign(creatinine=[1, 1, 1, 6])


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("rules"), np.random.default_rng(0)
    patients = {"ward": random.choice(["north", "south"], 300), "creatinine": random.choice([1.1, 2, np.nan], 300)}
    log = pd.DataFrame(patients).rename_axis("patient").reset_index().merge(pd.DataFrame({"month": [0, 1]}), "cross")
    log["dose"] = random.choice(list(SIZES), len(log))
    # The month is no feature, so the ward shows it.
    log.assign(relief=log.dose.map(SIZES), ward=log.ward.where(log.month == 0, "home")).to_csv(folder / "log.csv")
    flags = [f"--field={role}={name}" for role, name in ROLES.items()] + [f"--forbid={rule}" for rule in RULES]
    settings = {"episode-end": "terminated", "gamma": 1, "steps": 500, "lr": 0.01, "hidden": 32, "folds": 0}
    flags += [*(f"--{name}={value}" for name, value in settings.items()), "--holdout=0", "--json"]
    facts = json.loads(invoke("train", "--dataset", folder / "log.csv", "--out", folder / "run", *flags).stdout)
    high = log.creatinine > 1.1
    assert facts["forbid"][RULES[0]] == {"rows": 600, "applies": high.sum(), "broken": (log.dose[high] == "high").sum()}
    return offrl.load_policy(folder / "run")


def test_values_are_those_of_the_policy_that_keeps_the_rules_and_forbidden_actions_are_still_learnt(policy):
    np.testing.assert_allclose(policy.q_values(NEXT[:2]), [[4, 3, 2], [3, 2, 1]], atol=0.2)
    assert offrl.evaluate(policy)["value"] == pytest.approx(4 - 2 / 3, abs=0.2)


def test_python_and_predict_keep_the_rules_and_say_why(policy, tmp_path):
    decided = policy.decide(NEXT, why=True)
    assert decided.dose.tolist() == ["high", "low", "low", "high"]
    assert decided.why_not.tolist() == ["", "forbidden", "forbidden", ""]
    assert [policy.actor().act(row) for _, row in NEXT.iterrows()] == policy.predict(NEXT).tolist() == [0, 1, 1, 0]
    assert policy.predict(NEXT, np.tile([True, False, True], (4, 1))).tolist() == [0, 2, 2, 0]
    NEXT.to_csv(tmp_path / "next.csv")
    result = invoke("predict", policy.run.path, "--dataset", tmp_path / "next.csv", "--out", tmp_path / "a.csv")
    written = pd.read_csv(tmp_path / "a.csv", keep_default_na=False)
    assert written.recommended_dose.tolist() == decided.dose.tolist()
    assert (written.why_not.tolist(), set(written.highest_value_action)) == (decided.why_not.tolist(), {"high"})
    assert "was not chosen: forbidden (2)" in result.stdout


def test_a_row_that_allows_nothing_is_an_error_that_names_it(policy, tmp_path):
    with pytest.raises(offrl.DatasetError, match=r"row 3 \(counting from 0\), where creatinine is 6, ward is south"):
        policy.decide(STUCK)
    with pytest.raises(offrl.DatasetError, match=r"row 1 .* or by the action mask"):
        policy.predict(NEXT, np.tile([True, False, False], (4, 1)))
    with pytest.raises(offrl.DatasetError, match="creatinine is 6"):
        policy.actor().act(STUCK.iloc[3])
    STUCK.to_csv(tmp_path / "next.csv")
    command = "predict", policy.run.path, "--dataset", tmp_path / "next.csv", "--out", tmp_path / "a.csv"
    assert "No action is allowed in row 3 of next.csv" in invoke(*command, status=1).stderr


def test_an_onnx_graph_keeps_the_rules_and_refuses_a_row_that_allows_nothing(policy, tmp_path):
    offrl.export(policy, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")

    def actions(frame):
        return session.run(None, {"ward": frame.ward.to_numpy(object), "creatinine": frame.creatinine.to_numpy("f4")})[
            0
        ]

    assert actions(NEXT).tolist() == [0, 1, 1, 0]
    with pytest.raises(Exception, match="or the rules none"):
        actions(STUCK)
    assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["forbid"] == RULES


def test_a_pt2_graph_joins_the_rules_with_the_mask_at_the_last_step_of_its_window(tmp_path):
    rule = "action > 0 and observation_2 > 5"  # No logged row is above 5.
    policy = offrl.train(random_log(masks=True), tmp_path / "run", steps=1, window=2, forbid=rule, **TINY)
    offrl.export(policy, tmp_path / "a.pt2")
    graph = torch.export.load(tmp_path / "a.pt2").module()
    windows, padding = torch.tensor([[[0.0, 0, 1], [0, 0, 6]], [[0, 0, 6], [0, 0, 1]]]), torch.zeros(2, 2, dtype=bool)
    assert graph(windows, padding, torch.tensor([[1, 1, 1, 1], [0, 0, 1, 0]]).bool())[0].tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="or the rules none"):
        graph(windows, padding, torch.tensor([[0, 1, 1, 1]] * 2).bool())


def test_rules_come_from_a_config_file_into_a_sweep_and_cannot_change_on_a_resume(tmp_path):
    (tmp_path / "a.toml").write_text('forbid = ["action < 2", " action == 3"]')
    (policy,) = offrl.sweep(random_log(), tmp_path / "a", seeds=[0], steps=1, config=tmp_path / "a.toml", **TINY)
    assert set(policy.predict(np.random.default_rng(0).normal(size=(50, 3)))) == {2}
    with pytest.raises(offrl.RunError, match="--forbid was action < 2,action == 3 and is now action < 2"):
        offrl.train(random_log(), policy.run.path, resume=True, forbid="action < 2")


def test_the_other_allowed_actions_share_the_chance_of_exploring():
    allowed = torch.tensor([[1, 1, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0]]).bool()
    propensities = Explorer(0.1, 0).propensities(torch.tensor([1, 3, 2]), allowed)
    assert propensities.tolist() == [[0.05, 0.9, 0.05, 0], [0, 0.1, 0, 0.9], [0, 0, 1, 0]]


def test_actions_are_drawn_with_the_propensities_that_are_written(policy):
    many = pd.concat([NEXT[:2]] * 5000, ignore_index=True)
    decided = policy.decide(many, explore=0.2, seed=1, why=True)
    groups = decided.groupby([many.creatinine, "dose", "why_not"]).action_prob
    expected = {(1.1, "high", ""): 0.8, (1.1, "low", "exploring"): 0.1, (1.1, "none", "exploring"): 0.1}
    expected |= {(2, "low", "forbidden"): 0.8, (2, "none", "forbidden"): 0.2}
    assert groups.min().to_dict() == groups.max().to_dict() == expected
    assert (groups.size() / 5000).to_dict() == pytest.approx(expected, abs=0.02)
    np.testing.assert_array_equal(policy.explore(many, 0.2, seed=1)[1], decided.action_prob)
    # The same seed, a month later, explores with other patients.
    later = policy.decide(many.assign(ward="home"), explore=0.2, seed=1)
    assert (later.action_prob[decided.action_prob < 0.5] < 0.5).mean() < 0.25
    with pytest.raises(offrl.ConfigError, match="from 0 to below 1"):
        policy.decide(NEXT, explore=10)


def test_explored_months_load_as_the_next_log_with_their_propensities(policy, tmp_path):
    months, command = [], ["predict", policy.run.path, "--dataset", tmp_path / "next.csv", "--out", tmp_path / "a.csv"]
    for month in range(2):
        (rows := NEXT.assign(month=month)).to_csv(tmp_path / "next.csv", index=False)
        facts = json.loads(invoke(*command, "--explore", 0.3, "--seed", month, "--json").stdout)["explore"]
        months.append(rows.merge(pd.read_csv(tmp_path / "a.csv")).rename(columns={"recommended_dose": "dose"}))
        assert months[-1].dose.tolist() == policy.decide(rows, explore=0.3, seed=month).dose.tolist()
    # Two rows lose 1.5 on average when they explore, and two lose 1.
    assert facts["cost"] == pytest.approx(0.3 * (2 * 1.5 + 2 * 1), abs=0.15)
    log = pd.concat(months).assign(relief=1.0).sort_values(["patient", "month"])
    data = offrl.load_dataset(log, **policy.run.data.options)
    np.testing.assert_allclose(data.store.action_probs, log.action_prob)
    assert data.num_episodes == 4


@pytest.mark.parametrize(
    ("rule", "mask", "action", "reason"),
    [
        ({}, None, 0, ""),
        ({}, [False, True], 1, "forbidden"),
        ({"behavior_weight": 1}, None, 1, "rarely logged"),  # The first pays 3 and the second 1.
        ({"level": 0.5}, None, 1, "too risky"),  # The first loses 4 and the second 0.
        ({"level": 0.5, "behavior_weight": 1}, None, 1, "too risky"),
        ({"level": 0.5, "behavior_weight": 3}, None, 1, "rarely logged"),
        ({"planning": 1.5}, None, 1, "needs follow-up"),
        ({"planning": 1.5, "price": 1}, None, 1, "too costly"),
        ({"planning": 5, "price": 1, "level": 0.5, "behavior_weight": 1}, None, 1, "too costly"),
        ({"planning": 3, "price": 1, "level": 0.5}, None, 1, "too risky"),
    ],
)
def test_the_larger_price_is_the_reason(rule, mask, action, reason):
    """A planning head takes that much from the first action's value."""
    rule, architecture = dict(rule), learner(random_log(actions=2), quantiles=2, dueling=False).architecture
    network = Network(replace(architecture, mean_head=False, planning_head="planning" in rule)).requires_grad_(False)
    if network.planning:
        network.planning.linear.bias.copy_(
            torch.tensor([2.0 - rule.pop("planning"), 1]).view_as(network.planning.linear.bias)
        )
    network.head.linear.bias[0] = torch.tensor([[-2.0, 6.0], [1.0, 1.0]])
    network.cloning.bias[0, 0] = torch.tensor([0.1, 0.9]).log()
    given = PolicyInput((), None, mask and torch.tensor([mask]))
    advice = advise(Readout(network, Rule(**rule)), given, torch.zeros(1, 1, 16), None)
    assert (int(advice.highest), int(advice.action), REASONS[advice.reason]) == (0, action, reason)
