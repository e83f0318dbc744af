"""Pins what a release writes and answers, for ``tests/test_compatibility.py`` to hold later releases to.

With that release installed: ``python tests/compatibility/pin.py tests/compatibility/format_N [RUN...]``. What the
folder holds already is left as it is. The runs, by default all, must include those that the commands use.

Each of RUNS is stopped partway, so that one folder pins both its answers and what it goes on to learn. Those of
FINISHED hold what only a whole run stores. The functions that ask the questions use only the public interface, and
the tests ask through them too.
"""

import csv
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
from click.testing import CliRunner

import offrl
from offrl_cli.main import main

ROWS, LENGTH = 120, 4  # Of a log, and of its episodes.
ASKED = 6  # The first rows of a log, which span two episodes.
STOPPED, STEPS = 20, 26
TRAINING = {"hidden": (6,), "batch_size": 8, "lr": 0.05, "holdout": 0.3, "compile": False, "device": "cpu"}

# For each run: its log, the reading options and the training options.
ROLES = {"episode": "who", "time": "day", "observation": "dose,age", "action": "choice", "reward": "gain"}
RUNS = {
    "qr_dqn": ("vector.h5", {}, {"quantiles": 3}),
    "dqn": ("vector.h5", {}, {"algo": "dqn", "cql_weight": 0.5, "layer_norm": False, "dueling": False}),
    "iqn": ("vector.h5", {}, {"algo": "iqn", "quantiles": 3, "risk": "cvar:0.5"}),
    "c51": ("vector.h5", {}, {"algo": "c51", "quantiles": 5}),
    "rem": ("vector.h5", {}, {"algo": "rem", "quantiles": 3}),
    "bc": ("vector.h5", {}, {"algo": "bc"}),
    "factored": ("vector.h5", {"num_actions": 257}, {"algo": "dqn"}),
    "window": ("vector.h5", {}, {"quantiles": 3, "window": 3, "n_step": 2}),
    "gru": ("vector.h5", {}, {"quantiles": 3, "window": 3, "encoder": "gru"}),
    "ensemble": ("vector.h5", {}, {"quantiles": 3, "ensemble": 2, "pessimism": 0.5}),
    "folds": ("vector.h5", {}, {"quantiles": 3, "holdout": None, "folds": 2}),
    "guided": (
        "vector.h5",
        {},
        {"quantiles": 3, "lapse": 0.5, "lasso": 0.01, "forbid": "action == 1 and observation_0 > 0"},
    ),
    "table": ("many_states.h5", {}, {"algo": "table", "quantiles": 2}),
    "image": ("image.h5", {}, {"quantiles": 3, "hidden": (3,)}),
    "dict": ("dict.h5", {}, {"quantiles": 3}),
    "few_states": ("few_states.h5", {}, {"quantiles": 3}),
    "many_states": ("many_states.h5", {}, {"quantiles": 3}),
    "many_states_ensemble": ("many_states.h5", {}, {"quantiles": 3, "ensemble": 2}),
    "masked": ("masked.h5", {}, {"quantiles": 3}),
    "named": ("named.h5", {}, {"quantiles": 3}),
    "from_one": ("from_one.h5", {"action_base": 1}, {"quantiles": 3}),
    "spaced_actions": ("spaced_actions.csv", {}, {"quantiles": 2}),
    "text_feature": ("text_feature.csv", {"field": {"observation": "age,plan,dose"}}, {"quantiles": 3}),
    "interleaved": ("interleaved.csv", {"field": {**ROLES, "terminated": "left"}}, {"quantiles": 3}),
    "outlier": ("outlier.csv", {}, {"quantiles": 3}),
    "mixed": ("mixed.csv", {"categorical": "store", "field": {"action": "channel,cut"}}, {"quantiles": 2}),
}
# For each: the options beside LOANS. A run starts from an earlier one only after that is pinned.
LOANS = {"episode": "who", "time": "day", "action": "offer", "reward": "paid - cost", "terminated": "closed"}
LOANS["observation"] = "plan,balance,opened,member,score,note"
FORBID = [
    "offer == 'raise' and plan == 'basic'",
    "offer == 'raise' and (score < 0.5 and not missing(score)) and opened > '2023-06-01'",
]
FINISHED = {
    "tuned": {"tune": True, "folds": 2, "holdout": None},
    "limited": {"limit": "cost <= 3", "forbid": FORBID, "lapse": 0.2, "emphasis": True},
    "scored": {"eval_every": 13, "score": lambda policy: 1.0},
    "inherited": {"from_run": "finished/scored"},
    "advantage": {"advantage": "sparse", "forbid": FORBID},
    "events": {"per": "day", "history": 2, "advantage": "sparse", "limit": "cost <= 3", "folds": 2, "holdout": None},
    "risk": {"risk": "cvar:0.25", "risk_weight": 0.5, "quantiles": 4, "per": "step"},
    "clustered": {"field": {"cluster": "opened", "confounder": "note"}, "folds": 2, "holdout": None},
}
CONVERTED = dict.fromkeys(["dict.h5", "masked.h5", "many_states.h5", "next_observations.h5"], "")
CONVERTED["mixed.csv"] = "--categorical store --field action=channel,cut"
CONVERTED["trial.csv"] = "--field episode=who --field time=day --field reward=score --field terminated=done"
CONVERTED["interleaved.csv"] = (
    "--field action=choice --field reward=gain --field observation=age --field confounder=dose --field cluster=who "
    "--field time=day --one-step"
)
PLAYED = "--env CartPole-v1 --episodes 2"
COMMANDS = (
    "inspect logs/vector.h5",
    "train --dataset logs/vector.h5 --out new --steps 2 --hidden 4 --eval-every 2 --eval-env CartPole-v1",
    f"eval runs/qr_dqn {PLAYED} --unfinished",
    "eval runs/qr_dqn --held-out --unfinished",
    f"compare runs/qr_dqn runs/c51 {PLAYED} --unfinished",
    "compare runs/qr_dqn runs/c51 --held-out --unfinished",
    f"report runs/qr_dqn --out report.html {PLAYED} --unfinished",
    "predict runs/qr_dqn --dataset logs/vector.h5 --out answers.h5 --unfinished",
    "export runs/masked --out masked.pt2 --unfinished",
    "convert logs/vector.h5 converted.h5",
    f"collect --out collected.h5 {PLAYED}",
)


