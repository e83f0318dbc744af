"""Time from a file to a validated dataset, beside d3rlpy 2.8.1, and how time and memory grow with the rows.

Each measurement is a fresh process with its imports done and the file in the page cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from harness import RESULTS, record, rival_python, table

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


def measure(python: Path | str, script: str, path: Path, rows: int, rounds: int) -> dict[str, float]:
    """The round with the median CPU time, once every round has given the right count."""
    runs = [subprocess.run([python, "-c", script, path], check=True, capture_output=True) for _ in range(rounds)]
    results = sorted((json.loads(run.stdout.splitlines()[-1]) for run in runs), key=lambda r: r["cpu_seconds"])
    assert all(result["transitions"] == rows - rows // (2 * EPISODE_STEPS) for result in results), results
    return {name: round(value, 3) for name, value in results[rounds // 2].items()}


def main() -> None:
    rival, million, results = rival_python(), 10**6, {}
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 3, 10):
            flat = write_flat(Path(folder, f"{millions}.h5"), millions * million)
            results[f"flat, {millions}M rows"] = {"offrl": measure(sys.executable, OFFRL, flat, millions * million, 5)}
        flat, dump = Path(folder, "1.h5"), Path(folder, "dump.h5")
        results["flat, 1M rows"]["d3rlpy"] = measure(rival, RIVAL_FLAT, flat, million, 3)
        subprocess.run([rival, "-c", WRITE_DUMP, flat, dump], check=True, capture_output=True)
        results["d3rlpy dump, 1M rows"] = {
            "offrl": measure(sys.executable, OFFRL, dump, million, 1),
            "d3rlpy": measure(rival, RIVAL_DUMP, dump, million, 1),
        }
    rows = [
        [case, reader, result["cpu_seconds"], result["wall_seconds"], round(result["added_mib"])]
        for case, readers in results.items()
        for reader, result in readers.items()
    ]
    record(RESULTS / "loading.json", results, table(["File", "Reader", "CPU, s", "Wall, s", "Added memory, MiB"], rows))


if __name__ == "__main__":
    main()
