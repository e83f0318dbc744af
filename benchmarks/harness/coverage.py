"""Verdicts beside the truth: the logs and policies that they are given on, a row for each, and their summary."""

import shutil
from functools import partial

import numpy as np

import offrl
from benchmarks.harness.commands import timed_train
from benchmarks.worlds.problems import LEARNT, RULES, TAILS
from offrl.ope import candidates

RUINOUS = 0.5  # A loss of this many standard deviations of the logged returns.


def case(number):
    """The log's kind, and the policies that are evaluated on it. Over 32 logs, every combination occurs."""
    kind = {"thin": number % 4 == 3, "propensities": (number // 4 + number) % 2 == 0}
    return kind, list(LEARNT)[(number // 8 + number // 2) % 2], RULES[(number + number // 4 + number // 16) % 4]


def numbered_log(problem, purpose, number):
    return problem.log(f"{purpose} {number}", **case(number)[0])


def candidates_for(problem, number, data):
    _, learnt, rule = case(number)
    probabilities = problem.policy(rule)(data.store.observations[()]).astype(np.float32)
    return {
        learnt: candidates.trained(problem.run(learnt)),
        rule: candidates.given(lambda rows: probabilities[rows]),
    }


def tuned(problem, number):
    """The bare command's policy from that log, and its truth."""
    folder = problem.folder / f"tuned/{number}"

    def train():
        shutil.rmtree(folder, ignore_errors=True)  # A stopped benchmark may have left a part.
        timed_train(numbered_log(problem, "own", number), folder, problem.world.gamma, number)
        return problem.measure(problem.acting(offrl.load_policy(folder)))

    truth = problem.kept(f"tuned/{number}", train)
    return offrl.load_policy(folder), truth


def collect(work, problems, logs):
    """The rows that ``work`` gives for each problem's first logs. Those that are on disk are not worked out again."""
    return [
        each
        for number in range(logs)
        for problem in problems
        for each in problem.kept(f"{work.__name__}/{number}", partial(work, problem, number))
    ]


def row(problem, number, role, found, seconds, truth=None):
    kind, own = case(number)[0], truth or problem.truth[role]
    behavior = problem.behavior_truth(kind["thin"])
    return {
        "problem": problem.name,
        "log": number,
        "policy": role,
        **kind,
        "truth": own["value"] - behavior["value"],
        "doubt": float(np.hypot(own["error"], behavior["error"])),  # The truth's own standard error.
        "ruinous": bool(role == "ruinous" or own["value"] < behavior["value"] - RUINOUS * behavior["spread"]),
        "true_tails": [own["tails"], behavior["tails"]],
        "seconds": seconds,
    } | {key: found.get(key) for key in ("verdict", "gain", "gain_interval", "tails", "support", "estimators")}


def holds(interval, truth):
    return bool(interval[0] <= truth <= interval[1])


def interval_columns(interval, truth, prefix=""):
    return {f"{prefix}low": interval[0], f"{prefix}high": interval[1], f"{prefix}holds": holds(interval, truth)}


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
        (holds(tail["interval"], own), holds(tail["gain_interval"], own - behavior))
        for row in rows
        if row["tails"]
        for tail, own, behavior in zip((row["tails"][str(x)] for x in TAILS), *row["true_tails"], strict=True)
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
