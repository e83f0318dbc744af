"""``decide``, ``predict`` and the exports read a row alike, and pass on nothing private."""

import json
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import offrl
from tests.evaluation.toys import facts
from tests.logs import TINY

PLANS = ["basic", "Pro plus", "Straße", "café", "-10%", "a.b (c)"]
SPELLINGS = [str, str.upper, str.title, "{} ".format, "\t{}".format, "\xa0{}".format, lambda x: x.replace(" ", "  ")]
LOGGED_ONLY = [lambda x: x + "." * x[-1].isalpha(), lambda x: unicodedata.normalize("NFD", x)]
DTYPES = {"tensor(string)": object, "tensor(float)": "f4", "tensor(double)": "f8"}


def draw(rng, rows, size, *, later):
    """The true values, of which some lie at the rules' edges. ``later`` rows hold what training never saw."""
    edge = rng.choice([0, 0.01, -0.01, 2, -2], rows)
    return pd.DataFrame(
        {
            "plan": rng.choice(PLANS + ["unheard of", ""] * later, rows),
            "town": [f"town {number}" for number in rng.zipf(1.3, rows) % 300],
            "store": rng.choice([7, 12, 4_000, *[99] * later], rows),
            "balance": np.where(rng.random(rows) < 0.3, size + edge, rng.uniform(0, 2 * size, rows)).round(2),
            "opened": pd.Timestamp("2024-06-01")
            + pd.to_timedelta(rng.integers(-90, 90, rows) // rng.choice([1, 60]), "D"),
            "score": np.where(rng.random(rows) < 0.2, np.nan, rng.choice([0.9, 1.1, 1.2], rows)),
            "member": np.where(rng.random(rows) < 0.1 * later, np.nan, rng.random(rows) < 0.5),
        }
    )


def written(rng, frame, style):
    dates, marks = style
    return frame.assign(
        plan=[rng.choice(SPELLINGS + LOGGED_ONLY)(plan) if plan else "" for plan in frame.plan],
        town=[rng.choice(SPELLINGS)(town) for town in frame.town],
        balance=[f"{x:,.2f}".translate(str.maketrans(",.", marks)) for x in frame.balance],
        score=["" if np.isnan(x) else str(x).replace(".", marks[1]) for x in frame.score],
        opened=frame.opened.dt.strftime(dates),
        member=frame.member.map({0: "no", 1: "Yes"}),
    )


def run_onnx(session, true, raw):
    numbers = true.assign(opened=(true.opened - pd.Timestamp(0)).dt.total_seconds())
    inputs = {x.name: DTYPES[x.type] for x in session.get_inputs()}
    action, _, value = session.run(
        None, {x: (raw if y is object else numbers)[x].to_numpy(y) for x, y in inputs.items()}
    )
    return np.array(json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["action_labels"])[action], value


@pytest.mark.parametrize("seed", range(6))
def test_decide_predict_and_onnx_agree_on_every_row_and_keep_the_rules(seed, tmp_path):
    rng = np.random.default_rng(seed)
    size, plan = [900, 1_000_000, 50_000_000][seed % 3], rng.choice(PLANS)
    style = str(rng.choice(["%m/%d/%Y", "%d/%m/%Y", "%d-%b-%y", "%Y-%m-%d"])), str(rng.choice([",.", ".,"]))
    true = draw(rng, 3_000, size, later=False)
    true.loc[:99, "opened"] = pd.date_range("2024-04-01", periods=100)
    log = written(rng, true, style).assign(action=rng.choice(list("abcd"), 3_000))
    log.assign(reward=log.action.map({"a": 0, "b": 1, "c": 2, "d": 3}) * (1 + true.member.astype(int))).to_csv(
        tmp_path / "log.csv", index=False
    )
    rules = [
        f"action == 'd' and (plan == '{plan}' or balance > {size})",
        "action in ('c', 'd') and opened >= '2024-06-01' and (score > 1.1 or missing(score))",
        "action == 'b' and store == 12 and not member",
    ]
    reading = {"field": {"observation": list(true)}, "categorical": "store", "one_step": True}
    reading["advantage"] = ("none", "sparse")[seed % 2]
    policy = offrl.train(tmp_path / "log.csv", tmp_path / "run", forbid=rules, steps=60, lr=0.03, **reading, **TINY)
    offrl.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    raw = written(rng, true := draw(rng, 600, size, later=True), style)
    decided = policy.decide(raw)

    assert not (decided.action == "d")[true.plan.isin([plan, "unheard of", ""]) | (true.balance > size)].any()
    assert not decided.action.isin(["c", "d"])[(true.opened >= "2024-06-01") & ~(true.score <= 1.1)].any()
    assert (decided.action == "d")[(true.balance == size) & (true.score == 1.1)].any()
    for rows in true.index, *(rng.choice(600, count, replace=False) for count in (1, 1, 2, 9)):
        raw.loc[rows].to_csv(tmp_path / "new.csv", index=False, sep=str(rng.choice([",", ";"])))
        facts("predict", tmp_path / "run", "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
        predicted, alone = pd.read_csv(tmp_path / "out.csv"), policy.decide(raw.loc[rows])
        for action, value in (
            (predicted.recommended_action, predicted.value),
            (alone.action, alone.value),
            run_onnx(session, true.loc[rows], raw.loc[rows]),
        ):
            assert list(action) == list(decided.action[rows])
            np.testing.assert_allclose(value, decided.value[rows], atol=1e-4)


def test_a_rule_far_beyond_the_logs_numbers_is_exact_in_both_exports(tmp_path):
    frame = pd.DataFrame({"balance": np.arange(200) * 7.0, "age": 30, "action": [0, 1] * 100, "reward": [0, 1] * 100})
    rule = "action == 1 and balance > 50000000"
    policy = offrl.train(frame, tmp_path / "run", one_step=True, forbid=rule, algo="table", tune=False, folds=0)
    rows = pd.DataFrame({"age": 30.0, "balance": [50_000_000.0, 50_000_001, 50_000_002]})
    for name in "policy.onnx", "policy.pt2":
        assert offrl.export(policy, tmp_path / name)["inputs"]["observation"]["dtype"] == "float64"
    graphs = (
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": rows.to_numpy()}),
        torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(rows.to_numpy())),
    )

    assert [policy.decide(rows).action.tolist(), *(x[0].tolist() for x in graphs)] == [[1, 0, 0]] * 3


def test_a_table_with_no_features_gives_the_best_single_action_and_its_value_counts_a_rare_prize(tmp_path):
    frame = pd.DataFrame({"action": ["safe", "ticket"] * 2_000, "reward": [1, 0] * 1_980 + [1, 200] * 20})
    frame.to_csv(tmp_path / "log.csv", index=False)
    policy = offrl.train(tmp_path / "log.csv", tmp_path / "run", one_step=True, algo="table", tune=False)
    (customers := pd.DataFrame({"customer_id": [4, 5, 6]})).to_csv(tmp_path / "new.csv", index=False)
    facts("predict", tmp_path / "run", "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    offrl.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    quantiles, value = session.run(["quantiles", "value"], {"observation": np.zeros((1, 1), "f4")})

    assert policy.feature_names == ()
    assert policy.decide(customers).action.tolist() == ["ticket"] * 3
    assert pd.read_csv(tmp_path / "out.csv").recommended_action.tolist() == ["ticket"] * 3
    assert (value[0], quantiles[0, 1].mean()) == pytest.approx((2, 0), abs=0.25)
    assert "ticket" in offrl.explain(policy)["rules"][-1]


def test_a_private_note_and_a_path_reach_nothing_that_is_passed_on(tmp_path, hasty_estimator):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"note": rng.choice(["none", "vip"], 300).astype(object), "action": rng.integers(2, size=300)})
    frame.loc[:2, "note"] = "Ann Secret is ill", "ANN SECRET is ill", "call 555 0100"
    frame.assign(reward=rng.random(300)).to_csv(tmp_path / "log.csv", index=False)
    options = {"one_step": True, "steps": 2, "forbid": "note == 'vip' and action == 1", **TINY, "folds": 2}
    policy = offrl.train(tmp_path / "log.csv", tmp_path / "first", **options)
    offrl.train(tmp_path / "log.csv", tmp_path / "second", from_run=tmp_path / "first")
    facts("report", tmp_path / "first", "--by", "note", "--out", tmp_path / "report.html")
    for name in "policy.onnx", "policy.pt2":
        offrl.export(policy, tmp_path / name)
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        exports = [(tmp_path / "policy.onnx").read_bytes(), *map(archive.read, archive.namelist())]
    stored = [path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != "log.csv"]

    assert not [x for x in stored + exports if b"secret" in x.lower() or b"555 0100" in x]
    for folder in tmp_path, Path(offrl.__file__).parent, Path(torch.__file__).parent:
        assert not [x for x in exports if str(folder).encode() in x]
    assert not offrl.evaluate(tmp_path / "second")["trained_on"]


