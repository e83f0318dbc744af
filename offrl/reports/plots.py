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
from offrl.reports.terms import Terms
from offrl.results import charts
from offrl.results.charts import INK, LOG, POLICY, STYLE, legend, short

POINTS = 500
# The browser's fonts have more scripts than matplotlib's.
_STYLE: dict[Any, Any] = STYLE | {"svg.fonttype": "none", "svg.hashsalt": "offrl"}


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
    charts.returns(axes, curves, _per_episode(terms), f"{terms.episode.capitalize()}s")


def calibration(axes: Axes, found: Calibration) -> None:
    axes.plot([0, 1], [0, 1], color=INK, lw=1, ls="--", label="True quantiles")
    axes.fill_between(found.levels, found.below, found.at_or_below, color=POLICY, alpha=0.15, lw=0, label="Ties")
    axes.plot(found.levels, np.clip(found.levels, found.below, found.at_or_below), color=POLICY, lw=2, label="Policy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Level of the predicted quantile", ylabel="Returns below it")
    legend(axes)


def trade_off(axes: Axes, curve: Sequence[Mapping[str, Any]], chosen: list[bool], limit: Limit, terms: Terms) -> None:
    costs, values = (np.array([point[key] for point in curve]) for key in ("cost", "value"))
    axes.vlines(costs, *np.array([point["interval"] for point in curve]).T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(costs, values, color=POLICY, marker="o", markersize=4, label="Policies")
    axes.plot(costs[chosen], values[chosen], "o", color=POLICY, markersize=11, fillstyle="none", label="Chosen")
    axes.axvline(limit.bound, color=LOG, ls="--", label="The limit")
    axes.set(xlabel=f"{short(limit.expression)} per {terms.episode}", ylabel=short(terms.reward))
    legend(axes)


def capacity(axes: Axes, levels: Sequence[Mapping[str, Any]], share: float, terms: Terms) -> None:
    charts.capacity(axes, levels, share, _per_episode(terms))


def frontier(axes: Axes, curve: Frontier, terms: Terms) -> None:
    charts.frontier(axes, curve.points, curve.today, curve.risk, f"Mean {_per_episode(terms)}")


def _per_episode(terms: Terms) -> str:
    return f"{short(terms.reward)} per {terms.episode}"
