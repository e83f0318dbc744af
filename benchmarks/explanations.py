"""``offrl explain`` against the truth: the features that it ranks first, and what its rules are really worth.

    python benchmarks/explanations.py subscriptions|flattery [--logs 1]

subscriptions: the default train on the business table, with a column of noise. Beside the rules is scikit-learn's
tree of eight leaves, fitted to the policy's actions.
flattery: small logs and models that overfit them. Beside the rules' interval is that of the same rules, judged
plainly on the episodes that they came from. Runs are kept under ``build/verdicts``.
"""

import argparse
import logging
import sys
import time

import numpy as np
import pandas as pd
import torch
from cross_fitting import FIELDS
from harness import RESULTS, record, table
from problems import CACHE, Problem
from sklearn.tree import DecisionTreeClassifier

import offrl

CUSTOMERS = 30_000  # Simulated for each true value.


def follow(found, frame):
    """The title of each row's action, from nothing but the JSON's rules."""

    def holds(condition):
        column = frame[condition["feature"]]
        if labels := condition.get("one_of") or condition.get("none_of"):
            return (column.isin(labels) | (column.isna() & (None in labels))) != ("none_of" in condition)
        inside = column.between(condition.get("at_least", -np.inf), condition.get("below", np.inf), "left")
        return inside & (column == condition.get("equals", column)) | (column.isna() & condition["or_missing"])

    *rules, last = found["rule_details"]
    chosen = np.full(len(frame), last["action"], object)
    for rule in reversed(rules):
        chosen[np.all([holds(condition) for condition in rule["conditions"]], 0)] = rule["action"]
    return chosen


def judged(interval, truth, prefix=""):
    return {
        f"{prefix}low": interval[0],
        f"{prefix}high": interval[1],
        f"{prefix}holds": bool(interval[0] <= truth <= interval[1]),
    }


def subscriptions(folder, logs):
    recipe = Problem("subscriptions").world.recipe
    logger = recipe.truth(recipe.practice(np.random.default_rng(0)), CUSTOMERS).revenue.mean()
    offers = recipe.OFFERS.set_index(recipe.OFFERS.astype(str).agg("/".join, axis=1))
    names = [*recipe.FEATURES, "noise"]

    def noisy(frame, rng):
        return frame.assign(noise=rng.normal(size=len(frame)).round(3))

    def gain(act):
        rng = np.random.default_rng(1)
        return recipe.truth(lambda seen: act(noisy(seen, rng)), CUSTOMERS).revenue.mean() - logger

    def row(seed):
        log = recipe.export(25, seed=seed)
        log = noisy(log[log.month < log.month.max()], np.random.default_rng(seed))
        log.to_csv(path := folder / f"{seed}.csv", index=False)
        field = FIELDS | {"observation": ",".join(names)}
        policy = offrl.train(path, folder / str(seed), gamma=recipe.GAMMA, field=field, resume=True)
        began = time.process_time()
        found = offrl.explain(policy)
        seconds, order = time.process_time() - began, list(found["importance"])
        print(found["importance"], *found["rules"], sep="\n", file=sys.stderr)
        inputs, decided = pd.get_dummies(log[names]), policy.decide(log)
        titles = decided.contact_channel + "/" + decided.discount_pct.astype(str)
        tree = DecisionTreeClassifier(max_leaf_nodes=8, random_state=0).fit(inputs, titles)
        own, rules = gain(policy.decide), gain(lambda seen: offers.loc[follow(found, seen)])
        plain = gain(
            lambda x: offers.loc[tree.predict(pd.get_dummies(x).reindex(columns=inputs.columns, fill_value=0))]
        )
        return {
            "seed": seed,
            **{f"{name}_rank": order.index(name) + 1 for name in ("tickets", "noise")},
            "rules": len(found["rules"]),
            "agreement": found["agreement"],
            "policy_gain": own,
            "rules_gain": rules,
            "kept": rules / own,
            "tree_kept": plain / own,
            **judged(found["rules_gain_interval"], rules),
            "rows": len(log),
            "cpu_seconds": seconds,
        }

    return map(row, range(logs))


def selection_bias(folder, logs):
    def row(problem, seed):
        data, gamma = problem.log(f"explained {seed}", size=0.3), problem.world.gamma
        options = {"gamma": gamma, "steps": 400, "hidden": (64,), "lr": 0.01, "folds": 4, "behavior_weight": 0}
        found = offrl.explain(offrl.train(data, folder / f"{problem.name}{seed}", resume=True, **options), data=data)

        def act(seen):
            return follow(found, pd.DataFrame(seen).add_prefix("observation_")).astype(int)

        logger = problem.measure(*problem.logger(thin=False))["value"]
        truth = problem.measure(lambda seen: problem.sure[act(seen)])["value"] - logger
        plain = offrl.evaluate(act, data=data, gamma=gamma)
        return {
            "case": f"{problem.name} {seed}",
            "truth": truth,
            "gain": found["rules_gain"],
            **judged(found["rules_gain_interval"], truth),
            "plain_gain": plain["gain"],
            **judged(plain["gain_interval"], truth, "plain_"),
        }

    return (row(problem, seed) for problem in map(Problem, ("clicks", "jackpots")) for seed in range(logs))


def main():
    parts = {part.__name__: part for part in (subscriptions, selection_bias)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--logs", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("offrl").setLevel(logging.ERROR)
    (folder := CACHE / "explanations" / options.part).mkdir(parents=True, exist_ok=True)
    rows = []
    for row in parts[options.part](folder, options.logs):
        rows.append({name: float(f"{x:.3g}") if isinstance(x, float) else x for name, x in row.items()})
        print(rows[-1], file=sys.stderr, flush=True)
    shown = table(list(rows[0]), [list(each.values()) for each in rows])
    record(RESULTS / f"explanations_{options.part}.json", {"rows": rows}, shown)


if __name__ == "__main__":
    main()
