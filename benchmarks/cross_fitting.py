"""The default train and a bare eval, against the true value of the policy that is served.

    python benchmarks/cross_fitting.py subscriptions|lunarlander|speed [--logs 5]

subscriptions: the business table, with a rule as a column and with next month's export.
lunarlander: four of the release's policies.
speed: the command's CPU time, by the number of rows. Runs are kept under ``build/verdicts``.
"""

import argparse
import json
import logging
import os
import subprocess
import sys

import numpy as np
import torch
from harness import RESULTS, record, table
from problems import CACHE, LANDERS, Problem

import offrl
from offrl.ope import Estimator, assess
from offrl.ope.candidates import trained

FIELDS = {
    "episode": "customer_id",
    "time": "month",
    "action": "contact_channel,discount_pct",
    "reward": "revenue",
    "terminated": "churned",
    "observation": "plan,country,source,tenure,usage,nps,tickets,addon_spend,last_discount",
}


def row(case, found, truth):
    low, high = found["gain_interval"]
    figures = {"truth": truth, "gain": found["gain"], "low": low, "high": high, "overlap": found["overlap"]}
    rounded = {name: float(f"{figure:.3g}") for name, figure in figures.items()}
    result = {"case": case, **rounded, "verdict": found["verdict"], "holds": bool(low <= truth <= high)}
    print(result, file=sys.stderr, flush=True)
    return result


def export(recipe, path, seed, months=24, joining=410):
    """The first months of a log of 25, with the rule "call whoever has a ticket" in two more columns."""
    log = recipe.export(25, joining, seed)
    log = log[log.month <= np.sort(log.month.unique())[months - 1]]
    log.assign(rule=np.where(log.tickets > 0, "call", "none"), rule_pct=0).to_csv(path, index=False)
    return path


def subscriptions(folder, logs):
    recipe = Problem("subscriptions").world.recipe
    logger = recipe.truth(recipe.practice(np.random.default_rng(0))).revenue.mean()
    rule = recipe.truth(lambda seen: recipe.OFFERS.iloc[np.where(seen.tickets > 0, 4, 0)]).revenue.mean()
    for seed in range(logs):
        path, options = export(recipe, folder / f"{seed}.csv", seed), {"gamma": recipe.GAMMA, "field": FIELDS}
        yield row(
            f"rule {seed}", offrl.evaluate(None, data=path, policy_column="rule,rule_pct", **options), rule - logger
        )
        policy = offrl.train(path, folder / str(seed), resume=True, **options)
        truth = recipe.truth(policy.decide).revenue.mean() - logger
        yield row(f"learnt {seed}", offrl.evaluate(policy), truth)
        if not seed:
            yield row("refreshed 0", offrl.evaluate(policy, data=export(recipe, folder / "next.csv", seed, 25)), truth)


def lunarlander(_, logs):
    problem = Problem("lunarlander")
    policies, logger = {role: problem.run(role) for role in LANDERS}, problem.logger_truth(thin=False)["value"]
    truths = {role: problem.measure(problem.acting(policy))["value"] - logger for role, policy in policies.items()}
    for seed in range(logs):
        estimator = Estimator(problem.log(f"unseen {seed}"), gamma=problem.world.gamma)
        for role, policy in policies.items():
            found = assess(estimator, trained(policy), tails=False).to_json() | {"overlap": 0}
            alone = estimator.weigh(trained(policy).choose(estimator.log).chances).value(estimator.rewards)
            low, high = (alone - estimator.baseline(estimator.rewards)).interval()
            solve = {"solve_low": round(low, 1), "solve_holds": bool(low <= truths[role] <= high)}
            yield row(f"{role} {seed}", found, truths[role]) | solve


def speed(folder, _):
    recipe = Problem("subscriptions").world.recipe
    for joining in (120, 480, 1_440):
        path = export(recipe, folder / f"{joining}.csv", 0, joining=joining)
        run = offrl.train(path, folder / str(joining), gamma=recipe.GAMMA, field=FIELDS, steps=200, resume=True).run
        before = sum(os.times()[2:4])
        found = subprocess.run(
            [sys.executable, "-m", "offrl", "eval", run.path, "--json"], check=True, capture_output=True
        )
        seconds, rows = round(sum(os.times()[2:4]) - before, 1), path.read_text().count("\n") - 1
        yield {"rows": rows, "episodes": json.loads(found.stdout)["episodes"], "cpu_seconds": seconds}


def main():
    parts = {part.__name__: part for part in (subscriptions, lunarlander, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--logs", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("offrl").setLevel(logging.ERROR)
    (folder := CACHE / "cross_fitting" / options.part).mkdir(parents=True, exist_ok=True)
    rows = list(parts[options.part](folder, options.logs))
    shown = table(list(rows[0]), [list(each.values()) for each in rows])
    record(RESULTS / f"cross_fitting_{options.part}.json", {"rows": rows}, shown)


if __name__ == "__main__":
    main()
