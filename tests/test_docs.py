import ast
import inspect
import re
import shutil
from pathlib import Path

import pytest

import offrl
from benchmarks.worlds.world import recipe
from offrl.config.config import Config, flag
from offrl.config.options import OPTIONS
from offrl.results.base import Result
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
    if "log.csv" in "".join(EXAMPLES[page]):
        recipe("subscriptions").export(joining=20).to_csv("log.csv", index=False)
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


@pytest.mark.parametrize("page", [x for x in PAGES if x.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_call_in_the_prose_fits_its_signature(page):
    owners = {"offrl": offrl, "policy": offrl.Policy, "actor": offrl.Actor, "result": Result}
    for owner, name, arguments in re.findall(
        r"`(offrl|policy|actor|result)\.(\w+)\(([^`]*)\)`", page.read_text("utf-8")
    ):
        call = ast.parse(f"f({re.sub(r'=(?=,|$)', '=0', arguments)})", mode="eval").body
        signature = inspect.signature(getattr(owners[owner], name))
        signature.bind(*[None] * (owner != "offrl"), *call.args, **{x.arg: x for x in call.keywords})
        if page.name == "python.md":  # It gives the parameters by their own names.
            named = [x.id for x in call.args if isinstance(x, ast.Name) and x.id != "frame"]
            assert set(named) <= signature.parameters.keys(), name
