"""What do rules, budgets, exploring and retraining truly cost, on the business table?

    python -m benchmarks.deployment rules|budget|retraining|noise [--logs 3] [--steps 3000]

rules: what a rule costs, whether any way of serving breaks it, and the stated cost of exploring beside the true one.
budget: the true cost and revenue within a --limit, beside those without it.
retraining: a short run on a month more, from the earlier run and from nothing.
noise: the verdict on a run that starts from weights which have learnt pure noise by heart.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, run_offrl
from benchmarks.harness.records import record_rows
from benchmarks.worlds.subscriptions import CUSTOMERS, READING, business, exports, revenue

RULE, LIMIT, EXPLORE = "plan == 'basic' and discount_pct > 10", "discount_cost <= 2", 0.1
ONE_MODEL = READING | {"folds": 0, "holdout": 0}


def served(policy, rows, folder):
    """Each row's discount, from Python, from `offrl predict --explore`, and from ONNX."""
    rows.to_csv(folder / "rows.csv", index=False)
    files = ["--dataset", folder / "rows.csv", "--out", folder / "out.csv"]
    run_offrl("predict", policy.run.path, *files, "--explore", EXPLORE, "--seed", 0)
    offrl.export(policy, folder / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    feed = {x.name: rows[x.name].to_numpy(object if "string" in x.type else "f4") for x in session.get_inputs()}
    labels = json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["action_labels"]
    exported = np.array([discount for _, discount in labels])[session.run(["action"], feed)[0]]
    return [policy.decide(rows).discount_pct, pd.read_csv(folder / "out.csv").recommended_discount_pct, exported]


def breaches(policy, log, folder):
    """Of the rule, over every way of serving."""
    basic = (log.plan == "basic").to_numpy()
    return int(sum((np.asarray(discounts)[basic] > 10).sum() for discounts in served(policy, log, folder)))


def exploring(policy):
    """The true revenue when it explores, and the stated cost of each decision, summed as the revenue is."""
    costs = []

    def decide(rows):
        decided = policy.decide(rows, explore=EXPLORE, seed=0)
        costs.append(policy.decide(rows).value.sum() - decided.value.sum())
        return decided

    return revenue(decide), np.dot(costs, business.GAMMA ** np.arange(len(costs))) / CUSTOMERS


def rules(seed, steps, folder):
    log, options = exports(seed)[0], ONE_MODEL | {"steps": steps, "seed": seed}
    free = offrl.train(log, folder / "free", **options)
    ruled = offrl.train(log, folder / "ruled", forbid=RULE, **options)
    basic, kept = (log.plan == "basic").to_numpy(), revenue(ruled.decide)
    explored, stated = exploring(ruled)
    return {
        "free": revenue(free.decide),
        "with the rule": kept,
        "breaches without it": int((free.decide(log).discount_pct[basic] > 10).sum()),
        "breaches with it": breaches(ruled, log, folder),
        "true cost of exploring": kept - explored,
        "stated cost": stated,
    }


def budget(seed, steps, folder):
    """With the bare, tuned default. The rule is tried on the settings that it chose."""
    log, options = exports(seed)[0], ONE_MODEL | {"seed": seed}
    limited = offrl.train(log, folder / "limited", limit=LIMIT, **options)
    options |= limited.run.tuning["chosen"]
    free, ruled = (offrl.train(log, folder / name, **options, forbid=x) for name, x in (("free", ()), ("ruled", RULE)))
    found = {"price": limited.run.plan.price, "estimated cost": limited.run.budget["cost"]}
    for name, policy in ("within the limit", limited), ("free", free), ("with the rule", ruled):
        totals = business.truth(policy.decide, CUSTOMERS)
        found |= {f"cost {name}": totals.discount_cost.mean(), f"revenue {name}": totals.revenue.mean()}
    explored, stated = exploring(free)
    found |= {"true cost of exploring": found["revenue free"] - explored, "stated cost": stated}
    found["cost within the limit, exploring"] = business.truth(
        partial(limited.decide, explore=0.05, seed=0), CUSTOMERS
    ).discount_cost.mean()
    return found | {"breaches": breaches(ruled, log, folder)}


def retraining(seed, steps, folder):
    (log, newer), short = exports(seed), steps // 10
    options = ONE_MODEL | {"seed": seed}
    policies = {
        "earlier run": offrl.train(log, folder / "old", steps=steps, **options),
        "a tenth of the updates, from it": offrl.train(newer, folder / "new", steps=short, from_run=folder / "old"),
        "from nothing": offrl.train(newer, folder / "cold", steps=short, **options),
    }
    return {name: revenue(policy.decide) for name, policy in policies.items()}


def noise(seed, steps, folder):
    """No policy gains anything here. The new log is the old one, shuffled, with a tenth more."""
    random = np.random.default_rng(seed)
    log = pd.DataFrame(random.normal(size=(1100, 11)), columns=[*(f"x{place}" for place in range(10)), "reward"])
    log["action"] = random.integers(2, size=len(log))
    offrl.train(log[:1000], folder / "old", one_step=True, steps=steps, hidden=(64, 64), lr=0.003, folds=2, seed=seed)
    log.sample(frac=1, random_state=seed).to_csv(folder / "newer.csv", index=False)
    policy = offrl.train(folder / "newer.csv", folder / "new", from_run=folder / "old", steps=steps // 10)
    found, unfolded = offrl.evaluate(policy), log.reward[policy.predict(log) == log.action].mean() - log.reward.mean()
    low, high = found["gain_interval"]
    return {"gain on its own rows": unfolded, "gain": found["gain"], "low": low, "high": high}


def main():
    parts = {part.__name__: part for part in (rules, budget, retraining, noise)}
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--logs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    quiet_on_one_thread()

    def row(seed):
        with tempfile.TemporaryDirectory() as folder:
            figures = parts[options.part](seed, options.steps, Path(folder))
        return {"seed": seed} | {name: np.round(figure, 2).item() for name, figure in figures.items()}

    record_rows(RESULTS / f"deployment_{options.part}.json", map(row, range(options.logs)), steps=options.steps)


if __name__ == "__main__":
    main()
