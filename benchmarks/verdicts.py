"""How often intervals hold the truth and verdicts are right, over many fresh logs of each problem.

    python benchmarks/verdicts.py choosing|reporting [--logs 50] [--problems NAME,NAME]

Every fourth log is thin, and half lack their chances. Each judges one learnt policy and one rule. The last
release judges the learnt ones on the first logs. Rows are kept under ``build/verdicts``,
so a stopped run goes on from there. Delete them after changing the estimator.
"""

import argparse
import json
import sys
import time
from functools import partial

import numpy as np
import torch
from harness import RESULTS, record, table
from problems import CACHE, HALVES, LEARNT, RULES, TAILS, Problem, with_release

RUINOUS = 0.5  # A loss of this many standard deviations of the logged returns.
RELEASE_LOGS = 16  # Of each problem.


def case(number):
    """The log's kind, and the policies that it judges. Over 32 logs, every combination occurs."""
    kind = {"thin": number % 4 == 3, "chances": (number // 4 + number) % 2 == 0}
    return kind, list(LEARNT)[(number // 8 + number // 2) % 2], RULES[(number + number // 4 + number // 16) % 4]


def row(problem, number, role, found, seconds, truth=None):
    kind, own = case(number)[0], truth or problem.truth[role]
    logger = problem.logger_truth(kind["thin"])
    return {
        "problem": problem.name,
        "log": number,
        "policy": role,
        **kind,
        "truth": own["value"] - logger["value"],
        "doubt": float(np.hypot(own["error"], logger["error"])),  # The truth's own standard error.
        "ruinous": bool(role == "ruinous" or own["value"] < logger["value"] - RUINOUS * logger["spread"]),
        "true_tails": [own["tails"], logger["tails"]],
        "seconds": seconds,
    } | {key: found.get(key) for key in ("verdict", "gain", "gain_interval", "tails", "support", "estimators")}


def candidates_for(problem, number, data):
    from offrl.ope import candidates

    _, learnt, rule = case(number)
    chances = problem.policy(rule)(data.store.observations[()]).astype(np.float32)
    return {
        learnt: candidates.trained(problem.run(learnt)),
        rule: candidates.given(lambda rows: chances[rows]),
    }


def judged(problem, number):
    from offrl.ope import Estimator, assess

    data, began = problem.log(f"unseen {number}", **case(number)[0]), time.process_time()
    estimator = Estimator(data, gamma=problem.world.gamma)
    found = {role: assess(estimator, each).to_json() for role, each in candidates_for(problem, number, data).items()}
    return [row(problem, number, role, each, (time.process_time() - began) / 2) for role, each in found.items()]


def judged_by_the_release(problem, number, *, share=1.0):
    """Its bare `offrl eval` had a tenth of the log to go on."""
    from offrl.ope import estimate

    kind, learnt, _ = case(number)
    data, began = problem.log(f"unseen {number}", **kind), time.process_time()
    episodes = range(round(share * data.num_episodes))
    found = estimate(problem.run(learnt), data, episodes=episodes, distribution=False).to_json()
    return [row(problem, number, learnt, found, time.process_time() - began)]


def kept(label, names, logs, work=None):
    """The rows of the first ``logs`` logs of each problem. Those that are not on disk yet come from ``work``."""
    rows, problems = [], {}
    for number in range(logs):
        for name in names:
            path = CACHE / name / label / f"{number}.json"
            if not path.exists() and work:
                problems[name] = problems.get(name) or Problem(name)
                found = work(problems[name], number)
                path.parent.mkdir(exist_ok=True)
                path.write_text(json.dumps(found))
            rows += json.loads(path.read_text()) if path.exists() else []
    return rows


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def summary(rows):
    """Widths are of well-covered logs, against the width that would just hold 95% of the errors of such cases."""

    def share(flags):
        return round(float(np.mean(flags)), 3) if len(flags) else None

    level = [row for row in rows if row["truth"] < 2 * row["doubt"]]
    ahead = [row for row in rows if row["truth"] >= 2 * row["doubt"] and not row["thin"]]
    groups = {}
    for row in rows:
        if not row["thin"]:
            groups.setdefault((row["problem"], row["policy"]), []).append(row)
    ratios = [
        np.ptp(row["gain_interval"]) / (3.92 * np.sqrt(np.mean([(x["gain"] - x["truth"]) ** 2 for x in group])) or 1)
        for group in groups.values()
        for row in group
    ]
    tails = [
        (holds(tail["interval"], own), holds(tail["gain_interval"], own - logger))
        for row in rows
        if row["tails"]
        for tail, own, logger in zip((row["tails"][str(x)] for x in TAILS), *row["true_tails"], strict=True)
    ]
    return {
        "logs": len({(row["problem"], row["log"]) for row in rows}),
        "verdicts": len(rows),
        "holds": share([holds(row["gain_interval"], row["truth"]) for row in rows]),
        "no_gain": len(level),
        "wrongly_better": sum(row["verdict"] == "better" for row in level),
        "ruinous": sum(row["ruinous"] for row in rows),
        "ruinous_better": sum(row["ruinous"] and row["verdict"] == "better" for row in rows),
        "inconclusive": share([row["verdict"] == "inconclusive" for row in rows]),
        "gains_found": share([row["verdict"] == "better" for row in ahead]),
        "width_over_need": round(float(np.median(ratios)), 2) if ratios else None,
        "tails_hold": share([own for own, _ in tails]),
        "tail_gains_hold": share([gain for _, gain in tails]),
        "seconds": round(float(np.mean([row["seconds"] for row in rows])), 2),
    }


def beside_the_release(rows, theirs):
    """On the verdicts that both gave."""
    ours = {(row["problem"], row["log"], row["policy"]): row for row in rows}
    pairs = [(ours[key], row) for row in theirs if (key := (row["problem"], row["log"], row["policy"])) in ours]
    widths = [np.ptp(a["gain_interval"]) / (np.ptp(b["gain_interval"]) or 1) for a, b in pairs if not a["thin"]]
    now, then = map(summary, zip(*pairs, strict=True))
    return {"now": now | {"width_over_release": round(float(np.median(widths)), 2)}, "release": then}


def text(named):
    keys = list(dict.fromkeys(key for each in named.values() for key in each))
    return table(["", *keys], [[name, *(each.get(key, "") for key in keys)] for name, each in named.items()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=list(HALVES))
    parser.add_argument("--logs", type=int, default=50, help="for each problem")
    parser.add_argument("--problems", type=lambda names: names.split(","), help="some of them, with no record kept")
    parser.add_argument("--as-release", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.problems or list(HALVES[options.half])
    torch.set_num_threads(1)
    if options.as_release:
        kept("release", names, min(options.logs, RELEASE_LOGS), judged_by_the_release)
        kept("release_tenth", names, min(options.logs, RELEASE_LOGS), partial(judged_by_the_release, share=0.1))
        return
    rows = kept("now", names, options.logs, judged)
    with_release(__file__, *sys.argv[1:], "--as-release")
    groups = {"all": rows} | {name: [row for row in rows if row["problem"] == name] for name in names}
    groups |= {name: [row for row in rows if row["thin"] == thin] for name, thin in (("covered", 0), ("thin", 1))}
    groups |= {name: [row for row in rows if row["chances"] == flag] for name, flag in (("logged", 1), ("fitted", 0))}
    results = {
        "groups": {name: summary(group) for name, group in groups.items() if group},
        "learnt_policies": beside_the_release(rows, kept("release", names, options.logs)),
        "release_on_a_tenth": beside_the_release(rows, kept("release_tenth", names, options.logs)),
    }
    shown = "\n\n".join(map(text, results.values()))
    print(shown) if options.problems else record(RESULTS / f"verdicts_{options.half}.json", results, shown)


if __name__ == "__main__":
    main()
