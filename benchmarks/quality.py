"""How good a policy each algorithm gets from the same logs, beside cloning and d3rlpy.

python benchmarks/quality.py                                  # Everything, at one budget of updates.
python benchmarks/quality.py --name defaults --steps 0 --contenders qr-dqn bc
python benchmarks/quality.py --name mine --contenders "qr-dqn n_step=3" "dqn ensemble=4 pessimism=1"

It needs two more packages: pip install icu-sepsis minatar
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch
from harness import RESULTS, ROOT, record, rival_python, table
from scipy import stats

import offrl
from offrl.data.writing import write_dataset

sys.path.insert(0, str(ROOT / "datasets"))
import sepsis

RIVALS = ("d3rlpy-qr-cql", "d3rlpy-bcq")
# d3rlpy's defaults suit far longer runs: its target network would not move in one of these.
SHORT_RUN = "learning_rate=0.001 target_update_interval=100"
CONTENDERS = ("qr-dqn", "dqn", "iqn", "c51", "rem", "bc", *RIVALS, *(f"{name} {SHORT_RUN}" for name in RIVALS))
LOGS = ("cartpole", "cartpole-random", "sepsis", "breakout")
EPISODES = {"CartPole-v1": 50, "MinAtar/Breakout-v1": 200}
STEP_CAP = 2000
Predict = Callable[[np.ndarray], np.ndarray]


@cache
def log(name: str, sepsis_path: Path | None) -> offrl.Dataset:
    if name == "sepsis":
        return offrl.load_dataset(sepsis_path) if sepsis_path else sepsis.draw_log(10_000)
    if name == "breakout":
        from minatar.gym import register_envs

        register_envs()
        return offrl.load_dataset(ROOT / "benchmarks/data/breakout.h5")
    if name == "cartpole":
        return offrl.load_dataset(ROOT / "datasets/cartpole.h5")
    env, random, rows = gymnasium.make("CartPole-v1"), np.random.default_rng(0), []
    for episode in range(1100):  # About as many steps as the other CartPole log.
        following, ended = env.reset(seed=10_000 + episode)[0], False
        while not ended:
            observation, action = following, int(random.integers(2))
            following, reward, ended, _, _ = env.step(action)
            rows.append((observation, action, reward, ended))
    names, columns = ("observations", "actions", "rewards", "terminals"), map(np.array, zip(*rows, strict=True))
    return offrl.Dataset.from_arrays(**dict(zip(names, columns, strict=True)), env_id="CartPole-v1")


def score(predict: Predict, env_id: str | None) -> float:
    """The exact chance of survival for sepsis, else the mean return. d3rlpy's policies play the same seeds."""
    if env_id is None:
        return sepsis.exact_value(SimpleNamespace(predict=predict))
    envs = [gymnasium.make(env_id) for _ in range(EPISODES[env_id])]
    live, total = {env: env.reset(seed=seed)[0] for seed, env in enumerate(envs)}, 0.0
    for _ in range(STEP_CAP):
        for env, action in zip(list(live), predict(np.stack(list(live.values()))), strict=True):
            live[env], reward, terminated, truncated, _ = env.step(int(action))
            total += reward
            if terminated or truncated:
                del live[env]
        if not live:
            break
    return total / len(envs)


@contextmanager
def trained(contender: str, data: offrl.Dataset, **options: Any) -> Iterator[tuple[Predict, float]]:
    """A policy, and the CPU seconds that training it took."""
    algo, *settings = contender.split()
    options |= {name: ast.literal_eval(value) for name, value in (pair.split("=") for pair in settings)}
    with tempfile.TemporaryDirectory() as folder:
        if not algo.startswith("d3rlpy"):
            began = time.process_time()
            policy = offrl.train(data, folder, algo=algo, folds=0, **options)
            yield policy.predict, time.process_time() - began
            return
        write_dataset(data, path := Path(folder) / "log.h5")
        command = [rival_python(), Path(__file__).with_name("rival_policies.py"), algo, path, json.dumps(options)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def predict(observations: np.ndarray) -> np.ndarray:
                print(observations.astype("f4").tobytes().hex(), file=process.stdin, flush=True)
                return np.array(json.loads(process.stdout.readline()))

            yield predict, float(process.stdout.readline())


def cell(runs: list[dict[str, float]]) -> str:
    """The mean, half of its 95% interval over the seeds, and the CPU seconds."""
    scores = [run["score"] for run in runs]
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores) if len(scores) > 1 else np.nan
    digits = 3 if max(scores) < 1 else 1
    return f"{np.mean(scores):.{digits}f} ± {margin:.{digits}f} ({np.mean([run['seconds'] for run in runs]):.0f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--steps", type=int, default=5000, help="0 leaves them to offrl's default")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sepsis", type=Path, help="a log to use in place of a freshly drawn one")
    parser.add_argument("--name", default="algorithms", help="of the results; cells that are not run again are kept")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    path = RESULTS / f"quality_{args.name}.json"
    for contender in args.contenders:
        for name in args.logs:
            data, runs = log(name, args.sepsis), []
            options = {"steps": args.steps or None, "gamma": 1.0 if name == "sepsis" else 0.99, "device": args.device}
            for seed in range(args.seeds):
                with trained(contender, data, seed=seed, threads=args.threads, **options) as (predict, seconds):
                    runs.append({"score": round(score(predict, data.env_id), 4), "seconds": round(seconds, 1)})
            cells = json.loads(path.read_text())["cells"] if path.exists() else {}
            cells.setdefault(contender, {})[name] = {**options, "threads": args.threads, "runs": runs}
            record(path, {"cells": cells}, f"{contender}, {name}: {cell(runs)}")
    rows = [[who, *(cell(row[name]["runs"]) if name in row else "" for name in LOGS)] for who, row in cells.items()]
    print(table(["", *LOGS], rows))


if __name__ == "__main__":
    main()
