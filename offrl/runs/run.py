"""A stored run: its record of the options, the model and the log, and the way to its weights and metrics."""

import copy
import json
import logging
import math
import os
import shlex
import shutil
import time
import zlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from offrl.config.config import Config, check_distribution
from offrl.config.keywords import Location
from offrl.config.options import Plan
from offrl.config.risk import Risk
from offrl.data.dataset import Dataset, aligned
from offrl.data.discounting import described, discounted
from offrl.data.loading import read_dataset
from offrl.data.names import listing
from offrl.data.options import ReadOptions
from offrl.data.schema import frozen
from offrl.data.splits import into_folds
from offrl.errors import ConfigError, DatasetError, RunError
from offrl.files import atomic_path
from offrl.models.model import Architecture, Model, build_model
from offrl.policy.compliance import check_choices
from offrl.policy.policy import Policy
from offrl.policy.readout import Readout
from offrl.policy.recalibration import Recalibration
from offrl.policy.rule import served_rule
from offrl.printing import printable
from offrl.results.base import block, paragraph
from offrl.runs.folder import BEST, FINGERPRINTS, FOLDS, LAST, METRICS, RECORD, copy_run, read_checkpoint, read_facts
from offrl.runs.migrations import FORMAT, current_name, migrated

logger = logging.getLogger(__name__)

_PLAIN = ("versions", "score_flags", "compile_failed", "origin", "drift", "tuning", "budget", "ranges", "started")
CLOSE_TO_LOG = 0.3  # The behaviour weight from which a policy seldom leaves the log's likeliest action.


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    sources: list[str]  # Absolute paths; none if it was given arrays.
    options: dict[str, Any]  # The reading options.
    fingerprint: str
    layout: str
    warnings: list[str]
    episodes: int
    transitions: int
    mean_return: float  # Undiscounted.
    env_id: str | None
    env_setup: str | None = None
    held_out: list[int] = field(default_factory=list)  # Indices into the store's episodes.
    # A run that started from another also remembers episodes of earlier logs, numbered on from the store's.
    earlier_held_out: list[int] = field(default_factory=list)
    folds: list[int] = field(default_factory=list)  # The fold of every episode, unless the seed alone decides it.
    fold_origins: list[str] = field(default_factory=list)  # The run that each fold started from, if any did.
    breaches: dict[str, dict[str, int]] = field(default_factory=dict)  # What each rule of `forbid` found in the log.
    evenly_cut: bool = True  # Whether it learns from ``Dataset.learnable``.
    gammas: bool = False  # Whether the log gave each step's own discount.
    action_counts: list[int] = field(default_factory=list)
    reward: list[float] = field(default_factory=list)  # The mean and the standard deviation, of one step's.

    @classmethod
    def of(cls, data: Dataset) -> "DataRecord":
        return cls(
            sources=list(data.sources),
            options=reading_of(data),
            fingerprint=data.fingerprint(),
            layout=data.layout,
            warnings=list(data.warnings),
            episodes=data.num_episodes,
            transitions=len(data),
            mean_return=float(data.returns().mean()),
            env_id=data.env_id,
            env_setup=data.env_setup,
            evenly_cut=data.censoring is not None,
            gammas=data.logged.gammas is not None,
            action_counts=np.bincount(data.store.actions, minlength=data.num_actions).tolist(),
            reward=[float(measure(data.store.rewards, dtype=np.float64)) for measure in (np.mean, np.std)],
        )

    @property
    def unseen(self) -> list[int]:
        """The remembered episodes that it did not learn from, and nor did the weights that it started with."""
        return self.held_out + self.earlier_held_out

    def is_from(self, files: Sequence[Path]) -> bool:
        return list(map(str, files)) == self.sources

    def reading_with(self, given: Mapping[str, Any], files: Sequence[Path] = ()) -> dict[str, Any]:
        """The remembered reading options, under those that are ``given``. Fields are replaced role by role.

        A sample is remembered only for the ``files`` that it was taken of.
        """
        own = self.is_from(files)
        reading = {**{name: x for name, x in self.options.items() if own or name != "sample"}, **given}
        if "field" in self.options and "field" in given:
            reading["field"] = {**self.options["field"], **(ReadOptions(field=given["field"]).field or {})}
        return reading

    def renames(self, data: Dataset) -> bool:
        """Whether the user listed other features for ``data`` than for this log."""
        return (data.options.field or {}).get("observation") not in (
            None,
            self.options.get("field", {}).get("observation"),
        )