def test_actions_that_look_like_formulas_come_back_as_they_were(tmp_path):
    frame = pd.DataFrame(
        {"who": [f"-x{row}" for row in range(60)], "x": np.arange(60) % 7, "price": ["-10%", "+5%"] * 30}
    )
    options = {"field": {"action": "price", "episode": "who"}, "one_step": True, "steps": 2, **TINY}
    frame.assign(reward=np.arange(60) % 3).to_csv(tmp_path / "log.csv", index=False)
    first = offrl.train(tmp_path / "log.csv", tmp_path / "first", **options)
    facts(
        "predict",
        first.run.path,
        "--dataset",
        tmp_path / "log.csv",
        "--keep=x",
        "--explore=0.5",
        "--out",
        tmp_path / "a.csv",
    )
    later = pd.read_csv(tmp_path / "a.csv").rename(columns={"recommended_price": "price"})[["who", "x", "price"]]
    later.assign(reward=np.arange(60) % 5).to_csv(tmp_path / "later.csv", index=False)

    assert set(later.price) == {"'-10%", "'+5%"}
    for number, source in enumerate([tmp_path / "later.csv", pd.read_csv(tmp_path / "later.csv")]):
        assert offrl.train(source, tmp_path / str(number), from_run=first.run.path).action_names == ("+5%", "-10%")


