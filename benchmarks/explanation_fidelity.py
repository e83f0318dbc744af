"""Does ``offrl explain`` rank the right features first, and what are its rules really worth?

    python -m benchmarks.explanation_fidelity subscriptions|selection_bias [--logs 1]

subscriptions: the default train on the business table, with a column of noise. Beside the rules is scikit-learn's
tree of eight leaves, fitted to the policy's actions.
selection_bias: small logs and models that overfit them. Beside the rules' interval is that of the same rules,
evaluated plainly on the episodes that they came from.
"""

import sys
import time

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import interval_columns
from benchmarks.harness.records import record_rows, rounded
from benchmarks.worlds.problems import Problem
from benchmarks.worlds.subscriptions import FIELDS, business, exports, practice, revenue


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


def subscriptions(folder, logs):
    behavior = revenue(practice())
    offers = business.OFFERS.set_index(business.OFFERS.astype(str).agg("/".join, axis=1))
    names = [*business.FEATURES, "noise"]

    def noisy(frame, rng):
        return frame.assign(noise=rng.normal(size=len(frame)).round(3))

    def gain(act):
        rng = np.random.default_rng(1)
        return revenue(lambda seen: act(noisy(seen, rng))) - behavior

    def row(seed):
        log = noisy(exports(seed)[0], np.random.default_rng(seed))
        log.to_csv(path := folder / f"{seed}.csv", index=False)
        field = FIELDS | {"observation": ",".join(names)}
        policy = offrl.train(path, folder / str(seed), gamma=business.GAMMA, field=field, resume=True)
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
            **interval_columns(found["rules_gain_interval"], rules),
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

        behavior = problem.measure(*problem.behavior(thin=False))["value"]
        truth = problem.measure(lambda seen: problem.sure[act(seen)])["value"] - behavior
        plain = offrl.evaluate(act, data=data, gamma=gamma)
        return {
            "case": f"{problem.name} {seed}",
            "truth": truth,
            "gain": found["rules_gain"],
            **interval_columns(found["rules_gain_interval"], truth),
            "plain_gain": plain["gain"],
            **interval_columns(plain["gain_interval"], truth, "plain_"),
        }

    return (row(problem, seed) for problem in map(Problem, ("clicks", "jackpots")) for seed in range(logs))


def main():
    parts = {part.__name__: part for part in (subscriptions, selection_bias)}
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--logs", type=int, default=1)
    options = parser.parse_args()
    quiet_on_one_thread()
    (folder := CACHE / "explanation_fidelity" / options.part).mkdir(parents=True, exist_ok=True)
    rows = map(rounded, parts[options.part](folder, options.logs))
    record_rows(RESULTS / f"explanation_fidelity_{options.part}.json", rows)


if __name__ == "__main__":
    main()
