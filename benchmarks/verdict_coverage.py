"""How often does the interval of the gain hold the truth, and how often is the verdict right?

    python -m benchmarks.verdict_coverage PART [--logs N] [--problems NAME,NAME]

Each part summarises many logs of each problem. Every fourth log is thin, and half lack their propensities.

choosing, reporting: a learnt policy and a rule on each fresh log, in that half of the problems.
own: a bare ``offrl train`` and ``eval`` on the same log, so that the search's choice could bias the verdict.
placebo: the same where actions have no effect.
images: the same from frames.
rules: good, middling and ruinous rules on frames. They have no values of their own to help the estimator.
fresh: the bare command's policy from each problem's first log, evaluated on other logs.
"""

import time

import offrl
from benchmarks import RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.coverage import (
    candidates_for,
    case,
    collect,
    numbered_log,
    row,
    summary,
    tuned,
)
from benchmarks.harness.records import named_table, record
from benchmarks.worlds.problems import HALVES, Problem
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
PARTS = {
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
    usual_names, made, usual_logs, work = PARTS[part]
    problems = list(map(made, names or usual_names))
    rows = collect(work, problems, logs or usual_logs)
    groups = {"all": rows} | {problem.name: [x for x in rows if x["problem"] == problem.name] for problem in problems}
    groups |= {name: [x for x in rows if x["thin"] == thin] for name, thin in (("covered", 0), ("thin", 1))}
    groups |= {name: [x for x in rows if x["propensities"] == flag] for name, flag in (("logged", 1), ("fitted", 0))}
    return {name: summary(group) for name, group in groups.items() if group}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--logs", type=int, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    options = parser.parse_args()
    quiet_on_one_thread()
    path = RESULTS / f"verdict_coverage_{options.part}.json"
    if options.problems:
        print(named_table(summarised(options.part, options.problems, options.logs)))
    else:
        groups = summarised(options.part, None, options.logs)
        record(path, {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