@pytest.mark.parametrize("algo", ["qr-dqn", "table"])
def test_an_old_run_is_judged_on_a_log_with_a_new_action_and_flags_keep_their_words(tmp_path, algo):
    def log(actions, seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({"member": rng.choice(["yes", "no"], 900), "action": rng.choice(actions, 900)})
        best = np.where(frame.member == "yes", "mail", "none")
        return frame.assign(reward=(frame.action == best) + 3 * (frame.action == "call") + rng.normal(0, 0.1, 900))

    options = {
        "one_step": True,
        **({"steps": 150, "lr": 0.02, **TINY} if algo != "table" else {"algo": algo, "tune": False}),
    }
    (later := log(["call", "mail", "none"], 1)).to_csv(tmp_path / "later.csv", index=False)
    old = offrl.train(log(["mail", "none"], 0), tmp_path / "old", **options)
    offrl.train(log(["call", "mail", "none"], 2), tmp_path / "new", **options)
    ranked = facts("compare", tmp_path / "old", tmp_path / "new", "--dataset", tmp_path / "later.csv")["runs"]
    facts("report", tmp_path / "old", "--dataset", tmp_path / "later.csv", "--out", tmp_path / "report.html")
    facts("predict", tmp_path / "old", "--dataset", tmp_path / "later.csv", "--out", tmp_path / "out.csv")

    assert [entry["value"] for entry in ranked] == pytest.approx([3, 1], abs=0.05)
    assert pd.read_csv(tmp_path / "out.csv").recommended_action.tolist() == old.decide(later).action.tolist()
    explained = json.dumps(offrl.explain(old, data=later))
    assert "member is yes" in explained and "member is no" in explained and "member is 1" not in explained