def reading_of(data: Dataset) -> dict[str, Any]:
    return {name: value for name, value in asdict(data.options).items() if value not in (None, {})}


def solves(settings: Mapping[str, Any]) -> bool:
    """Whether these settings solve for an advantage."""
    return bool(settings.get("advantage", "none") != "none")


def keeps_close(settings: Mapping[str, Any]) -> bool:
    """Whether a policy with these settings all but clones the log."""
    return bool(settings.get("behavior_weight", 0) >= CLOSE_TO_LOG and not solves(settings))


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
    ranges: dict[str, Any] = field(default_factory=dict)  # Any ``recalibration`` of its forecasts, once it was sought.
    started: float = 0.0  # When it was begun, in seconds. Earlier formats did not say.
    checkpoint: str = LAST
    # If it was trained in this process on data in memory: that as it was given, and as it was read. Neither is stored.
    memory: tuple[Any, Dataset] | None = field(default=None, compare=False, repr=False)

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

    def save(self) -> None:
        """Write the record."""
        parts = {name: asdict(getattr(self, name)) for name in ("architecture", "data")}
        settings = {"asked": self.config.given, "config": asdict(self.plan)}
        record = {"format": FORMAT, **settings, **parts, **{name: getattr(self, name) for name in _PLAIN}}
        with atomic_path(self.path / RECORD) as scratch:
            scratch.write_text(json.dumps({**record, "checksum": _checksum(record)}, indent=1) + "\n", "utf-8")

    def clear(self) -> None:
        """Leave only the record and the episodes' fingerprints, to train again."""
        shutil.rmtree(self.path / FOLDS, ignore_errors=True)
        for name in LAST, BEST, METRICS:
            (self.path / name).unlink(missing_ok=True)
        self.save()

    def folds(self, episodes: int) -> list["Run"]:
        """For cross-fitting: the runs in its folder that differ from it only in leaving out one fold."""
        record, plan, folds = self.data, self.plan, []
        for fold in range(plan.folds):
            split = record.folds or into_folds(np.arange(episodes), plan.folds, plan.split_seed)
            left_out = np.flatnonzero(np.equal(split, fold))
            own, earlier = left_out[left_out < episodes].tolist(), left_out[left_out >= episodes].tolist()
            data = replace(record, held_out=own, earlier_held_out=earlier, folds=[], fold_origins=[])
            path, origin = self.path / FOLDS / str(fold + 1), record.fold_origins[fold] if record.fold_origins else ""
            twin = replace(self, path=path, plan=replace(plan, folds=0), data=data, origin=origin)
            folds.append(replace(twin, drift={}, tuning={}, budget={}, ranges={}))
        return folds

    def how_to_resume(self) -> str:
        if self.score_flags is None or not self.data.sources or self.plan.encoder == "custom":
            return f"call offrl.train again with out={str(self.path)!r} and resume=True"
        return shlex.join(["offrl", "train", "--resume", "--out", str(self.path), *self.score_flags])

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

    def policy(
        self, *, risk: str | None = None, risk_weight: float | None = None, encoder: nn.Module | None = None
    ) -> Policy:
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
                network = build_model(self.architecture, copy.deepcopy(encoder))
            network.load_state_dict(weights)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            if encoder is not None:
                raise RunError(f"The encoder is not the one that {self.path} was trained with: {error}") from error
            raise _damaged(self.path, error) from error
        return self.serve(network, risk=risk, risk_weight=risk_weight)

    def serve(self, network: Model, *, risk: str | None = None, risk_weight: float | None = None) -> Policy:
        """``network`` as this run's policy."""
        plan, own = self._plan_for(risk, risk_weight), self.checkpoint == LAST and self.ranges.get("recalibration")
        # Its values assume that later steps are chosen as in training, unless the risk is one of its inputs.
        true = (
            plan.risk == self.plan.risk
            or bool(self.architecture.utility)
            or self.data.transitions <= self.data.episodes
        )
        recalibration = Recalibration(own) if own and plan.risk == self.plan.risk else None
        return RunPolicy(Readout(network, served_rule(plan, network), None, recalibration, forecasts=true), self)

    def _plan_for(self, text: str | None, weight: float | None) -> Plan:
        plan, learnt = self.plan, self.architecture.utility
        risk = Risk.of(plan.risk if text is None else text, plan.risk_weight if weight is None else weight)
        check_distribution(risk, plan.algo)
        if weight is not None and risk.kind == "mean":
            raise ConfigError("--risk-weight is that of a --risk, so give both.")
        if risk.kind not in ("mean", learnt or "cvar") or (weight is not None and not learnt):
            raise ConfigError(
                f"{self.path} cannot serve {risk.words}: it was not trained for that. Train with --risk {risk}."
            )
        if risk != Risk.of(plan.risk, plan.risk_weight):
            if learnt and plan.limit:
                raise ConfigError(f"{self.path} keeps its limit only at its own risk. For another, train again.")
            if not learnt and keeps_close(self.tuning.get("chosen", {})):
                logger.warning(
                    "%s was tuned to keep close to the log, so a risk changes few choices. Train with --risk.",
                    self.path,
                )
        return replace(plan, risk=str(risk), risk_weight=risk.weight)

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
        if self.memory:
            return self.memory[1]
        if not self.data.sources:
            raise RunError(f"{self.path} was trained on data in memory and not on a file. Give --dataset.")
        try:
            options, schema = ReadOptions(**self.data.options), self.architecture.schema
            data = discounted(
                self.aligned(read_dataset(self.data.sources, options, like=schema, same=True)), self.plan.per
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
        super().__init__(readout, gamma=run.plan.gamma, per="column" if run.data.gammas else run.plan.per)
        self.run = run

    def __repr__(self) -> str:
        plan, shape, data = self.run.plan, self.schema, self.run.data
        chosen, features = listing(shape.actions.titles, 8), listing(self.feature_names, 12) or "its observations"
        lines = [
            f"A {plan.algo} policy that maximises {self.risk.words}, in {self.run.name}.",
            f"It chooses among {chosen}, by {features}.",
            f"It learnt from {data.transitions:,} decisions in {data.episodes:,} episodes, "
            f"with {described(self.gamma, self.per)}.",
            self.run.tuning.get("reason", ""),
        ]
        return "\n".join(map(printable, filter(None, lines)))

    def _repr_html_(self) -> str:
        return block("".join(map(paragraph, repr(self).split("\n"))))

    def __getstate__(self) -> dict[str, Any]:
        """The log stays behind, since a worker has no need of its rows."""
        return super().__getstate__() | {"run": replace(self.run, memory=None)}

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        run, risk = self.run, self.risk
        if self.readout.rule.level != (1.0 if run.architecture.utility else Risk.of(run.plan.risk).level):
            raise ConfigError("This policy was given a risk after training. Save it without, and give it when loading.")
        if run.architecture.utility:
            run = replace(run, plan=replace(run.plan, risk=str(risk), risk_weight=risk.weight))
        target = Path(path).expanduser()
        if not (run.path / RECORD).is_file():
            raise RunError(f"{run.path} is gone, and with it the folds and the record. Train it again.")
        if (target / RECORD).exists():
            other = Run.open(target)
            if (other.started, other.plan, other.saved_steps()) == (
                run.started,
                run.plan,
                run.saved_steps(),
            ) and run.started:
                return
            if not overwrite or run.path.resolve().is_relative_to(target.resolve()):
                raise RunError(f"{target} holds another run. Choose another name, or replace it with overwrite=True.")
        copy_run(run.path, target, lambda folder: replace(run, path=folder).save(), run.checkpoint)

    def exploring(self, share: float) -> Readout:
        """With a limit, at a price that leaves room for what exploring spends."""
        run, readout = self.run, self.readout
        if not (run.plan.limit and share):
            return readout
        if "exploring" not in run.budget:
            logger.warning(
                "The limit %s does not allow for exploring, which may break it. Train again.", run.plan.limit
            )
            return readout
        chances, prices = zip(*run.budget["exploring"], strict=True)
        if None in (prices := prices[: 1 + bisect_left(chances, share)]):
            most = f"Give at most {chances[first - 1]:g}" if (first := prices.index(None)) else "Leave it out"
            raise ConfigError(f"With --explore {share:g}, no policy keeps the limit {run.plan.limit}. {most}.")
        return readout.with_parts(rule=readout.rule.at_price(max(prices)))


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
