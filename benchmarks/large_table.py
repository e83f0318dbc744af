"""What do a bare ``train``, ``eval`` and ``predict`` take on a Parquet table that does not fit in memory? Linux only.

    python -m benchmarks.large_table [--millions 12.5 50]

Each command may address 6 GB, so that both tables are too large for it.
"""

import json
import os
import resource
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import duckdb

from benchmarks import CACHE, RESULTS
from benchmarks.harness.commands import OFFRL, checkout_environment, parser_for
from benchmarks.harness.records import kept, named_table, record

FEATURES, STEPS, ADDRESSES = 14, 10, 6 * 10**9


def write(path, rows):
    """Twenty columns, month by month. An offer pays where ``x0`` is high, and the log makes it at random."""
    customers, noise = rows // STEPS, "(2 * random() - 1)::FLOAT"
    features = ", ".join(f"{noise} AS x{x}" for x in range(FEATURES))
    drawn = f"""SELECT i % {customers} AS customer_id, i // {customers} AS step, {features},
        ['basic', 'plus', 'pro'][1 + floor(3 * random())::INT] AS plan, (random() < 0.5)::INT AS action
        FROM range({rows}) t(i)"""
    outcomes = f"x1 + action * x0 + 2 * {noise} AS reward, step = {STEPS - 1} AS terminated"
    duckdb.execute(f"SET threads = 1; SELECT setseed(0); COPY (SELECT *, {outcomes} FROM ({drawn})) TO '{path}'")


def measured(*words):
    """What the command printed, its CPU seconds, and its peak memory."""
    process = subprocess.Popen(
        [*OFFRL, *map(str, words), "--json"],
        env=checkout_environment() | {"MALLOC_ARENA_MAX": "2"},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (ADDRESSES, ADDRESSES)),
    )
    printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"offrl {words[0]} failed")
    costs = {"seconds": round(usage.ru_utime + usage.ru_stime), "GB": round(usage.ru_maxrss * 1024 / 1e9, 2)}
    return json.loads(printed), {f"{words[0]} {name}": x for name, x in costs.items()}


def job(rows):
    with tempfile.TemporaryDirectory() as folder:
        table, run = Path(folder, "log.parquet"), Path(folder, "run")
        write(table, rows)
        row = measured("train", "--dataset", table, "--out", run, "--gamma", 1, "--field", "episode=customer_id")[1]
        verdict, judging = measured("eval", run)
        scored, scoring = measured("predict", run, "--dataset", table, "--out", f"{folder}/out.h5", "--no-quantiles")
    assert scored["rows"] == rows
    # The best policy gains the mean of max(x0, 0), a quarter, at each step.
    return row | judging | scoring | {"gain": round(verdict["gain"], 2), "best gain": STEPS / 4}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[12.5, 50])
    sizes = {f"{x:g} million rows": round(x * 1e6) for x in parser.parse_args().millions}
    groups = {name: kept(CACHE / "large_table" / name, partial(job, rows)) for name, rows in sizes.items()}
    record(RESULTS / "large_table.json", {"groups": groups}, named_table(groups))


if __name__ == "__main__":
    main()
