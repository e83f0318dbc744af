import shutil

import pytest

import offrl
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY


def test_the_better_run_comes_first_and_a_copy_ties(bets, tmp_path):
    twin = shutil.copytree(bets / "bold", tmp_path / "twin")
    bold, careful = offrl.load_policy(twin).run.plan, tmp_path / "careful"
    offrl.train(bets / "log.h5", careful, steps=1, holdout=bold.holdout, gamma=bold.gamma, forbid="action == 1", **TINY)
    for evidence in ((), ("--dataset", bets / "fresh.h5"), ("--env-factory", "tests.evaluation.toys:Walk")):
        bold, copy, safe = facts("compare", careful, bets / "bold", twin, *evidence)["runs"]

        assert [entry["rank"] for entry in (bold, copy, safe)] == [1, 1, 3]
        assert (bold["tied_with"], safe["run"]) == ([str(twin)], str(careful))
        assert safe["behind_best"][0] > 0
    assert "A tie" in run("compare", bets / "bold", twin).stdout
    assert f"{bets / 'bold'} is the best" in run("compare", careful, bets / "bold").stdout


@pytest.mark.parametrize("evidence", [(), ("--env-factory", "tests.evaluation.toys:Walk")])
def test_a_run_with_a_risk_sets_the_objective(bets, evidence):
    said = run("compare", bets / "bold", bets / "safe", *evidence).stdout

    # In the walk, the bold action always pays more.
    assert (
        "judged by the mean of the worst 20%" in said
        and f"{bets / ('bold' if evidence else 'safe')} is the best" in said
    )


def test_only_episodes_that_no_run_trained_on_are_used_unless_it_is_said(bets, tmp_path):
    other = offrl.train(bets / "log.h5", tmp_path / "other", steps=1, holdout=0.3, seed=1, **TINY)
    offrl.train(bets / "log.h5", tmp_path / "all", steps=1, holdout=0, **TINY)
    shared = set(other.run.data.held_out) & set(offrl.load_policy(bets / "bold").run.data.held_out)

    assert facts("compare", bets / "bold", tmp_path / "other")["evidence"].startswith(f"{len(shared)} held-out")
    assert facts("compare", bets / "bold", tmp_path / "all")["evidence"].endswith(f"{tmp_path / 'all'} trained on")


def test_runs_of_different_logs_need_named_evidence_and_share_one_discount(bets, tmp_path):
    offrl.train(bets / "fresh.h5", tmp_path / "other", steps=1, gamma=0.5, **TINY)

    assert "different logs" in refusal("compare", bets / "bold", tmp_path / "other")
    assert "two runs" in refusal("compare", bets / "bold", status=2)
    entries = facts("compare", bets / "bold", tmp_path / "other", "--dataset", bets / "fresh.h5")["runs"]
    assert {(entry["run"], entry["details"]["trained_on"], entry["details"]["gamma"]) for entry in entries} == {
        (str(bets / "bold"), False, 0.99),
        (str(tmp_path / "other"), False, 0.99),
    }
    assert {entry["details"]["episodes"] for entry in entries} == {100}  # Those that the second held out.


def test_too_few_episodes_name_no_winner(bets):
    few = offrl.load_dataset(bets / "fresh.h5").select(range(8))
    text = offrl.compare([bets / "bold", bets / "safe"], few).text

    assert "A tie" in text and "bold cannot be ranked. There are too few episodes" in text
    assert text.count("no hidden confounding") == 1
