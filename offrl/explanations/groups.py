"""Who gets which action, from the policy and in the log."""

from dataclasses import dataclass

import numpy as np

from offrl.data.store import Flags, Indices
from offrl.explanations.bins import Bins, Levels
from offrl.explanations.conditions import Condition

RANGES, LABELS = 3, 5  # The most groups for a number, beside the missing ones, and for a category, beside the rest.


@dataclass(frozen=True, kw_only=True)
class RowGroup:
    title: str
    share: float  # Of all rows.
    policy: tuple[float, ...]  # [A], of the group's rows.
    logged: tuple[float, ...]  # [A]

    @classmethod
    def of(cls, title: str, rows: Flags, chosen: Indices, logged: Indices, actions: int) -> "RowGroup":
        policy, log = (np.bincount(x[rows], minlength=actions) / max(rows.sum(), 1) for x in (chosen, logged))
        return cls(title=title, share=float(rows.mean()), policy=tuple(policy.tolist()), logged=tuple(log.tolist()))


def partition(bins: Bins) -> list[Condition]:
    """A few conditions, of which each row meets one. There are none if the rows are all alike."""
    counts = np.bincount(bins.codes, minlength=bins.count)
    if isinstance(bins, Levels):
        common = np.sort(np.argsort(-counts[: len(bins.levels)], kind="stable")[:LABELS])
        parts = [*common[:, None], np.setdiff1d(np.arange(bins.count), common)]
    else:
        below, shares = counts[:-2].cumsum(), np.arange(1, RANGES) / RANGES
        cuts = {int(np.abs(below - share * counts[:-1].sum()).argmin()) + 1 for share in shares if len(below)}
        parts = np.split(np.arange(bins.count), [*sorted(cuts), bins.count - 1])
    filled = [part for part in parts if counts[part].any()]
    return [bins.condition(set(part.tolist())) for part in filled] if len(filled) > 1 else []
