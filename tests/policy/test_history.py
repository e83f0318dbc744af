"""A policy that sees its episode's last steps answers alike wherever it is served, and only ever sees the past."""

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch

import offrl
from offrl.models.past import PastEncoder
from offrl.replay.transitions import Transitions
from tests.evaluation.toys import facts, refusal

FIELDS = {"episode": "who", "time": "day", "action": "contact", "reward": "paid - cost", "observation": "size,plan"}
QUICK = {"steps": 400, "hidden": 32, "lr": 0.02, "polyak": 0.2, "folds": 2, "gamma": 0.9, "per": "step"}


def contacts(count=1_000, seed=0):
    """A call earns 2, but loses 2 if the last contact was a call too."""
    random, rows, tired = np.random.default_rng(seed), [], np.zeros(count, bool)
    day, plan = (
        pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(99, size=count), "D"),
        random.choice(["a", "b"], count),
    )
    for step in range(5):
        call = random.random(count) < 0.5
        seen = {
            "who": [f"{x:04}" for x in range(count)],
            "day": day,
            "size": random.normal(size=count).round(2),
            "plan": plan,
        }
        paid = (call * np.where(tired, -1, 3) + random.normal(size=count)).round(2)
        rows.append(
            pd.DataFrame(
                seen
                | {"contact": np.where(call, "Call", "wait"), "paid": paid, "cost": 1.0 * call, "terminated": step == 4}
            )
        )
        day, tired = day + pd.to_timedelta(random.integers(1, 9, count), "D"), call
    return pd.concat(rows).sort_values(["who", "day"], ignore_index=True)


