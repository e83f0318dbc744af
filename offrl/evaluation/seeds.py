"""Runs that differ only in their seeds, summed up as one setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from offrl.config.config import flag, shown
from offrl.config.options import OPERATIONAL
from offrl.online.scores import mean_interval, number, span
from offrl.runs.run import Run

NO_SETTING = ("seed", "split_seed", "compile", *OPERATIONAL)


@dataclass(frozen=True, kw_only=True)
class Setting:
    options: dict[str, Any]  # Those in which the settings differ.
    runs: list[str]
    value: float  # The mean over its runs.
    interval: tuple[float, float] | None  # Of that mean. It shows the luck of training, and not that of the evidence.

    def row(self) -> list[str]:
        name = " ".join(f"{flag(name)} {shown(value)}" for name, value in self.options.items())
        return [name or "all", str(len(self.runs)), number(self.value), span(self.interval) if self.interval else ""]


def over_seeds(runs: Sequence[Run], values: Mapping[str, float]) -> list[Setting]:
    """The highest mean first, or nothing if no setting has two seeds. ``values`` are by the runs' names."""
    groups: defaultdict[tuple[tuple[str, Any], ...], dict[object, str]] = defaultdict(dict)
    for run in runs:
        options = {name: value for name, value in asdict(run.plan).items() if name not in NO_SETTING}
        # A dropped run has made fewer updates than its plan, and is no sample of the finished setting.
        options |= {"steps": run.saved_steps(), "checkpoint": run.checkpoint, "dataset": run.data.fingerprint[:8]}
        groups[tuple(options.items())].setdefault((run.plan.seed, run.plan.split_seed), run.name)
    if all(len(names) < 2 for names in groups.values()):
        return []
    shared = set.intersection(*map(set, groups))
    settings = []
    for key, names in groups.items():
        sample = [values[name] for name in names.values()]
        own = dict(pair for pair in key if pair not in shared)
        settings.append(
            Setting(options=own, runs=list(names.values()), value=fmean(sample), interval=mean_interval(sample))
        )
    return sorted(settings, key=lambda setting: -setting.value)
