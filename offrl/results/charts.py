"""The plots that results and the report share. Each draws JSON values on matplotlib axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from offrl.config.risk import Risk
from offrl.printing import printable

POLICY, LOG, INK, FAINT = "#2563c9", "#d08a2e", "#4a5568", "#e6e9ef"
OTHERS = ("#15803d", "#b91c1c", "#7c3aed", "#0e7490", "#be185d", INK)
MOST_ROWS = 20
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name from a file may hold dollar signs.
    "text.usetex": False,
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


def drawn(draw: Callable[[Axes], None], axes: Axes | None) -> Axes:
    from matplotlib import pyplot  # It picks a backend, which a report has no use for.

    # A notebook's first figure turns on the showing of figures, which leaving the style would undo.
    figure = None if axes else pyplot.figure(figsize=(6, 3.2), layout="constrained")
    with matplotlib.rc_context(STYLE):
        axes = figure.add_subplot() if figure else axes
        assert axes
        draw(axes)
    return axes


def intervals(axes: Axes, rows: Mapping[Any, Mapping[str, Any]], key: str, title: str) -> None:
    shown = list(rows.items())[:MOST_ROWS]
    for place, (_, row) in enumerate(shown):
        if row["low"] is not None and row["high"] is not None:
            axes.hlines(place, row["low"], row["high"], color=POLICY, alpha=0.3, lw=6)
        if row[key] is not None:
            axes.plot(row[key], place, "o", color=POLICY)
    if key == "gain":
        axes.axvline(0, color=LOG, ls="--")
    _rows(axes, [str(label) for label, _ in shown], title)


def bars(axes: Axes, amounts: Mapping[str, float], title: str) -> None:
    labels = sorted(amounts, key=lambda x: -amounts[x])[:MOST_ROWS]
    axes.barh(range(len(labels)), [amounts[x] for x in labels], color=POLICY)
    _rows(axes, labels, title)


def returns(axes: Axes, curves: Mapping[str, Sequence[float]], title: str, whose: str) -> None:
    """Sets of evenly spaced quantiles."""
    lines = []
    for values, color in zip(curves.values(), (LOG, POLICY, *OTHERS), strict=False):
        lines += axes.step(
            [values[0], *values], np.arange(len(values) + 1) / len(values), where="post", color=color, lw=2
        )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=title, ylabel=f"{whose} at or below")
    legend(axes, lines, list(map(short, curves))[: len(lines)])


def capacity(axes: Axes, levels: Sequence[Mapping[str, Any]], share: float, title: str) -> None:
    shares, gains, ends = (np.array([level[key] for level in levels]) for key in ("share", "gain", "gain_interval"))
    axes.vlines(100 * shares, *ends.T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(100 * shares, gains, color=POLICY, marker="o", markersize=4, label="Gain over today")
    axes.axvline(100 * share, color=LOG, ls="--", label="Your capacity")
    axes.set(xlabel="% of decisions", ylabel=title)
    legend(axes)


def frontier(
    axes: Axes, points: Sequence[Mapping[str, Any]], today: Mapping[str, float], risk: Risk, title: str
) -> None:
    means, tails, weights, ends = (
        np.array([x[key] for x in points]) for key in ("mean", "tail", "weight", "tail_interval")
    )
    axes.vlines(means, *ends.T, color=POLICY, alpha=0.2, lw=4)
    axes.plot(means, tails, color=POLICY, marker="o", markersize=4, label="By weight")
    served = weights == risk.weight
    axes.plot(means[served], tails[served], "o", color=POLICY, markersize=11, fillstyle="none", label="Served")
    axes.plot(today["mean"], today["tail"], "s", color=LOG, label="Today")
    for place, point in enumerate(zip(weights, means, tails, strict=True)):  # Neighbours may all but coincide.
        axes.annotate(f"{point[0]:g}", point[1:], (7, -12 if place % 2 else 6), textcoords="offset points", fontsize=8)
    axes.margins(0.08)
    axes.set(xlabel=title, ylabel=risk.title)
    legend(axes)


def short(name: str) -> str:
    return printable(name if len(name) <= 36 else f"{name[:35]}…")


def legend(axes: Axes, *entries: Any) -> None:
    axes.legend(*entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, handlelength=1.4)


def _rows(axes: Axes, labels: Sequence[str], title: str) -> None:
    axes.set_yticks(range(len(labels)), list(map(short, labels)), parse_math=False, usetex=False)
    axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
