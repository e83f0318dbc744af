"""Outcomes and segments, as JSON and as text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from offrl.config.limit import Limit
from offrl.data.names import listing
from offrl.intervals import Uncertain, side, within
from offrl.printing import aligned, printable, rounding


@dataclass(frozen=True, kw_only=True)
class Effect:
    """What the policy does to one outcome, or to the rewards of one segment."""

    value: float
    interval: tuple[float, float]
    baseline: float
    gain: float
    gain_interval: tuple[float, float]
    verdict: str = "inconclusive"  # An outcome is "higher" or "lower", since only the user knows which is better.
    episodes: int | None = None  # In a segment.
    judged: bool = True  # If not, the intervals are all that the rewards allow.

    @classmethod
    def of(cls, value: Uncertain, baseline: Uncertain, limits: tuple[float, float], level: float = 0.95) -> "Effect":
        """The value lies within the ``limits``."""
        value = value.clipped(*limits)
        return cls(
            value=value.mean,
            interval=within(value.interval(level), *limits),
            baseline=baseline.mean,
            gain=value.mean - baseline.mean,
            gain_interval=value.gain_interval(baseline, limits, level),
        )

    def called(self, verdict: str) -> "Effect":
        return replace(self, verdict=verdict)

    def directed(self) -> "Effect":
        """As an outcome, by its interval."""
        return self.called(("inconclusive", "higher", "lower")[side(self.gain_interval)])

    def to_json(self) -> dict[str, Any]:
        figures = {name: list(x) if isinstance(x, tuple) else x for name, x in vars(self).items()}
        return {
            name: x for name, x in figures.items() if self.episodes is not None or name not in ("episodes", "judged")
        }

    def figures(self) -> tuple[str, str, str, str]:
        """The log's, the policy's, the gain and its interval, to the digits that the interval can support."""
        if not self.judged:
            return rounding(abs(self.baseline))(self.baseline), "", "", "too few to judge"
        low, high = self.gain_interval
        shown = rounding(high - low, self.value)
        interval = f"{shown(low, '+')} to {shown(high, '+')}"
        return shown(self.baseline), shown(self.value), shown(self.gain, "+"), interval


class Spending(NamedTuple):
    """What the expression of a run's limit comes to."""

    text: str
    verdict: str  # "kept" or "broken", after "probably" if the interval takes in the bound.
    value: float
    interval: tuple[float, float]

    def amount(self) -> str:
        low, high = self.interval
        shown = rounding(high - low, self.value)
        return f"{shown(self.value)} (likely {shown(low)} to {shown(high)})"


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    outcomes: Mapping[str, Effect] = field(default_factory=dict)
    limit: str = ""
    by: str | None = None
    segments: Mapping[str, Effect] = field(default_factory=dict)
    level: float = 0.95  # Of each segment's intervals.
    notes: tuple[str, ...] = ()

    @property
    def harmed(self) -> list[str]:
        return [label for label, effect in self.segments.items() if effect.verdict == "worse"]

    @property
    def spending(self) -> Spending | None:
        if not self.limit:
            return None
        expression, bound, sign = Limit.of(self.limit)
        effect, slack = self.outcomes[expression], 1e-4 * (abs(bound) + abs(self.outcomes[expression].baseline))
        low, value, high = sorted(sign * (x - bound) - slack for x in (effect.value, *effect.interval))
        verdict = "kept" if high <= 0 else "broken" if low > 0 else "probably kept" if value <= 0 else "probably broken"
        return Spending(self.limit, verdict, effect.value, effect.interval)

    @property
    def warnings(self) -> list[str]:
        """What is said beside the verdict."""
        lines = [f"The policy harms episodes that start with {self.by} {listing(self.harmed)}."] * bool(self.harmed)
        if found := self.spending:
            lines.append(f"The limit {found.text} is {found.verdict}: it comes to {found.amount()}.")
        return list(map(printable, lines))

    def to_json(self) -> dict[str, Any]:
        outcomes, segments = (
            {name: x.to_json() for name, x in each.items()} for each in (self.outcomes, self.segments)
        )
        about = {"by": self.by, "segments": segments, "segment_level": self.level, "harmed": self.harmed}
        limit = {"limit": found._asdict() | {"interval": list(found.interval)}} if (found := self.spending) else {}
        return ({"outcomes": outcomes} if outcomes else {}) | limit | (about if segments else {})

    def text(self) -> str:
        blocks = []
        if self.outcomes:
            rows = [(name, *effect.figures(), effect.verdict) for name, effect in self.outcomes.items()]
            blocks.append(aligned([("Outcome", "Log", "Policy", "Change", "95% interval", "Verdict"), *rows]))
        if self.by:
            heads = (
                f"By {self.by}",
                "Episodes",
                "Log",
                "Policy",
                "Gain",
                f"{100 * self.level:.3g}% interval",
                "Verdict",
            )
            parts = [(label, f"{x.episodes:,}", *x.figures(), x.verdict) for label, x in self.segments.items()]
            blocks.append(
                aligned([heads, *parts])
                + ["These intervals are widened to allow for their number."] * (self.level > 0.95)
            )
        return "\n\n".join("\n".join(block) for block in blocks)
