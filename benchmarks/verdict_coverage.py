"""How often does the interval of the gain hold the truth, and how often is the verdict right?

    python -m benchmarks.verdict_coverage PART [--logs N] [--problems NAME,NAME]

These parts summarise many logs of each problem. Every fourth log is thin, and half lack their propensities.

choosing, reporting: a learnt policy and a rule on each fresh log, in that half of the problems.
own: a bare ``offrl train`` and ``eval`` on the same log, so that the search's choice could bias the verdict.
placebo: the same where actions have no effect.
images: the same from frames.
rules: good, middling and ruinous rules on frames. They have no values of their own to help the estimator.
fresh: the bare command's policy from each problem's first log, evaluated on other logs.

These list every verdict.

subscriptions: the business table, with a rule as a column, by the folds, and with next month's export.
lunarlander: four untuned policies, two of them with no behaviour penalty.
"""

import time

import numpy as np

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import (
    candidates_for,
    case,
    collect,
    holds,
    interval_columns,
    numbered_log,
    row,
    summary,
    tuned,
)
from benchmarks.harness.records import named_table, record, record_rows, rounded
from benchmarks.worlds.problems import HALVES, LANDERS, Problem
from benchmarks.worlds.subscriptions import READING, business, exports, practice
from benchmarks.worlds.tasks import any_problem
from benchmarks.worlds.world import Placebo
from offrl.ope import Estimator, assess
from offrl.ope.candidates import trained

IMAGES = ("catch", "forage")


def learnt_and_rule(problem, number):
    data = numbered_log(problem, "unseen", number)
    both, began = candidates_for(problem, number, data), time.process_time()
    estimator = Estimator(data, gamma=problem.world.gamma)
    found = {role: assess(estimator, each).to_json() for role, each in both.items()}
    seconds = (time.process_time() - began) / 2
    return [row(problem, number, role, each, seconds) for role, each in found.items()]


def own(problem, number):
    (policy, truth), began = tuned(problem, number), time.process_time()
    found = offrl.evaluate(policy, data=numbered_log(problem, "own", number))
    if isinstance(problem.world, Placebo):
        truth = problem.behavior_truth(case(number)[0]["thin"])
    return [row(problem, number, "tuned", found, time.process_time() - began, truth)]


def fresh(problem, number):
    (policy, truth), data = tuned(problem, 0), numbered_log(problem, "unseen", number)
    began = time.process_time()
    found = assess(Estimator(data, gamma=problem.world.gamma), trained(policy)).to_json()
    return [row(problem, number, "tuned", found, time.process_time() - began, truth)]


def rule(problem, number):
    skill, data = (1, 0.5, 0)[number % 3], numbered_log(problem, "unseen", number)
    policy, began = problem.blend(skill, "rule"), time.process_time()
    found = offrl.evaluate(policy, data=data, gamma=problem.world.gamma)
    truth = problem.kept(f"skill {skill}", lambda: problem.measure(policy))
    return [row(problem, number, f"skill {skill}", found, time.process_time() - began, truth)]


def placebo(name):
    return Problem(f"{name}-placebo", Placebo(any_problem(name).world))


# Each one's problems, how they are made, its number of logs, and the work on one.
SUMMARISED = {
    "choosing": (HALVES["choosing"], Problem, 50, learnt_and_rule),
    "reporting": (HALVES["reporting"], Problem, 50, learnt_and_rule),
    "own": (HALVES["reporting"], any_problem, 4, own),
    "placebo": (("deadline", "clicks", "sepsis", "forage"), placebo, 4, own),
    "images": (IMAGES, any_problem, 4, own),
    "rules": (IMAGES, any_problem, 24, rule),
    "fresh": (HALVES["reporting"], any_problem, 50, fresh),
}


def summarised(part, names, logs):
    """Over all logs, by problem, and by the kind of log."""
    usual_names, made, usual_logs, work = SUMMARISED[part]
    problems = list(map(made, names or usual_names))
    rows = collect(work, problems, logs or usual_logs)
    groups = {"all": rows} | {problem.name: [x for x in rows if x["problem"] == problem.name] for problem in problems}
    groups |= {name: [x for x in rows if x["thin"] == thin] for name, thin in (("covered", 0), ("thin", 1))}
    groups |= {name: [x for x in rows if x["propensities"] == flag] for name, flag in (("logged", 1), ("fitted", 0))}
    return {name: summary(group) for name, group in groups.items() if group}


def listed(name, found, truth):
    figures = {"case": name, "truth": truth, "gain": found["gain"], **interval_columns(found["gain_interval"], truth)}
    return rounded(figures | {"overlap": found.get("overlap", 0.0), "verdict": found["verdict"]})


def subscriptions(logs):
    """The rule calls whoever has a ticket."""
    (folder := CACHE / "verdict_coverage").mkdir(parents=True, exist_ok=True)
    behavior = business.truth(practice()).revenue.mean()

    def gain(policy):
        return business.truth(policy).revenue.mean() - behavior

    def written(log, name):
        path = folder / f"{name}.csv"
        log.assign(rule=np.where(log.tickets > 0, "call", "none"), rule_pct=0).to_csv(path, index=False)
        return path

    rule_gain = gain(lambda seen: business.OFFERS.iloc[np.where(seen.tickets > 0, 4, 0)])
    for seed in range(logs):
        log, newer = exports(seed)
        path = written(log, seed)
        yield listed(
            f"rule {seed}", offrl.evaluate(None, data=path, policy_column="rule,rule_pct", **READING), rule_gain
        )
        policy = offrl.train(path, folder / str(seed), resume=True, **READING)
        truth = gain(policy.decide)
        yield listed(f"learnt {seed}", offrl.evaluate(policy), truth)
        if not seed:
            yield listed("refreshed 0", offrl.evaluate(policy, data=written(newer, "next")), truth)


def lunarlander(logs):
    """Beside each interval is that of the solve alone, with no correction."""
    problem = Problem("lunarlander")
    policies, behavior = {role: problem.run(role) for role in LANDERS}, problem.behavior_truth(thin=False)["value"]
    truths = {role: problem.measure(problem.acting(policy))["value"] - behavior for role, policy in policies.items()}
    for seed in range(logs):
        estimator = Estimator(problem.log(f"unseen {seed}"), gamma=problem.world.gamma)
        for role, policy in policies.items():
            found = assess(estimator, trained(policy), tails=False).to_json()
            alone = estimator.weigh(trained(policy).choose(estimator.log).chances).value(estimator.rewards)
            interval = (alone - estimator.baseline(estimator.rewards)).interval()
            solve = {"solve_low": round(interval[0], 1), "solve_holds": holds(interval, truths[role])}
            yield listed(f"{role} {seed}", found, truths[role]) | solve


LISTED = {"subscriptions": subscriptions, "lunarlander": lunarlander}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=[*SUMMARISED, *LISTED])
    parser.add_argument("--logs", type=int, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    path = RESULTS / f"verdict_coverage_{options.part}.json"
    if options.part in LISTED:
        if options.problems:
            parser.error(f"{options.part} has only one problem.")
        record_rows(path, LISTED[options.part](options.logs or 5))
    elif options.problems:
        print(named_table(summarised(options.part, options.problems, options.logs)))
    else:
        groups = summarised(options.part, None, options.logs)
        record(path, {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
