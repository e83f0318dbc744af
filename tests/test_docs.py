import re
import shutil
from pathlib import Path

import pytest

import offrl
from offrl.config.config import Config, flag
from offrl.config.options import OPTIONS
from offrl.training import defaults, preparation

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}


# The guides have tests of their own.
@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks and not name.startswith("guide")])
def test_the_python_examples_run(page, tmp_path, monkeypatch, hasty_estimator):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        preparation, "resolve", lambda config, *rest: defaults.resolve(Config({**config.given, "steps": 30}), *rest)
    )
    shutil.copytree(ROOT / "datasets", "datasets")
    offrl.train("datasets/cartpole.h5", "runs/cartpole")
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)
    assert names.keys() > {"__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text("utf-8"))
    assert [(name, anchor) for name, anchor in links if anchor not in anchors(page.parent / (name or page.name))] == []


def test_every_training_option_is_documented():
    text = (ROOT / "docs/training.md").read_text("utf-8")
    assert [name for name in OPTIONS if f"`{flag(name)}" not in text] == []