@pytest.fixture(scope="module", params=["none", "sparse"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    contacts().to_csv(folder / "log.csv", index=False, date_format="%d/%m/%Y")
    offrl.train(folder / "log.csv", folder / "run", field=FIELDS, history=2, advantage=request.param, **QUICK)
    return folder


def split(log):
    """Each episode at another of its steps, and the rows before that, shuffled."""
    step, now = log.groupby("who").cumcount(), log.who.astype(int) % 5
    return log[step == now][["who", "day", "size", "plan"]], log[step < now].sample(frac=1, random_state=0)


def test_the_inputs_by_hand():
    encoder, past = PastEncoder(2, 2), torch.tensor([[[1.0, 9, 9], [1, 3, np.e - 1]], [[0, -99, 0], [0, 1, 0]]])
    encoder.gain.fill_(1)
    found = encoder(past, torch.tensor([[True, False, False], [False, False, False]]))

    assert found[0].tolist() == pytest.approx([0, 0, 0, 0, 0, 2, 3, 1, 0, 2, 3, 1])
    assert found[1].tolist() == [2, 0, -4, 0, 2, 0, 1, 0, 4, 0, -1.5, 0]


def test_a_batch_holds_the_earlier_steps_and_never_the_present_one():
    log = contacts(2)
    batch = Transitions(offrl.load_dataset(log, field=FIELDS).store, window=3, history=True)(torch.tensor([5, 6]))
    first, second = (
        [x.contact == "wait", x.paid - x.cost, (log.day[x.Index + 1] - x.day).days] for x in log[5:7].itertuples()
    )

    assert batch.before.past.numpy() == pytest.approx(np.array([[[0] * 3] * 2, [[0] * 3, first]]))
    assert batch.after.past[1].numpy() == pytest.approx(np.array([first, second]))


def test_it_never_calls_twice_running_and_the_estimate_and_the_explanation_see_why(folder):
    today, earlier = split(log := contacts(200, seed=1))
    tired = (log.contact.shift() == "Call") & (log.who.shift() == log.who)
    found = offrl.load_policy(folder / "run").decide(today, history=earlier)
    estimate = facts("eval", folder / "run")

    assert ((found.contact == "wait") == tired[today.index]).mean() > 0.97
    assert estimate["interval"][0] < 2 * (1 + 0.9**2 + 0.9**4) < estimate["interval"][1]
    assert next(iter(facts("explain", folder / "run", "--rules", 1)["importance"])) == "past actions"


def test_every_way_of_serving_gives_the_same_values(folder, tmp_path):
    policy, log = offrl.load_policy(folder / "run"), contacts(10, seed=1)
    today, earlier = split(log)
    expected = policy.decide(today, history=earlier).value.to_numpy()
    for name, rows in {"log": log, "today": today, "earlier": earlier}.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False, date_format="%d/%m/%Y")

    def predicted(name, *flags):
        facts("predict", folder / "run", "--dataset", tmp_path / name, "--out", tmp_path / "out.csv", *flags)
        return pd.read_csv(tmp_path / "out.csv")

    whole = predicted("log.csv")
    respelt = earlier.assign(
        who=earlier.who.astype(int), contact=earlier.contact.str.upper(), day=earlier.day.dt.strftime("%d/%m/%Y")
    )
    assert whole.value[today.index].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert predicted("today.csv", "--history-from", tmp_path / "earlier.csv").value.to_numpy() == pytest.approx(
        expected, abs=1e-4
    )
    assert policy.decide(today, history=respelt).value.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert policy.decide(pl.from_pandas(today), history=pl.from_pandas(earlier))["value"].to_numpy() == pytest.approx(
        expected, abs=1e-4
    )
    assert policy.decide(today[:1], history=None).value[0] == pytest.approx(expected[0], abs=1e-4)

    actor, acted, last = policy.actor(), [], None
    for _, row in log.iterrows():
        before = {} if last is None else {"reward": last.paid - last.cost, "gap": row.day - last.day}
        before |= {} if last is None else {"action": last.contact}
        acted.append(actor.act(row[["size", "plan"]].to_dict(), **before))
        last = actor.reset() if row.terminated else row
    assert acted == whole.action.tolist()

    facts("export", folder / "run", "--out", tmp_path / "policy.pt2")
    facts("export", folder / "run", "--out", tmp_path / "policy.onnx")
    rows = log[1:4]
    feed = {"size": rows["size"].to_numpy("f4"), "plan": rows.plan.to_numpy(object), "padding_mask": np.zeros(3, bool)}
    feed |= {
        "past_action": (rows.contact[:2] == "wait").to_numpy("i8"),
        "past_reward": (rows.paid - rows.cost)[:2].to_numpy("f4"),
    }
    feed["past_gap"] = rows.day.diff().dt.days[1:].to_numpy("f4")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["value"], {k: x[None] for k, x in feed.items()})[0][0] == pytest.approx(
        whole.value[3], abs=1e-3
    )
    with pytest.raises(Exception, match="past step is faulty"):
        session.run(None, {k: x[None] + 7 if k == "past_action" else x[None] for k, x in feed.items()})


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda earlier, log: log, "not earlier than the decision"),
        (lambda earlier, log: pd.concat([earlier, log[6:7]]), "not earlier than the decision in row 1"),
        (lambda earlier, log: pd.concat([earlier, earlier[:1]]), "one row for each decision"),
        (lambda earlier, log: earlier.drop(columns="contact"), "must have contact"),
        (lambda earlier, log: earlier.assign(contact="visit"), "holds 'visit'"),
        (lambda earlier, log: earlier.assign(paid=np.nan), "paid is empty"),
        (lambda earlier, log: earlier.to_numpy(), "must be a data frame"),
    ],
)
def test_a_history_that_is_not_the_past_is_refused(folder, spoil, said):
    today, earlier = split(log := contacts(10))
    with pytest.raises(offrl.DatasetError, match=said):
        offrl.load_policy(folder / "run").decide(today, history=spoil(earlier, log))


