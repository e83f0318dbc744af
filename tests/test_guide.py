import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from tests.evaluation.toys import run

ROOT = Path(__file__).parents[1]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Run a guide's blocks at a small size, and give the names that its Python leaves."""
    shutil.copytree(ROOT / "datasets", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)

    def blocks(page, *smaller):
        names = {}
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
            if language == "python":
                exec(block.replace("count=5_000", "count=20"), names)
            for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines() * (language == "sh")):
                if program == "python":
                    monkeypatch.setattr("sys.argv", [*arguments, *smaller])
                    runpy.run_path(arguments[0], run_name="__main__")
                else:
                    result = run(*arguments, *("--steps", 20, "--hidden", 16) * (arguments[0] == "train"))
                    assert result.exit_code == 0, result.output
        return names

    return blocks


def test_the_guide_to_a_log_runs(follow, tmp_path):
    names = follow("guide.md", "--episodes", "150")

    assert names["quantiles"].shape[:2] == (5, 25)
    assert {"sepsis.html", "decisions.csv", "sepsis.onnx"} <= {path.name for path in tmp_path.iterdir()}


def test_the_guide_to_a_table_runs(follow):
    names = follow("guide-tables.md", "--joining", "12")
    written = names["pd"].read_csv("offers.csv")

    assert written.customer_id.tolist() == names["customers"].customer_id.tolist()
    assert written.recommended_discount_pct.tolist() == names["offers"].discount_pct.tolist()
