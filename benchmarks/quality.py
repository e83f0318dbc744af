"""How good a policy the bare ``offrl train`` learns, beside the logger, cloning, the peers and its own candidates.

python benchmarks/quality.py                                   # Everything that is not yet recorded. It takes hours.
python benchmarks/quality.py --tasks reporting --contenders default cloning
python benchmarks/quality.py --tasks stock --contenders "steps=5000 algo='c51'" --seeds 1 --again

It needs more packages: pip install box2d pygame-ce icu-sepsis lightgbm minatar
"""

import argparse
import ast
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import peers
import torch
from commands import timed_train
from filelock import FileLock
from harness import RESULTS, ROOT, record, release_tree
from quality_marks import CONTENDERS, PEERS, summary
from tasks import HALVES, task

import offrl
from offrl.policy.readout import Readout
from offrl.replay.transitions import PolicyInput
from offrl.training.architecture import plan_rule
from offrl.training.defaults import folds_are_costly
from offrl.training.search.candidates import behavior_weights, cloning, ways_to_learn

PATH = RESULTS / "quality.json"


def given(observations):
    return PolicyInput((torch.from_numpy(np.ascontiguousarray(observations)),), None, None)


def acting(readout):
    return lambda observations: readout.action(given(observations)).numpy()


def trained(data, **options):
    """One model, on the whole log."""
    with tempfile.TemporaryDirectory() as folder:
        return offrl.train(data, folder, folds=0, holdout=0, threads=1, **options)


def bare(tree, problem, data, seed):
    """The release cannot read categories, so there it gets the peers' numbers.

    Only the first seed is timed and judged. The others spare the verdict's folds, which leave the policy as it is.
    """
    whole = not seed or tree != ROOT
    sparing = () if whole or folds_are_costly(data, None) else ("--folds", "0", "--holdout", "0")
    encode = peers.encoder(data) if tree != ROOT and data.schema.leaves[0].is_mixed else np.asarray
    with tempfile.TemporaryDirectory() as folder:
        seconds = timed_train(tree, data, folder, problem.gamma, seed, *sparing, encode=encode)
        policy = offrl.load_policy(folder)
        facts = {"seconds": seconds} if whole else {}
        facts |= judged(policy, data) if whole and tree == ROOT else {}
    (starts,) = (encode(leaf[data.store.first_rows]) for leaf in data.store.observations.values())
    first, act = policy.readout(given(starts)), acting(policy.readout)
    facts["forecast"] = float(first.q_values.gather(1, first.action[:, None]).mean())
    truth = problem.score(lambda seen: act(encode(seen)))
    return truth._asdict() | facts | {"chosen": policy.run.tuning.get("chosen")}


def judged(policy, data):
    """What ``offrl eval`` says of the gain over the log that the policy learnt from."""
    found = offrl.evaluate(policy, data=data)
    return {"verdict": found["verdict"], **dict(zip(("low", "high"), found["gain_interval"], strict=True))}


def candidates(data, gamma, seed):
    """Every policy that the search could have chosen, each learnt from the whole log."""
    planned = trained(data, gamma=gamma, steps=1).run
    planned = replace(planned, config=replace(planned.config, given={}))
    for settings in filter(None, [*ways_to_learn(planned, data), cloning(planned, data)]):
        policy = trained(data, gamma=gamma, seed=seed, **settings)
        for weight in behavior_weights(planned, settings):
            yield acting(Readout(policy.readout.network, plan_rule(replace(policy.run.plan, behavior_weight=weight))))


def measure(name, contender, seed):
    """A result for each of the contender's settings."""
    problem = task(name)
    data, gamma = problem.data(seed), problem.gamma
    if contender == "logger":
        return [problem.logged()._asdict()]
    if contender in ("default", "release"):
        return [bare(ROOT if contender == "default" else release_tree(), problem, data, seed)]
    if contender == "hindsight":
        policies = candidates(data, gamma, seed)
    elif contender in PEERS:
        policies = (
            peers.fitted_q(data, gamma, seed) if contender == "lightgbm" else peers.d3rlpy(contender, data, gamma, seed)
        )
    else:
        text = "algo='bc' steps=3000 hidden=(64,64) lr=0.003 batch_size=256" if contender == "cloning" else contender
        options = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in text.split())}
        policies = [acting(trained(data, gamma=gamma, seed=seed, **options).readout)]
    return [problem.score(policy)._asdict() for policy in policies]


def recorded():
    return json.loads(PATH.read_text())["cells"] if PATH.exists() else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="*", default=list(HALVES), help="tasks, or halves")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, help="names, or options of offrl.train")
    parser.add_argument("--seeds", type=int, default=3, help="each has a log of its own, unless the log is a file")
    parser.add_argument("--again", action="store_true", help="measure again what is already recorded")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for seed in range(args.seeds):
        for name in (name for given in args.tasks for name in HALVES.get(given, [given])):
            for contender in args.contenders:
                if (seed and contender == "logger") or (
                    str(seed) in recorded().get(name, {}).get(contender, {}) and not args.again
                ):
                    continue
                results = [
                    {k: float(f"{x:.5g}") if isinstance(x, float) else x for k, x in row.items()}
                    for row in measure(name, contender, seed)
                ]
                with FileLock(Path(tempfile.gettempdir()) / "offrl-quality.lock"):  # Several may run at once.
                    cells = recorded()
                    cells.setdefault(name, {}).setdefault(contender, {})[str(seed)] = results
                    record(
                        PATH, {"cells": cells}, f"{name}, {contender}, seed {seed}: {max(x['score'] for x in results)}"
                    )
    print(summary(recorded()))


if __name__ == "__main__":
    main()