@pytest.mark.parametrize(
    "change",
    [
        lambda log: log.assign(who=[["ka", "kA"][int(x) % 2] + str(int(x) // 2) for x in log.who]),
        lambda log: log.assign(terminated=log.terminated | (log.index % 5 == 1)),
        lambda log: log.assign(day=log.day.mask(log.index % 5 == 1, log.day.shift())),
    ],
    ids=["ids that differ in case", "ids that go on after an end", "two contacts on a day"],
)
def test_a_history_is_read_as_the_log_was(folder, tmp_path, change):
    log = change(contacts(10))
    log.to_csv(tmp_path / "log.csv", index=False)
    facts("predict", folder / "run", "--dataset", tmp_path / "log.csv", "--out", tmp_path / "out.csv")
    found = offrl.load_policy(folder / "run").decide(log[3::5], history=log[log.index % 5 < 3])

    assert found.value.to_numpy() == pytest.approx(pd.read_csv(tmp_path / "out.csv").value[3::5].to_numpy(), abs=1e-4)


def test_it_never_takes_an_episode_for_new_without_being_told(folder, tmp_path):
    policy, (today, _) = offrl.load_policy(folder / "run"), split(contacts(10))
    today.to_csv(tmp_path / "today.csv", index=False)
    command = "predict", folder / "run", "--dataset", tmp_path / "today.csv", "--out", tmp_path / "out.csv"
    (actor := policy.actor()).act({"size": 0, "plan": "a"})

    assert "--history-from" in refusal(*command) and facts(*command, "--history-from", "none")["rows"] == 10
    contacts(1)[:0].to_csv(tmp_path / "none.csv", index=False)
    assert facts(*command, "--history-from", tmp_path / "none.csv")["rows"] == 10
    with pytest.raises(offrl.ConfigError, match="history=None"):
        policy.decide(today)
    with pytest.raises(offrl.ConfigError, match="reward= and gap="):
        actor.act({"size": 0, "plan": "a"})
    with pytest.raises(offrl.ConfigError, match="past="):
        policy.predict(np.zeros((1, 3, 2)))


def test_a_window_is_served_from_a_history_and_a_rule_sees_the_present_row(tmp_path):
    today, earlier = split(log := contacts(60))
    policy = offrl.train(
        log, tmp_path, field=FIELDS, window=3, forbid="contact == 'wait' and size > 0", **QUICK | {"steps": 5}
    )
    found = policy.decide(today, history=earlier[today.columns])
    windows = np.column_stack([log["size"], log.plan == "b"])[None, 22:25]

    assert set(found.contact[today["size"] > 0]) == {"Call"}
    assert found.value[24] in [pytest.approx(x, abs=1e-4) for x in policy.q_values(windows)[0]]


class Alternating(gymnasium.Env):
    """An action pays if it differs from the last."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.last, self.steps = None, 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        paid, self.last, self.steps = float(action != self.last), action, self.steps + 1
        return np.zeros(1, "f4"), paid, self.steps == 6, False, {}


def test_it_is_played_with_its_own_past_and_a_later_run_starts_from_it(tmp_path):
    actions, step = np.random.default_rng(0).integers(2, size=1_800), np.arange(1_800) % 6
    paid = 1.0 * ((actions != np.roll(actions, 1)) | (step == 0))
    data = offrl.Dataset.from_arrays(
        observations=np.zeros((1_800, 1)), actions=actions, rewards=paid, terminals=step == 5
    )
    offrl.train(data, tmp_path / "a", history=1, **QUICK | {"folds": 0})
    policy = offrl.train(data, tmp_path / "b", from_run=tmp_path / "a", steps=1, lr=1e-6)
    past = np.array([[[0, 1, 0]], [[1, 1, 0]]])

    assert offrl.evaluate(policy, env=Alternating, episodes=3)["mean_return"] == 6
    assert policy.predict(np.zeros((2, 2, 1)), past=past).tolist() == [1, 0]


@pytest.mark.long
@pytest.mark.parametrize("tiring", [True, False])
def test_a_run_without_history_says_what_one_would_earn(tmp_path, tiring):
    log = contacts(600)
    lasting = 3.0 * ((log.contact.shift() == "Call") & (log.who.shift() == log.who))  # It follows any next contact.
    log = log if tiring else log.assign(paid=lasting + np.random.default_rng(0).normal(size=len(log)))
    advice = offrl.train(log, tmp_path, field=FIELDS, tune=True, **QUICK | {"folds": 0, "holdout": 0}).run.tuning[
        "history"
    ]

    assert bool(advice) == tiring and (not tiring or ("--history 4" in advice["words"] and advice["gain"] > 2))
