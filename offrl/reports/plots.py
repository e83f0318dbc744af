"""The report's plots, which draw on matplotlib axes, and the image that a page holds of one."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from offrl.config.limit import Limit
from offrl.evaluation.frontier import Frontier
from offrl.online.calibration import Calibration
from offrl.printing import printable
from offrl.reports.terms import Terms

POLICY, LOG, INK, FAINT = "#2563c9", "#d08a2e", "#4a5568", "#e6e9ef"
POINTS = 500

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name from a file may hold dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser's fonts have more scripts than matplotlib's.
    "svg.hashsalt": "offrl",
    "font.size": 9.5,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c3c9d4",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def image(draw: Callable[..., None], *arguments: Any) -> str:
    """What ``draw(axes, *arguments)`` plots, as the address of an SVG image that holds itself."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure, svg = Figure(figsize=(4.6, 2.8), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot(), *arguments)
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def curve(axes: Axes, rows: Sequence[Mapping[str, float]], name: str) -> None:
    points = np.array([(row["step"], row[name]) for row in rows if name in row])
    points = np.array([part.mean(0) for part in np.array_split(points, min(len(points), POINTS))])
    axes.plot(*points.T, color=POLICY, marker="o" if len(points) < 30 else "", markersize=3)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=5)
    axes.set(xlabel="Updates", xlim=(0, None))


def returns(axes: Axes, curves: Mapping[str, Sequence[float]], terms: Terms) -> None:
    """Two sets of evenly spaced quantiles."""
    for (label, values), color in zip(curves.items(), (LOG, POLICY), strict=True):
        shares = np.arange(len(values) + 1) / len(values)
        axes.step([values[0], *values], shares, where="post", color=color, lw=2, label=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=f"{_short(terms.reward)} per {terms.episode}", ylabel=f"{terms.episode.capitalize()}s at or below")
    _legend(axes)


def calibration(axes: Axes, found: Calibration) -> None:
    axes.plot([0, 1], [0, 1], color=INK, lw=1, ls="--", label="True quantiles")
    axes.fill_between(found.levels, found.below, found.at_or_below, color=POLICY, alpha=0.15, lw=0, label="Ties")
    axes.plot(found.levels, np.clip(found.levels, found.below, found.at_or_below), color=POLICY, lw=2, label="Policy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Level of the predicted quantile", ylabel="Returns below it")
    _legend(axes)


def trade_off(axes: Axes, curve: Sequence[Mapping[str, Any]], chosen: list[bool], limit: Limit, terms: Terms) -> None:
    costs, values = (np.array([point[key] for point in curve]) for key in ("cost", "value"))
    axes.vlines(costs, *np.array([point["interval"] for point in curve]).T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(costs, values, color=POLICY, marker="o", markersize=4, label="Policies")
    axes.plot(costs[chosen], values[chosen], "o", color=POLICY, markersize=11, fillstyle="none", label="Chosen")
    axes.axvline(limit.bound, color=LOG, ls="--", label="The limit")
    axes.set(xlabel=f"{_short(limit.expression)} per {terms.episode}", ylabel=_short(terms.reward))
    _legend(axes)


def capacity(axes: Axes, levels: Sequence[Mapping[str, Any]], share: float, terms: Terms) -> None:
    shares, gains, ends = (np.array([level[key] for level in levels]) for key in ("share", "gain", "gain_interval"))
    axes.vlines(100 * shares, *ends.T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(100 * shares, gains, color=POLICY, marker="o", markersize=4, label="Gain over today")
    axes.axvline(100 * share, color=LOG, ls="--", label="Your capacity")
    axes.set(xlabel="% of decisions", ylabel=f"{_short(terms.reward)} per {terms.episode}")
    _legend(axes)


def frontier(axes: Axes, curve: Frontier, terms: Terms) -> None:
    means, tails, weights, ends = (
        np.array([x[key] for x in curve.points]) for key in ("mean", "tail", "weight", "tail_interval")
    )
    axes.vlines(means, *ends.T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(means, tails, color=POLICY, marker="o", markersize=4, label="By weight")
    served = weights == curve.risk.weight
    axes.plot(means[served], tails[served], "o", color=POLICY, markersize=11, fillstyle="none", label="Served")
    axes.plot(curve.today["mean"], curve.today["tail"], "s", color=LOG, label="Today")
    for point in zip(weights, means, tails, strict=True):
        axes.annotate(f"{point[0]:g}", point[1:], (6, 5), textcoords="offset points", fontsize=8)
    axes.margins(0.08)
    axes.set(xlabel=f"Mean {_short(terms.reward)} per {terms.episode}", ylabel=curve.rows()[0][3])
    _legend(axes)


def _short(name: str) -> str:
    return printable(name if len(name) <= 36 else f"{name[:35]}…")


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, handlelength=1.4)
