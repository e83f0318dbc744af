"""Scarce actions, and a budget: by hand, against every assignment, and on logs whose answer is known."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.evaluation.capacity import threshold
from offrl.policy.capacity import assigned
from offrl.training.demand import Demand
from tests import cases
from tests.evaluation.toys import facts, refusal, run

QUICK = {"one_step": True, "steps": 200, "hidden": 16, "lr": 0.02, "folds": 2}
CALL = "action == 'call'"


@pytest.mark.parametrize("capacities", [1, 2, 3])
def test_the_assignment_is_the_best_of_all(capacities):
    random = np.random.default_rng(capacities)
    for _ in range(25):
        scores = np.where(random.random((5, 3)) < 0.15 * (np.arange(3) < 2), -np.inf, random.normal(size=(5, 3)))
        bits, slots = (
            random.integers(2**capacities, size=(5, 3)) * (random.random((5, 3)) < 0.7),
            random.integers(3, size=capacities),
        )

        def worth(actions, scores=scores, bits=bits, slots=slots):
            kept = all((bits[range(5), actions] >> k & 1).sum() <= most for k, most in enumerate(slots))
            return scores[range(5), actions].sum() if kept else -np.inf

        best, given = max(map(worth, product(range(3), repeat=5))), assigned(scores, bits, slots.tolist())
        found = -np.inf if given is None else worth(np.where(bits & ~given[:, None], -np.inf, scores).argmax(1))
        assert found == pytest.approx(best) and (given is None) == (best == -np.inf)


@pytest.mark.parametrize(("share", "expected"), [(0, (3, 0)), (0.4, (1, 0.5)), (0.2, (1, 0)), (0.9, (0, 0))])
def test_a_threshold_splits_ties_and_gives_nothing_to_those_who_lose(share, expected):
    assert threshold(np.array([3.0, 1, 1, 0, -2]), np.ones(5), share) == pytest.approx(expected)


def test_demand_by_hand():
    """The second action gains 1 in the first row and 3 in the second, and costs 1."""
    demand = Demand(np.array([[0, 1], [0, 3]], "f4"), np.array([[0, 1], [0, 1]], "f4"), np.ones((2, 2), bool))

    assert [demand.used(x) for x in (0, 2, 4)] == [1, 0.5, 0] and demand.spent(2, explore=0.1) == pytest.approx(
        [0.1, 0.9]
    )
    assert [demand.price_for(x) for x in (1, 0.7, -1)] == pytest.approx([0, 1.05, 3.15], rel=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A call earns 3x, and a text 1 for the young. So the old gain most by a call, though it earns them no more."""
    folder, random = tmp_path_factory.mktemp("capacity"), np.random.default_rng(0)
    log = pd.DataFrame({"id": range(9_000), "x": random.random(9_000), "young": random.integers(2, size=9_000)})
    log["action"] = random.choice(["call", "none", "text"], 9_000)
    log["reward"] = (
        3 * log.x * (log.action == "call") + (2 * log.young - 1) * (log.action == "text") + random.normal(0, 0.5, 9_000)
    )
    log.to_csv(folder / "log.csv", index=False)
    offrl.train(folder / "log.csv", folder / "run", advantage="sparse", forbid="action == 'call' and x > 0.95", **QUICK)
    return folder


TODAY = pd.DataFrame({"id": range(6), "x": [0.9, 0.8, 0.7, 0.1, 0.99, 0.2], "young": [1, 0, 0, 0, 0, 1]})


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [
        ({CALL: 2}, "text call call none none text"),
        ({CALL: 0.34}, "text call call none none text"),
        ({CALL: 99}, "call call call call none text"),
        ({CALL: 0}, "text none none none none text"),
        ({CALL: 2, "action == 'text'": 0}, "call call none none none none"),
        ({"action != 'none'": 3, CALL: 2}, "call call none none none text"),
    ],
)
def test_the_scarce_action_goes_to_those_who_gain_most_over_their_best_other(folder, capacity, expected):
    assert offrl.load_policy(folder / "run").decide(TODAY, capacity=capacity).action.tolist() == expected.split()


