"""The tables of ``policy_quality.py``, and the marks that the default is held to.

A task's *cell* holds, for each contender and seed, a result for each of the contender's settings.
"""

import numpy as np

from benchmarks.harness.records import table
from benchmarks.worlds.tasks import HALVES

RIVALS = ("lightgbm", "cql", "bcq")
CONTENDERS = ("behavior", "default", "cloning", *RIVALS)


def best(runs):
    """Over the seeds, the mean score of the setting that is best in hindsight, and its standard error."""
    scores = np.array([[setting["score"] for setting in run] for run in runs.values()])
    own = scores[:, scores.mean(0).argmax()]
    between = own.std(ddof=1) / len(own) ** 0.5 if len(own) > 1 else 0
    return own.mean(), max(between, next(iter(runs.values()))[0]["error"])


def mean(runs, key):
    return np.mean([run[0][key] for run in runs.values() if key in run[0]])


def level(cell, others):
    """Whether the default is within two standard errors of the best of them, or above it."""
    (own, error), (theirs, noise) = best(cell["default"]), max(best(cell[who]) for who in others if who in cell)
    return own >= theirs - 2 * np.hypot(error, noise)


def forecasts_truly(cell):
    forecast, value, spread = (mean(cell["default"], key) for key in ("forecast", "value", "spread"))
    return abs(forecast - value) <= 0.1 * max(abs(value), spread)


def true_gain(cell):
    """Of the policy that was evaluated."""
    return cell["default"]["0"][0]["value"] - mean(cell["behavior"], "value")


def holds(cell):
    (first,) = cell["default"]["0"]
    return first["low"] <= true_gain(cell) <= first["high"]


# Each needs the results of one of those contenders.
MARKS = {
    "no worse than the behaviour policy and cloning": (("cloning",), lambda cell: level(cell, ("behavior", "cloning"))),
    "level with the best rival": (RIVALS, lambda cell: level(cell, RIVALS)),
    "true forecast": (("default",), forecasts_truly),
    "the interval holds the gain": (("default",), holds),
}


def scores(cells):
    contenders = list(dict.fromkeys([*CONTENDERS, *(who for cell in cells.values() for who in cell)]))
    contenders.remove("default")
    rows = []
    for name, cell in cells.items():
        others = [f"{best(cell[who])[0]:.4g}" if who in cell else "" for who in contenders]
        rows.append([f"`{name}`", *others, "{:.4g} ± {:.2g}".format(*best(cell["default"]))])
    return table(["task", *contenders, "default"], rows)


def claims(cells):
    rows = []
    for name, cell in cells.items():
        runs, (first,) = cell["default"], cell["default"]["0"]
        forecast = f"{mean(runs, 'forecast'):.4g} / {mean(runs, 'value'):.4g}"
        interval = f"{first['low']:.3g} to {first['high']:.3g}"
        seconds = f"{first['seconds']:.0f}"
        rows.append([f"`{name}`", forecast, first["verdict"], interval, f"{true_gain(cell):.3g}", seconds])
    return table(["task", "forecast / truth", "verdict", "interval", "true gain", "CPU s"], rows)


def summary(recorded):
    names = [name for half in HALVES.values() for name in half]
    cells = {name: recorded[name] for name in names if {"default", "behavior"} <= recorded.get(name, {}).keys()}
    if not cells:
        return "The tables need the default's results and the behaviour policy's."
    lines = []
    for mark, (needed, meets) in MARKS.items():
        met = {name: meets(cell) for name, cell in cells.items() if cell.keys() & set(needed)}
        missed = ", ".join(name for name in met if not met[name])
        lines.append(f"{mark}: {sum(met.values())} of {len(met)}." + f" Not: {missed}" * bool(missed))
    return "\n\n".join([scores(cells), claims(cells), "\n".join(lines)])
