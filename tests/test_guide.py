import re
import runpy
import shlex
import shutil
from pathlib import Path

from tests.evaluation.toys import run

ROOT = Path(__file__).parents[1]


def test_the_guide_runs_at_a_small_size(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "datasets", tmp_path / "datasets")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text("utf-8"), re.DOTALL):
        if language == "text":  # What a command printed.
            continue
        if language == "python":
            exec(block, names)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "python":
                monkeypatch.setattr("sys.argv", [*arguments, "--episodes", "150"])
                runpy.run_path(arguments[0], run_name="__main__")
            else:
                result = run(*arguments, *("--steps", 20, "--hidden", 16) * (arguments[0] == "train"))
                assert result.exit_code == 0, result.output

    assert names["quantiles"].shape[:2] == (5, 25)
    assert {"sepsis.html", "decisions.csv", "sepsis.onnx"} <= {path.name for path in tmp_path.iterdir()}
