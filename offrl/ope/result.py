"""What an evaluation from logs finds, as JSON and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from offrl.intervals import Uncertain

Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    """Values are expected returns from the log's start states, discounted by ``gamma``. Intervals are 95%."""

    verdict: Verdict
    reason: str
    advice: str | None  # What would help most, if the verdict is inconclusive.
    value: float
    interval: tuple[float, float]
    logged_value: float  # The mean return as it was logged.
    baseline: float  # What the gain is measured from: that, with cut-off episodes continued.
    gain: float
    gain_interval: tuple[float, float]
    gamma: float
    horizon: int | None  # The steps that values are summed over, if there is a limit.
    episodes: int
    episodes_needed: int | None  # To end an inconclusive verdict, if more can and the gain is as estimated.
    tails: dict[str, dict[str, Any]] | None
    estimators: dict[str, float | None]
    support: dict[str, Any]
    distribution: dict[str, Any] | None
    diagnostics: dict[str, float | None]
    notes: list[str]
    evidence: Uncertain = field(repr=False)  # For paired differences.

    def to_json(self) -> dict[str, Any]:
        """Strict JSON values: what is not finite is None."""
        return {entry.name: _strict(getattr(self, entry.name)) for entry in fields(self) if entry.repr}

    def text(self, *, details: bool = False) -> str:
        """The verdict, the gain and the reason, then what bears on them. ``details`` adds the diagnostics."""
        number = self._number

        def ranged(value: float, interval: Sequence[float]) -> str:
            return f"{number(value)}  (95%: {number(interval[0])} to {number(interval[1])})"

        so_far = number(self.logged_value)
        continued = f"; {so_far} up to the cuts" * (so_far != number(self.baseline))
        rows = {
            "Gain": ranged(self.gain, self.gain_interval),
            "Policy": ranged(self.value, self.interval),
            "Log": f"{number(self.baseline)}  ({self.episodes:,} episodes, gamma {self.gamma:g}{continued})",
        }
        for level, tail in (self.tails or {}).items():
            if details or level == "0.1":
                own = ranged(tail["value"], tail["interval"])
                rows[f"Worst {float(level):.0%}"] = f"{own}, where the log's is {number(tail['baseline'])}"
        table = [f"{name:<12} {row}" for name, row in (rows | (self._details() if details else {})).items()]
        head = [f"Verdict: {self.verdict}. {self.reason}", *([self.advice] if self.advice else [])]
        return "\n".join([*head, "", *table, "", *(f"- {note}" for note in self.notes)])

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
        if support["drift_share"] is not None:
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