def command(line):
    """What ``offrl LINE --json`` prints."""
    result = CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def keys_of(value, path=""):
    """The path of every key, however deeply nested."""
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in (path + name, *keys_of(inner, f"{path}{name}."))}
    return {key for inner in value for key in keys_of(inner, path)} if isinstance(value, list) else set()


def each(function, observations):
    return (
        {k: function(x) for k, x in observations.items()} if isinstance(observations, dict) else function(observations)
    )


def first_rows(policy, log):
    """The first observations and masks as the file holds them, read without offrl."""
    if log.suffix == ".csv":
        rows = list(csv.DictReader(log.read_text().splitlines()))[:ASKED]
        cells = np.array([[row[name] for name in policy.feature_names] for row in rows], object)
        return cells if log.name == "mixed.csv" else cells.astype(float), None
    with h5py.File(log) as file:
        stored = file["observations"]
        observations = each(lambda x: x[:ASKED], dict(stored) if isinstance(stored, h5py.Group) else stored)
        return observations, file["action_masks"][:ASKED] if "action_masks" in file else None


def answers(policy, log, *, values):
    """What ``policy`` says about the first rows of ``log``, in a batch and step by step."""
    observations, masks = first_rows(policy, log)
    actor, acted = policy.actor(), []
    for row in range(ASKED):
        if row % LENGTH == 0:
            actor.reset()
        acted.append(actor.act(each(lambda x, row=row: x[row], observations), None if masks is None else masks[row]))
    padding = None
    if policy.window > 1:
        rows, back = np.arange(ASKED)[:, None], np.arange(policy.window)[::-1]
        padding = back > rows % LENGTH
        observations = np.where(padding[..., None], 0, observations[rows - back])
    said = {"actions": policy.predict(observations, masks, padding_mask=padding), "actor": acted}
    if values:
        said["q_values"] = policy.q_values(observations, padding_mask=padding)
        said["quantiles"] = policy.quantiles(observations, padding_mask=padding)
    return {name: np.asarray(answer).tolist() for name, answer in said.items()}


def predicted_columns(run, log):
    command(f"predict {run} --dataset {log} --out predicted.csv --unfinished")
    rows = list(csv.DictReader(Path("predicted.csv").read_text().splitlines()))[:ASKED]
    return {name: [row[name] for row in rows] for name in rows[0]}


def held_out_estimate(run, log):
    found = command(f"eval {run} --dataset {log} --held-out --unfinished")
    return {name: found[name] for name in ("value", "logged_value", "episodes", "trained_on")}


