"""Learning from a table's raw columns, and serving them."""

import json
from unittest.mock import patch

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch

import offrl
from offrl.data.schema import Encoding, Feature, Leaf
from offrl.models.features import FeatureEncoder, fit_encodings
from offrl.runtime.step import Step
from tests.evaluation.toys import facts, refusal, run
from tests.logs import TINY, random_log

QUICK = {**TINY, "hidden": (32,), "batch_size": 128, "steps": 250, "lr": 0.02, "holdout": 0, "algo": "dqn"}
FIELD = {"episode": "who", "time": "day", "action": "channel,cut", "reward": "gain"}


def customers(rows, seed):
    """A call is right where a survey is missing, and a cut of 10 in the 150 stores whose number is odd."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "who": [f"={seed}-{row:04d}" for row in range(rows)],
            "day": "2024-03-01",
            "store": rng.integers(300, size=rows),
            "add": rng.choice(["US", "NA", "DE"], rows),
            "survey score": np.where(rng.random(rows) < 0.6, np.nan, rng.normal(size=rows)).round(2),
            "spend": np.exp(3 * rng.normal(size=rows)).round(3),
            "member": rng.random(rows) < 0.5,
            "channel": rng.choice(["call", "mail"], rows),
            "cut": rng.choice([0, 10], rows),
        }
    )
    best = pd.DataFrame(
        {"channel": np.where(frame["survey score"].isna(), "call", "mail"), "cut": frame.store % 2 * 10}
    )
    return frame.assign(gain=(frame[["channel", "cut"]] == best).sum(axis=1)), best


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    customers(9_000, 0)[0].to_csv(folder / "log.csv", index=False)
    field = FIELD | {"observation": ["store", "add", "survey score", "spend", "member"]}
    options = QUICK | {"algo": "qr-dqn", "quantiles": 4, "holdout": 0.1}
    return offrl.train(folder / "log.csv", folder / "run", field=field, categorical="store", one_step=True, **options)


@pytest.fixture
def new():
    return customers(200, 1)[0].drop(columns=["channel", "cut", "gain"])


def test_it_learns_from_many_codes_and_from_being_missing_and_answers_in_the_logs_words(shop):
    frame, best = customers(500, 1)
    decided = shop.decide(frame.iloc[::-1, ::-1])

    assert (list(decided), list(decided.index)) == (["channel", "cut", "value"], list(frame.index[::-1]))
    assert (decided[["channel", "cut"]].sort_index() == best).all(axis=1).mean() > 0.97
    assert decided.value.mean() == pytest.approx(2, abs=0.15)


def test_polars_a_row_and_an_empty_frame_get_the_same_answers(shop, new):
    expected = shop.decide(new)

    assert shop.decide(pl.DataFrame(new.to_dict("list"))).to_dict(as_series=False) == expected.to_dict("list")
    assert [shop.actor().act(row) for _, row in new[:9].iterrows()] == shop.predict(new[:9]).tolist()
    assert list(shop.decide(new[:0])) == list(expected)
    # pandas reads Namibia as an empty cell.
    pd.testing.assert_frame_equal(shop.decide(new.assign(add=new["add"].replace("NA", np.nan).str.lower())), expected)


def test_odd_rows_get_a_decision_and_a_counted_warning(shop, new, caplog):
    shop.decide(new)
    assert not caplog.text
    new.loc[:2, "add"], new.loc[:3, "store"], new.loc[:4, "survey score"], new.loc[0, "spend"] = "FR", 777, 1e4, np.nan

    assert np.isfinite(shop.decide(new).value).all()
    for words in (
        "3 of 200 rows, add has a category",
        "4 of 200 rows, store",
        "5 of 200 rows, survey score has a value far",
    ):
        assert words in caplog.text
    assert "1 of 200 rows, spend has no value" in caplog.text


def test_a_missing_column_or_text_among_numbers_is_named(shop, new, tmp_path):
    for frame, words in (
        (new.drop(columns="spend"), "Missing: spend"),
        (new.assign(spend=new.spend.astype(object).mask(new.index == 7, "lots")), "spend must .* 'lots', at row 7"),
    ):
        frame.to_csv(tmp_path / "new.csv")
        with pytest.raises(offrl.DatasetError, match=words):
            shop.decide(frame)
        said = refusal("predict", shop.run.path, "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
        assert all(part in said for part in words.split(" .* "))


@pytest.mark.parametrize("outcomes", [{}, {"channel": "", "cut": "", "gain": ""}], ids=["absent", "empty"])
def test_predict_gives_ids_kept_columns_and_recommendations(shop, new, outcomes, tmp_path):
    new.assign(value=[f"{row:03d}" for row in new.index], **outcomes).to_csv(tmp_path / "new.csv", index=False)
    command = ("predict", shop.run.path, "--dataset", tmp_path / "new.csv", "--keep", "value,Member", "--out")
    facts(*command, tmp_path / "out.h5")
    facts(*command, tmp_path / "out.csv")
    found, expected = pd.read_csv(tmp_path / "out.csv", dtype={"input_value": str}), shop.decide(new)

    assert list(found)[:6] == ["who", "day", "input_value", "member", "recommended_channel", "recommended_cut"]
    assert (found.who == "'" + new.who).all() and found.input_value[7] == "007"
    assert (found.recommended_channel == expected.channel).all() and (found.recommended_cut == expected.cut).all()
    np.testing.assert_allclose(found.value, expected.value, atol=1e-5)


def test_onnx_takes_the_raw_columns(shop, new, tmp_path):
    new.loc[:2, "add"], new.loc[3:5, "store"], new.loc[6, "add"] = "FR", 777, "de"
    offrl.export(shop, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = {name: new[name].to_numpy(object if name == "add" else "f4") for name in shop.feature_names}
    action, quantiles, _ = session.run(None, feed)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["action_labels"]

    assert [(x.name, x.shape) for x in session.get_inputs()] == [(name, ["batch"]) for name in feed]
    assert [labels[index] for index in action] == shop.decide(new)[["channel", "cut"]].to_numpy().tolist()
    np.testing.assert_allclose(quantiles, shop.quantiles(new), atol=1e-4)


def test_a_run_on_a_table_is_judged_and_resumed_from_any_form_of_it(shop, tmp_path):
    log = shop.run.path.parent / "log.csv"
    fields = [f"--field={role}={name}" for role, name in shop.run.data.options["field"].items()]
    facts("convert", log, tmp_path / "log.h5", *fields, "--categorical=store", "--one-step")
    values = [
        offrl.evaluate(shop, data=source, held_out=True)
        for source in (log, customers(9_000, 0)[0], tmp_path / "log.h5")
    ]

    assert {(found["verdict"], found["value"]) for found in values} == {("better", values[0]["value"])}
    assert run("train", "--resume", "--out", shop.run.path).exit_code == 0


def test_numbers_that_are_labels_are_answered_in_those_labels(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=900), "y": rng.normal(size=900), "action": rng.choice([0, 10, 25], 900)})
    frame["reward"] = frame.action == np.where(frame.x > 0, 25, 10)
    policy, rows = offrl.train(frame, tmp_path / "run", one_step=True, **QUICK), np.array([[1, 0], [-1, 0]], "f4")
    offrl.export(policy, tmp_path / "policy.pt2")

    assert (policy.predict(rows).tolist(), policy.actor().act(rows[0]), policy.num_actions) == ([25, 10], 25, 3)
    assert torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(rows))[0].tolist() == [25, 10]


@pytest.mark.parametrize("spoil", [lambda x: np.where(np.arange(len(x)) == 5, 1e9, x), lambda x: np.exp(6 * x)])
def test_an_outlier_or_a_heavy_tail_does_not_hide_a_feature(spoil, tmp_path):
    rng = np.random.default_rng(0)
    signal, actions = rng.normal(size=3_000), rng.integers(2, size=3_000)
    observations = np.column_stack([spoil(signal), rng.normal(size=3_000)])
    data = offrl.Dataset.from_arrays(
        observations=observations, actions=actions, rewards=actions == (signal > 0), terminals=np.ones(3_000)
    )

    assert np.mean(offrl.train(data, tmp_path, **QUICK).predict(observations) == (signal > 0)) > 0.97


def test_a_policy_with_masks_warns_when_it_gets_none(tmp_path, caplog):
    policy, rows = offrl.train(random_log(masks=True), tmp_path, steps=1, **TINY), np.ones((2, 3))
    policy.predict(rows, np.ones((2, 4)))
    assert "masks" not in caplog.text
    actor = policy.actor()
    policy.predict(rows), actor.act(rows[0]), actor.act(rows[1])

    assert caplog.text.count("every action is allowed") == 2


def test_a_sweep_over_splits_of_a_frame_makes_the_runs_that_train_does(tmp_path):
    frame, options = customers(600, 0)[0], TINY | {"steps": 5, "field": FIELD, "categorical": "store", "one_step": True}
    with patch("offrl.training.learner.Step", wraps=Step) as step:
        swept = offrl.sweep(frame, tmp_path / "sweep", seeds=[0, 1], threads=1, **options)
    assert [len(call.args[0]) for call in step.call_args_list] == [2]
    alone = offrl.train(frame, tmp_path / "alone", seed=1, **options)

    assert swept[0].schema != swept[1].schema == alone.schema
    np.testing.assert_allclose(swept[1].q_values(frame), alone.q_values(frame), atol=1e-4)


def test_encodings_are_learnt_from_the_given_rows_alone():
    frame = pd.DataFrame({"n": [1, 3, None, None] * 25 + [99], "tier": ["a"] * 72 + ["b"] * 25 + list("cdef")})
    data = offrl.load_dataset(frame.assign(action=0, reward=1), one_step=True)
    number, category = fit_encodings(data.schema.leaves[0], data.select(range(100)).store)

    assert number == Encoding(low=1, high=3, center=2, spread=1, shares=(0.5,))
    assert category == Encoding(common=(0, 1), shares=(0.72, 0.25, 0.03))


def test_the_table_scaler_worked_by_hand():
    features = [Feature(name="n", missing=True), Feature(name="wild"), Feature(name="c", levels=("a", "b", "c"))]
    encodings = (
        Encoding(center=2, spread=4, shares=(0.25,)),
        Encoding(knots=(0, 1, 101), scores=(-1, 0, 2)),
        Encoding(common=(1,), shares=(0.75, 0.25)),
        Encoding(common=(0,), shares=(1, 0)),
    )
    features.append(Feature(name="d", levels=("x",)))
    scaler = FeatureEncoder(Leaf(key=(), shape=(4,), dtype="float32", features=tuple(features), encodings=encodings))
    rows = torch.tensor([[[10, 0.5, 1, 0], [torch.nan, 51, 2, 1], [2, 1e9, 3, 0], [7, 7, 1, 0]]])
    # n, wild, n is missing, c is b, two idle inputs, c is pooled, and d, whose unknown label counts as the average.
    expected = [[2, -0.5, -0.5, 0.5, 0, 0, -0.5], [0, 1, 1.5, -1.5, 0, 0, 1.5], [0, 2, -0.5, -1.5, 0, 0, 1.5], [0] * 7]
    expected = [[*row, 0, 0] for row in expected]

    assert scaler(rows, torch.tensor([[False, False, False, True]]))[0].tolist() == expected


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Trained on a converted table. A call is best, where it is allowed."""
    folder, rng = tmp_path_factory.mktemp("masked"), np.random.default_rng(0)
    frame = pd.DataFrame({"who": range(600), "zone": rng.choice([10, 20, np.nan], 600), "x": rng.normal(size=600)})
    frame = frame.assign(can_call=rng.choice(["yes", "no"], 600), can_mail="yes")
    frame["how"] = np.where((frame.can_call == "yes") & (rng.random(600) < 0.5), "call", "mail")
    frame.assign(gain=1 * (frame.how == "call")).to_csv(folder / "log.csv", index=False)
    fields = ["episode=who", "action=how", "reward=gain", "observation=zone,x", "action_mask=can_call,can_mail"]
    options = [*(f"--field={field}" for field in fields), "--categorical=zone", "--one-step"]
    facts("convert", folder / "log.csv", folder / "log.h5", *options)
    return offrl.train(folder / "log.h5", folder / "run", **QUICK), frame.drop(columns="how")


def test_masks_and_ids_are_found_by_the_names_that_the_table_had(masked, tmp_path):
    policy, frame = masked
    expected = np.where(frame.can_call == "yes", "call", "mail")
    frame.to_csv(tmp_path / "new.csv", index=False)
    facts("predict", policy.run.path, "--dataset", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv")

    assert (found.recommended_how == expected).all() and (found.who == frame.who).all()
    # A feature may be in the index, and another column may be called by a number.
    assert (policy.decide(frame.set_index("x").rename(columns={"who": 0})).how == expected).all()


def test_onnx_takes_a_code_that_is_missing(masked, tmp_path):
    policy, frame = masked
    offrl.export(policy, tmp_path / "policy.onnx")
    feed = {name: frame[name].to_numpy("f4") for name in ("zone", "x")} | {"action_mask": np.ones((600, 2), bool)}
    values = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, feed)[1]

    np.testing.assert_allclose(values.reshape(600, 2), policy.q_values(frame), atol=1e-4)
