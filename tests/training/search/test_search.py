"""The search from end to end, with models that make few updates."""

import json
import re
import signal
from dataclasses import replace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import offrl
from offrl.config.config import Config, shown
from offrl.config.options import OPTIONS, SEARCHED
from offrl.intervals import Uncertain
from offrl.runs.folder import read_checkpoint
from offrl.runtime.processes import ProcessGroup, StopRequest
from offrl.training import defaults, estimators
from offrl.training.advantage import solver
from offrl.training.defaults import resolve
from offrl.training.search import candidates, rounds, screen, trials
from offrl.training.trainer import Trainer
from offrl_cli.main import main
from offrl_cli.train import command as train_command
from tests.logs import bandit, random_log

ROLES = {"action": "offer", "reward": "revenue", "observation": "kind"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(defaults, "TUNED_STEPS", (40, 40))
    monkeypatch.setattr(candidates, "LASSOS", candidates.LASSOS[:2])


def offers(usual=0.5, rows=4_000):
    """An offer costs 1, and earns the customer's kind: 0, 1, 2 or 3. The log makes one by chance."""
    rng = np.random.default_rng(0)
    kind, offer = np.arange(rows) % 4, (rng.random(rows) < usual) * 1
    revenue = offer * (kind - 0.5) + rng.normal(0, 0.3, rows)
    return pd.DataFrame({"kind": kind + 0.0, "offer": offer, "revenue": revenue, "cost": offer})


def train(frame, out, **options):
    return offrl.train(frame, out, field=ROLES, one_step=True, folds=0, threads=1, **options)


def decisions(policy):
    return policy.decide(pd.DataFrame({"kind": np.arange(4.0)})).offer.tolist()


def test_the_command_finds_the_best_policy_says_why_and_leaves_only_the_run(tmp_path):
    offers().to_csv(tmp_path / "log.csv", index=False)
    fields = [f"--field={role}={name}" for role, name in ROLES.items()]
    flags = ["train", f"--dataset={tmp_path}/log.csv", *fields, "--one-step", "--threads=1", f"--out={tmp_path}/a"]
    tuning = json.loads(CliRunner().invoke(main, [*flags, "--json"], catch_exceptions=False).stdout)["tuning"]
    (chosen,) = (x for x in tuning["candidates"] if x["chosen"])
    assert chosen["settings"] == tuning["chosen"] and chosen["gain"] == pytest.approx(1.125 - 0.5, abs=0.05)
    assert not any("cloning" in x["name"] for x in tuning["candidates"])  # The log is random.
    assert re.fullmatch(
        r"Chose .*, which is expected to earn 0\.6\d* \(give or take .*\) more than .*", tuning["reason"]
    )
    assert decisions(offrl.load_policy(tmp_path / "a")) == [0, 1, 1, 1] and not (tmp_path / "a" / "search").exists()
    text = CliRunner().invoke(main, [*flags, "--resume", "--tune"]).stdout
    again = text.partition("next time, add: ")[2].splitlines()[0].split()
    assert tuning["reason"] in text and not CliRunner().invoke(main, [*flags, *again, f"--out={tmp_path}/b"]).exit_code
    tuned, repeated = (read_checkpoint(tmp_path / run / "checkpoint.safetensors")[0] for run in "ab")
    torch.testing.assert_close(repeated, tuned, rtol=0, atol=0)


def test_the_search_takes_a_rare_prize_that_is_worth_more(tmp_path):
    rows = np.arange(20_000)
    policy = offrl.train(bandit(rows % 2, np.where(rows % 2, 200 * (rows % 200 == 1), 1)), tmp_path, folds=0)
    seen = np.zeros((1, 1), "f4")
    assert policy.run.tuning and policy.q_values(seen)[0] == pytest.approx([1, 2], abs=0.2)
    assert policy.predict(seen) == 1 and offrl.load_policy(tmp_path, risk="cvar:0.25").predict(seen) == 0


def test_a_stopped_search_goes_on_to_the_same_weights_and_never_makes_an_environment(tmp_path, monkeypatch):
    logged, update, calls = random_log(shape=(), dtype="int64", rows=600), Trainer._update, iter(range(100))
    data, options = offrl.Dataset(**{**vars(logged), "env_id": "CartPole-v1"}), {"lr": 0.02, "threads": 1, "folds": 0}
    monkeypatch.setattr(gymnasium, "make", None)
    whole = offrl.train(data, tmp_path / "whole", **options)

    def stopping(trainer, apply, due, request, **how):
        if next(calls) == 1:
            request.signal = signal.SIGINT
            return update(trainer, apply, 1, type(request)(), **how)
        return update(trainer, apply, due, request, **how)

    monkeypatch.setattr(Trainer, "_update", stopping)
    with pytest.raises(KeyboardInterrupt, match="while tuning"):
        offrl.train(data, tmp_path / "parts", **options)
    resumed = offrl.train(data, tmp_path / "parts", resume=True, threads=1)
    assert resumed.run.tuning == whole.run.tuning and resumed.run.plan.lr == 0.02
    assert not any({"lr", "algo"} & x["settings"].keys() for x in whole.run.tuning["screened"])
    np.testing.assert_array_equal(resumed.q_values(np.arange(5)), whole.q_values(np.arange(5)))


def test_cloning_is_chosen_where_the_values_mislead(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(candidates, "LASSOS", (1e4,))  # They are blind to the kind, and so would offer to all.
    policy = train(offers(usual=np.where(np.arange(4_000) % 4, 0.9, 0.1)), tmp_path, lr=0.03)
    assert policy.run.tuning["reason"].startswith("Chose to keep to the log's") and decisions(policy) == [0, 1, 1, 1]
    offrl.load_policy(tmp_path, risk="cvar:0.25")
    assert "tuned to keep close to the log" in caplog.text


def planned(data, folder, **options):
    run = offrl.train(data, folder, steps=1, folds=0, holdout=0, **options).run
    return replace(run, config=replace(run.config, given=options))


@pytest.mark.parametrize(
    ("lengths", "options", "n_step"),
    [([100] * 2, {}, 5), ([100] * 2, {"gamma": 0.975}, 2), ([8] * 20 + [100], {}, 1), ([100] * 2, {"n_step": 3}, None)],
)
def test_images_hop_over_a_twentieth_of_the_usual_horizon(tmp_path, lengths, options, n_step):
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    frames = np.random.default_rng(0).random((len(ends), 5, 5, 1)) < 0.5
    data = offrl.Dataset.from_arrays(observations=frames, actions=ends * 1, rewards=ends * 1.0, terminals=ends)
    assert candidates.ways_to_learn(planned(data, tmp_path, **options), data)[0].get("n_step") == n_step


def test_an_image_network_is_its_own_fallback_and_an_ensemble_only_when_it_is_served(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "TUNED_STEPS", (2, 2))
    sizes, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda x, runs, **how: (sizes.extend(runs), fit(x, runs, **how))[1])
    run = offrl.train(random_log(shape=(5, 5, 1), dtype="bool"), tmp_path, threads=1).run
    assert {trial.plan.ensemble for trial in sizes[:-1]} == {1} and run.plan.ensemble == 3 and run.plan.emphasis
    assert run.tuning["candidates"][0]["name"] == "cloning with behavior weight 0.3"


@pytest.mark.parametrize(("shares", "order"), [((0.105, 0.1), "tn"), ((0.115, 0.1), "nt"), ((-0.1, 0.1), "tn")])
def test_a_table_has_a_head_start(tmp_path, monkeypatch, shares, order):
    monkeypatch.setattr(screen, "explained", lambda *_: [Uncertain(np.full(9, share)) for share in shares])
    data = random_log(shape=(), dtype="int64", rows=600)
    run = planned(data, tmp_path, behavior_weight=0.1)
    tried = trials.Trials(Trainer(data, ProcessGroup(torch.device("cpu")), None, None, quiet=True), run, StopRequest())
    tried.folds, tried.fold_at[:] = range(1), 0  # One round, so the shares keep their order.
    _, finalists = screen.screen(tried, [{"steps": 1}, candidates.TABLE])
    assert "".join("t" if x.settings == candidates.TABLE else "n" for x in finalists) == order


@pytest.mark.parametrize("seed", range(3))
def test_a_random_trial_with_rare_large_sales_gets_its_best_arm_and_is_not_cloned(tmp_path, seed):
    rng = np.random.default_rng(seed)
    arm, traits = rng.integers(3, size=64_000), rng.normal(size=(64_000, 4))
    sales = (rng.random(64_000) < np.array([0.006, 0.013, 0.008])[arm]) * rng.lognormal(4.4, 0.7, 64_000)
    log = pd.DataFrame(traits).add_prefix("x").assign(action=arm, reward=sales)
    policy = offrl.train(log, tmp_path, one_step=True, folds=0, threads=1)

    assert policy.run.plan.advantage != "none" and (policy.decide(log).action == 1).mean() > 0.9


@pytest.mark.long
def test_networks_race_where_one_is_clearly_ahead_of_the_advantage(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "TUNED_STEPS", (400, 400))
    rng = np.random.default_rng(0)
    seen, actions = rng.normal(size=(4_000, 3)).astype("f4"), rng.integers(2, size=4_000)
    right = seen.prod(1) > 0  # No pair of features says anything of it.
    data = offrl.Dataset.from_arrays(
        observations=seen, actions=actions, rewards=1.0 * (actions == right), terminals=np.ones(4_000, bool)
    )
    policy = offrl.train(data, tmp_path, folds=0, threads=1)

    assert policy.run.plan.advantage == "none" and (policy.predict(seen) == right).mean() > 0.85


def test_the_folds_that_the_search_solved_serve_the_run(tmp_path, monkeypatch):
    calls, solve = [], solver.solve
    monkeypatch.setattr(solver, "solve", lambda *given: (calls.append(given[0].log.acted), solve(*given))[1])
    log = offers().assign(age=np.random.default_rng(1).normal(size=4_000))
    policy = offrl.train(log, tmp_path, field=ROLES | {"observation": "kind,age"}, one_step=True)

    assert (policy.run.plan.advantage, policy.run.plan.folds) == ("sparse", 4) and calls == [3_000] * 4 + [4_000]
    assert policy.run.tuning["candidates"][-1]["name"].startswith("the one action that is best on average")


def test_steps_or_few_episodes_mean_no_search(tmp_path):
    assert not train(offers(), tmp_path / "a", steps=1).run.tuning
    assert "fewer than 8 episodes" in offrl.train(random_log(rows=36), tmp_path / "b").run.tuning["reason"]


@pytest.mark.parametrize("options", [{"algo": "table"}, {"steps": 150, "hidden": (16,), "lr": 0.03}])
def test_a_limit_keeps_the_offers_that_earn_most_and_the_values_are_still_revenue(tmp_path, options):
    policy = train(offers(), tmp_path, limit="cost <= 0.55", **options)
    assert decisions(policy) == [0, 0, 1, 1] and policy.run.budget["met"]
    assert policy.q_values(np.array([[3.0]]))[0] == pytest.approx([0, 2.5], abs=0.2)
    assert policy.run.budget["curve"][0]["cost"] == pytest.approx(0.75, abs=0.02)


def test_a_floor_raises_the_column_and_one_that_cannot_be_met_is_said(tmp_path, caplog):
    assert decisions(train(offers(), tmp_path / "a", algo="table", limit="cost >= 0.9")) == [1, 1, 1, 1]
    assert not train(offers(), tmp_path / "b", algo="table", limit="cost >= 2").run.budget["met"]
    assert "No policy that the log supports meets the limit cost >= 2" in caplog.text


def test_a_mistaken_limit_names_the_nearest_column_and_leaves_nothing(tmp_path):
    with pytest.raises(offrl.OffrlError, match="cost"):
        train(offers(), tmp_path / "run", limit="cots <= 1")
    assert not (tmp_path / "run").exists()


def test_every_fold_has_episodes_although_the_estimator_samples_few(tmp_path, monkeypatch):
    monkeypatch.setattr(estimators, "ESTIMATED", (120, 2**28))
    data = random_log(shape=(), dtype="int64", rows=600)
    run, world = offrl.train(data, tmp_path, steps=1, folds=0, holdout=0).run, ProcessGroup(torch.device("cpu"))
    found = trials.Trials(Trainer(data, world, None, None, quiet=True), run, StopRequest())
    assert np.ptp(np.bincount(found.fold_at[found.estimator.log.starts], minlength=4)) <= 1


def test_a_model_that_was_trained_at_the_wrong_price_is_served_at_the_right_one(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "with_first_price", lambda _, run: replace(run, plan=replace(run.plan, price=9.0)))
    policy = train(offers(), tmp_path, algo="table", limit="cost <= 0.55")
    assert decisions(policy) == [0, 0, 1, 1] and policy.run.budget["cost"] == pytest.approx(0.5, abs=0.03)


def test_a_given_price_is_checked_and_carried_on(tmp_path, caplog):
    assert not train(offers(), tmp_path / "a", algo="table", limit="cost <= 0.55", price=0.1).run.budget["met"]
    assert "does not meet the limit" in caplog.text
    assert train(offers(), tmp_path / "b", from_run=tmp_path / "a").run.plan.price == 0.1


def test_a_table_that_was_only_chosen_does_not_bind_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "ways_to_learn", lambda *_: [candidates.TABLE])
    assert train(offers(), tmp_path / "a").run.plan.algo == "table"
    assert train(offers(), tmp_path / "b", from_run=tmp_path / "a", steps=2).run.plan.algo == "qr-dqn"


def test_help_gives_the_defaults_that_runs_use_with_tuning_and_without(tmp_path):
    data, helps = random_log(rows=600), {x.name: x.help for x in train_command.params}
    alone = ProcessGroup(torch.device("cpu"))
    tuned, plain = offrl.train(data, tmp_path / "a").run, resolve(Config.of({"tune": False}), data, alone)
    said = {name: re.search(r"\[default: (.*)\]", helps[name]) for name in OPTIONS}

    assert {name for x in tuned.tuning["screened"] for name in x["settings"]} <= {*SEARCHED}
    assert said["lr"][1] == f"tuned, from {tuned.plan.lr}; {plain.lr} without tuning"
    for name in (name for name in OPTIONS if said[name]):
        if name not in SEARCHED:
            assert said[name][1] == shown(getattr(tuned.plan, name)) == shown(getattr(plain, name))
        elif "without" in said[name][1]:
            assert said[name][1].endswith(f"; {shown(getattr(plain, name))} without tuning")
