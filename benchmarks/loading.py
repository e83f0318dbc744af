"""Time and memory from a file to a validated dataset, beside the last release and d3rlpy 2.8.1.

Each measurement is a fresh process with its imports done and the file in the page cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from harness import RELEASE, RESULTS, ROOT, importing_from, record, release_tree, rival_python, table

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-rivals", action="store_true", help="Leave out d3rlpy, and the file that it writes.")
    parser.add_argument("--rounds", type=int, default=5, help="Of each flat file.")
    options = parser.parse_args()
    trees = {"offrl": ROOT, "release": release_tree()}
    ours = {name: Reader(sys.executable, OFFRL, importing_from(tree)) for name, tree in trees.items()}
    rival, million, results = None if options.no_rivals else rival_python(), 10**6, {}
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 3, 10):
            flat = write_flat(Path(folder, f"{millions}.h5"), millions * million)
            readers = ours | ({"d3rlpy": Reader(rival, RIVAL_FLAT)} if rival and millions == 1 else {})
            results[f"flat, {millions}M rows"] = measure(readers, flat, millions * million, options.rounds)
        if rival:
            dump = Path(folder, "dump.h5")
            subprocess.run([rival, "-c", WRITE_DUMP, Path(folder, "1.h5"), dump], check=True, capture_output=True)
            results["d3rlpy dump, 1M rows"] = measure(ours | {"d3rlpy": Reader(rival, RIVAL_DUMP)}, dump, million, 1)
    header = ["File", "Reader", "CPU, s", "Over the release's", "Wall, s", "Added memory, MiB"]
    rows = []
    for case, readers in results.items():
        for reader, result in readers.items():
            cpu, wall, memory = result["cpu_seconds"], result["wall_seconds"], round(result["added_mib"])
            rows.append([case, reader, cpu, f"{cpu / readers['release']['cpu_seconds']:.2f}", wall, memory])
    # A run without d3rlpy must not replace the only record of its times.
    path = RESULTS / ("loading.json" if rival else "loading_release.json")
    record(path, {"release": RELEASE, **results}, table(header, rows))


if __name__ == "__main__":
    main()
