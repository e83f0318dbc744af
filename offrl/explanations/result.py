"""An explanation, as JSON and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from offrl.data.store import Flags, Indices
from offrl.explanations.rules import Clause
from offrl.ope import Estimate
from offrl.ope.breakdown.result import Spending
from offrl.printing import aligned, number, printable, span

SHOWN = 12  # The most features, and the most actions, that the text lists.


class RowGroup(NamedTuple):
    """Who gets which action, from the policy and in the log."""

    title: str
    share: float  # Of all rows.
    policy: list[float]  # [A], of the group's rows.
    logged: list[float]  # [A]

    @classmethod
    def of(cls, title: str, rows: Flags, chosen: Indices, logged: Indices, actions: int) -> "RowGroup":
        policy, log = (np.bincount(x[rows], minlength=actions) / max(rows.sum(), 1) for x in (chosen, logged))
        return cls(title, float(rows.mean()), policy.tolist(), log.tolist())

    def commonest(self, count: int) -> Indices:
        """The actions that the policy or the log takes most, in their own order."""
        return np.sort(np.argsort(-np.maximum(self.policy, self.logged), kind="stable")[:count])


class ShortRule(NamedTuple):
    clause: Clause
    sentence: str
    rows: RowGroup  # Those that it decides.
    like_policy: float  # The share of them in which the policy chooses alike,
    like_log: float  # and the log.


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    importance: Mapping[str, float]  # Largest first. They sum to 1.
    actions: tuple[str, ...]  # [A] titles.
    everyone: RowGroup
    groups: Mapping[str, tuple[RowGroup, ...]]  # By each of the most important features.
    rules: tuple[ShortRule, ...] = ()  # The first that applies decides. There are none if no feature can be spoken of.
    agreement: float | None = None  # The share of rows in which the rules choose as the policy does.
    estimate: Estimate | None = None  # Of the rules.
    spending: Spending | None = None  # Of the rules, if the run has a limit.
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        estimate = self.estimate.to_json() if self.estimate else {}
        return {
            "importance": dict(self.importance),
            "actions": self._shares(self.everyone),
            "groups": {name: [{"title": x.title} | self._rows(x) for x in each] for name, each in self.groups.items()},
            "rules": [rule.sentence for rule in self.rules],
            "rule_details": [self._clause(rule.clause) | self._rows(rule.rows) for rule in self.rules],
            "agreement": self.agreement,
            **{f"rules_{key}": estimate.get(key) for key in ("gain", "gain_interval", "verdict", "reason")},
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
        parts = [[title, *(f"  {line}" for line in lines)] for title, lines in sections.items() if lines]
        parts.append([f"- {note}" for note in self.notes])
        return "\n\n".join("\n".join(printable(line).rstrip() for line in part) for part in parts if part)

    def _clause(self, clause: Clause) -> dict[str, Any]:
        first, *others = (self.actions[action] for action in clause.actions)
        return {"conditions": [x.to_json() for x in clause.conditions], "action": first, "fallbacks": others}

    def _rows(self, group: RowGroup) -> dict[str, Any]:
        return {"share": group.share, "actions": self._shares(group)}

    def _shares(self, group: RowGroup) -> dict[str, dict[str, float]]:
        rows = zip(self.actions, group.policy, group.logged, strict=True)
        return {title: {"policy": policy, "logged": logged} for title, policy, logged in rows}

    def _importance(self) -> list[str]:
        rows, rest = list(self.importance.items())[:SHOWN], list(self.importance.values())[SHOWN:]
        rows += [(f"{len(rest):,} more", sum(rest))] if rest else []
        return aligned([(name, f"{share:4.0%}", "#" * round(40 * share)) for name, share in rows], header=False)

    def _actions(self) -> list[str]:
        policy, logged = self.everyone.policy, self.everyone.logged
        rows = [(self.actions[x], f"{policy[x]:6.0%}", f"{logged[x]:4.0%}") for x in self.everyone.commonest(SHOWN)]
        rows += [(f"{len(policy) - SHOWN:,} more", "", "")] * (len(policy) > SHOWN)
        lines = aligned([("Action", "Policy", " Log"), *rows])
        if groups := [x for each in self.groups.values() for x in each]:
            where = [(x.title, f"{x.share:4.0%}", self._commonest(x.policy), self._commonest(x.logged)) for x in groups]
            lines += ["", *aligned([("Where", "Rows", "The policy mostly", "The log mostly"), *where])]
        return lines

    def _commonest(self, shares: Sequence[float]) -> str:
        order = np.argsort(-np.array(shares), kind="stable")[:2]
        return ", ".join(f"{self.actions[x]} ({shares[x]:.0%})" for x in order if shares[x] >= 0.005)

    def _rules(self, own: Estimate | None, evidence: str, spent: Spending | None) -> list[str]:
        if not self.rules:
            return []
        lines = []
        for place, rule in enumerate(self.rules, 1):
            alike = f"The policy does so in {rule.like_policy:.0%} of them, the log {rule.like_log:.0%}."
            lines += [f"{place}. {rule.sentence}", f"   {rule.rows.share:.1%} of rows. {alike}"]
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
