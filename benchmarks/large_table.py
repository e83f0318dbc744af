"""What do the bare commands take on a Parquet table that does not fit in memory? Linux only.

    python -m benchmarks.large_table [--millions 12.5 50] [--unsampled 12.5]

Memory is the peak of what a process holds privately. Pages of mapped files, which the system may drop, do not count.
"""

import json
import os
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
import pandas as pd

import offrl
from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import OFFRL, checkout_environment, parser_for
from benchmarks.harness.records import kept, named_table, record

FEATURES, STEPS = 14, 10


def write(path, rows):
    """Twenty columns, month by month. An offer pays where ``x0`` is high, and the log makes it at random."""
    customers, noise = rows // STEPS, "(2 * random() - 1)::FLOAT"
    features = ", ".join(f"{noise} AS x{x}" for x in range(FEATURES))
    drawn = f"""SELECT i % {customers} AS customer_id, i // {customers} AS step, {features},
        ['basic', 'plus', 'pro'][1 + floor(3 * random())::INT] AS plan, (random() < 0.5)::INT AS action
        FROM range({rows}) t(i)"""
    outcomes = f"x1 + action * x0 + 2 * {noise} AS reward, step = {STEPS - 1} AS terminated"
    duckdb.execute("SET threads = 1; SET enable_progress_bar = false")
    duckdb.execute(f"SELECT setseed(0); COPY (SELECT *, {outcomes} FROM ({drawn})) TO '{path}'")


def measured(*words):
    """What the command printed, its CPU seconds, and its peak memory."""
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen([*OFFRL, *map(str, words), "--json"], env=checkout_environment(), stdout=printed)
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            held = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(held[1]) if held else 0)
            time.sleep(0.02)
        _, status, usage = ended
        if status:
            raise RuntimeError(f"offrl {words[0]} failed")
        costs = {"seconds": round(usage.ru_utime + usage.ru_stime), "GB": round(peak * 1024 / 1e9, 2)}
        printed.seek(0)
        return json.load(printed), {f"{words[0]} {name}": x for name, x in costs.items()}


def true_gain(run, table):
    """An offer adds ``x0``, whose mean is 0. At best that is a quarter at each step."""
    rows = pd.DataFrame(duckdb.sql(f"FROM '{table}' USING SAMPLE 500000 (reservoir, 0)").fetchnumpy())
    offered = offrl.load_policy(run).predict(rows) == 1
    return STEPS * (1 / 4 - float(rows.x0.abs()[offered != (rows.x0 > 0)].sum()) / len(rows))


def job(rows, sampled):
    with tempfile.TemporaryDirectory() as folder:
        table, run = Path(folder, "log.parquet"), Path(folder, "run")
        write(table, rows)
        reading = ["--field", "episode=customer_id", *["--sample", 1] * (not sampled)]
        row = measured("train", "--dataset", table, "--out", run, "--gamma", 1, *reading)[1]
        verdict, judging = measured("eval", run)
        row |= judging | {"gain interval": [round(x, 3) for x in verdict["gain_interval"]]}
        row |= {"true gain": round(true_gain(run, table), 4)}
        if not sampled:
            return row
        summary, inspecting = measured("inspect", table, *reading)
        scored, scoring = measured("predict", run, "--dataset", table, "--out", f"{folder}/out.h5", "--no-quantiles")
    assert scored["rows"] == summary["transitions"] == rows
    return row | inspecting | scoring


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--millions", type=float, nargs="*", default=[12.5, 50])
    parser.add_argument("--unsampled", type=float, nargs="*", default=[12.5], help="Train on all of so many million.")
    args = parser.parse_args()
    jobs = {f"{x:g} million rows": partial(job, round(x * 1e6), True) for x in args.millions}
    jobs |= {f"{x:g} million rows, unsampled": partial(job, round(x * 1e6), False) for x in args.unsampled}
    groups = {name: kept(CACHE / "large_table" / name, work) for name, work in jobs.items()}
    record(RESULTS / "large_table.json", {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
