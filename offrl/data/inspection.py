"""``inspect``: what a log holds, and how each of its columns is read."""

import textwrap
from collections.abc import Sequence
from typing import Any, Unpack

from offrl.config.keywords import Reading, with_keywords
from offrl.data.finding import Source
from offrl.data.loading import load_dataset
from offrl.data.summary import roles, summarise
from offrl.results.kinds import Inspection

_BAR = 30
_ACTIONS_SHOWN = 30


@with_keywords
def inspect(data: Source, **reading: Unpack[Reading]) -> Inspection:
    """Check a frame or a file, and say what it holds. Returns what ``offrl inspect --json`` prints."""
    log = load_dataset(data, **reading)
    summary = summarise(log) | roles(log)
    return Inspection(summary, _describe(summary))


def _describe(summary: dict[str, Any]) -> str:
    counts, probabilities = summary["action_counts"], summary["action_probs"]
    files = len(summary["sources"])
    facts = {
        "Layout": summary["layout"] + (f", in {files:,} files" if files > 1 else ""),
        "Environment": summary["env_id"],
        "Episodes": "{episodes:,} ({terminated:,} terminated, {truncated:,} truncated)".format(**summary),
        "Transitions": f"{summary['transitions']:,}",
        "Left out": summary["left_out"]
        and f"{summary['left_out']:,} (the last step of a truncated episode, where its next observation is not logged)",
        **{name.replace("o", "O", 1): _leaf(leaf) for name, leaf in summary["observations"].items()},
        "Features": textwrap.shorten(", ".join(summary["feature_names"]), 400),
        "Actions": f"{len(counts):,}, of which {sum(map(bool, counts)):,} occur"
        + (", with masks" if summary["action_masks"] else ""),
        "Action probabilities": _spread(probabilities) if probabilities else "not logged",
        "Rewards": _spread(summary["rewards"]),
        "Episode lengths": _spread(summary["lengths"]),
        "Returns": _spread(summary["returns"]),
    }
    width = max(map(len, facts))
    lines = [f"{name:<{width}}  {fact}" for name, fact in facts.items() if fact]

    lines += ["", "What each column or array is used for", *_roles(summary), "", "To train with these roles:"]
    lines.append(f"  {summary['command']}")

    bins = summary["returns"]["histogram"]
    ranges = [" to ".join(dict.fromkeys(_number(each[end]) for end in ("low", "high"))) for each in bins]
    lines += ["", "Episodes by return", *_bars(ranges, [each["episodes"] for each in bins])]

    names = summary["action_labels"]
    shown = sorted(sorted(range(len(counts)), key=lambda index: -counts[index])[:_ACTIONS_SHOWN])
    title = "Transitions by action" + (f" (the {len(shown)} most common)" if len(shown) < len(counts) else "")
    lines += ["", title, *_bars([names[i] for i in shown], [counts[i] for i in shown], sum(counts)), ""]
    lines += [f"Warning: {warning}" for warning in summary["warnings"]] or ["No warnings."]
    # Names come from the file, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def _spread(statistics: dict[str, float]) -> str:
    mean, std, low, high = (_number(statistics[name]) for name in ("mean", "std", "min", "max"))
    return f"mean {mean}, standard deviation {std}, from {low} to {high}"


def _roles(summary: dict[str, Any]) -> list[str]:
    rows = []
    for name, role in summary["roles"].items():
        feature, notes = summary["features"].get(name, {}), [summary["reasons"].get(name, "")]
        notes += [f"{feature['levels']:,} levels"] if feature.get("levels") else []
        notes += [f"{feature['missing']:.1%} missing"] if feature.get("missing") else []
        rows.append((name, role, ", ".join(filter(None, notes))))
    widths = [min(max((len(row[place]) for row in rows), default=0), 40) for place in (0, 1)]
    return [f"  {name:<{widths[0]}}  {role:<{widths[1]}}  {notes}".rstrip() for name, role, notes in rows]


def _leaf(leaf: dict[str, Any]) -> str:
    return f"one of {leaf['states']:,} states" if leaf["states"] else f"{leaf['dtype']} {leaf['shape']}"


def _bars(labels: Sequence[str], counts: Sequence[int], total: int | None = None) -> list[str]:
    width, most = max(map(len, labels)), max(counts)
    return [
        f"  {label:>{width}}  {count:>{len(f'{most:,}')},}  {count / (total or sum(counts)):>6.1%}  "
        f"{'#' * -(-_BAR * count // most)}".rstrip()
        for label, count in zip(labels, counts, strict=True)
    ]
