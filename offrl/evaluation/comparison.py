"""Runs side by side on the same evidence. Differences are paired, episode by episode."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from statistics import fmean
from typing import Any, Unpack

from offrl.config.config import flag, shown
from offrl.config.keywords import Judging, Location, Names, with_keywords
from offrl.config.options import OPERATIONAL
from offrl.data.dataset import Dataset
from offrl.data.finding import Source
from offrl.errors import ConfigError
from offrl.evaluation.evidence import Request, described, examine_each
from offrl.evaluation.logs import run_of
from offrl.intervals import mean_interval
from offrl.online.environments import Environment
from offrl.online.scores import score
from offrl.ope import difference
from offrl.ope.breakdown import Questions
from offrl.policy.policy import Policy
from offrl.printing import aligned, number, span
from offrl.results.kinds import Ranking
from offrl.runs.opening import open_runs, policy_of
from offrl.runs.run import Run

logger = logging.getLogger(__name__)

Interval = tuple[float, float]
Differences = dict[tuple[int, int], Interval | None]  # Of the earlier run less the later.
NO_SETTING = ("seed", "split_seed", "compile", *OPERATIONAL)


@dataclass(frozen=True, kw_only=True)
class Standing:
    run: str
    rank: int  # One more than the number of runs that are clearly better.
    value: float
    interval: Interval | None
    behind_best: Interval | None  # The interval of the highest value less this one.
    tied_with: list[str]
    details: dict[str, Any]  # As ``offrl eval`` gives them.


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seeds."""

    options: dict[str, Any]  # Those in which the settings differ.
    runs: list[str]
    value: float  # The mean over its runs.
    interval: Interval | None  # Of that mean. It shows the luck of training, and not that of the evidence.

    def row(self) -> list[str]:
        name = " ".join(f"{flag(name)} {shown(value)}" for name, value in self.options.items())
        return [name or "all", str(len(self.runs)), number(self.value), span(self.interval)]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    evidence: str
    logged_value: float | None
    runs: list[Standing]  # The highest value first.
    notes: list[str] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)  # If some runs differ only in their seeds.

    def text(self) -> str:
        rows = [["Rank", "Run", "Value", "95% interval", "Behind the first by", "Against the log"]]
        for entry in self.runs:
            intervals = span(entry.interval), span(entry.behind_best)
            rank = f"{entry.rank}{'=' * (sum(other.rank == entry.rank for other in self.runs) > 1)}"
            rows.append([rank, entry.run, number(entry.value), *intervals, entry.details.get("verdict", "")])
        lines = [f"Compared on {self.evidence}.", "", *aligned(rows), ""]
        if self.settings:
            header = ["Over seeds", "Runs", "Mean", "95% interval"]
            lines += [*aligned([header, *(setting.row() for setting in self.settings)]), ""]
        best = self.runs[0]
        if (baseline := best.details.get("objective_baseline", self.logged_value)) is not None:
            lines.append(f"The log's value is {number(baseline)}.")
        tie = f"A tie: this evidence cannot tell {best.run} from {', '.join(best.tied_with)}."
        notes = [f"- {note}" for note in self.notes]
        limit = best.details.get("limit", {}).get("verdict", "")
        winner = f"{best.run} is the best" + f", but its limit is {limit}" * ("broken" in limit)
        return "\n".join([*lines, *notes, tie if best.tied_with else f"{winner}."])


