"""How much time and memory does it take from a file to a validated dataset, beside d3rlpy and pandas?

    python -m benchmarks.load_speed [--only hdf5|tables] [--no-rivals]

Each measurement is a fresh process with its imports done and the file in the page cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import duckdb
import h5py
import numpy as np

from benchmarks import RESULTS
from benchmarks.harness.commands import checkout_environment, parser_for
from benchmarks.harness.records import record, table
from benchmarks.rivals.environment import rival_python

FEATURES, EPISODE_STEPS = 4, 50

MEASURE = """
import json, sys, time
{imports}
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
path, memory, wall, cpu = sys.argv[1], peak(), time.perf_counter(), time.process_time()
{load}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(json.dumps(dict(wall_seconds=wall, cpu_seconds=cpu, added_mib=peak() - memory, transitions=count)))
"""
OFFRL = MEASURE.format(imports="from offrl import load_dataset", load="count = len(load_dataset(path).store.actions)")
RIVAL_FLAT = MEASURE.format(
    imports="import d3rlpy, h5py",
    load="with h5py.File(path) as file: arrays = {name: file[name][:] for name in file}\n"
    "count = d3rlpy.dataset.MDPDataset(**arrays).transition_count",
)
RIVAL_DUMP = MEASURE.format(
    imports="from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer",
    load="with open(path, 'rb') as file: count = ReplayBuffer.load(file, InfiniteBuffer()).transition_count",
)
TABLE = MEASURE.format(
    imports="import duckdb; from offrl import load_dataset",
    load="count = len(load_dataset(path, field={'episode': 'customer', 'time': 'day'}).store.actions)",
)
PANDAS = MEASURE.format(
    imports="import pandas",
    load=f"rows = len(pandas.read_csv(path).sort_values('customer')); count = rows - rows // {2 * EPISODE_STEPS}",
)
WRITE_DUMP = """
import sys, d3rlpy, h5py
with h5py.File(sys.argv[1]) as file, open(sys.argv[2], "w+b") as dump:
    d3rlpy.dataset.MDPDataset(**{name: file[name][:] for name in file}).dump(dump)
