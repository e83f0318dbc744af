"""Estimates on fresh sepsis episodes against the exact values, beside d3rlpy's DiscreteFQE."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from harness import ROOT, rival_python

import offrl
from offrl.data.writing import write_dataset
from offrl.evaluation.offline import estimate

sepsis = SimpleNamespace(**runpy.run_path(str(ROOT / "datasets" / "sepsis.py")))
EPISODES = 3_000


def policies(folder: Path) -> dict[str, offrl.Policy]:
    """Three policies learnt from a log, and six clones of planned tables, which spread the true values."""
    mdp, log = sepsis.load_mdp(), sepsis.draw_log(10_000, seed=0)
    learnt = {
        "default": {},
        "cloning": {"algo": "bc", "steps": 3_000},
        "no regulariser": {"algo": "dqn", "behavior_weight": 0.0, "steps": 3_000},
    }
    found = {name: offrl.train(log, folder / name, gamma=1.0, **options) for name, options in learnt.items()}
    for sign, word in ((1, "best"), (-1, "worst")):
        for least in (0.2, 0.1, 0.03):
            name, count = f"{word} of the actions logged {least:.0%} of the time", len(mdp.features)
            lessons = offrl.Dataset.from_arrays(
                observations=mdp.features,
                actions=_plan(sign, least),
                rewards=np.arange(count) % 2,
                terminals=np.ones(count, bool),
                num_actions=log.num_actions,
            )
            options = {"algo": "bc", "steps": 1_500, "lr": 0.005, "holdout": 0.0}
            found[name] = offrl.train(lessons, folder / f"{word}-{least}", gamma=1.0, **options)
    return found


def through_the_command(folder: Path) -> dict:
    """``offrl eval`` of the default run, from start-up to exit."""
    write_dataset(sepsis.draw_log(EPISODES, seed=1), folder / "fresh.h5")
    command = [sys.executable, "-m", "offrl", "eval", folder / "default", "--dataset", folder / "fresh.h5", "--json"]
    before = os.times()
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    after = os.times()
    return {
        **{name: found[name] for name in ("value", "interval", "logged_value", "verdict")},
        "seconds": after.elapsed - before.elapsed,
        "cpu_seconds": after.children_user + after.children_system - before.children_user - before.children_system,
    }


def compare(judged: dict[str, offrl.Policy], folder: Path, *, logs: int, rival_steps: int) -> dict:
    """Every policy on each of ``logs`` fresh logs. d3rlpy is given the first."""
    fresh = [sepsis.draw_log(EPISODES, seed) for seed in range(1, logs + 1)]
    rows, values = {}, []
    for name, policy in judged.items():
        truth, began = sepsis.exact_value(policy), time.process_time()
        found = [estimate(policy, log, distribution=False) for log in fresh]
        values.append([each.value for each in found])
        rows[name] = {
            "exact": truth,
            "value": found[0].value,
            "interval": found[0].interval,
            "verdict": found[0].verdict,
            "holds": float(np.mean([each.interval[0] <= truth <= each.interval[1] for each in found])),
            "widest": max(each.interval[1] - each.interval[0] for each in found),
            "cpu_seconds": (time.process_time() - began) / logs,
        }
    truths = np.array([row["exact"] for row in rows.values()])
    scores = [_score(column, truths) for column in np.transpose(values)]
    accuracy = {
        "offrl": scores[0] | {"cpu_seconds": np.mean([row["cpu_seconds"] for row in rows.values()])},
        "offrl, mean over the logs": {name: np.mean([score[name] for score in scores]) for name in scores[0]},
    }
    if rival_steps:
        rival = _rival(judged, fresh[0], folder, rival_steps)
        for row, result in zip(rows.values(), rival, strict=True):
            row["d3rlpy"] = result["value"]
        accuracy["d3rlpy"] = _score(np.array([result["value"] for result in rival]), truths)
        accuracy["d3rlpy"]["cpu_seconds"] = np.mean([result["cpu_seconds"] for result in rival])
    clinicians = sepsis.exact_value(sepsis.load_mdp().clinicians)
    return {"logs": logs, "clinicians": clinicians, "rival_steps": rival_steps, "policies": rows, "accuracy": accuracy}


def _plan(sign: int, least: float) -> np.ndarray:
    """The best (1) or worst (-1) table among the clinicians' likeliest action and those of at least that chance."""
    mdp = sepsis.load_mdp()
    allowed = mdp.clinicians >= np.minimum(least, mdp.clinicians.max(1, keepdims=True))
    values = np.zeros(len(allowed))
    for _ in range(100):
        q_values = mdp.transitions[:, :, sepsis.SURVIVAL] + mdp.transitions[:, :, : sepsis.LIVE] @ values
        actions = np.where(allowed, sign * q_values, -np.inf).argmax(1)
        values = q_values[np.arange(len(actions)), actions]
    return actions


def _rival(judged: dict[str, offrl.Policy], log: offrl.Dataset, folder: Path, steps: int) -> list[dict]:
    store, features = log.store, sepsis.load_mdp().features
    np.savez(
        folder / "log.npz",
        observations=store.observations[()][store.rows],
        actions=store.actions,
        rewards=store.rewards,
        terminals=store.terminated,
        num_actions=log.num_actions,
        features=features,
        tables=[policy.predict(features) for policy in judged.values()],
    )
    script = Path(__file__).with_name("rival_fqe.py")
    command = [rival_python(), script, folder / "log.npz", folder / "rival.json", str(steps)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "rival.json").read_text())


def _score(values: np.ndarray, truths: np.ndarray) -> dict[str, float]:
    """The mean absolute error, and Spearman's correlation."""
    ranks = [column.argsort().argsort() for column in (values, truths)]
    return {"error": float(np.abs(values - truths).mean()), "rank_correlation": float(np.corrcoef(ranks)[0, 1])}