@with_keywords
def compare(
    policies: Sequence[Policy | Location] | Location,
    data: Dataset | Source | None = None,
    *,
    policy_column: Names = None,
    **options: Unpack[Judging],
) -> Ranking:
    """Rank policies, run folders or a sweep's folder on the same evidence, and admit ties.

    Each ``policy_column`` is ranked beside them. The rest is as for ``evaluate``.
    """
    given, found = dict[str, Any](options), list[Policy]()
    about: dict[str, Any] = {name: given.pop(name) for name in ("risk", "risk_weight", "unfinished") if name in given}
    for each in [policies] if isinstance(policies, str | os.PathLike) else policies:
        if isinstance(each, str | os.PathLike):
            found += [
                policy_of(x.name, dict(about))
                for x in open_runs([str(each)], unfinished=about.get("unfinished", False))
            ]
        else:
            found.append(policy_of(each, dict(about)))
    columns = [policy_column] if isinstance(policy_column, str) else list(policy_column or ())
    if len(found) + len(columns) < 2:
        raise ConfigError("Give two policies or more. Each --policy-column counts as one.")
    return compared(found, Request.of(data, given, columns=columns))


def compared(policies: list[Policy], request: Request) -> Ranking:
    """By the first risk among them, or else by the mean."""
    runs = list(map(run_of, policies))
    judge = next((x for x in policies if x.risk.kind != "mean"), None)
    if environment := request.environment_for(runs):
        found = _in_environment(runs, policies, judge, environment, request)
    else:
        found = _from_logs(runs, policies, judge, request)
    if judge:
        found.notes.insert(0, f"All are judged by {judge.risk.words}, the objective of {run_of(judge).name}.")
    found = replace(found, settings=over_seeds(runs, {entry.run: entry.value for entry in found.runs}))
    return Ranking(json.loads(json.dumps(asdict(found))), found.text())  # With lists for tuples.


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
            interval=details[a]["objective_interval"],
            behind_best=gaps.get((order[0], a)),
            tied_with=[names[b] for b in order if b != a and beats.isdisjoint({(a, b), (b, a)})],
            details=details[a],
        )
        for a in order
    ]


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
        settings.append(Setting(own, list(names.values()), fmean(sample), mean_interval(sample)))
    return sorted(settings, key=lambda setting: -setting.value)


def _in_environment(
    runs: Sequence[Run], policies: list[Policy], judge: Policy | None, env: Environment, request: Request
) -> Comparison:
    schedule, results = request.schedule_for(runs[0]), []
    for run, policy in zip(runs, policies, strict=True):
        logger.info("Playing %s.", run.name)
        results.append(score(env, policy, schedule, run.data.mean_return, judge=judge))
    pairs = combinations(enumerate(result.judged for result in results), 2)
    differences = {(a, b): (first - second).sample_interval() for (a, first), (b, second) in pairs}
    values, details = [result.objective_value for result in results], [result.to_json() for result in results]
    return Comparison(
        evidence=f"{schedule.episodes:,} episodes of {env.name}, with the same seeds",
        logged_value=runs[0].data.mean_return
        if len({run.data.fingerprint for run in runs}) == 1 and not judge
        else None,
        runs=rank([run.name for run in runs], values, details, differences),
    )


def _from_logs(runs: Sequence[Run], policies: list[Policy], judge: Policy | None, request: Request) -> Comparison:
    each, names = request.episodes_for(policies), [*(run.name for run in runs), *request.columns]
    gamma = request.discount(policies)
    if judge:
        each = [
            replace(x, candidate=replace(x.candidate, risk=judge.risk, spread=judge.architecture.scale)) for x in each
        ]
    limits = [Questions().about(run.plan, logged.data, gamma) for run, logged in zip(runs, each, strict=False)]
    examined = examine_each(each, limits + [Questions()] * len(request.columns), gamma, request)
    results = [found.estimate for found in examined]
    obstacles = [
        "It learnt from these episodes." if logged.candidate.trained_on else result.weighed.obstacle()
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
    in_sample = [name for name, logged in zip(names, each, strict=True) if logged.candidate.trained_on]
    return Comparison(
        evidence=each[0].describe() + f", which {', '.join(in_sample)} trained on" * bool(in_sample),
        logged_value=details[0]["logged_value"],
        runs=rank(names, [entry["objective_value"] for entry in details], details, differences),
        notes=notes,
    )
