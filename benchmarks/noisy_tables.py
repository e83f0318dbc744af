"""On tables that are drawn at random, how much does a bare ``offrl train`` gain beside a LightGBM script, and how soon?

    python -m benchmarks.noisy_tables [--draws 32] [--purpose reporting|choosing]

It needs lightgbm. Several processes may share the work, each with its own --part.
"""

import tempfile
import time
from functools import partial

import numpy as np

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import parser_for, quiet_on_one_thread, timed_train
from benchmarks.harness.coverage import holds
from benchmarks.harness.records import kept, named_table, record
from benchmarks.rivals.advantage import advantage_script
from benchmarks.worlds.drawn import Drawn
from benchmarks.worlds.problems import Problem


def measured(name):
    """Gains are in units of the size of the table's effects."""
    world = Drawn(name)
    data, began = Problem(name, world).log(0, propensities=False), time.process_time()
    script = advantage_script(data, world.gamma)
    script_seconds, logged = time.process_time() - began, world.value()
    with tempfile.TemporaryDirectory() as folder:
        seconds, policy = timed_train(data, folder, world.gamma, 0), offrl.load_policy(folder)
        gain, found = world.value(policy.predict) - logged, offrl.evaluate(policy, data=data)
    return {
        "rows": len(data),
        "actions": world.actions,
        "delay": str(world.delay),
        "gain": gain / world.size,
        "script_gain": (world.value(script) - logged) / world.size,
        "seconds": seconds,
        "script_seconds": round(script_seconds, 1),
        "advantage": policy.run.plan.advantage,
        "verdict": found["verdict"],
        "holds": holds(found["gain_interval"], gain),
    }


def summary(rows):
    own, theirs = (np.array([row[key] for row in rows]) for key in ("gain", "script_gain"))
    return {
        "tables": len(rows),
        "gain": round(own.mean(), 2),
        "script_gain": round(theirs.mean(), 2),
        "worst": round(own.min(), 2),
        "script_worst": round(theirs.min(), 2),
        "under_80_percent": int((own < theirs - 0.2 * np.abs(theirs)).sum()),
        "time_ratio": round(float(np.median([row["seconds"] / row["script_seconds"] for row in rows])), 1),
        "interval_holds": sum(row["holds"] for row in rows),
        "better": sum(row["verdict"] == "better" for row in rows),
        "wrongly_better": sum(row["verdict"] == "better" and row["gain"] <= 0 for row in rows),
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--draws", type=int, default=32)
    parser.add_argument("--purpose", choices=["reporting", "choosing"], default="reporting")
    parser.add_argument(
        "--part", nargs=2, type=int, metavar=("FIRST", "STRIDE"), help="some draws, with no record kept"
    )
    options = parser.parse_args()
    quiet_on_one_thread()
    first, stride = options.part or (0, 1)
    names = [f"{options.purpose} {number}" for number in range(first, options.draws, stride)]
    rows = [kept(CACHE / "noisy_tables" / name, partial(measured, name)) for name in names]
    groups = {
        "all": rows,
        "delayed": [row for row in rows if row["delay"] != "none"],
        "30,000 to 80,000 rows": [row for row in rows if 30_000 <= row["rows"] <= 80_000],
    }
    groups = {name: summary(group) for name, group in groups.items() if group}
    if options.part or options.purpose == "choosing":
        print(named_table(groups))
    else:
        record(RESULTS / "noisy_tables.json", {"groups": groups, "tables": rows}, named_table(groups))


if __name__ == "__main__":
    main()
