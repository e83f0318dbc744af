"""Which of a log's episodes a run learnt from, and which of its folds can judge them."""

import logging
from typing import NamedTuple

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.store import Flags
from offrl.runs.fingerprints import Fingerprints
from offrl.runs.folds import trained_folds
from offrl.runs.lineage import fingerprints_of
from offrl.runs.run import Run

logger = logging.getLogger(__name__)


class Overlap(NamedTuple):
    learnt: Flags  # [E], whole or in part.
    folds: list[tuple[Run, Flags]]  # Each with those of them that it did not learn from.

    @property
    def in_sample(self) -> Flags:
        """``[E]`` the episodes that no model is innocent of."""
        return np.zeros_like(self.learnt) if self.folds else self.learnt


def overlap(run: Run, log: Dataset, same: bool) -> Overlap:
    """``log`` is aligned with the run, and ``same`` says that it is the very log that was trained on."""
    count, related = len(log.store.first_rows), not set(run.data.sources).isdisjoint(log.sources)
    if same:
        found = np.arange(count)
    elif seen := fingerprints_of(run):
        found = seen.find(Fingerprints.of(log), related=related)
    else:
        logger.warning(
            "%s has no record of its episodes, and its log cannot be read as it was. %s",
            run.name,
            "It was trained on a file of this log, so all count as trained on."
            if related
            else "Any that recur here go unnoticed.",
        )
        return Overlap(np.full(count, related), [])
    learnt = (found >= 0) & ~np.isin(found, run.data.unseen)
    folds = trained_folds(run) if learnt.any() else []
    return Overlap(learnt, [(fold, np.isin(found, fold.data.unseen)) for fold in folds])
