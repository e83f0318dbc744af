"""The tables and the plots of each kind of result."""

import re
from collections.abc import Callable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from offrl.config.risk import Risk
from offrl.results.base import Result, Rows, folded, paragraph, ranged, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Plots = dict[str, Callable[["Axes"], None]]
COLOURS = {"better": "#15803d", "worse": "#b91c1c", "inconclusive": "#b45309"}
STEPS = {
    "launch": "launch it",
    "test": "test it first",
    "keep": "keep today's practice",
    "collect": "collect more evidence",
}


def _chart(name: str, *arguments: Any) -> Callable[["Axes"], None]:
    def draw(axes: "Axes") -> None:
        from offrl.results import charts  # It needs matplotlib.

        getattr(charts, name)(axes, *arguments)

    return draw


def _effects(effects: Mapping[str, Mapping[str, Any]]) -> Rows:
    return {
        label: {
            "today": x["baseline"],
            "policy": x["value"],
            **ranged("gain", x["gain"], x["gain_interval"]),
            "verdict": x.get("verdict"),
        }
        if x.get("judged", True)
        else {"today": x["baseline"], **ranged("gain", None, None), "verdict": "too few"}
        for label, x in effects.items()
    }


class Evaluation(Result):
    """Its parts are any ``segments`` and ``capacity``, the ``verdict``, and any ``frontier`` and ``outcomes``."""

    def _tables(self) -> dict[str, Rows]:
        if "returns" in self:  # It was played.
            return {
                "verdict": {
                    "mean": {
                        "log": self["logged_mean_return"],
                        **ranged("policy", self["mean_return"], self["interval"]),
                    }
                }
            }
        own = {x: self.get(f"objective_{x}", self[x]) for x in ("baseline", "value")}
        effects = {self["objective"]: self | own}
        if self["objective"] != "mean" and "objective_value" in self:
            effects["mean"] = self | {
                "gain": self["mean_gain"],
                "gain_interval": self["mean_gain_interval"],
                "verdict": None,
            }
        levels = self.get("capacity", {}).get("levels", ())
        today = {"today": self["frontier_baseline"]} if "frontier" in self else {}
        tables = {
            "segments": _effects(self.get("segments", {})),
            "capacity": {
                x["share"]: ranged("gain", x["gain"], x["gain_interval"]) | {"slot_worth": x["slot_worth"]}
                for x in levels
            },
            "verdict": _effects(effects),
            "frontier": today
            | {
                x["weight"]: {"mean": x["mean"], **ranged("tail", x["tail"], x["tail_interval"])}
                for x in self.get("frontier", ())
            },
            "outcomes": _effects(self.get("outcomes", {})),
        }
        return {name: rows for name, rows in tables.items() if rows}

    def _plots(self) -> Plots:
        if "returns" in self:
            return {"returns": _chart("returns", {"Policy": sorted(self["returns"])}, "Return", "Episodes")}
        plots, tables = Plots(), self._tables()
        for name, rows in tables.items():
            if name == "capacity":
                plots[name] = _chart(name, self[name]["levels"], self[name]["share"], "Gain per episode")
            elif name == "frontier":
                risk = Risk.of(self["objective"], self["risk_weight"])
                plots[name] = _chart(name, self[name], self["frontier_baseline"], risk, "Mean return")
            else:
                plots[name] = _chart("intervals", rows, "gain", "Gain over today, with its interval")
        if spread := self.get("distribution"):
            plots["returns"] = _chart(
                "returns", {"Today": spread["log"], "Policy": spread["policy"]}, "Return", "Episodes"
            )
        return plots

    def _html(self) -> str:
        if "verdict" not in self:
            return super()._html()
        verdict, titles = self["verdict"], {"segments": self.get("by"), "capacity": "share", "frontier": "risk weight"}
        head = f'<b style="color:{COLOURS[verdict]};font-size:1.3em">{escape(verdict.capitalize())}</b>'
        tables = sorted(self._tables().items(), key=lambda pair: pair[0] != "verdict")
        harm = f"It harms {self['by']} {', '.join(self['harmed'])}." if self.get("harmed") else ""
        limit = "The limit {text} is {verdict}.".format(**self["limit"]) if "limit" in self else ""
        lines = self["reason"], self["advice"] or "", harm, limit
        parts = [f"<p>{head}: {STEPS[self['recommendation']]}. The evidence is {escape(self['evidence'])}.</p>"]
        parts += [*map(paragraph, lines), *(table(titles.get(name) or "", rows) for name, rows in tables)]
        return "".join([*parts, folded("Notes", self["notes"])])


class Ranking(Result):
    """Its part is ``runs``."""

    def _tables(self) -> dict[str, Rows]:
        return {
            "runs": {
                x["run"]: {
                    "rank": x["rank"],
                    **ranged("value", x["value"], x["interval"]),
                    "verdict": x["details"].get("verdict"),
                }
                for x in self["runs"]
            }
        }

    def _plots(self) -> Plots:
        return {"runs": _chart("intervals", self._tables()["runs"], "value", "Value, with its interval")}

    def _html(self) -> str:
        return (
            paragraph(self.text.rpartition("\n")[2])
            + table("run", self._tables()["runs"])
            + folded("Notes", self["notes"])
        )


class Explained(Result):
    """Its parts are ``importance``, ``actions`` and any ``rules``."""

    def _tables(self) -> dict[str, Rows]:
        rules = {
            place: {"rule": x, "share": y["share"]}
            for place, (x, y) in enumerate(zip(self["rules"], self["rule_details"], strict=True), 1)
        }
        tables: dict[str, Rows] = {
            "importance": {name: {"importance": x} for name, x in self["importance"].items()},
            "actions": self["actions"],
        }
        return tables | ({"rules": rules} if rules else {})

    def _plots(self) -> Plots:
        return {"importance": _chart("bars", self["importance"], "Share of the importance")}

    def _html(self) -> str:
        return "".join(table(name * (name == "actions"), rows) for name, rows in self._tables().items()) + folded(
            "Notes", self["notes"]
        )


class Inspection(Result):
    """Its parts are ``columns`` and ``actions``."""

    def _tables(self) -> dict[str, Rows]:
        columns = {
            name: {"role": role, **self["features"].get(name, {}), "reason": _reason(self["reasons"].get(name))}
            for name, role in self["roles"].items()
        }
        return {
            "columns": columns,
            "actions": {
                x: {"transitions": count} for x, count in zip(self["action_labels"], self["action_counts"], strict=True)
            },
        }

    def _plots(self) -> Plots:
        return {
            "actions": _chart(
                "bars", dict(zip(self["action_labels"], self["action_counts"], strict=True)), "Transitions"
            )
        }

    def _html(self) -> str:
        size = paragraph(
            "{transitions:,} transitions in {episodes:,} episodes, with {num_actions:,} actions.".format(**self)
        )
        return (
            size
            + table("column", self._tables()["columns"])
            + "".join(paragraph(f"Warning: {x}") for x in self["warnings"])
        )


class Distribution(Result):
    """One case's return: its ``levels``, and each action's ``quantiles`` at those. Its part is ``quantiles``."""

    def _tables(self) -> dict[str, Rows]:
        rows = zip(self["levels"], *self["quantiles"].values(), strict=True)
        return {"quantiles": {level: dict(zip(self["quantiles"], row, strict=True)) for level, *row in rows}}

    def _plots(self) -> Plots:
        return {"quantiles": _chart("returns", self["quantiles"], "Return", "Chance")}


def _reason(text: str | None) -> str | None:
    return text and re.sub(r"^--field \w+", "it was named", text)
