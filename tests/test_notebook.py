"""offrl as a notebook uses it: from a frame, with results that show themselves, and one decision at a time."""

import ast
import inspect
import json
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import joblib
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import offrl
from offrl.config.keywords import Reading, Roles, Training
from offrl.config.options import OPTIONS
from offrl.data.options import ReadOptions
from offrl.spelling import ROLES, in_shell
from offrl_cli.main import COMMANDS
from tests.evaluation.toys import facts

ROOT = Path(__file__).parent.parent
NASTY = "<script>$x^$</script>"
OFFERS = {"action": ["channel", "discount"], "reward": "revenue", "one_step": True}
QUICK = {
    "advantage": "sparse",
    "steps": 30,
    "hidden": 8,
    "folds": 2,
    "threads": 1,
    "forbid": "discount > 0 and age < 20",
}

matplotlib.use("agg")


def offers(rows=600):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"plan": rng.choice(["basic", NASTY], rows), "age": rng.integers(18, 70, rows)})
    log = log.assign(
        spend=np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(size=rows)), member=rng.random(rows) < 0.5
    )
    log = log.assign(channel=rng.choice(["mail", "call"], rows), discount=rng.choice([0, 10], rows))
    return log.assign(revenue=log.discount * np.where(log.plan == NASTY, 0.3, -0.3) + rng.normal(size=rows))


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return offrl.train(offers(), tmp_path_factory.mktemp("notebook"), **OFFERS, **QUICK)


@pytest.fixture(autouse=True)
def _in_python(_messages_as_written, hasty_estimator):
    with in_shell(False):
        yield
    pyplot.close("all")


