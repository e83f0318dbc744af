"""The record of a result: its JSON, its table and its plot."""

import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch


def machine() -> dict[str, Any]:
    """The hardware and the versions."""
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


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def record(path: Path, results: Mapping[str, Any], text: str) -> None:
    """Write the results as JSON beside the machine's facts, and print their table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")
    print(text)


def record_rows(path: Path, rows: Iterable[Mapping[str, Any]], **facts: Any) -> None:
    """Record rows with the same keys. They come slowly, so each is shown when it does."""
    found = []
    for row in rows:
        print(row, file=sys.stderr, flush=True)
        found.append(row)
    record(path, {**facts, "rows": found}, table(list(found[0]), [list(row.values()) for row in found]))


def kept(place: Path, work: Callable[[], Any]) -> Any:
    """What ``work`` gave when it was first asked."""
    if not (path := place.with_name(f"{place.name}.json")).exists():
        found = json.dumps(work())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(found)
    return json.loads(path.read_text())


def named_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    return table(["", *keys], [[name, *(row.get(key, "") for key in keys)] for name, row in rows.items()])


def rounded(row: Mapping[str, Any], digits: int = 3) -> dict[str, Any]:
    """With its floats cut to that many significant digits."""
    return {key: float(f"{x:.{digits}g}") if isinstance(x, float) else x for key, x in row.items()}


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