def contents(path):
    data = offrl.load_dataset(path)
    rows = data.transitions()[: 4 * LENGTH].flatten_keys("/")  # The third episode was cut off.
    counts = {"transitions": len(data), "episodes": data.num_episodes, "num_actions": data.num_actions}
    return counts | {key: column.tolist() for key, column in sorted(rows.items())}


def write_logs(folder):
    random, rows = np.random.default_rng(0), np.arange(ROWS)
    vector = random.normal(size=(ROWS, 4)).round(2)
    actions = random.integers(3, size=ROWS)
    rewards = (vector[rows, actions] + random.normal(0, 0.3, ROWS)).round(2)
    ends = rows % LENGTH == LENGTH - 1
    cut = ends & (rows // LENGTH % 5 == 2)
    flat = {"observations": vector.astype("f4"), "actions": actions.astype("i1"), "rewards": rewards.astype("f4")}
    flat |= {"terminals": ends & ~cut, "timeouts": cut}
    states = random.integers(5, size=ROWS).astype("i2")
    files = {
        "vector": {
            "actions": actions.astype("i1") % 2,
            "action_probs": np.where(actions % 2, 1 / 3, 2 / 3).astype("f4"),
        },
        "image": {"observations": random.integers(256, size=(ROWS, 5, 5, 1), dtype="u1")},
        "dict": {"observations": {"position": vector[:, :2].astype("f4"), "room": states}},
        "few_states": {"observations": states},
        "many_states": {"observations": states * 17},  # Up to 68, with gaps.
        "masked": {"action_masks": (random.random((ROWS, 3)) < 0.5) | (actions[:, None] == np.arange(3))},
        "named": {"actions": np.array([b"wait", b"Call", b"mail"])[actions]},
        "from_one": {"actions": actions.astype("i1") + 1},
        "next_observations": {"next_observations": np.where(ends[:, None], 9, np.roll(vector, -1, 0)).astype("f4")},
    }
    for name, changes in files.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            for field, value in (flat | changes).items():
                for key, array in value.items() if isinstance(value, dict) else [("", value)]:
                    file[f"{field}/{key}".rstrip("/")] = array

    age, dose = (50 + 10 * vector[:, 0]).round(1), vector[:, 1]
    steps = {"action": actions, "reward": rewards, "terminated": ends.astype(int)}
    by_day = np.argsort(rows % LENGTH, kind="stable")
    visits = {"who": [f"p{row // LENGTH}" for row in rows], "day": rows % LENGTH * 7, "age": age, "dose": dose}
    visits |= {"choice": np.array(["wait", "call", "mail"])[actions], "gain": rewards, "left": ends.astype(int)}
    tables = {
        "spaced_actions": {"obs_age": age, "obs_dose": dose, **steps, "action": np.array([0, 10, 25])[actions]},
        "text_feature": {"age": age, "plan": np.array(["free", "plus"])[states % 2], "dose": dose, **steps},
        "interleaved": {name: np.array(column)[by_day] for name, column in visits.items()},
        "outlier": {"obs_age": age, "obs_dose": np.where(rows % 40 == 1, 1e9, dose), **steps},
    }
    mixed = {"plan": np.array(["free", "plus", "NA"])[states % 3], "store": np.where(rows % 3, rows, 7) % 110}
    mixed |= {"age": np.where(rows % 3 == 1, "", age), "spend": np.exp(4 * dose).round(3), "reward": rewards}
    mixed |= {"channel": np.array(["call", "mail", "mail"])[actions], "cut": actions * 5, "done": ends.astype(int)}
    tables["trial"] = {
        "who": rows // LENGTH,
        "day": [f"{13 + row % LENGTH}/01/2024" for row in rows],
        "dose": [str(x).replace(".", ",") for x in dose],
        "action": actions,
        "score": np.where(ends & ~cut, (100 * rewards).astype(int).astype(str), ""),
        "done": (ends & ~cut).astype(int),
    }
    for name, columns in (tables | {"mixed": mixed}).items():
        with (folder / f"{name}.csv").open("w") as file:
            csv.writer(file, lineterminator="\n").writerows([list(columns), *zip(*columns.values(), strict=True)])


def write_loans(path):
    """Month-first dates, amounts that float32 blurs, flags, gaps, several spellings, rare labels and open cases."""
    random, rows = np.random.default_rng(1), np.arange(2 * ROWS)
    offer, case = random.choice(["hold", "raise"], len(rows)), rows // LENGTH
    opened = pd.Timestamp("2023-01-01") + pd.to_timedelta(5 * case, "D")
    loans = {
        "who": case,
        "day": (opened + pd.to_timedelta(30 * (rows % LENGTH), "D")).strftime("%m/%d/%Y"),
        "plan": random.choice(["basic", "Basic ", "pro"], len(rows)),
        "balance": random.integers(10**8, size=len(rows)),
        "opened": opened.strftime("%m/%d/%Y"),
        "member": random.choice(["yes", "no"], len(rows)),
        "score": np.where(rows % 5 == 1, np.nan, random.random(len(rows)).round(2)),
        "note": np.where(rows % 50 == 3, [f"note {row}" for row in rows], ""),
        "offer": offer,
        "paid": (random.normal(size=len(rows)) + 2 * (offer == "raise")).round(2),
        "cost": 1 * (offer == "raise"),
        "closed": (rows % LENGTH == LENGTH - 1) & (case % 3 > 0),
    }
    pd.DataFrame(loans).to_csv(path, index=False)


def decisions(run, log):
    """What a run decides for every row of a table."""
    policy, rows = offrl.load_policy(run), pd.read_csv(log)
    if policy.window == 1 and policy.run.plan.risk == "mean":
        return policy.decide(rows).to_dict("list")
    days = pd.to_datetime(rows.day)
    last = days == days.groupby(rows.who).transform("max")
    return policy.decide(rows[last], history=rows[~last]).to_dict("list")


def pin_finished(name, home):
    log, run = Path("logs/loans.csv"), Path("finished", name)
    options = dict(FINISHED[name])
    data = replace(offrl.load_dataset(log, field=LOANS | options.pop("field", {})), sources=(str(log),))
    with patch.object(Path, "resolve", lambda path, strict=False: path):  # Keeps the place of an origin relative.
        offrl.train(data, run, **{**TRAINING, "steps": STEPS, "quantiles": 2, **options})
    shutil.copytree(run, home / run, ignore=shutil.ignore_patterns(".*", "*.lock"))
    found = command(f"eval {run}")
    pinned = {"log": str(log), "decided": decisions(run, log), "logged_value": found["logged_value"]}
    save(home / run / "answers.json", pinned | {"episodes": found["episodes"]})


def train_until_stopped(data, out, options):
    """Press Ctrl-C as the first checkpoint lands."""

    def move(source, target, move=os.replace):
        move(source, target)
        if Path(target).name == "checkpoint.safetensors" and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    pressed = []
    with patch("os.replace", move), suppress(KeyboardInterrupt):
        offrl.train(data, out, **options)


def pin_run(name, home):
    log, reading, options = RUNS[name]
    log, run = Path("logs", log), Path("runs", name)
    # A run remembers where its log was, and this keeps the place relative.
    data = replace(offrl.load_dataset(log, **reading), sources=(str(log),))
    options = {**TRAINING, "steps": STEPS, "checkpoint_every": STOPPED, **options}
    train_until_stopped(data, run, options)
    shutil.copytree(run, home / run, ignore=shutil.ignore_patterns(".*", "*.lock"))
    values = options.get("algo") != "bc"
    pinned = {"log": str(log), "stopped": answers(offrl.load_policy(run, unfinished=True), log, values=values)}
    pinned["finished"] = answers(offrl.train(data, Path("whole", name), **options), log, values=values)
    if log.suffix == ".csv":
        pinned["predicted"] = predicted_columns(run, log)
        pinned["held_out"] = held_out_estimate(run, log)
    save(home / run / "answers.json", pinned)


def save(path, value):
    value = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.7g}"))
    lines = [f" {json.dumps(name)}: {json.dumps(inner)}" for name, inner in value.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pin_formats(home):
    (home / "converted").mkdir()
    for name, options in CONVERTED.items():
        target = Path(name).with_suffix(".h5")
        command(f"convert logs/{name} {target} {options}")
        save(home / "converted" / f"{target.stem}.json", contents(shutil.copy(target, home / "converted")))
    save(home / "keys.json", {line: sorted(keys_of(command(line))) for line in COMMANDS})


def pin(home, runs):
    if new := not home.exists():
        (home / "logs").mkdir(parents=True)
        write_logs(home / "logs")
    if not (home / "logs/loans.csv").exists():
        write_loans(home / "logs/loans.csv")
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(home, Path(scratch, "pins"))):
        for name in runs:
            if not any(home.glob(f"*/{name}")):
                (pin_run if name in RUNS else pin_finished)(name, home)
        if new:
            pin_formats(home)


if __name__ == "__main__":
    pin(Path(sys.argv[1]).resolve(), sys.argv[2:] or [*RUNS, *FINISHED])
