"""A user has one log. On ten fresh ones of each task, how bad is the worst policy of a bare ``offrl train``?

    python -m benchmarks.fresh_logs

It needs more packages: pip install box2d pygame-ce icu-sepsis
"""

from functools import partial

import numpy as np

from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread
from benchmarks.harness.records import kept, named_table, record
from benchmarks.policy_quality import bare
from benchmarks.worlds.tasks import task

MARKS = {"lunarlander": 170, "taxi-random": 0, "sepsis": 0.82}
SEEDS = range(100, 110)  # Lower ones chose constants.


def score(name, seed):
    return bare(task(name), task(name).data(seed), seed)["score"]


def main():
    parser_for(__doc__).parse_args()
    quiet_on_one_thread()
    scores = {x: [kept(CACHE / "fresh_logs" / f"{x} {n}", partial(score, x, n)) for n in SEEDS] for x in MARKS}
    groups = {
        name: {"mean": round(np.mean(own), 4), "worst": round(min(own), 4), "mark": MARKS[name]}
        | {"reach_it": sum(x >= MARKS[name] for x in own)}
        for name, own in scores.items()
    }
    record(RESULTS / "fresh_logs.json", {"groups": groups, "scores": scores}, named_table(groups))


if __name__ == "__main__":
    main()
