import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from tests.evaluation.toys import run

ROOT = Path(__file__).parents[1]


@pytest.fixture
def follow(tmp_path, monkeypatch, hasty_estimator):
    """Run a guide's blocks at a small size, and give the names that its Python leaves and what its commands said."""
    shutil.copytree(ROOT / "datasets", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)

    def blocks(page, *smaller):
        names = {"said": []}
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
            if language == "python":
                exec(block.replace("count=5_000", "count=20").replace("joining=410", f"joining={smaller[-1]}"), names)
            for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines() * (language == "sh")):
                if program == "python":
                    monkeypatch.setattr("sys.argv", [*arguments, *smaller])
                    runpy.run_path(arguments[0], run_name="__main__")
                else:
                    quick = ("--steps", 20, *("--hidden", 16, "--folds", 2) * ("--from" not in arguments))
                    result = run(*arguments, *quick * (arguments[0] == "train"))
                    assert result.exit_code == 0, result.output
                    names["said"].append((arguments[0], result.output))
        return names

    return blocks


@pytest.mark.long
def test_the_guide_to_a_log_runs(follow, tmp_path):
    names = follow("guide.md", "--episodes", "150")

    assert names["quantiles"].shape[:2] == (5, 25)
    assert {"sepsis.html", "decisions.csv", "sepsis.onnx"} <= {path.name for path in tmp_path.iterdir()}


def test_the_guide_to_a_table_goes_round_the_whole_loop(follow):
    names = follow("guide-tables.md", "--joining", "8")
    (commands, said), log, read = zip(*names["said"], strict=True), names["log"], names["pd"].read_csv
    launched, written = log[log.month >= "2026"], read("offers.csv")

    assert " ".join(commands) == "inspect train eval explain report predict eval predict eval train compare export"
    assert all(word in said[2] for word in ("By plan", "churned", "2 fold models"))
    assert "revenue per customer" in re.sub("<.*?>", "", Path("offers.html").read_text("utf-8"))
    assert written.customer_id.tolist() == names["customers"].customer_id.tolist()
    assert written.query("plan == 'basic' and recommended_discount_pct > 10").empty
    tried, arms = read("trial.csv").dropna(subset="arm"), read("arms.csv").set_index("customer_id").arm
    assert tried.arm.tolist() == arms[tried.customer_id].tolist() and "however often you look" in said[6]
    # The history goes on as it was, and then the policy decides, with chances that the estimator believes.
    assert len(log) - len(launched) == len(read("subscriptions.csv"))
    assert launched.query("plan == 'basic' and discount_pct > 10").empty
    assert (launched.action_prob == 0.9).mean() == pytest.approx(0.9, abs=0.05)
    assert "fitted logging policy" not in said[8]
    assert "Drift in the actions" in said[9]
    assert "trained on" not in said[10]


@pytest.mark.long
def test_the_guide_to_events_ends_with_one_call_list_from_python_and_from_the_command(follow):
    names = follow("guide-events.md", "--accounts", "500")
    written = names["pd"].read_csv("calls.csv")

    assert written.account_ref.tolist() == names["today"].account_ref.tolist() and len(names["calls"]) <= 3
    assert written.value.tolist() == pytest.approx(names["decided"].value.tolist(), abs=1e-2)
    assert "gamma 0.997 for each day" in names["said"][1][1] and "each day counting 0.3% less" in Path(
        "debts.html"
    ).read_text("utf-8")
