"""What each command says of a run's --limit, on a table whose names and labels hold terminal codes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import offrl
from offrl.evaluation.evidence import Request
from offrl.reports import decision, summary
from offrl.reports.findings import gather
from offrl_cli.main import main
from tests.evaluation.toys import facts, refusal, run

TIER, GIFT = "tier\x1b[2J", "gift\x1b[5m"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A gift costs 1, and earns 3 in the top third and 1 elsewhere. So at a price of 2, only that third get one."""
    folder, random = tmp_path_factory.mktemp("budgets"), np.random.default_rng(0)
    top, gift = np.arange(600) % 3 == 0, random.random(600) < 0.5
    log = {TIER: np.where(top, "top", "low"), "store": np.arange(600) % 10, "action": np.where(gift, GIFT, "none")}
    log |= {"cost": gift * 1, "reward": gift * (1 + 2 * top) + random.normal(0, 0.1, 600)}
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    options = {"field": {"observation": TIER}, "one_step": True, "algo": "table", "folds": 2, "limit": "cost <= 0.5"}
    for name, price in ("thrifty", 2), ("lavish", 0.1):
        offrl.train(folder / "log.csv", folder / name, price=price, **options)
    return folder


def test_short_rules_are_checked_against_the_limit(runs):
    found = facts("explain", runs / "thrifty", "--rules", 2)
    assert (found["rules_limit"]["verdict"], found["policy_limit"]["verdict"]) == ("kept", "kept")
    assert found["rules_limit"]["value"] == pytest.approx(1 / 3, abs=0.02)
    assert "By the rules, the limit cost <= 0.5 is broken: it comes to 1.0" in run("explain", runs / "lavish").stdout
    assert offrl.explain(runs / "thrifty", rules=1)["rules_limit"]["value"] == pytest.approx(0, abs=0.02)


def test_a_comparison_says_that_its_winner_breaks_the_limit(runs):
    text = run("compare", runs / "thrifty", runs / "lavish").stdout
    assert "thrifty: The limit cost <= 0.5 is kept" in text
    assert text.endswith("lavish is the best, but its limit is broken.\n")


def test_exploring_is_refused_where_the_budget_has_no_room_for_it(runs, tmp_path):
    command = "predict", runs / "thrifty", "--dataset", runs / "log.csv", "--out", tmp_path / "a.csv"
    assert facts(*command, "--explore", 0.1)["explore"]["rows"] > 0
    assert "no policy keeps the limit cost <= 0.5" in refusal(*command, "--explore", 0.7)


def test_a_report_gives_what_training_found_and_blames_the_log_only_if_no_price_kept_the_limit(runs):
    found = gather(offrl.load_policy(runs / "lavish"), Request(gamma=0.5))
    assert "check the limit cost <= 0.5. Training put it at 1.0" in "".join(summary.first_screen(found).itertext())
    assert "which breaks the limit" in "".join(decision.budget(found).itertext())
    for cost in (0.4, 0.6):
        point = {"price": 1, "value": 1, "interval": [0, 2], "cost": cost, "cost_interval": [0, 1]}
        tried = replace(found, run=replace(found.run, budget=found.run.budget | {"curve": [point]}))
        assert ("No policy that the log supports" in "".join(decision.budget(tried).itertext())) == (cost > 0.5)


def test_numbers_can_be_made_labels_for_segments_of_a_runs_own_log(runs):
    result = run("eval", runs / "thrifty", "--by", "store", "--categorical", "store")
    assert "99.5% interval" in result.stdout  # Of ten segments.
    assert "no effect" not in result.stderr
    assert "says how a --dataset is read" in refusal("eval", runs / "thrifty", "--categorical", "store")


def test_names_and_labels_cannot_drive_the_terminal(runs):
    for command in (["explain"], ["eval", "--by", "tire"], ["eval", "--dataset", str(runs / "log.csv")]):
        output = CliRunner().invoke(main, [*command, str(runs / "thrifty")], color=True).output
        assert "tier?[2J" in output and "\x1b" not in output


def test_predict_blames_the_price(runs, tmp_path):
    found = facts("predict", runs / "thrifty", "--dataset", runs / "log.csv", "--out", tmp_path / "offers.csv")
    assert found["why_not"] == {"too costly": 400}
