"""How often the intervals of ``--by`` and ``--outcome`` hold the truth, on the business table.

    python benchmarks/decisions.py [--logs 20]

Training is the slow part, so one policy is trained, and is judged on that many fresh exports. It is
also judged once on its own log, by its folds. The run is kept under ``build/verdicts``.
"""

import argparse
import logging
import sys

import numpy as np
import pandas as pd
import torch
from cross_fitting import FIELDS
from harness import RESULTS, record, table
from problems import CACHE, Problem

import offrl
from offrl.evaluation.evidence import Request, examine
from offrl.ope.breakdown import Questions, break_down

CUSTOMERS = 200_000  # Simulated for the truth.
FIRST_SEED = 1_000  # Exports with lower seeds were looked at while the method was chosen.
OUTCOMES = ("churned", "discount_cost")


def judged(policy, log, truths):
    """A row for each interval. ``truths`` are the policy's simulated customers, and the logger's."""
    (logged,) = Request(data=log).episodes_for([policy])
    estimator, estimate, by_plan = examine(logged, Questions(OUTCOMES, "plan"), policy.gamma, 0)
    by_country = break_down(estimator, logged.candidate, estimate, Questions(by="country"))
    cases = [("whole", "revenue", estimate, [x.revenue for x in truths])]
    cases += [(f"--outcome {name}", name, x, [each[name] for each in truths]) for name, x in by_plan.outcomes.items()]
    for parts in (by_plan, by_country):
        for label, effect in parts.segments.items():
            cases.append((f"--by {parts.by}", label, effect, [x.revenue[x[parts.by] == label] for x in truths]))
    for question, label, found, (own, logger) in cases:
        value, gain, (low, high) = own.mean(), own.mean() - logger.mean(), found.gain_interval
        yield {
            "question": question,
            "label": label,
            "true_gain": gain,
            "gain": found.gain,
            "half_width": (high - low) / 2,
            "value_holds": bool(found.interval[0] <= value <= found.interval[1]),
            "gain_holds": bool(low <= gain <= high),
            "inconclusive": found.verdict == "inconclusive",
            "wrong_way": found.verdict in (("worse", "lower") if gain > 0 else ("better", "higher")),
        }


def summary(rows):
    """By question, the logs in which all its intervals hold; and by label, the means over the logs."""
    holds = ["value_holds", "gain_holds"]
    together = rows.groupby(["question", "log"], sort=False)[holds].all().groupby("question", sort=False).sum()
    each = rows.drop(columns="log").groupby(["question", "label"], sort=False)
    means = each.mean().assign(half_width=each.half_width.median(), gain_spread=each.gain.std())
    return together.reset_index(), means.map(lambda x: float(f"{x:.3g}")).reset_index()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=20)
    logs = parser.parse_args().logs
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    recipe = Problem("subscriptions").world.recipe
    own = recipe.export(seed=0)
    policy = offrl.train(own, CACHE / "decisions", field=FIELDS, gamma=recipe.GAMMA, steps=3000, threads=1, resume=True)
    truths = [recipe.truth(x, CUSTOMERS) for x in (policy.decide, recipe.practice(np.random.default_rng(0)))]
    rows = []
    for seed in range(1, logs + 1):
        rows += [row | {"log": seed} for row in judged(policy, recipe.export(seed=FIRST_SEED + seed), truths)]
        print(f"Judged log {seed} of {logs}.", file=sys.stderr, flush=True)
    together, means = summary(pd.DataFrame(rows))
    parts = {"logs_in_which_all_hold": together, "labels": means, "own_log": pd.DataFrame(judged(policy, own, truths))}
    parts = {name: part.round(4) for name, part in parts.items()}
    text = "\n\n".join(f"{name}\n{table(list(x.columns), x.to_numpy().tolist())}" for name, x in parts.items())
    record(RESULTS / "decisions.json", {"logs": logs} | {name: x.to_dict("records") for name, x in parts.items()}, text)
