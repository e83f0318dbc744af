"""How near does ``offrl train --risk`` come to the best policy for that risk, and does its verdict hold?

    python -m benchmarks.episode_risk PART [--logs N]

policies: the share of the way from the policy with the best mean to the optimum, beside the rule for each step.
verdicts: the first log's policies on fresh logs.
stages: the guide's problem, whose values are exact.
"""

import shutil
import tempfile
from functools import cache, partial

import numpy as np

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, timed_train
from benchmarks.harness.coverage import holds
from benchmarks.harness.records import kept, named_table, record
from benchmarks.worlds.risks import PROBLEMS, acting, gamble, tail
from benchmarks.worlds.world import recipe
from offrl.config.risk import MEAN, Risk
from offrl.ope import Estimator, assess
from offrl.ope.candidates import trained

LEVELS = (0.1, 0.25, 0.5)
FIRST = 100  # Earlier logs were looked at while the method was chosen.
FOLDER = CACHE / "episode_risk"


@cache
def marks(name):
    """For each risk, the tail of the log, of the policy with the best mean, and of the optimum."""
    world = gamble(name)
    usual, bold = world.returns(None), world.returns(world.optimum(MEAN))
    risks = [*(Risk("cvar", x) for x in LEVELS), Risk("target", round(float(np.quantile(bold, 0.4))))]
    return {x: (tail(usual, x), tail(bold, x), tail(world.returns(world.optimum(x)), x)) for x in risks}


def run(name, seed, risk):
    """The bare command's run, and its CPU seconds. One run serves every level."""
    world, folder = gamble(name), FOLDER / name / f"{risk.kind} {seed}"

    def train():
        shutil.rmtree(folder, ignore_errors=True)
        asked = Risk("cvar", LEVELS[0]) if risk.kind == "cvar" else risk
        return timed_train(world.log(seed), folder, world.gamma, seed, "--risk", asked)

    return folder, kept(folder, train)


def true_tail(name, seed, risk, trained_for):
    def measure():
        policy = offrl.load_policy(run(name, seed, trained_for)[0], str(risk))
        return tail(gamble(name).returns(acting(policy)), risk)

    return kept(FOLDER / name / f"{trained_for.kind} {seed} at {risk}", measure)


def policies(logs):
    rows, seeds = {}, range(FIRST, FIRST + logs)
    for half, name in ((half, name) for half, names in PROBLEMS.items() for name in names):
        row = rows[name] = {"half": half}
        for risk, (_, bold, best) in marks(name).items():
            closed = [(true_tail(name, x, risk, risk) - bold) / (best - bold) for x in seeds]
            row[str(risk) if risk.kind == "cvar" else "target"] = round(float(np.mean(closed)), 2)
            row["worst"] = round(min(row.get("worst", 1), *closed), 2)
            if risk.kind == "cvar":
                row[f"per step {risk.level}"] = round((true_tail(name, FIRST, risk, MEAN) - bold) / (best - bold), 2)
        row["time_ratio"] = round(run(name, FIRST, Risk("cvar"))[1] / run(name, FIRST, MEAN)[1], 2)
    return rows


def judged(name, number):
    world, found = gamble(name), []
    estimator = Estimator(world.log(FIRST + 100 + number), gamma=world.gamma, earned=True)
    for risk, (usual, _, _) in marks(name).items():
        estimate = assess(estimator, trained(offrl.load_policy(run(name, FIRST, risk)[0], str(risk))), tails=False)
        own = true_tail(name, FIRST, risk, risk)
        checks = {
            "gain_holds": holds(estimate.gain_interval, own - usual),
            "value_holds": holds(estimate.objective_interval, own),
        }
        found.append({"problem": name, "kind": risk.kind, "better": estimate.verdict == "better", **checks})
    return found


def verdicts(logs):
    names = list(PROBLEMS["reporting"])
    places = ((names[x % len(names)], x) for x in range(logs))
    rows = [row for name, x in places for row in kept(FOLDER / name / f"verdict {x}", partial(judged, name, x))]
    groups = {
        x: [row for row in rows if x in ("all", row["problem"], row["kind"])] for x in ("all", *names, "cvar", "target")
    }
    keys = "gain_holds", "value_holds", "better"
    return {
        x: {"verdicts": len(own)} | {k: round(float(np.mean([y[k] for y in own])), 3) for k in keys}
        for x, own in groups.items()
    }


def stages(logs):
    world, rows = recipe("stages"), {}

    def truth(folder, weight=None):
        policy = offrl.load_policy(folder, risk_weight=weight)
        return world.true_value(lambda rows: policy.decide(rows, earned="pnl_to_date").stake)

    for seed in range(FIRST, FIRST + logs):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            for folder, risk in (first, "cvar:0.1"), (second, f"target:{world.TARGET}"):
                offrl.train(world.make_log(seed=seed), folder, risk=risk, threads=1, **world.OPTIONS)
            blend = truth(first, 0.75)
            found = {
                "worst_tenth": truth(first)["cvar"],
                "mean_at_0.75": blend["mean"],
                "worst_tenth_at_0.75": blend["cvar"],
            }
            rows[f"log {seed}"] = {k: round(x, 3) for k, x in (found | {"chance": truth(second)["target"]}).items()}
    return rows


def main():
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=["policies", "verdicts", "stages"])
    parser.add_argument("--logs", type=int, help="3 for each problem, or 100 verdicts in all")
    options = parser.parse_args()
    quiet_on_one_thread()
    work, logs = {"policies": (policies, 3), "verdicts": (verdicts, 100), "stages": (stages, 3)}[options.part]
    groups = work(options.logs or logs)
    record(RESULTS / f"episode_risk_{options.part}.json", {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
