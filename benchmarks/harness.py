"""What the benchmarks share: the rivals' environment, the last release, fair timing, and the record of a result."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
RIVALS = ("d3rlpy==2.8.1", "sb3-contrib==2.9.2")
RELEASE = "b32f2c4"  # The commit of the last release.


def rival_python() -> Path:
    """The interpreter of an environment with d3rlpy, which pins versions that offrl's should not."""
    folder = ROOT / ".venv-d3rlpy"
    python, ready = folder / "bin" / "python", folder / ".ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (("torch",), RIVALS):
            subprocess.run([python, "-m", "pip", "install", "-qc", ROOT / "constraints.txt", *packages], check=True)
        ready.touch()
    return python


def release_tree() -> Path:
    """The last release's source, unpacked from git on first use."""
    folder = ROOT / "build" / f"release-{RELEASE}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE, "offrl", "cli"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            sys.exit(f"Timing the last release needs a clone that holds commit {RELEASE}. Try: git fetch --unshallow")
        folder.parent.mkdir(exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        subprocess.run(["tar", "-xC", scratch], input=archive.stdout, check=True)
        scratch.rename(folder)
    return folder


def importing_from(tree: Path) -> dict[str, str]:
    """The environment of a subprocess that imports offrl from ``tree``, whatever is installed or in its folder."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(tree), str(tree / "cli")]), "PYTHONSAFEPATH": "1"}


def machine() -> dict[str, Any]:
    """The hardware and the versions."""
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    facts = {"cpu": names[0] if names else platform.processor(), "cores": os.cpu_count()}
    if torch.cuda.is_available():
        facts["gpu"] = torch.cuda.get_device_name()
    facts |= {"python": platform.python_version(), "torch": torch.__version__}
    for name in ("numpy", "numba", "triton", "h5py"):
        try:
            facts[name] = version(name)
        except PackageNotFoundError:
            continue
    return facts


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's median, 20th and 80th percentile. They take turns, so that noise hits them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    keys = ("median", "p20", "p80")
    return {
        name: {key: float(f"{x:.4g}") for key, x in zip(keys, np.percentile(values, (50, 20, 80)), strict=True)}
        for name, values in samples.items()
    }


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def record(path: Path, results: Mapping[str, Any], text: str) -> None:
    """Write the results as JSON beside the machine's facts, and print their table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")
    print(text)


def bars(path: Path, groups: Mapping[str, Mapping[str, Mapping[str, float]]], unit: str) -> None:
    """Plot results of ``interleave`` on a log scale, with whiskers from the 20th to the 80th percentile."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for group in groups.values() for name in group))
    figure = Figure((max(8, 1.15 * len(groups)), 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(names)
    for index, name in enumerate(names):
        rows = [[place, *group[name].values()] for place, group in enumerate(groups.values()) if name in group]
        place, median, low, high = np.array(rows).T
        axes.bar(place - 0.4 + (index + 0.5) * width, median, width, yerr=[median - low, high - median], label=name)
    axes.set(yscale="log", ylabel=unit, xticks=range(len(groups)), xticklabels=list(groups))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    figure.savefig(path, dpi=90)
