"""How the new steps of a log differ from the log that an earlier run learnt from."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offrl.data.cells import Array
from offrl.data.dataset import Dataset
from offrl.data.names import listing
from offrl.data.schema import Encoding, Feature
from offrl.data.splits import some_rows
from offrl.data.store import spread
from offrl.runs.backfill import fingerprints_of, summary_of
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.run import Run

logger = logging.getLogger(__name__)

# A change is drift if it is this many standard deviations of one row, and this many standard errors.
SMALLEST, SUREST = 0.2, 3.5
SAMPLED_VALUES, MOST_SAID = 2**24, 8


def drift(old: Run, data: Dataset) -> dict[str, Any]:
    """JSON values. ``data`` is in the old run's schema, with any new categories and actions after the old ones."""
    leaves, (record, encodings) = old.architecture.fields, summary_of(old)
    store, new = data.store, _new_steps(old, data)
    titles, known = data.schema.actions.titles, old.architecture.actions
    pairs = [zip(a.features, b.features, strict=True) for a, b in zip(leaves, data.schema.leaves, strict=True)]
    levels = {b.name: list(b.levels[len(a.levels) :]) for pair in pairs for a, b in pair if a.levels != b.levels}
    facts: dict[str, Any] = {"new_steps": len(new), "new_actions": list(titles[known:]), "new_categories": levels}
    facts |= {"features": {}, "actions": None, "reward": None}
    if not len(new):
        return facts
    # The steps of one episode are alike, so each episode counts as one observation.
    error = math.sqrt(1 / len(np.unique(store.episodes[new])) + 1 / record.episodes)
    for leaf, fitted in zip(data.schema.leaves, encodings, strict=True):
        rows = store.rows[new[some_rows(len(new), SAMPLED_VALUES // max(len(fitted), 1))]]
        columns = store.observations[leaf.key][rows].reshape(len(rows), -1).T if fitted else ()
        for place, (encoding, column) in enumerate(zip(fitted, columns, strict=True)):
            feature = leaf.features[place] if leaf.features else Feature(name=f"{leaf.label}[{place}]")
            facts["features"][feature.name] = _largest(_feature(feature, encoding, column), error)
    if record.reward:
        before = np.pad(record.action_counts, (0, len(titles) - known)) / record.transitions
        now = np.bincount(store.actions[new], minlength=len(titles)) / len(new)
        facts["actions"] = _largest(_shares([f"share of {title!r}" for title in titles], before, now), error)
        facts["reward"] = _largest(_moments(store.rewards[new], *record.reward), error)
    return facts


def announce_start(run: Run) -> None:
    if not (facts := run.drift):
        return
    logger.info(
        "Starting from %s. The log has %s steps that it did not learn from.", run.origin, f"{facts['new_steps']:,}"
    )
    if facts["new_actions"]:
        logger.info("New actions: %s.", listing(map(repr, facts["new_actions"])))
    for name, levels in facts["new_categories"].items():
        logger.info("New in %s: %s.", name, listing(map(repr, levels), 10))
    changes = [("the reward", facts["reward"]), ("the actions", facts["actions"])]
    changes += sorted(facts["features"].items(), key=lambda item: -item[1]["size"])
    drifted = [(name, change) for name, change in changes if change and change["drifted"]]
    for name, change in drifted[:MOST_SAID]:
        before, now = (format(change[x], ".1%" if "share" in change["measure"] else ".4g") for x in ("before", "now"))
        logger.warning("Drift in %s: the %s was %s, and is %s in the new steps.", name, change["measure"], before, now)
    if drifted[MOST_SAID:]:
        logger.warning("Also drifted: %s.", listing(name for name, _ in drifted[MOST_SAID:]))
    if facts["new_steps"] and not facts["reward"]:
        logger.info("Its log cannot be read as it was, so nothing can be said of drift.")
    elif facts["new_steps"] and not drifted:
        logger.info(
            "No drift was found in the %s or the reward.", "features, the actions" if facts["features"] else "actions"
        )


def _new_steps(old: Run, data: Dataset) -> Array:
    """The transitions that the old run lacked, with those at which its record of an episode stopped."""
    if (before := fingerprints_of(old)) is None:
        return np.arange(len(data))
    now = Fingerprints.of(data, old.architecture.schema)
    found = before.find(now, related=not set(old.data.sources).isdisjoint(data.sources))
    new = np.repeat(found < 0, now.lengths) | ~np.isin(now.decisions, before.decisions)
    ends = now.lengths.cumsum()
    followed = np.append(new[1:], False)
    followed[ends - 1] = False
    return np.flatnonzero((new | followed)[spread(ends - now.lengths, data.store.lengths)])


Change = tuple[float, str, float, float]  # Its size in standard deviations, what is measured, before, and now.


def _largest(changes: Iterator[Change], error: float) -> dict[str, Any]:
    size, measure, before, now = max(changes, key=lambda change: change[0])
    drifted = bool(size > max(SMALLEST, SUREST * error))
    return {"measure": measure, "before": float(before), "now": float(now), "size": float(size), "drifted": drifted}


def _feature(feature: Feature, encoding: Encoding, column: Array) -> Iterator[Change]:
    if feature.levels:
        now = np.bincount(column.astype(np.int64), minlength=len(feature.levels))[list(encoding.common)] / len(column)
        names = [f"share of {feature.levels[code]!r}" for code in encoding.common]
        yield from _shares([*names, "share of rare or new labels"], encoding.shares, [*now, 1 - now.sum()])
        return
    values = column[~np.isnan(column)].astype(np.float64)
    yield from _shares(["share of empty cells"], [sum(encoding.shares)], [1 - len(values) / len(column)])
    if len(values) and encoding.knots:  # A few wild values would rule its mean, so their ranks are compared.
        size = abs(np.interp(values, encoding.knots, encoding.scores).mean())
        yield size, "median", float(np.interp(0, encoding.scores, encoding.knots)), float(np.median(values))
    elif len(values):
        yield from _moments(values, encoding.center, encoding.spread * (encoding.high > encoding.low))


def _moments(values: Array, mean: float, deviation: float) -> Iterator[Change]:
    now, spread_now = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    pooled = max(math.hypot(deviation, spread_now) / math.sqrt(2), 1e-6 * abs(mean), 1e-30)
    yield abs(now - mean) / pooled, "mean", mean, now
    # A spread is known far less well than a mean, so it counts for half.
    yield abs(spread_now - deviation) / pooled / 2, "standard deviation", deviation, spread_now


def _shares(names: Sequence[str], before: Any, now: Any) -> Iterator[Change]:
    """By Cohen's h, whose standard error is the same for every share."""
    angles = 2 * np.arcsin(np.sqrt(np.clip([before, now], 0, 1)))
    return zip(np.abs(angles[1] - angles[0]), names, before, now, strict=True)