@pytest.mark.long
def test_the_example_runs_with_no_path_no_flag_and_no_print(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names, shown = json.loads((ROOT / "examples/stakes.ipynb").read_text())["cells"], {}, []
    for source in ("".join(x["source"]) for x in cells if x["cell_type"] == "code"):
        *body, last = ast.parse(source).body
        exec(compile(ast.Module(body, []), "cell", "exec"), names)
        shown.append(eval(compile(ast.Expression(last.value), "cell", "eval"), names))
        assert not re.search(r"print|--|\.csv|runs/", source)

    assert names["result"]["verdict"] == "better" and "Better" in names["result"]._repr_html_()
    assert shown[-2]["stake"] != "hedged" and shown[-2]["low"] < shown[-2]["value"] < shown[-2]["high"]


def test_every_command_is_a_function_and_every_option_a_keyword():
    assert {{"eval": "evaluate"}.get(x, x) for x in COMMANDS} <= {*offrl.__all__}
    assert Training.__annotations__.keys() - Reading.__annotations__ == OPTIONS.keys() - {"encoder"} | {
        "from_run",
        "unfinished",
    }
    assert Reading.__annotations__.keys() == {*ROLES, *(x.name for x in fields(ReadOptions))}
    assert tuple(Roles.__annotations__) == ROLES
    assert {"gamma", "episode", "risk"} < inspect.signature(offrl.train).parameters.keys()
    with pytest.raises(offrl.ConfigError, match="Did you mean 'episode'"):
        offrl.inspect(offers(), episod="x")
    with pytest.raises(offrl.ConfigError, match="each role once"):
        offrl.inspect(offers(), reward="age", field={"reward": "revenue"})


def test_a_policy_remembers_its_frame_and_its_results_show_themselves(policy, tmp_path):
    results = {
        "segments": offrl.evaluate(policy, by="plan", outcome="discount"),
        "capacity": offrl.evaluate(policy, capacity={"discount > 0": 0.2}),
        "importance": offrl.explain(policy, offers()),
        "runs": offrl.compare([policy], policy_column="channel,discount"),
        "actions": offrl.inspect(offers(), **OFFERS),
        "quantiles": policy.distribution(offers().iloc[0]),
    }
    for part, result in results.items():
        assert json.loads(json.dumps(result)) == result and "--" not in repr(result) and len(repr(result)) < 3_000
        assert not re.search("<script|--", result._repr_html_()) and len(result.to_frame(part)) > 1
        result.plot(part).figure.canvas.draw()
    assert results["segments"].to_frame().loc[NASTY, "gain"] == results["segments"]["segments"][NASTY]["gain"]
    assert results["segments"].plot("verdict", ax := pyplot.subplots()[1]) is ax
    assert "mail" in repr(policy) and "<script" not in policy._repr_html_()
    assert offrl.report(policy, tmp_path / "report.html")["verdict"] == results["segments"]["verdict"] == "better"
    with pytest.raises(offrl.ConfigError, match=r"no plot 'frontier'\. It has 'segments'"):
        results["segments"].plot("frontier")


def test_a_result_is_the_dict_that_the_command_prints(policy, tmp_path):
    offers().to_csv(log := tmp_path / "log.csv", index=False)

    assert offrl.evaluate(policy.run.path, log) == facts("eval", policy.run.path, "--dataset", log)
    assert offrl.predict(policy, offers(), tmp_path / "out.csv", keep=["age"])["rows"] == 600
    assert pd.read_csv(tmp_path / "out.csv").recommended_discount.tolist() == policy.decide(offers()).discount.tolist()
    assert offrl.convert(offers(), tmp_path / "log.h5", **OFFERS)["transitions"] == 600
    assert offrl.collect("CartPole-v1", tmp_path / "played.h5", episodes=2)["episodes"] == 2


def test_a_cell_can_be_run_again(policy):
    again = offrl.train(offers(), policy.run.path, **OFFERS, **QUICK)

    assert again.run.started == policy.run.started and offrl.evaluate(again)["episodes"] == 600
    with pytest.raises(offrl.RunError, match="resume=True, or choose another out="):
        offrl.train(offers(), policy.run.path, **OFFERS, **QUICK | {"forbid": None})
    with pytest.raises(offrl.RunError, match="dataset has changed"):
        offrl.train(offers(500), policy.run.path, **OFFERS, **QUICK)


def test_a_policy_is_saved_under_a_name_and_replaces_another_only_if_told_to(policy, tmp_path):
    other = offrl.train(offers(), tmp_path / "other", **OFFERS, **QUICK | {"seed": 1, "folds": 0})
    for _ in range(2):
        policy.save(tmp_path / "models/offers")
    pd.testing.assert_frame_equal(
        offrl.load_policy(tmp_path / "models/offers").decide(offers()), policy.decide(offers())
    )

    with pytest.raises(offrl.RunError, match="overwrite=True"):
        other.save(tmp_path / "models/offers")
    with pytest.raises(offrl.RunError, match="not an empty folder"):
        other.save(tmp_path / "models", overwrite=True)
    other.save(tmp_path / "models/offers", overwrite=True)
    assert (
        offrl.load_policy(tmp_path / "models/offers").run.plan.seed == 1
        and len([*(tmp_path / "models").iterdir()]) == 1
    )


def test_a_policy_goes_to_a_worker_without_its_log(policy, tmp_path):
    case = offers().iloc[0].to_dict()
    expected = policy.decide(case)
    joblib.dump(policy, tmp_path / "policy.joblib")

    for copy in pickle.loads(pickle.dumps(policy)), joblib.load(tmp_path / "policy.joblib"):
        assert copy.decide(case) == expected and copy.run.memory is None


def test_dicts_and_series_get_the_frames_decisions_from_any_thread(policy):
    log = offers(200)
    expected, cases = policy.decide(log), log.to_dict("records")
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(policy.decide, cases))

    assert all(map(policy._single, cases)) and policy.decide([]) == []
    for found in singly, policy.decide(cases):
        pd.testing.assert_frame_equal(pd.DataFrame(found), expected, check_dtype=False, atol=1e-4)
    assert policy.decide(log.iloc[3]).to_dict() == pytest.approx(singly[3])
    assert policy.decide({k.upper(): x for k, x in cases[0].items()} | {"AGE": str(cases[0]["age"])}) == pytest.approx(
        singly[0], abs=1e-4
    )


def test_an_unusual_case_is_warned_of_once_or_refused(policy):
    case = offers().iloc[0].to_dict()
    with warnings.catch_warnings(record=True, action="default") as said:
        for _ in range(3):
            policy.decide(case | {"age": 7_000})
    assert [(x.category, "far outside" in str(x.message)) for x in said] == [(offrl.OffrlWarning, True)]

    with warnings.catch_warnings(action="error", category=offrl.OffrlWarning), pytest.raises(offrl.OffrlWarning):
        policy.decide(case | {"age": None})
    for faulty, cause in ({"plan": "basic"}, "Missing: age"), (case | {"age": "old"}, "must hold numbers"):
        with pytest.raises(offrl.DatasetError, match=cause):
            policy.decide(faulty)


def test_a_plot_keeps_what_a_notebook_sets_at_its_first_figure(policy, monkeypatch):
    def first_figure(make=pyplot.figure, **options):
        matplotlib.interactive(True)
        return make(**options)

    monkeypatch.setattr(pyplot, "figure", first_figure)
    with matplotlib.rc_context():
        policy.distribution(offers().iloc[0]).plot()
        assert matplotlib.is_interactive()
