"""What an evaluation from logs finds, as JSON and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from offrl.data.discounting import described
from offrl.intervals import Uncertain
from offrl.ope.weighing import Weighed
from offrl.printing import in_words, percent, printable, rounding, span

Verdict = Literal["better", "worse", "inconclusive"]
Recommendation = Literal["launch", "test", "keep", "collect"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    """Values are expected returns from the log's start states, discounted by ``gamma``. Intervals are 95%."""

    verdict: Verdict
    reason: str
    advice: str | None  # What would help most, if the verdict is inconclusive.
    evidence: Literal["randomised", "observational"]
    recommendation: Recommendation
    robustness: float | None  # How strong a hidden factor would bring the gain to 0. None if randomised.
    feature_strengths: dict[str, float]  # The same measure of the strongest features.
    trial_episodes: int | None  # For a trial to show the gain, if it is as estimated and above 0.
    value: float
    interval: tuple[float, float]
    logged_value: float  # The mean return as it was logged.
    baseline: float  # What the gain is measured from: that, with cut-off episodes continued.
    baseline_since: str | float | None  # When today's practice began, unless it is the whole log.
    gain: float  # In the objective, as the verdict is.
    gain_interval: tuple[float, float]
    objective: str  # The risk that it is judged by, or "mean".
    risk_weight: float | None
    objective_value: float
    objective_interval: tuple[float, float]
    objective_baseline: float
    mean_gain: float
    mean_gain_interval: tuple[float, float]
    ranges: dict[str, list[float]] | None  # How often the policy's own ranges held: without ties, and with them.
    gamma: float
    per: str  # What gamma is for, or "column" if each step has its own discount.
    horizon: int | None  # The steps that values are summed over, if there is a limit.
    episodes: int
    episodes_needed: int | None  # To end an inconclusive verdict, if more can and the gain is as estimated.
    tails: dict[str, dict[str, Any]] | None
    estimators: dict[str, float | None]
    support: dict[str, Any]
    distribution: dict[str, Any] | None
    diagnostics: dict[str, float | None]
    notes: list[str]
    uncertain: Uncertain = field(repr=False)  # The objective, for paired differences.
    weighed: Weighed = field(repr=False)  # For other columns and segments.

    def to_json(self) -> dict[str, Any]:
        """Strict JSON values: what is not finite is None."""
        return {entry.name: _strict(getattr(self, entry.name)) for entry in fields(self) if entry.repr}

    def text(self, *, details: bool = False) -> str:
        """The verdict, the gain and the reason, then what bears on them. ``details`` adds the diagnostics."""
        number = self._number

        def ranged(value: float, interval: Sequence[float]) -> str:
            return f"{number(value)}  (95%: {number(interval[0])} to {number(interval[1])})"

        so_far, discount = number(self.logged_value), described(self.gamma, self.per)
        continued = f"; {so_far} up to the cuts" * (so_far != number(self.baseline))
        rows = {
            "Gain": ranged(self.mean_gain, self.mean_gain_interval),
            "Policy": ranged(self.value, self.interval),
            "Log": f"{number(self.baseline)}  ({self.episodes:,} episodes, {discount}{continued})",
        }
        if (risk := self.weighed.candidate.risk).kind != "mean":
            shown = rounding(self.gain_interval[1] - self.gain_interval[0], self.objective_baseline)
            rows = {
                "Objective": f"{risk.words}, over whole episodes",
                "Gain": f"{shown(self.gain)}  (95%: {span(self.gain_interval, shown)})",
                "Policy": f"{shown(self.objective_value)}  (95%: {span(self.objective_interval, shown)})",
                "Log": shown(self.objective_baseline),
            } | {f"Mean {name.lower()}": row for name, row in rows.items()}
        for level, tail in (self.tails or {}).items():
            if details or (level == "0.1" and risk.kind == "mean"):
                own = ranged(tail["value"], tail["interval"])
                rows[f"Worst {float(level):.0%}"] = f"{own}, where the log's is {number(tail['baseline'])}"
        table = [f"{name:<12} {row}" for name, row in (rows | (self._details() if details else {})).items()]
        head = [f"Verdict: {self.verdict}. {self.reason}", *filter(None, [self.advice]), self._next_step()]
        return "\n".join([*head, "", *table, "", *(printable(f"- {note}") for note in self.notes)])

    @property
    def hidden_influence(self) -> str:
        """How little would overturn the gain, beside what the user knows. It is empty for randomised evidence."""
        if self.robustness is None:
            return ""
        said = (
            f"A hidden factor that explained {percent(self.robustness)} of what is unexplained, in the outcomes and in "
            f"the actions alike, could account for the whole {'gain' if self.gain > 0 else 'loss'}."
        )
        known = [f"{name} has {percent(share)}" for name, share in list(self.feature_strengths.items())[:2]]
        return said + f" By that measure, {in_words(known)}." * bool(known)

    def _next_step(self) -> str:
        steps = {
            "launch": "launch. The log's actions were randomised.",
            "test": f"test it first. The log is observational. {self.hidden_influence} A trial needs about "
            f"{self.trial_episodes or 0:,} episodes: see predict --trial 0.5.",
            "keep": f"keep today's practice. {self.hidden_influence}",
            "collect": "collect more evidence.",
        }
        return printable(f"Recommendation: {steps[self.recommendation]}".strip())

    def _details(self) -> dict[str, str]:
        number, support, own = self._number, self.support, self.diagnostics
        found = [f"{name.replace('_', ' ')} {number(x)}" for name, x in self.estimators.items() if x is not None]
        rows = {
            "Estimators": ", ".join(found),
            "Support": f"{support['effective_episodes']:,.0f} effective episodes "
            f"({support['effective_sample_size']:,.0f} for importance sampling), "
            f"{support['unsupported_share']:.1%} of the policy's steps unsupported",
            "Diagnostics": f"agrees with {own['agreement']:.1%} of logged actions",
        }
        if support["drift_share"]:
            rows["Support"] += f", {support['drift_share']:.1%} outside the log"
        if own["bellman_loss"] is not None:
            rows["Diagnostics"] += (
                f", Bellman loss {own['bellman_loss']:.3g}, own forecast {number(own['start_value'])}"
            )
        return rows

    def _number(self, value: float | None) -> str:
        """To the digits that the interval can support."""
        if value is None:
            return "none"
        width = max(self.interval[1] - self.interval[0], 1e-4 * abs(self.value)) or 1
        return f"{value:z,.{max(2 - math.floor(math.log10(width)), 0)}f}"


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
