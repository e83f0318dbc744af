"""An explanation, as JSON and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.explanations.groups import RowGroup
from offrl.explanations.rules import ShortRule
from offrl.online.scores import number, span
from offrl.ope import Estimate
from offrl.ope.breakdown.result import Spending
from offrl.printing import printable

SHOWN = 12  # The most features, and the most actions, that the text lists.


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    importance: Mapping[str, float]  # Largest first. They sum to 1.
    actions: tuple[str, ...]  # [A] titles.
    everyone: RowGroup
    groups: Mapping[str, tuple[RowGroup, ...]]  # By each of the most important features.
    rules: tuple[ShortRule, ...] = ()  # The first that applies decides. There are none if no feature can be spoken of.
    decided: tuple[RowGroup, ...] = ()  # The rows that each rule decides.
    matched: tuple[tuple[float, ...], ...] = ()  # The shares of those in which the policy, and the log, choose alike.
    agreement: float | None = None  # The share of rows in which the rules choose as the policy does.
    estimate: Estimate | None = None  # Of the rules.
    spending: Spending | None = None  # Of the rules, if the run has a limit.
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        judged = self.estimate.to_json() if self.estimate else {}
        details = zip(self.rules, self.decided, strict=True)
        return {
            "importance": dict(self.importance),
            "actions": self._shares(self.everyone),
            "groups": {
                name: [{"title": x.title, "share": x.share, "actions": self._shares(x)} for x in groups]
                for name, groups in self.groups.items()
            },
            "rules": [rule.sentence for rule in self.rules],
            "rule_details": [
                rule.to_json(self.actions) | {"share": x.share, "actions": self._shares(x)} for rule, x in details
            ],
            "agreement": self.agreement,
            **{f"rules_{key}": judged.get(key) for key in ("gain", "gain_interval", "verdict", "reason")},
            **limit_json("rules", self.spending),
            "notes": list(self.notes),
        }

    def text(self, own: Estimate | None = None, evidence: str = "the log", spent: Spending | None = None) -> str:
        """``own`` and ``spent`` are the policy's, to set beside those of the rules."""
        sections = {
            "What drives the decisions": self._importance(),
            "Who gets which action": self._actions(),
            "Rules that come near the policy": self._rules(own, evidence, spent),
        }
        parts = [
            "\n".join([title, *(f"  {printable(line)}".rstrip() for line in lines)])
            for title, lines in sections.items()
            if lines
        ]
        return "\n\n".join([*parts, "\n".join(f"- {printable(note)}" for note in self.notes)]).rstrip()

    def _shares(self, group: RowGroup) -> dict[str, dict[str, float]]:
        rows = zip(self.actions, group.policy, group.logged, strict=True)
        return {title: {"policy": policy, "logged": logged} for title, policy, logged in rows}

    def _importance(self) -> list[str]:
        rows, rest = list(self.importance.items())[:SHOWN], list(self.importance.values())[SHOWN:]
        rows += [(f"{len(rest):,} more", sum(rest))] if rest else []
        return _table([(name, f"{share:4.0%}", "#" * round(40 * share)) for name, share in rows])

    def _actions(self) -> list[str]:
        policy, logged = self.everyone.policy, self.everyone.logged
        shown = np.sort(np.argsort(-np.maximum(policy, logged), kind="stable")[:SHOWN])
        rows = [(self.actions[x], f"{policy[x]:6.0%}", f"{logged[x]:4.0%}") for x in shown]
        rows += [(f"{len(policy) - SHOWN:,} more", "", "")] * (len(policy) > SHOWN)
        lines = _table([("Action", "Policy", " Log"), *rows])
        where = [
            (x.title, f"{x.share:4.0%}", self._commonest(x.policy), self._commonest(x.logged))
            for groups in self.groups.values()
            for x in groups
        ]
        return lines + (
            ["", *_table([("Where", "Rows", "The policy mostly", "The log mostly"), *where])] if where else []
        )

    def _commonest(self, shares: Sequence[float]) -> str:
        order = np.argsort(-np.array(shares), kind="stable")[:2]
        return ", ".join(f"{self.actions[x]} ({shares[x]:.0%})" for x in order if shares[x] >= 0.005)

    def _rules(self, own: Estimate | None, evidence: str, spent: Spending | None) -> list[str]:
        if not self.rules:
            return []
        lines, each = [], zip(self.rules, self.decided, self.matched, strict=True)
        for place, (rule, rows, (policy, logged)) in enumerate(each, 1):
            lines.append(f"{place}. {rule.sentence}")
            lines.append(
                f"   {rows.share:.1%} of rows. The policy does so in {policy:.0%} of them, the log {logged:.0%}."
            )
        lines += ["", f"They agree with the policy in {self.agreement:.0%} of rows."]
        for name, found in ("The rules' gain over the log", self.estimate), ("The policy's own", own):
            if found:
                lines.append(f"{name}: {number(found.gain)} (95%: {span(found.gain_interval)}), {found.verdict}.")
        for name, total in ("the rules", self.spending), ("the policy", spent):
            if total:
                lines.append(f"By {name}, the limit {total.text} is {total.verdict}: it comes to {total.amount()}.")
        if self.estimate:
            unsure = self.estimate.verdict == "inconclusive"
            lines.append(f"Estimated from {evidence}." + f" {self.estimate.reason}" * unsure)
        return lines


def limit_json(whose: str, spending: Spending | None) -> dict[str, Any]:
    return {f"{whose}_limit": spending._asdict() | {"interval": list(spending.interval)}} if spending else {}


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]
