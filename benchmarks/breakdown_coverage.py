"""How often do the intervals of ``--by`` and ``--outcome`` hold the truth, on the business table?

    python -m benchmarks.breakdown_coverage [--logs 60]

Training is the slow part, so one policy is trained, and is evaluated on that many fresh exports. It is
also evaluated once on its own log, by its folds.
"""

import sys

import pandas as pd

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import holds
from benchmarks.harness.records import record, table
from benchmarks.worlds.subscriptions import READING, business, practice
from offrl.evaluation.evidence import Request, examine
from offrl.ope.breakdown import Questions, break_down

CUSTOMERS = 200_000  # Simulated for the truth.
FIRST_SEED = 1_000  # Exports with lower seeds were looked at while the method was chosen.
OUTCOMES = ("churned", "discount_cost")


def intervals(policy, log, truths):
    """A row for each interval. ``truths`` are the policy's simulated customers, and the behaviour policy's."""
    (logged,) = Request(data=log).episodes_for([policy])
    estimate, by_plan, _ = examine(logged, Questions(OUTCOMES, "plan"), policy.gamma, Request())
    by_country = break_down(estimate, Questions(by="country"))
    cases = [("whole", "revenue", estimate, [x.revenue for x in truths])]
    cases += [(f"--outcome {name}", name, x, [each[name] for each in truths]) for name, x in by_plan.outcomes.items()]
    for parts in (by_plan, by_country):
        for label, effect in parts.segments.items():
            cases.append((f"--by {parts.by}", label, effect, [x.revenue[x[parts.by] == label] for x in truths]))
    for question, label, found, (own, behavior) in cases:
        value, gain, (low, high) = own.mean(), own.mean() - behavior.mean(), found.gain_interval
        yield {
            "question": question,
            "label": label,
            "true_gain": gain,
            "gain": found.gain,
            "half_width": (high - low) / 2,
            "value_holds": holds(found.interval, value),
            "gain_holds": holds(found.gain_interval, gain),
            "inconclusive": found.verdict == "inconclusive",
            "wrong_way": found.verdict in (("worse", "lower") if gain > 0 else ("better", "higher")),
        }


def summary(rows):
    """By question, the logs in which all its intervals hold; and by label, the means over the logs."""
    held = ["value_holds", "gain_holds"]
    together = rows.groupby(["question", "log"], sort=False)[held].all().groupby("question", sort=False).sum()
    each = rows.drop(columns="log").groupby(["question", "label"], sort=False)
    means = each.mean().assign(half_width=each.half_width.median(), gain_spread=each.gain.std())
    return together.reset_index(), means.map(lambda x: float(f"{x:.3g}")).reset_index()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--logs", type=int, default=60)
    logs = parser.parse_args().logs
    quiet_on_one_thread()
    own = business.export(seed=0)
    policy = offrl.train(own, CACHE / "breakdown_coverage", steps=3000, threads=1, resume=True, **READING)
    truths = [business.truth(x, CUSTOMERS) for x in (policy.decide, practice())]
    rows = []
    for seed in range(1, logs + 1):
        rows += [row | {"log": seed} for row in intervals(policy, business.export(seed=FIRST_SEED + seed), truths)]
        print(f"Evaluated log {seed} of {logs}.", file=sys.stderr, flush=True)
    together, means = summary(pd.DataFrame(rows))
    parts = {
        "logs_in_which_all_hold": together,
        "labels": means,
        "own_log": pd.DataFrame(intervals(policy, own, truths)),
    }
    parts = {name: part.round(4) for name, part in parts.items()}
    text = "\n\n".join(f"{name}\n{table(list(x.columns), x.to_numpy().tolist())}" for name, x in parts.items())
    record(
        RESULTS / "breakdown_coverage.json",
        {"logs": logs} | {name: x.to_dict("records") for name, x in parts.items()},
        text,
    )


if __name__ == "__main__":
    main()
