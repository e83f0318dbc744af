"""What an evaluation from logs finds, as JSON and as text."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from offrl.evaluation.offline.intervals import Uncertain

Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    """Values are expected returns from the log's start states, discounted by ``gamma``. Intervals are 95%."""

    verdict: Verdict
    reason: str
    value: float
    interval: tuple[float, float]
    logged_value: float  # The mean return as it was logged.
    baseline: float  # What the gain is measured from: that, with cut-off episodes continued.
    gain: float
    gain_interval: tuple[float, float]
    gamma: float
    horizon: int | None  # The steps that values are summed over, if there is a limit.
    episodes: int
    estimators: dict[str, float | None]
    support: dict[str, Any]
    distribution: dict[str, Any] | None
    diagnostics: dict[str, float | None]
    notes: list[str]
    evidence: Uncertain = field(repr=False)  # For paired differences.

    def to_json(self) -> dict[str, Any]:
        """Strict JSON values: what is not finite is None."""
        return {entry.name: _strict(getattr(self, entry.name)) for entry in fields(self) if entry.repr}

    def text(self) -> str:
        """A short account, verdict first."""
        number, support = self._number, self.support
        continued = f"; {number(self.logged_value)} up to the cuts" * (
            number(self.logged_value) != number(self.baseline)
        )
        rows = {
            "Policy": f"{number(self.value)}  (95%: {' to '.join(map(number, self.interval))})",
            "Log": f"{number(self.baseline)}  ({self.episodes:,} episodes, gamma {self.gamma:g}{continued})",
            "Gain": f"{number(self.gain)}  (95%: {' to '.join(map(number, self.gain_interval))})",
            "Estimators": ", ".join(f"{name.replace('_', ' ')} {number(x)}" for name, x in self.estimators.items()),
            "Support": f"{support['effective_episodes']:,.0f} effective episodes "
            f"({support['effective_sample_size']:,.0f} for importance sampling), "
            f"{support['unsupported_share']:.1%} of the policy's steps unsupported",
        }
        if self.distribution is not None:
            tails = self.distribution["cvar"]
            rows[f"Worst {tails['levels'][1]:.0%}"] = (
                f"policy {number(tails['policy'][1])}, log {number(tails['log'][1])}"
            )
        own = self.diagnostics
        rows["Diagnostics"] = f"agrees with {own['agreement']:.1%} of logged actions"
        if own["bellman_loss"] is not None:
            rows["Diagnostics"] += (
                f", Bellman loss {own['bellman_loss']:.3g}, own forecast {number(own['start_value'])}"
            )
        table = [f"{name:<12} {row}" for name, row in rows.items()]
        notes = [f"- {note}" for note in self.notes]
        return "\n".join([f"Verdict: {self.verdict}. {self.reason}", "", *table, "", *notes])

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
