"""Reading a run folder."""

import copy
import json
import logging
import math
import os
import time
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offrl.config.config import Config
from offrl.config.options import Plan
from offrl.data.dataset import Dataset, aligned
from offrl.data.loading import read_dataset
from offrl.data.options import ReadOptions
from offrl.data.schema import frozen
from offrl.errors import ConfigError, DatasetError, RunError
from offrl.models.network import Architecture, Network
from offrl.policy.compliance import check_choices
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.runs.checkpoint import read_checkpoint, read_facts
from offrl.runs.data_record import DataRecord
from offrl.runs.migrations import FORMAT, current_name, migrated
from offrl.training.architecture import plan_rule

logger = logging.getLogger(__name__)

RUNS = Path("runs")
RECORD, METRICS, LAST, BEST = "run.json", "metrics.jsonl", "checkpoint.safetensors", "best.safetensors"
FINGERPRINTS, FOLDS, SEARCH = "episodes.safetensors", "folds", "search"
_PLAIN = ("versions", "score_flags", "compile_failed", "origin", "drift", "tuning", "budget", "started")
CLOSE_TO_LOG = 0.3  # The behaviour weight from which a policy seldom leaves the log's likeliest action.


def keeps_close(settings: Mapping[str, Any]) -> bool:
    """Whether a policy with these settings all but clones the log."""
    return bool(settings.get("behavior_weight", 0) >= CLOSE_TO_LOG)


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run's record, and the way to its weights, metrics and data."""

    path: Path
    config: Config
    plan: Plan
    architecture: Architecture
    data: DataRecord
    versions: dict[str, str]
    # The flags that chose where eval_every scores, or None for a Python function. Never imported from here.
    score_flags: list[str] | None = field(default_factory=list)
    compile_failed: bool = False  # If so, `plan.compile` is false although it was asked for.
    origin: str = ""  # The run whose weights it started from.
    drift: dict[str, Any] = field(default_factory=dict)  # How its log differs from that run's.
    tuning: dict[str, Any] = field(default_factory=dict)  # What the search tried and chose, once it has ended.
    budget: dict[str, Any] = field(default_factory=dict)  # Likewise for the price that keeps its limit.
    started: float = 0.0  # When it was begun, in seconds. Earlier formats did not say.
    checkpoint: str = LAST

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Open a run's folder, or one of its weight files."""
        path, checkpoint = Path(path).expanduser(), LAST
        if path.name in (LAST, BEST):
            path, checkpoint = path.parent, path.name
        if not (path / RECORD).is_file():
            problem = f"is not a run: it has no {RECORD}" if path.exists() else "does not exist"
            raise RunError(f"{path} {problem}. Give a folder that `offrl train` wrote.")
        try:
            record = json.loads((path / RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise RunError(
                    f"{path} has run format {record['format']}, and this offrl reads up to {FORMAT}. Upgrade offrl."
                )
            if record.pop("checksum") != _checksum(record):
                raise ValueError("it fails its checksum")
            record = migrated(record)
            return cls(
                path=path,
                config=Config.of(record["asked"]),
                plan=Plan(**frozen(record["config"])),
                architecture=Architecture.from_json(record["architecture"]),
                data=DataRecord(**record["data"]),
                **{name: record[name] for name in _PLAIN},
                checkpoint=checkpoint,
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _damaged(path / RECORD, error) from error

    @property
    def name(self) -> str:
        """The path that opens it again."""
        return str(self.path if self.checkpoint == LAST else self.path / self.checkpoint)

    @property
    def files(self) -> list[Path]:
        """Its own files and its log's, which no output may replace."""
        return [
            *(self.path / name for name in (RECORD, METRICS, LAST, BEST, FINGERPRINTS)),
            *map(Path, self.data.sources),
        ]

    def to_json(self) -> dict[str, Any]:
        parts = {name: asdict(getattr(self, name)) for name in ("architecture", "data")}
        settings = {"asked": self.config.given, "config": asdict(self.plan)}  # Format 1 had the plan under this key.
        record = {"format": FORMAT, **settings, **parts, **{name: getattr(self, name) for name in _PLAIN}}
        return {**record, "checksum": _checksum(record)}

    def saved_steps(self) -> int:
        """The updates that the last checkpoint holds."""
        return int(self._own(LAST)["step"]) if (self.path / LAST).exists() else 0

    def stamp(self) -> dict[str, Any]:
        """What a checkpoint stores to say whose it is, and when it was trained."""
        owner = _checksum({"started": self.started, "held_out": self.data.held_out}) if self.started else None
        return {"owner": owner, "saved": time.time(), "folder": self.path.name}

    def _own(self, name: str) -> dict[str, Any]:
        if (facts := read_facts(self.path / name)).get("owner") != self.stamp()["owner"]:
            raise RunError(
                f"{self.path / name} holds the weights of another run or fold. Restore it, or delete it and train "
                "again with --resume."
            )
        return facts

    def policy(self, *, risk: str | None = None, encoder: nn.Module | None = None) -> Policy:
        if not (self.path / self.checkpoint).is_file():
            advice = "Train with --eval-every." if self.checkpoint == BEST else "Train it further, with --resume."
            raise RunError(f"{self.path} has no {self.checkpoint} yet. {advice}")
        if self.plan.encoder == "custom" and encoder is None:
            raise RunError(
                f"{self.path} was trained with a custom encoder, whose code a run never holds. "
                "Load it in Python: offrl.load_policy(run, encoder=YourEncoder())."
            )
        if self.plan.encoder != "custom" and encoder is not None:
            raise ConfigError(f"{self.path} was trained without a custom encoder. Leave encoder out.")
        self._own(self.checkpoint)
        weights, _ = read_checkpoint(self.path / self.checkpoint, "online.")
        try:
            with torch.random.fork_rng([]):
                network = Network(self.architecture, copy.deepcopy(encoder))
            network.load_state_dict(weights)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            if encoder is not None:
                raise RunError(f"The encoder is not the one that {self.path} was trained with: {error}") from error
            raise _damaged(self.path, error) from error
        return self.serve(network, risk=risk)

    def serve(self, network: Network, *, risk: str | None = None) -> Policy:
        """``network`` as this run's policy."""
        plan = self.plan if risk is None else replace(self.plan, risk=risk)
        if plan.risk != self.plan.risk and keeps_close(self.tuning.get("chosen", {})):
            logger.warning(
                "%s was tuned to keep close to the log, so a risk changes few choices. Train with --risk.", self.path
            )
        return RunPolicy(Readout(network, plan_rule(plan)), self)

    def metrics(self) -> list[dict[str, float]]:
        """One row per logged stretch: ``step``, ``seconds``, the mean of each loss term, and any ``score``."""
        path = self.path / METRICS
        try:
            # What follows the last line's end is empty, or a row that was cut short.
            rows = list(map(_metrics_row, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []
        except OSError as error:
            raise _damaged(path, error) from error
        if {} in rows:
            logger.warning("%s: %d damaged line(s) left out, from line %d.", path, rows.count({}), rows.index({}) + 1)
        return [row for row in rows if row]

    def aligned(self, data: Dataset) -> Dataset:
        """Another log, as this run's schema has it."""
        schema = self.architecture.schema
        if data.options.action_base is not None:  # Once it is known where each log starts, they are matched in order.
            actions = replace(data.schema.actions, base=schema.actions.base)
            data = replace(data, schema=replace(data.schema, actions=actions))
        data = aligned(data, schema, renamed=self.data.renames(data))
        check_choices(data, self.plan.forbid)
        return data

    def dataset(self) -> Dataset:
        """The whole log that it was trained on, read as it was then."""
        if not self.data.sources:
            raise RunError(f"{self.path} was trained on data in memory and not on a file. Give --dataset.")
        try:
            data = self.aligned(
                read_dataset(
                    self.data.sources, ReadOptions(**self.data.options), like=self.architecture.schema, same=True
                )
            )
        except DatasetError as error:
            raise DatasetError(
                f"Cannot read the log of {self.path}. {error} If it has moved, give --dataset."
            ) from error
        if data.fingerprint() != self.data.fingerprint:
            raise DatasetError(
                f"{', '.join(self.data.sources)} has changed since {self.path} was trained on it. "
                "Restore it, or name a log with --dataset."
            )
        return data


class RunPolicy(Policy):
    """A policy with its run, from which evaluation learns what it was trained on."""

    def __init__(self, readout: Readout, run: Run) -> None:
        super().__init__(readout, gamma=run.plan.gamma)
        self.run = run


def _metrics_row(line: bytes) -> dict[str, float]:
    """Empty if the line is damaged."""
    try:
        row = {current_name(name): x for name, x in json.loads(line).items()}
        return row if {"step", "seconds"} < row.keys() and all(map(math.isfinite, row.values())) else {}
    except (ValueError, TypeError, AttributeError):
        return {}


def _checksum(record: dict[str, Any]) -> int:
    """The record holds the scale of every value, so a changed digit must not pass for a run."""
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _damaged(path: Path, error: Exception) -> RunError:
    return RunError(f"{path} is damaged ({type(error).__name__}: {error}). Copy the run again, or train a new one.")