"""


def write_flat(path: Path, rows: int) -> Path:
    """Episodes that end by termination and by time limit in turn."""
    rng, place = np.random.default_rng(0), np.arange(rows) % (2 * EPISODE_STEPS)
    with h5py.File(path, "w") as file:
        file["observations"] = rng.standard_normal((rows, FEATURES), np.float32)
        file["actions"] = rng.integers(0, 4, rows)
        file["rewards"] = rng.standard_normal(rows, np.float32)
        file["terminals"], file["timeouts"] = place == EPISODE_STEPS - 1, place == 2 * EPISODE_STEPS - 1
    return path


def write_table(path: Path, rows: int, columns: int) -> Path:
    """A shuffled export. Of each five features, one is text, one has gaps, one is a count and two have decimals."""
    kinds = (
        "['basic', 'plus', 'pro'][1 + (hash(i, {0}) % 3)::INT]",
        "if(hash(i, {0}) % 5 < 2, NULL, hash({0}, i) % 1000 / 10)",
        "hash(i, {0}) % 12",
        *["round(hash(i, {0}) % 2000000 / 1e4 - 100, 4)"] * 2,
    )
    features = ", ".join(f"{kinds[place % 5].format(place)} AS x{place}" for place in range(columns - 5))
    steps = f"""SELECT 'C' || i // {EPISODE_STEPS} AS customer, DATE '2024-01-01' + (i % {EPISODE_STEPS})::INT AS day,
        {features}, ['wait', 'mail', 'call'][1 + (hash(i) % 3)::INT] AS action, hash(-i) % 9999 / 100 AS reward,
        i % {2 * EPISODE_STEPS} = {EPISODE_STEPS - 1} AS terminated
        FROM (SELECT i * 7919 % {rows} AS i FROM range({rows}) AS t(i))"""
    duckdb.sql(steps).write_csv(str(path))
    return path


class Reader(NamedTuple):
    python: Path | str
    script: str
    environment: dict[str, str] | None = None

    def read(self, path: Path) -> dict[str, float]:
        command = [self.python, "-c", self.script, path]
        done = subprocess.run(command, env=self.environment, check=True, capture_output=True)
        return json.loads(done.stdout.splitlines()[-1])


def measure(readers: dict[str, Reader], path: Path, rows: int, rounds: int) -> dict[str, dict[str, float]]:
    """Each reader's round with the median CPU time. They take turns, and every round must give the right count."""
    turns = [{name: reader.read(path) for name, reader in readers.items()} for _ in range(rounds)]
    medians = {}
    for name in readers:
        results = sorted((turn[name] for turn in turns), key=lambda result: result["cpu_seconds"])
        assert all(result["transitions"] == rows - rows // (2 * EPISODE_STEPS) for result in results), results
        medians[name] = {key: round(value, 3) for key, value in results[rounds // 2].items()}
    return medians


def tables(rounds: int) -> None:
    """Guessing the features is included."""
    ours, results, rows = {"offrl": Reader(sys.executable, TABLE, checkout_environment())}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        for count, columns in (1_000, 20), (3_000, 20), (10_000, 20), (100, 20), (100, 200), (100, 1_000):
            path, small = write_table(Path(folder, "log.csv"), count * 1_000, columns), count * columns <= 20_000
            readers = ours | {"pandas": Reader(sys.executable, PANDAS)}
            found = results[f"{count * 1_000:,} rows, {columns} columns"] = measure(
                readers, path, count * 1_000, rounds if small else 1
            )
            own, rival = found["offrl"]["cpu_seconds"], found["pandas"]["cpu_seconds"]
            rows.append(
                [f"{count * 1_000:,}", columns, own, rival, f"{own / rival:.1f}", round(found["offrl"]["added_mib"])]
            )
    header = ["Rows", "Columns", "offrl, CPU s", "pandas, CPU s", "Ratio", "offrl's added memory, MiB"]
    record(RESULTS / "load_speed_tables.json", results, table(header, rows))


def hdf5(rounds: int, *, rivals: bool) -> None:
    ours = {"offrl": Reader(sys.executable, OFFRL, checkout_environment())}
    rival, million, results = rival_python() if rivals else None, 10**6, {}
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 3, 10):
            flat = write_flat(Path(folder, f"{millions}.h5"), millions * million)
            readers = ours | ({"d3rlpy": Reader(rival, RIVAL_FLAT)} if rival and millions == 1 else {})
            results[f"flat, {millions}M rows"] = measure(readers, flat, millions * million, rounds)
        if rival:
            dump = Path(folder, "dump.h5")
            subprocess.run([rival, "-c", WRITE_DUMP, Path(folder, "1.h5"), dump], check=True, capture_output=True)
            results["d3rlpy dump, 1M rows"] = measure(ours | {"d3rlpy": Reader(rival, RIVAL_DUMP)}, dump, million, 1)
    rows = [
        [case, reader, result["cpu_seconds"], result["wall_seconds"], round(result["added_mib"])]
        for case, readers in results.items()
        for reader, result in readers.items()
    ]
    shown = table(["File", "Reader", "CPU, s", "Wall, s", "Added memory, MiB"], rows)
    if rivals:
        record(RESULTS / "load_speed_hdf5.json", results, shown)
    else:  # It must not replace the only record of d3rlpy's times.
        print(shown)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--no-rivals", action="store_true", help="Leave out d3rlpy, and keep no record for HDF5.")
    parser.add_argument("--only", choices=("hdf5", "tables"), help="Time one kind of file.")
    parser.add_argument("--rounds", type=int, default=5, help="Of each file but the largest.")
    options = parser.parse_args()
    if options.only != "hdf5":
        tables(options.rounds)
    if options.only != "tables":
        hdf5(options.rounds, rivals=not options.no_rivals)


if __name__ == "__main__":
    main()
