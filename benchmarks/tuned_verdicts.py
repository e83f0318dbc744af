"""The verdict's benchmark for the policies that a bare ``offrl train`` chooses, and the truth of their quantiles.

    python benchmarks/tuned_verdicts.py own|placebo|images|rules|fresh|quantiles [--logs N] [--problems NAME,NAME]

own: each log trains a policy and then judges it, so that the choice could flatter the verdict.
placebo: the same where actions have no effect. images: the same from frames.
rules: on frames too, but of good, middling and ruinous rules, which have no values of their own to help the judge.
fresh: the policy of each problem's first log, judged on other logs.
quantiles: the errors of that policy's quantiles, beside those of the last release's bare command on the same log.
Runs and rows are kept under ``build/verdicts``, as in ``verdicts.py``.
"""

import argparse
import logging
import shutil
import time
from functools import partial

import numpy as np
import torch
from commands import timed_train
from harness import RESULTS, ROOT, record, release_tree
from problems import HALVES, Problem
from tasks import task
from verdicts import case, row, summary, text
from worlds import Placebo

import offrl
from offrl.ope import Estimator, assess
from offrl.ope.candidates import trained

REPORTING, PLACEBOS, IMAGES = list(HALVES["reporting"]), ["deadline", "clicks", "sepsis", "forage"], ["catch", "forage"]
OTHERS = ["swing", "acrobot", "subscriptions", "stock", "ridge"]
LEVELS = (np.arange(1_000) + 0.5) / 1_000


def own_log(problem, number):
    return problem.log(f"own {number}", **case(number)[0])


def learnt(problem, number, tree=ROOT):
    """The bare command's policy, and its truth."""
    name = f"{'tuned' if tree == ROOT else 'untuned'}/{number}"

    def train():
        shutil.rmtree(problem.folder / name, ignore_errors=True)  # A stopped benchmark may have left a part.
        timed_train(tree, own_log(problem, number), problem.folder / name, problem.world.gamma, number)
        return problem.measure(problem.acting(offrl.load_policy(problem.folder / name)))

    truth = problem.kept(name, train)
    return offrl.load_policy(problem.folder / name), truth


def own(problem, number):
    (policy, truth), began = learnt(problem, number), time.process_time()
    found = offrl.evaluate(policy, data=own_log(problem, number))
    if isinstance(problem.world, Placebo):
        truth = problem.logger_truth(case(number)[0]["thin"])
    return row(problem, number, "tuned", found, time.process_time() - began, truth)


def fresh(problem, number):
    (policy, truth), data = learnt(problem, 0), problem.log(f"unseen {number}", **case(number)[0])
    began = time.process_time()
    found = assess(Estimator(data, gamma=problem.world.gamma), trained(policy)).to_json()
    return row(problem, number, "tuned", found, time.process_time() - began, truth)


def rule(problem, number):
    skill, data = (1, 0.5, 0)[number % 3], problem.log(f"unseen {number}", **case(number)[0])
    chances, began = problem.blend(skill, "rule"), time.process_time()
    found = offrl.evaluate(chances, data=data, gamma=problem.world.gamma)
    truth = problem.kept(f"skill {skill}", lambda: problem.measure(chances))
    return row(problem, number, f"skill {skill}", found, time.process_time() - began, truth)


def quantile_error(problem, policy):
    """Wasserstein-1 from the start states' pooled quantiles to the true returns, in the logger's spreads."""
    returns, rng = problem.returns(problem.acting(policy)), problem.rng("starts")
    seen = problem.world.observe(problem.world.start(500, rng), rng)
    forecast = policy.quantiles(seen)[np.arange(len(seen)), policy.predict(seen)]
    distance = np.abs(np.quantile(forecast, LEVELS) - np.quantile(returns, LEVELS)).mean()
    return float(distance / problem.logger_truth(thin=False)["spread"])


def quantiles(problem, number):
    trees = {"tuned": ROOT, "release": release_tree()}
    errors = {name: quantile_error(problem, learnt(problem, number, tree)[0]) for name, tree in trees.items()}
    return {"problem": problem.name} | errors


def medians(rows):
    return {key: round(float(np.median([x[key] for x in rows])), 2) for key in rows[0] if key != "problem"}


def placebo(name):
    return Problem(f"{name}-placebo", Placebo(any_problem(name).world))


def any_problem(name):
    """One of the verdict's problems, or else the world of a learning task."""
    return Problem(name, None if any(name in half for half in HALVES.values()) else task(name).world)


# Each one's problems, how they are made, its number of logs, the work on one, and the summary of its rows.
PARTS = {
    "own": (REPORTING, any_problem, 4, own, summary),
    "placebo": (PLACEBOS, placebo, 4, own, summary),
    "images": (IMAGES, any_problem, 4, own, summary),
    "rules": (IMAGES, any_problem, 24, rule, summary),
    "fresh": (REPORTING, any_problem, 50, fresh, summary),
    "quantiles": ([*REPORTING, *IMAGES, *OTHERS], any_problem, 1, quantiles, medians),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("--logs", type=int, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    names, made, logs, work, summarise = PARTS[options.part]
    problems, rows = [made(name) for name in options.problems or names], []
    for number in range(options.logs or logs):
        rows += [x.kept(f"{work.__name__}/{number}", partial(work, x, number)) for x in problems]
    groups = {"all": rows} | {x.name: [row for row in rows if row["problem"] == x.name] for x in problems}
    results = {name: summarise(group) for name, group in groups.items()}
    if options.problems:
        print(text(results))
    else:
        record(RESULTS / f"tuned_verdicts_{options.part}.json", {"groups": results}, text(results))


if __name__ == "__main__":
    main()
