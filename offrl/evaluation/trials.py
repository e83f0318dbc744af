"""The log of a randomised trial: its arms, and what they earned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offrl.config.risk import MEAN, Risk
from offrl.data.cells import Cells, folded
from offrl.data.context import codes
from offrl.data.dataset import Dataset
from offrl.data.discounting import described, period_of
from offrl.data.finding import Source
from offrl.data.loading import read_dataset
from offrl.data.names import listing
from offrl.data.options import ReadOptions
from offrl.data.store import Flags, Floats, Indices, decays, spread
from offrl.data.tables.association import associated, binned
from offrl.data.tables.identifiers import codes_of
from offrl.errors import ConfigError, DatasetError
from offrl.evaluation.logs import file_names, sample_note
from offrl.intervals import objective_of
from offrl.ope import trial
from offrl.ope.breakdown import Breakdown, Effect, Questions
from offrl.ope.constants import FEWEST
from offrl.ope.verdict import Conclusion, by_interval, recommend
from offrl.printing import in_words, printable, rounding, span
from offrl.runs.run import Run

CONTROLS = ("control", "holdout", "baseline", "0", "no")  # As ``folded`` spells them.
GO_ON = "Let the trial go on, and look again."
# What a trial takes from a run's way of reading a log.
_ROLES = ("episode", "step", "time", "reward", "cluster", "weight")
_OPTIONS = ("one_step", "duplicates", "sheet", "encoding", "date_format", "reward_alignment", "autoreset")


def read_trial(run: Run | None, source: Dataset | Source, reading: Mapping[str, Any], arm: str) -> Dataset:
    """It needs no features and no actions. A run lends its reading options."""
    if isinstance(source, Dataset):
        if not source.context.names("arm"):
            raise ConfigError(
                f"The dataset was loaded without its arms. Give its path or frame, or field={{'arm': {arm!r}}}."
            )
        return source
    lent = run.data.options if run else {}
    options = ReadOptions(**{name: lent[name] for name in _OPTIONS if name in lent} | dict(reading))
    field = {role: name for role, name in lent.get("field", {}).items() if role in _ROLES}
    options = replace(options, field={**field, **(options.field or {}), "arm": arm})
    # Only the rows so far are summed, so it does not matter where an episode would go on.
    cut = options if options.one_step or options.episode_end else replace(options, episode_end="truncated")
    data = read_dataset(source, cut, whole=True)
    if data.is_table and data.num_episodes == len(data.sources or [source]) and not options.episode_end:
        # Nothing joins its rows, so each is a case.
        return read_dataset(source, replace(options, one_step=True), whole=True)
    return data


@dataclass(frozen=True, kw_only=True, eq=False)
class Arms:
    """The ``E`` episodes that were given an arm, each from the step at which it was."""

    data: Dataset
    firsts: Indices  # [E], rows of the observations.
    treated: Flags  # [E]
    measured: Flags  # [E], whether its outcome is known.
    strata: Indices  # [E], by when it began and by any confounders, within which the arms are compared.
    steps: Indices  # [S], of the logged ones.
    owners: Indices  # [S], each one's episode.
    decay: Floats  # [S]

    @classmethod
    def of(cls, data: Dataset, gamma: float, since: float | None) -> "Arms":
        logged, rows = data.logged, data.logged.rows
        (cells,), times = data.context.at("arm", rows), data.context.times(rows)
        armed, treated = (
            ~cells.empty_rows & (True if since is None or times is None else times >= since),
            _treated(cells),
        )
        episodes, places = np.unique(logged.episodes[armed], return_index=True)
        firsts = np.flatnonzero(armed)[places]
        lengths = logged.offsets[episodes + 1] - firsts
        steps, owners = spread(firsts, lengths), np.repeat(np.arange(len(firsts)), lengths)
        if len(moved := steps[armed[steps] & (treated[steps] != treated[firsts][owners])]):
            raise DatasetError(
                f"{cells.name} changes within an episode, at row {data.file_rows[moved[0]]:,}. If a new trial began, "
                "give its date as --since. If each row is a case of its own, give --one-step."
            )
        if len(np.unique(treated[firsts])) < 2:
            raise DatasetError(f"A trial needs episodes in both arms, and {cells.name} shows them in only one.")
        return cls(
            data=data,
            firsts=rows[firsts],
            treated=treated[firsts],
            measured=~data.unmeasured[episodes],
            strata=_strata(data, rows[firsts]),
            steps=steps,
            owners=owners,
            decay=decays(logged.discounts(gamma)[steps], steps - firsts[owners]),
        )

    def effect(self, amounts: Floats, among: Flags, tests: int = 1, *, risk: Risk = MEAN, unit: float = 1.0) -> Effect:
        """On the sums of an amount at every logged step. It is not ``judged`` if an arm has too few episodes."""
        context, among = self.data.context, among & self.measured
        sums = np.bincount(self.owners, self.decay * amounts[self.steps]).astype(np.float64)
        returns, firsts, treated = sums[among], self.firsts[among], self.treated[among]
        for arm in (x for x in (treated, ~treated) if x.any()):  # Each has its own floor.
            returns[arm] = objective_of(returns[arm], risk, unit).terms
        strata = self.strata[among]
        shared = np.isin(strata, strata[treated]) & np.isin(strata, strata[~treated])
        clusters = context.clusters(firsts)
        if min(len(np.unique(clusters[shared & (treated == arm)])) for arm in (False, True)) < fewest(risk):
            value, baseline = (float(returns[x].mean()) if x.any() else 0.0 for x in (treated, ~treated))
            ends = (-(reach := 2 * float(np.abs(sums).max()) or 1.0), reach)
            gain = value - baseline
            return Effect(value=value, interval=ends, baseline=baseline, gain=gain, gain_interval=ends, judged=False)
        both = trial.compare(returns, treated, context.weights(firsts), strata, clusters)
        return Effect.of(*both, (-math.inf, math.inf), trial.level(int(among[self.owners].sum()), tests))


def fewest(risk: Risk) -> int:
    """The independent episodes that an arm needs. A CVaR rests on those in its tail."""
    return math.ceil(FEWEST / risk.level) if risk.kind == "cvar" else FEWEST


def _strata(data: Dataset, firsts: Indices) -> Indices:
    times, each = data.context.times(firsts), data.context.at("confounder", firsts)
    columns = [codes(x) if x.words else binned(x.values) for x in each] + ([] if times is None else [binned(times)])
    return codes_of([Cells("", x) for x in columns or [0 * firsts]])


def _treated(cells: Cells) -> Flags:
    words = [folded(word) for word in cells.as_words().words or ()]
    labels = sorted(set(np.array(words)[cells.as_words().values[~cells.empty_rows]].tolist()))
    controls = [label for label in labels if label in CONTROLS]
    if len(labels) > 2 or (len(labels) == 2 and len(controls) != 1):
        raise DatasetError(
            f"{cells.name} holds {listing(map(repr, labels), 5)}, but a trial has two arms. Call today's practice "
            "'control' and the other 'policy', and leave the cell empty in rows that are outside the trial."
        )
    return cells.as_words().by_row([word not in controls for word in words])


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Figures are means of the discounted rewards so far. Their intervals hold at all looks together."""

    source: str
    conclusion: Conclusion
    effect: Effect  # On the objective.
    risk: Risk
    mean: Effect
    arms: dict[str, int]  # Their episodes.
    gamma: float
    per: str
    since: str | float | None
    breakdown: Breakdown
    notes: list[str]

    @classmethod
    def of(
        cls, data: Dataset, questions: Questions, gamma: float, since: object, risk: Risk = MEAN, unit: float = 1.0
    ) -> "Trial":
        """``unit`` is that of a mean beside a chance."""
        questions.check(data)
        moment = None if since is None else data.context.moment(since)
        arms, rewards = Arms.of(data, gamma, moment), data.logged.rewards.astype(np.float64)
        everyone, pending = np.ones(len(arms.firsts), np.bool_), np.count_nonzero(~arms.measured)
        effect, uneven = (
            arms.effect(rewards, everyone, risk=risk, unit=unit),
            associated(1.0 * arms.measured, 1 * arms.treated),
        )
        conclusion = by_interval(effect.gain_interval)
        if uneven:
            reason = "Outcomes are missing more often in one arm, so those that are known are not alike."
            conclusion = Conclusion(
                "inconclusive", reason, "Wait for the outcomes, or fill in what a missing one means."
            )
        elif not effect.judged:
            reason = (
                f"Each arm needs {fewest(risk):,} independent episodes, in strata of time that have the other arm too."
            )
            conclusion = Conclusion("inconclusive", reason, GO_ON)
        elif conclusion.verdict == "inconclusive":
            conclusion = Conclusion("inconclusive", conclusion.reason.replace("the log", "the control"), GO_ON)
        clusters = in_words(data.context.names("cluster"))
        notes = {
            **sample_note(data),
            "The intervals hold however often you look, so you may stop at the first verdict.": True,
            "The figures sum the rewards so far. An effect that comes later than the trial has run does not show.": (
                data.logged.lengths.max() > 1 or not data.options.one_step
            ),
            f"{pending:,} episodes have no outcome yet, and are left out.": pending,
            f"Episodes that share their {clusters} count together.": clusters,
            "The arms are taken to have been drawn at random, as predict --trial draws them.": True,
        }
        return cls(
            source=f"a trial of {len(arms.firsts):,} episodes in {file_names(data.sources) or 'the log'}",
            conclusion=conclusion,
            effect=effect,
            risk=risk,
            mean=effect if risk == MEAN else arms.effect(rewards, everyone),
            arms={"policy": int(arms.treated.sum()), "control": int((~arms.treated).sum())},
            gamma=float(gamma),
            per=period_of(data.logged, dated=data.context.dated),
            since=None if moment is None else data.context.label(moment),
            breakdown=_break_down(arms, questions, risk, unit, judging=not uneven),
            notes=[note for note, applies in notes.items() if applies],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            **self.effect.to_json(),
            **self.conclusion._asdict(),
            "objective": str(self.risk),
            "mean_gain": self.mean.gain,
            "mean_gain_interval": list(self.mean.gain_interval),
            "evidence": "randomised",
            "recommendation": recommend(self.conclusion.verdict, randomised=True),
            "robustness": None,
            "feature_strengths": {},
            "trial_episodes": None,
            "baseline_since": self.since,
            "gamma": self.gamma,
            "per": self.per,
            "episodes": sum(self.arms.values()),
            "arms": self.arms,
            "notes": self.notes,
        } | self.breakdown.to_json()

    def text(self) -> str:
        effect, (verdict, reason, advice, _) = self.effect, self.conclusion
        shown = rounding(effect.gain_interval[1] - effect.gain_interval[0], effect.value)
        step = {"better": "launch.", "worse": "keep today's practice."}.get(verdict, f"collect more evidence. {advice}")
        table = [
            f"Gain         {shown(effect.gain)}" + f"  (95%: {span(effect.gain_interval, shown)})" * effect.judged,
            f"Policy       {shown(effect.value)}  ({self.arms['policy']:,} episodes)",
            f"Control      {shown(effect.baseline)}  ({self.arms['control']:,} episodes, "
            f"{described(self.gamma, self.per)})",
        ]
        if self.risk != MEAN:
            mean = rounding(np.ptp(self.mean.gain_interval), self.mean.value)
            given_up = f"Mean gain    {mean(self.mean.gain)}  (95%: {span(self.mean.gain_interval, mean)})"
            table = [f"Objective    {self.risk.words}", *table, given_up]
        head = [f"Verdict: {verdict}. {reason}", f"Recommendation: {step}", *self.breakdown.warnings]
        blocks = [head, table, [self.breakdown.text()], [printable(f"- {note}") for note in self.notes]]
        return "\n\n".join(filter(None, map("\n".join, blocks)))


def _break_down(arms: Arms, questions: Questions, risk: Risk, unit: float, *, judging: bool) -> Breakdown:
    data, everyone = arms.data, np.ones(len(arms.firsts), np.bool_)
    outcomes = {text: arms.effect(data.amounts(text, data.logged), everyone) for text in questions.outcomes}
    outcomes = {text: effect.directed() if judging else effect for text, effect in outcomes.items()}
    if questions.by is None:
        return Breakdown(outcomes=outcomes)
    cells, segments = data.lookup.cells(questions.by, arms.firsts), {}
    labels, places = questions.segments(data, cells)
    for place, label in enumerate(labels):
        effect = arms.effect(data.logged.rewards.astype(np.float64), places == place, len(labels), risk=risk, unit=unit)
        verdict = by_interval(effect.gain_interval).verdict if judging else "inconclusive"
        segments[label] = replace(effect, verdict=verdict, episodes=int((places == place).sum()))
    return Breakdown(outcomes=outcomes, by=cells.name, segments=segments, level=1 - 0.05 / len(labels))
