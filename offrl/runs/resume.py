"""What may and may not change when a run is continued."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offrl.config.config import Config, flag, shown
from offrl.config.options import OPERATIONAL
from offrl.data.dataset import Dataset
from offrl.data.discounting import discounted
from offrl.data.tables.stages import stage_rules
from offrl.errors import DatasetError, RunError
from offrl.runs.run import Run, reading_of


def resumed(run: Run, options: Mapping[str, Any]) -> Run:
    """The run keeps its own settings. Of those given again, only ``steps`` and the operational ones may differ."""
    config, old = Config.of({**run.config.given, **options}), run.plan
    # The command that began the run must also continue it, even if what it asked for failed.
    again = {name: config[name] for name in options if not (name == "compile" and run.compile_failed)}
    if "forbid" in again:
        again["forbid"] = tuple(dict.fromkeys((*again["forbid"], *stage_rules(run.architecture.schema))))
    changes = [
        f"{flag(name)} was {shown(getattr(old, name)) or 'not set'} and is now {shown(value) or 'not set'}"
        for name, value in again.items()
        if name not in (*OPERATIONAL, "steps") and value != getattr(old, name)
    ]
    searching = old.tune and not run.tuning  # Then the steps are yet to be chosen.
    if again.get("steps", old.steps) < old.steps and not searching:
        changes.append(f"--steps was {old.steps} and is now {again['steps']}, but a run can only be extended")
    if changes:
        raise RunError(
            f"Cannot resume {run.path} with other settings: {'; '.join(changes)}. "
            "Leave them out to keep the run's own, or train under a new --out."
        )
    return replace(run, config=config, plan=replace(old, **again))


def continued(run: Run, data: Dataset) -> tuple[Run, Dataset]:
    """``run`` with the place where its log now is, and that log aligned with it."""
    old = run.data
    facts = {
        "transitions": (old.transitions, len(data)),
        "episodes": (old.episodes, data.num_episodes),
        "as its first action": (run.architecture.schema.actions.base, data.action_base),
    }
    changes = [f"it had {was:,} {name} and now has {now:,}" for name, (was, now) in facts.items() if was != now]
    try:
        data = discounted(run.aligned(data), run.plan.per)
    except DatasetError as error:
        changes.append(str(error).partition(". ")[0])
    if not changes and data.fingerprint() != old.fingerprint:
        changes.append("the counts are the same, but its values differ")
    if changes:
        raise RunError(
            f"Cannot resume {run.path}, because the dataset has changed: {'; '.join(changes)}. "
            "Give the log and reading options that it began with, or train under a new --out."
        )
    record = replace(old, sources=list(data.sources), options=reading_of(data)) if data.sources else old
    return replace(run, data=record), data if old.evenly_cut else replace(data, censoring=None)
