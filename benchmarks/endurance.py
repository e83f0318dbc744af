"""Does ``offrl train`` bear being killed again and again, a long run, and a log of 4 GB? Linux only.

python -m benchmarks.endurance [--checks kills memory frames help]
"""

import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from safetensors.numpy import load_file

from benchmarks import RESULTS, ROOT
from benchmarks.harness.commands import OFFRL, checkout_environment, parser_for, run_offrl
from benchmarks.harness.records import record
from benchmarks.harness.timing import interleave

CARTPOLE = ROOT / "datasets/cartpole.h5"


def start(dataset: Path, out: Path, options: str) -> subprocess.Popen:
    flags = ["--dataset", dataset, "--out", out, *f"--device cpu --folds 0 --json {options}".split()]
    return subprocess.Popen([*OFFRL, "train", *flags], env=checkout_environment(), stdout=subprocess.PIPE)


def watch(process: subprocess.Popen, out: Path) -> tuple[dict[str, Any], np.ndarray]:
    """What the command printed, and rows of the updates made and the private MB, ten a second."""
    samples = []
    while process.poll() is None:
        with suppress(OSError, KeyError):  # It has just ended.
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            samples.append((updates(out), int(status["RssAnon"].split()[0]) * 1024 / 1e6))
        time.sleep(0.1)
    return json.loads(process.stdout.read()), np.array(samples)


def updates(out: Path) -> int:
    path = out / "metrics.jsonl"
    return 200 * path.read_bytes().count(b"\n") if path.exists() else 0


def kills(folder: Path) -> dict[str, Any]:
    """Saves are so frequent that many kills fall inside one."""
    options = "--steps 20000 --threads 1 --no-compile --checkpoint-every 5 --resume"
    whole, parts, random, killed = folder / "whole", folder / "parts", np.random.default_rng(0), []
    for after in np.sort(random.integers(18_000, size=20)):
        process, before = start(CARTPOLE, parts, options), updates(parts)
        while process.poll() is None and updates(parts) <= max(after, before):
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.3))
        process.kill()
        killed.append(process.wait() == -signal.SIGKILL)
    results = []
    for out in whole, parts:
        watch(start(CARTPOLE, out, options), out)
        rows = [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]
        results.append((rows, {name: x.tobytes() for name, x in load_file(out / "checkpoint.safetensors").items()}))
    return {"kills": sum(killed), "same_bits_and_metrics": results[0] == results[1]}


def memory(folder: Path) -> dict[str, Any]:
    """The peak private MB in each fifth of 200,000 updates."""
    results = {}
    for mode in "compile", "no-compile":
        done, size = watch(start(CARTPOLE, folder / mode, f"--steps 200000 --threads 1 --{mode}"), folder / mode)[1].T
        results[mode] = [round(size[(done - 1) // 40_000 == fifth].max(), 1) for fifth in range(5)]
    return results


def frames(folder: Path) -> dict[str, Any]:
    """4 GB of 84x84 frames, plain and compressed, beside as many as stay in memory."""
    random, peaks = np.random.default_rng(0), {}
    block = random.integers(16, size=(1000, 84, 84), dtype="u1")

    def write(name: str, rows: int, **storage: Any) -> Path:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            observations = file.create_dataset("observations", (rows, 84, 84), "u1", **storage)
            for first in range(0, rows, len(block)):
                observations[first : first + len(block)] = block
            file["actions"], file["rewards"] = random.integers(18, size=rows), random.random(rows, "f4")
            file["terminals"] = np.arange(rows) % 500 == 499
        os.sync()
        return folder / f"{name}.h5"

    def rate(name: str, path: Path, *, cold: bool = False) -> float:
        if cold:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        elif name == "4 GB":
            with path.open("rb") as file:
                while file.read(2**24):
                    pass
        out = Path(tempfile.mkdtemp(dir=folder))
        printed, samples = watch(start(path, out, "--window 4 --steps 200"), out)
        peaks[name] = max(peaks.get(name, 0), round(samples[:, 1].max()))
        return printed["updates_per_second"]

    os.environ["OFFRL_CACHE"] = str(folder / "cache")
    paths = {"in memory": write("small", 20_000), "4 GB": write("plain", 570_000)}
    paths["4 GB, compressed"] = write("packed", 570_000, chunks=(100, 84, 84), compression="lzf")
    contenders = {name: partial(rate, name, path) for name, path in paths.items()}
    contenders["4 GB, not in the page cache"] = partial(rate, "4 GB, not in the page cache", paths["4 GB"], cold=True)
    return {"updates_per_second": interleave(contenders, 3), "peak_private_megabytes": peaks}


def help_seconds(_: Path) -> dict[str, Any]:
    def seconds(*words: str) -> float:
        began = time.perf_counter()
        run_offrl(*words)
        return time.perf_counter() - began

    return interleave({line: partial(seconds, *line.split()) for line in ("--help", "train --help")}, 9)


def main() -> None:
    checks = {"kills": kills, "memory": memory, "frames": frames, "help": help_seconds}
    parser = parser_for(__doc__)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    path = RESULTS / "endurance.json"
    for name in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as folder:
            found = checks[name](Path(folder))
        kept = json.loads(path.read_text())["checks"] if path.exists() else {}
        record(path, {"checks": kept | {name: found}}, f"{name}: {json.dumps(found)}")


if __name__ == "__main__":
    main()
