"""Runs side by side on the same evidence. Differences are paired, episode by episode."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from offrl.evaluation.evidence import Request, described, examine_each
from offrl.evaluation.seeds import Setting, over_seeds
from offrl.online.environments import Environment
from offrl.online.scores import mean_interval, number, score, span
from offrl.ope import difference
from offrl.ope.breakdown import Questions
from offrl.ope.verdict import withheld
from offrl.policy.policy import Policy
from offrl.printing import aligned
from offrl.runs.run import Run

logger = logging.getLogger(__name__)

Interval = tuple[float, float]
Differences = dict[tuple[int, int], Interval | None]  # Of the earlier run less the later.


@dataclass(frozen=True, kw_only=True)
class Standing:
    run: str
    rank: int  # One more than the number of runs that are clearly better.
    value: float
    interval: Interval | None
    behind_best: Interval | None  # The interval of the highest value less this one.
    tied_with: list[str]
    details: dict[str, Any]  # As ``offrl eval`` gives them.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    evidence: str
    logged_value: float | None
    runs: list[Standing]  # The highest value first.
    notes: list[str] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)  # If some runs differ only in their seeds.

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def text(self) -> str:
        rows = [["Rank", "Run", "Value", "95% interval", "Behind the first by", "Against the log"]]
        for entry in self.runs:
            intervals = (span(interval) if interval else "" for interval in (entry.interval, entry.behind_best))
            rank = f"{entry.rank}{'=' * (sum(other.rank == entry.rank for other in self.runs) > 1)}"
            rows.append([rank, entry.run, number(entry.value), *intervals, entry.details.get("verdict", "")])
        lines = [f"Compared on {self.evidence}.", "", *aligned(rows), ""]
        if self.settings:
            header = ["Over seeds", "Runs", "Mean", "95% interval"]
            lines += [*aligned([header, *(setting.row() for setting in self.settings)]), ""]
        best = self.runs[0]
        if (baseline := best.details.get("baseline", self.logged_value)) is not None:
            lines.append(f"The log's value is {number(baseline)}.")
        tie = f"A tie: this evidence cannot tell {best.run} from {', '.join(best.tied_with)}."
        notes = [f"- {note}" for note in self.notes]
        limit = best.details.get("limit", {}).get("verdict", "")
        winner = f"{best.run} is the best" + f", but its limit is {limit}" * ("broken" in limit)
        return "\n".join([*lines, *notes, tie if best.tied_with else f"{winner}."])


def compare(runs: Sequence[Run], request: Request, risk: str | None = None) -> Comparison:
    policies = [run.policy(risk=risk) for run in runs]
    environment = request.environment_for(runs)
    found = (
        _in_environment(runs, policies, environment, request) if environment else _from_logs(runs, policies, request)
    )
    return replace(found, settings=over_seeds(runs, {entry.run: entry.value for entry in found.runs}))


def rank(
    names: Sequence[str], values: Sequence[float], details: Sequence[dict[str, Any]], differences: Differences
) -> list[Standing]:
    """Two runs tie unless the interval of their difference excludes 0."""
    gaps = differences | {(b, a): gap and (0 - gap[1], 0 - gap[0]) for (a, b), gap in differences.items()}
    beats = {pair for pair, gap in gaps.items() if gap and gap[0] > 0}
    order = sorted(range(len(names)), key=lambda index: -values[index])
    return [
        Standing(
            run=names[a],
            rank=1 + sum((b, a) in beats for b in order),
            value=values[a],
            interval=details[a]["interval"],
            behind_best=gaps.get((order[0], a)),
            tied_with=[names[b] for b in order if b != a and beats.isdisjoint({(a, b), (b, a)})],
            details=details[a],
        )
        for a in order
    ]


def _in_environment(
    runs: Sequence[Run], policies: list[Policy], environment: Environment, request: Request
) -> Comparison:
    schedule, results = request.schedule_for(runs[0]), []
    for run, policy in zip(runs, policies, strict=True):
        logger.info("Playing %s.", run.name)
        results.append(score(environment, policy, schedule, run.data.mean_return))
    pairs = combinations(enumerate(result.returns for result in results), 2)
    differences = {(a, b): mean_interval(np.subtract(first, second)) for (a, first), (b, second) in pairs}
    values, details = [result.mean_return for result in results], [result.to_json() for result in results]
    return Comparison(
        evidence=f"{schedule.episodes:,} episodes of {environment.name}, with the same seeds",
        logged_value=runs[0].data.mean_return if len({run.data.fingerprint for run in runs}) == 1 else None,
        runs=rank([run.name for run in runs], values, details, differences),
    )


def _from_logs(runs: Sequence[Run], policies: list[Policy], request: Request) -> Comparison:
    each, names = request.episodes_for(policies), [*(run.name for run in runs), *request.columns]
    gamma = request.discount(policies)
    limits = [Questions().about(run.plan, logged.data, gamma) for run, logged in zip(runs, each, strict=False)]
    examined = examine_each(each, limits + [Questions()] * len(request.columns), gamma, request.schedule.seed)
    results = [found.estimate for found in examined]
    obstacles = [
        "It learnt from these episodes." if logged.candidate.trained_on else withheld(result.episodes, result.support)
        for logged, result in zip(each, results, strict=True)
    ]
    differences = {
        (a, b): None if obstacles[a] or obstacles[b] else difference(x, y)
        for (a, x), (b, y) in combinations(enumerate(results), 2)
    }
    notes = [f"{name} cannot be ranked. {why}" for name, why in zip(names, obstacles, strict=True) if why]
    for note in dict.fromkeys(note for result in results for note in result.notes):
        whose = [name for name, result in zip(names, results, strict=True) if note in result.notes]
        notes.append(note if len(whose) == len(names) else f"{', '.join(whose)}: {note}")
    notes += [f"{name}: {line}" for name, x in zip(names, examined, strict=True) for line in x.breakdown.warnings]
    details = [described(logged, x.estimate) | x.breakdown.to_json() for logged, x in zip(each, examined, strict=True)]
    seen = [name for name, logged in zip(names, each, strict=True) if logged.candidate.trained_on]
    return Comparison(
        evidence=each[0].describe() + f", which {', '.join(seen)} trained on" * bool(seen),
        logged_value=details[0]["logged_value"],
        runs=rank(names, [entry["value"] for entry in details], details, differences),
        notes=notes,
    )