def test_exploring_and_the_command_keep_it_and_say_why(folder, tmp_path):
    policy, log = offrl.load_policy(folder / "run"), pd.read_csv(folder / "log.csv")
    TODAY.to_csv(tmp_path / "today.csv", index=False)
    said = facts(
        "predict",
        folder / "run",
        "--dataset",
        tmp_path / "today.csv",
        "--capacity",
        CALL,
        2,
        "--out",
        tmp_path / "a.csv",
    )

    assert (policy.decide(log, capacity={CALL: 450}, explore=0.3, seed=0).action == "call").sum() <= 450
    assert pd.read_csv(tmp_path / "a.csv").recommended_action.tolist()[:3] == ["text", "call", "call"]
    assert said["why_not"] == {"forbidden": 1, "no capacity": 2}


@pytest.mark.parametrize(
    ("capacity", "said"),
    [
        ({CALL: 1.5}, "whole number"),
        ({CALL: -1}, "whole number"),
        ({"action == 'cal'": 1}, "cal"),
        ({"action != 'none'": 1, "action == 'none'": 1}, "No decisions keep"),
        (45, "maps"),
    ],
)
def test_a_capacity_that_makes_no_sense_is_refused(folder, capacity, said):
    with pytest.raises(offrl.OffrlError, match=said):
        offrl.load_policy(folder / "run").decide(TODAY, capacity=capacity)


def test_the_estimate_holds_at_each_share(folder, tmp_path):
    x, young = np.tile(np.arange(0.5, 1_000) / 1_000, 2), np.repeat([0, 1], 1_000)
    leads = np.sort(np.maximum((3 * x - young) * (x <= 0.95), 0))[::-1]
    found = facts("eval", folder / "run", "--capacity", CALL, 0.1)
    levels = found["capacity"]["levels"]

    assert len(levels) > 3 and found["gain"] in [level["gain"] for level in levels]
    for level in levels:
        assert level["gain"] == pytest.approx(leads[: round(2_000 * level["share"])].sum() / 2_000, abs=0.05)
        assert level["slot_worth"] == pytest.approx(leads[round(2_000 * level["share"])], abs=0.2)
    assert "One more slot" in run("eval", folder / "run", "--capacity", CALL, 0.1).stdout
    assert "share of the decisions" in refusal("eval", folder / "run", "--capacity", CALL, 45)
    facts("report", folder / "run", "--capacity", CALL, 0.1, "--out", tmp_path / "report.html")
    assert "What capacity is worth" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("advantage", ["none", "sparse"])
def test_a_budget_is_used_on_those_who_gain_most_and_exploring_keeps_it(tmp_path, advantage):
    log, fresh = (cases.top_fifth(np.random.default_rng(seed), n) for seed, n in ((0, 6_000), (1, 50_000)))
    policy = offrl.train(
        log, tmp_path, limit="action <= 0.2", advantage=advantage, lasso=0.01, **QUICK | {"steps": 600}
    )
    treated = policy.decide(fresh).action

    assert 0.17 < treated.mean() < 0.205 and (treated * (0.2 + 2 * fresh.x)).mean() > 0.33
    assert 0.17 < policy.decide(fresh, explore=0.1, seed=0).action.mean() < 0.205
    assert offrl.evaluate(policy, data=log)["limit"]["value"] == pytest.approx(treated.mean(), abs=0.02)
    with pytest.raises(offrl.ConfigError, match=r"no policy keeps the limit.*at most 0\.15"):
        policy.decide(fresh, explore=0.3)


def test_a_budget_is_used_where_all_gain_alike_and_a_sweep_keeps_it(tmp_path):
    log = cases.top_fifth(np.random.default_rng(0), 4_000)
    log["reward"] -= log.action * (2 * log.x - 1)
    policies = offrl.sweep(log, tmp_path, seeds=[0, 1], limit="action <= 0.2", advantage="sparse", **QUICK)

    assert [0.16 < policy.decide(log).action.mean() < 0.205 for policy in policies] == [True, True]
