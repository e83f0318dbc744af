"""A risk over whole episodes: its formulas, a problem whose answer is known, and every way of serving it."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import offrl
from benchmarks.worlds.world import recipe
from offrl.config.risk import Risk
from offrl.data.tables.table import read_frame
from offrl.intervals import objective_of
from offrl.models.stock import Span, utility
from offrl.spelling import in_shell
from tests.evaluation.toys import facts, refusal, run

stages = recipe("stages")
FIELDS = {"episode": "case", "step": "turn", "observation": "turn", "action": "bet", "reward": "paid"}
OPTIONS = {"field": FIELDS, "episode_end": "terminated", "threads": 1}
NETWORK = {"steps": 900, "hidden": (32,), "lr": 0.01, "polyak": 0.1, "folds": 0, "holdout": 0, "quantiles": 16}


def chase(cases=1_500, seed=0):
    """Chance pays 0 or 10. Then comes a sure 2, or an even bet on -3 and 10. Only a loser needs the bet to reach 10."""
    rng = np.random.default_rng(seed)
    bets, first = rng.choice(["safe", "bold"], (2, cases)), 10.0 * rng.integers(2, size=cases)
    second = np.where(bets[1] == "safe", 2.0, rng.choice([-3.0, 10.0], cases))
    log = pd.DataFrame({"case": np.tile(np.arange(cases), 2), "turn": np.repeat([1, 2], cases), "bet": bets.ravel()})
    return log.assign(paid=np.append(first, second), so_far=np.append(0 * first, first))


LAST = pd.DataFrame({"case": [1, 2], "turn": 2, "so_far": [0.0, 10.0]})
EARLIER = pd.DataFrame({"case": [2, 1], "turn": 1, "bet": "safe", "paid": [10.0, 0.0]})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("risk")
    chase().to_csv(folder / "log.csv", index=False)
    for name, options in {"target": {"risk": "target:10"}, "cvar": {"risk": "cvar:0.5"}, "mean": {}}.items():
        offrl.train(folder / "log.csv", folder / name, algo="table", gamma=1, folds=2, **OPTIONS, **options)
    return folder


@pytest.mark.parametrize(
    ("text", "weight", "mix"),
    [("cvar:0.1", 0.5, 1 / 11), ("cvar:0.25", 1, 0), ("target:-5", 0.75, 0.25), ("mean", 0.5, 1)],
)
def test_the_means_share_of_a_score(text, weight, mix):
    assert Risk.of(text, weight).mix == pytest.approx(mix) and str(Risk.of(text)) == text


def test_utilities_and_objectives_by_hand():
    excess, returns = torch.tensor([-2.0, -0.06, 0.0, 3.0]), np.array([0.0, 4, 8, 12])

    assert utility("cvar", excess).tolist() == pytest.approx([-2, -0.06, 0, 0])
    assert utility("target", excess).tolist() == pytest.approx([0, 0.5, 1, 1])
    assert objective_of(returns, Risk("cvar", 0.5), 1).mean == 2
    assert objective_of(returns, Risk("cvar", 0.375, 0.5), 1).mean == pytest.approx((4 / 3 + 6) / 2)
    assert objective_of(returns, Risk("target", 8, 0.5), 3).mean == pytest.approx((0.5 + 6 / 3) / 2)


def test_the_stocks_span_the_returns_that_are_possible():
    span, places = Span((-2.0, 5.0)), torch.linspace(0, 1, 7)

    assert span.amount(places)[[0, -1]].tolist() == pytest.approx([-5, 2], abs=1e-5)
    assert span.place(span.amount(places)).tolist() == pytest.approx(places.tolist(), abs=1e-5)


def test_progress_by_hand():
    arrays = {
        "observations": np.zeros((4, 1)),
        "actions": [0, 1, 0, 1],
        "rewards": [4, 2, 8, 1],
        "terminals": [0, 0, 1, 1],
    }
    store = offrl.Dataset.from_arrays(**arrays).store

    assert store.progress(0.5)[store.rows].tolist() == [[0, 0, 1], [1, 4, 0.5], [2, 5, 0.25], [0, 0, 1]]


@pytest.mark.parametrize("algo", ["qr-dqn", "iqn", "c51", "table"])
def test_only_those_who_are_behind_take_the_bet_whatever_the_head(algo, tmp_path):
    options = {} if algo == "table" else NETWORK
    policy = offrl.train(chase(), tmp_path, algo=algo, risk="target:8", gamma=0.9, **OPTIONS, **options)

    assert policy.decide(LAST, earned="so_far").bet.tolist() == ["bold", "safe"]
    assert policy.decide(LAST, history=EARLIER).bet.tolist() == ["bold", "safe"]
    assert offrl.load_policy(tmp_path, "target:1").decide(LAST, earned="so_far").bet[0] == "safe"


def test_one_run_serves_every_level_and_weight(runs):
    def bets(**risk):
        return offrl.load_policy(runs / "cvar", **risk).decide(LAST, earned="so_far").bet.tolist()

    # The returns are -3, 10, 7 and 20 if both bet, and 2, 2, 12 and 12 if neither does.
    assert bets(risk="cvar:0.25")[0] == "safe"
    assert bets() == ["bold", "safe"]  # Its worst half averages 3.5, and the others' 2.
    assert bets(risk="cvar:0.25", risk_weight=0.02) == bets(risk="mean") == ["bold", "bold"]
    with pytest.raises(offrl.ConfigError, match="Train with --risk target:3"):
        bets(risk="target:3")


def test_a_case_that_is_not_new_needs_what_it_has_earned(runs):
    policy = offrl.load_policy(runs / "target")

    assert len(policy.decide(LAST.assign(turn=1))) == 2
    for ask in (lambda: policy.decide(LAST), lambda: policy.predict(LAST), lambda: policy.quantiles(LAST)):
        with in_shell(False), pytest.raises(offrl.ConfigError, match="earned="):
            ask()
    for history in (None, EARLIER[:1]):
        with pytest.raises(offrl.DatasetError, match="follows 1 steps of its episode, and 0"):
            policy.decide(LAST, history=history)
    with pytest.raises(offrl.DatasetError, match="earned must be finite, and is nan in row 1"):
        policy.decide(LAST.assign(so_far=[0, np.nan]), earned="so_far")
    assert policy.decide(LAST[:0], earned="so_far").empty


def test_the_actor_carries_what_was_earned(runs):
    policy = offrl.load_policy(runs / "target")
    actor, chosen = policy.actor(), []
    for reward in (0, 10):
        actor.reset()
        actor.act(np.array([1.0]))
        with pytest.raises(offrl.ConfigError, match="reward="):
            actor.act(np.array([2.0]))
        chosen.append(actor.act(np.array([2.0]), reward=reward))

    assert chosen == policy.predict(LAST, earned=[0, 10]).tolist() and chosen[0] != chosen[1]


def test_a_history_is_discounted_by_its_dates(tmp_path):
    log = chase().assign(day=lambda x: pd.Timestamp("2025-01-01") + pd.to_timedelta(10 * x.turn, "D"))
    options = OPTIONS | {"field": FIELDS | {"time": "day"}}
    policy = offrl.train(log, tmp_path, algo="table", risk="target:8", gamma=0.99, per="day", **options)
    earlier = EARLIER.assign(day=pd.Timestamp("2025-03-01"))

    def decided(days):
        return policy.decide(LAST.assign(day=earlier.day + pd.Timedelta(days=days)), history=earlier)

    pd.testing.assert_frame_equal(decided(10), policy.decide(LAST, earned="so_far", discount=0.99**10))
    # After long enough, the bet can no longer cost a winner the target.
    assert decided(10).bet.tolist() == ["bold", "safe"] and decided(200).bet[1] == "bold"
    with pytest.raises(offrl.ConfigError, match="--discount"):
        policy.decide(LAST, earned="so_far")


def test_predict_takes_a_column_a_history_or_a_whole_log(runs, tmp_path):
    def predicted(rows, *flags):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        run("predict", runs / "target", "--dataset", tmp_path / "rows.csv", "--out", tmp_path / "out.csv", *flags)
        return pd.read_csv(tmp_path / "out.csv")

    EARLIER.to_csv(tmp_path / "earlier.csv", index=False)
    ranged, log = predicted(LAST, "--earned", "so_far", "--interval", 0.8), chase(50)

    assert ranged.recommended_bet.tolist() == ["bold", "safe"]
    assert ranged[["low", "high"]].to_numpy() == pytest.approx(np.array([[-3, 10], [2, 2]]), abs=0.01)
    assert predicted(LAST, "--history-from", tmp_path / "earlier.csv").recommended_bet.tolist() == ["bold", "safe"]
    assert (predicted(log).recommended_bet == np.where(log.so_far, "safe", "bold"))[50:].all()
    for rows in LAST, log[50:]:
        rows.to_csv(tmp_path / "rows.csv", index=False)
        assert "earned" in refusal(
            "predict", runs / "target", "--dataset", tmp_path / "rows.csv", "--out", tmp_path / "x.csv"
        )


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"algo": "table"}, NETWORK | {"steps": 20, "forbid": "turn > 5 and bet == 'bold'"}]
)
def test_an_export_takes_what_was_earned(options, tmp_path):
    policy = offrl.train(chase(), tmp_path / "run", risk="target:8", gamma=0.9, **OPTIONS, **options)
    inputs = offrl.export(policy, tmp_path / "policy.onnx")["inputs"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    first = next(iter(inputs))
    seen = np.full([2, *inputs[first]["shape"][1:]], 2, inputs[first]["dtype"])

    action, _, value = session.run(None, {first: seen, "earned": np.float32([0, 10]), "step": np.array([1, 1])})

    expected = policy.decide(LAST, earned="so_far")
    assert np.array(policy.action_names)[action].tolist() == expected.bet.tolist()
    assert value == pytest.approx(expected.value, abs=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["risk"] == "target:8"


def test_the_verdict_is_on_the_objective_and_shows_the_mean(runs):
    found = facts("eval", runs / "target")

    # The log reaches 10 half the time. So does the policy from behind, and always from ahead.
    assert (found["objective"], found["verdict"]) == ("target:10", "better")
    assert found["gain_interval"][0] < 0.75 - 0.5 < found["gain_interval"][1] < 0.35
    assert abs(found["mean_gain"]) < 3 * 0.175  # None is given up, and that is its standard error.
    assert found["frontier"][0]["mean"] > found["frontier"][-1]["mean"] and found["frontier"][0]["tail"] < 0.6


def test_compare_judges_all_by_the_first_runs_objective(runs):
    ranked = facts("compare", runs / "target", runs / "mean")["runs"]

    assert [(x["run"], x["rank"]) for x in ranked] == [(str(runs / "target"), 1), (str(runs / "mean"), 2)]
    assert [x["value"] for x in ranked] == pytest.approx([0.75, 0.5], abs=0.06)


def test_a_trial_is_judged_by_the_runs_objective(runs):
    log = chase(4_000).assign(arm=lambda x: np.where(x.case % 2, "policy", "control"))
    log.loc[(log.arm == "policy") & (log.turn == 2), "paid"] = 2.0  # It is safe, and earns less on average.

    found = offrl.evaluate(offrl.load_policy(runs / "cvar", "cvar:0.1"), data=log, arm="arm")

    assert found["verdict"] == "better" and found["gain"] == pytest.approx(5, abs=0.1) and found["mean_gain"] < 0


def test_a_run_for_the_mean_acts_on_a_risk_step_by_step_and_forecasts_nothing(runs):
    policy = offrl.load_policy(runs / "mean", "cvar:0.25")
    decided, found = policy.decide(LAST), offrl.evaluate(policy)

    assert decided.bet.tolist() == ["safe", "safe"] and decided.value.isna().all()
    assert found["diagnostics"]["start_value"] is None and "one step at a time" in found["notes"][0]
    for ask in (lambda: policy.decide(LAST, interval=0.8), lambda: offrl.load_policy(runs / "mean", "target:3")):
        with pytest.raises(offrl.ConfigError, match="rain with"):
            ask()


def test_a_risk_keeps_a_limit(tmp_path):
    log = chase().assign(cost=lambda x: 1.0 * (x.bet == "bold"))
    policy = offrl.train(log, tmp_path, algo="table", risk="target:8", gamma=1, limit="cost <= 0.6", **OPTIONS)

    assert policy.decide(LAST, earned="so_far").bet.tolist() == ["bold", "safe"]
    assert policy.decide(LAST.assign(turn=1)).bet.tolist() == ["safe", "safe"] and policy.run.budget["met"]
    with pytest.raises(offrl.ConfigError, match="only at its own risk"):
        offrl.load_policy(tmp_path, "target:3")


@pytest.mark.long
def test_the_stages_are_protected_without_hedging_everywhere(tmp_path):
    stages.make_log().to_csv(tmp_path / "stages.csv", index=False)
    policy = offrl.train(tmp_path / "stages.csv", tmp_path / "run", risk="cvar:0.1", threads=1, **stages.OPTIONS)
    truth, blend = (
        stages.true_value(lambda rows, x=x: x.decide(rows, earned="pnl_to_date").stake)
        for x in (policy, offrl.load_policy(tmp_path / "run", risk_weight=0.75))
    )
    found = offrl.evaluate(policy)
    run("report", tmp_path / "run", "--out", tmp_path / "report.html")

    assert truth["cvar"] > 0.3 and blend["mean"] > 17 and blend["cvar"] > -1.5
    assert found["verdict"] == "better" and found["mean_gain_interval"][1] < 0
    assert found["gain_interval"][0] < truth["cvar"] + 12.9 < found["gain_interval"][1]
    assert all(x in (tmp_path / "report.html").read_text() for x in ("What protection costs", "gives up"))


@pytest.mark.parametrize("options", [{"algo": "table"}, NETWORK])
def test_a_base_pay_at_every_step_changes_no_choice(options, tmp_path):
    log = chase().assign(paid=lambda x: x.paid + 1_000)
    policy = offrl.train(log, tmp_path, risk="target:2009", gamma=1, **OPTIONS, **options)

    decided = policy.decide(LAST.assign(so_far=[1_000, 1_010]), earned="so_far")

    assert decided.bet.tolist() == ["bold", "safe"]
    assert decided.value.tolist() == pytest.approx([1_003.5, 1_002], abs=1)


@pytest.mark.parametrize(("sure", "best"), [(98, "bold"), (100, "safe")])
def test_a_sure_return_just_short_of_the_target_is_a_miss(sure, best, tmp_path):
    log = pd.DataFrame({"x": 0, "action": ["safe", "bold"] * 400, "reward": [sure, 0, sure, 200] * 200})
    policy = offrl.train(log, tmp_path, algo="table", risk="target:100", one_step=True)

    assert policy.decide({"x": 0})["action"] == best


def test_each_segment_is_judged_by_its_own_tail(runs):
    log = chase(seed=1).assign(side=lambda x: np.where(x.case % 2, "north", "south"))

    found = offrl.evaluate(runs / "target", log, by="side")

    assert not found["harmed"] and [x["verdict"] for x in found["segments"].values()] == ["better"] * 2
    assert [x["gain"] for x in found["segments"].values()] == pytest.approx([0.25] * 2, abs=0.08)


def test_a_tail_of_few_episodes_gives_no_verdict_and_nor_does_a_tie(runs):
    log = chase(90, seed=1).assign(arm=lambda x: np.where(x.case % 2, "policy", "control"), paid=np.arange(180.0) % 7)

    assert "needs 1,000" in offrl.evaluate(runs / "cvar", log, arm="arm", risk="cvar:0.01")["reason"]
    assert "in the tail" in offrl.evaluate(runs / "cvar", chase(90, seed=1), risk="cvar:0.01")["reason"]
    sure = offrl.evaluate(runs / "target", risk="target:-100")
    assert sure["verdict"] == "inconclusive" and any("outside the logged returns" in x for x in sure["notes"])


def test_rewards_that_arrive_a_row_later_are_read_so_in_a_history(tmp_path):
    log = chase()
    log = pd.concat([log.assign(paid=log.so_far), log[log.turn == 2].assign(turn=3)]).assign(
        terminated=lambda x: x.turn == 3
    )
    policy = offrl.train(
        log, tmp_path, algo="table", risk="target:10", gamma=1, field=FIELDS, reward_alignment="arrival"
    )

    assert policy.decide(LAST.assign(paid=LAST.so_far), history=EARLIER.assign(paid=0)).bet.tolist() == ["bold", "safe"]


def test_the_column_that_counted_the_steps_may_be_named(tmp_path):
    policy = offrl.train(chase(), tmp_path, algo="table", risk="target:8", gamma=0.5, **OPTIONS)

    assert policy.tracker.of_rows(read_frame(LAST), {"step": "turn", "earned": 0}, None, told=False)[:, 0].tolist() == [
        1,
        1,
    ]
