"""How good a policy does the bare ``offrl train`` learn, beside the log, cloning and the rivals?

python -m benchmarks.policy_quality  # Everything that is not yet recorded. It takes hours.
python -m benchmarks.policy_quality --tasks reporting --contenders default cloning
python -m benchmarks.policy_quality --tasks stock --contenders "steps=5000 algo='c51'" --seeds 1 --again

It needs more packages: pip install box2d pygame-ce icu-sepsis lightgbm minatar
"""

import ast
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, timed_train
from benchmarks.harness.quality import CONTENDERS, RIVALS, summary
from benchmarks.harness.records import record, rounded
from benchmarks.rivals.policies import d3rlpy, fitted_q
from benchmarks.worlds.tasks import HALVES, task
from offrl.replay.transitions import PolicyInput
from offrl.training.defaults import folds_are_costly

PATH = RESULTS / "policy_quality.json"


def given(observations):
    return PolicyInput((torch.from_numpy(np.ascontiguousarray(observations)),), None, None)


def acting(readout):
    return lambda observations: readout.action(given(observations)).numpy()


def trained(data, **options):
    """One model, on the whole log."""
    with tempfile.TemporaryDirectory() as folder:
        return offrl.train(data, folder, folds=0, holdout=0, threads=1, **options)


def bare(problem, data, seed):
    """Only the first seed is timed and given a verdict. The others spare the folds, which leave the policy as it is."""
    sparing = ("--folds", 0, "--holdout", 0) if seed and not folds_are_costly(data, None) else ()
    with tempfile.TemporaryDirectory() as folder:
        seconds = timed_train(data, folder, problem.gamma, seed, *sparing)
        policy = offrl.load_policy(folder)
        facts = {} if seed else {"seconds": seconds} | verdict(policy, data)
    (starts,) = (leaf[data.store.first_rows] for leaf in data.store.observations.values())
    first = policy.readout(given(starts))
    facts["forecast"] = float(first.q_values.gather(1, first.action[:, None]).mean())
    return problem.score(acting(policy.readout))._asdict() | facts | {"chosen": policy.run.tuning.get("chosen")}


def verdict(policy, data):
    """What ``offrl eval`` says of the gain over the log that the policy learnt from."""
    found = offrl.evaluate(policy, data=data)
    return {"verdict": found["verdict"], **dict(zip(("low", "high"), found["gain_interval"], strict=True))}


def measure(name, contender, seed):
    """A result for each of the contender's settings."""
    problem = task(name)
    data, gamma = problem.data(seed), problem.gamma
    if contender == "behavior":
        return [problem.logged()._asdict()]
    if contender == "default":
        return [bare(problem, data, seed)]
    if contender == "lightgbm":
        policies = fitted_q(data, gamma, seed)
    elif contender in RIVALS:
        policies = d3rlpy(contender, data, gamma, seed)
    else:
        text = "algo='bc' steps=3000 hidden=(64,64) lr=0.003 batch_size=256" if contender == "cloning" else contender
        options = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in text.split())}
        policies = [acting(trained(data, gamma=gamma, seed=seed, **options).readout)]
    return [problem.score(policy)._asdict() for policy in policies]


def recorded():
    return json.loads(PATH.read_text())["cells"] if PATH.exists() else {}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--tasks", nargs="*", default=list(HALVES), help="tasks, or halves")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, help="names, or options of offrl.train")
    parser.add_argument("--seeds", type=int, default=3, help="each has a log of its own, unless the log is a file")
    parser.add_argument("--again", action="store_true", help="measure again what is already recorded")
    args = parser.parse_args()
    quiet_on_one_thread()
    for seed in range(args.seeds):
        for name in (name for given in args.tasks for name in HALVES.get(given, [given])):
            for contender in args.contenders:
                if (seed and contender == "behavior") or (
                    str(seed) in recorded().get(name, {}).get(contender, {}) and not args.again
                ):
                    continue
                results = [rounded(row, 5) for row in measure(name, contender, seed)]
                with FileLock(Path(tempfile.gettempdir()) / "offrl-quality.lock"):  # Several may run at once.
                    cells = recorded()
                    cells.setdefault(name, {}).setdefault(contender, {})[str(seed)] = results
                    record(
                        PATH, {"cells": cells}, f"{name}, {contender}, seed {seed}: {max(x['score'] for x in results)}"
                    )
    print(summary(recorded()))


if __name__ == "__main__":
    main()
