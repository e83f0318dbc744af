"""What in a log tells the step of an episode."""

import math

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.names import match_names
from offrl.data.store import Store
from offrl.ope.constants import SAMPLE, WIDEST

UNTOLD = 0.02  # The share of the step's variance that features may leave, and still be said to show it.


def shows_the_step(store: Store) -> bool:
    """Whether the observations do. Large ones are taken to, since no small model can tell."""
    from sklearn.tree import DecisionTreeRegressor  # Only a log with a deadline waits for it.

    if (size := sum(math.prod(x.shape[1:]) for x in store.observations.values())) > WIDEST:
        return True
    some = np.random.default_rng(0).permutation(len(store.actions))[: min(SAMPLE // 2, SAMPLE * 20 // size)]
    seen = np.hstack(
        [x[store.rows[some]].reshape(len(some), -1).astype(np.float32) for x in store.observations.values()]
    )
    (learnt, checked), steps = np.array_split(np.nan_to_num(seen, nan=-1e30), 2), np.array_split(store.steps[some], 2)
    return bool(DecisionTreeRegressor(random_state=0).fit(learnt, steps[0]).score(checked, steps[1]) > 1 - UNTOLD)


def step_counter(data: Dataset) -> tuple[str, float] | None:
    """The column of steps or the feature that rises by 1 at each step from the same start, and that start."""
    store, named = data.logged, dict(data.schema.pins).get("step", "")
    if not data.is_table:
        return None
    some = np.random.default_rng(0).permutation(len(store.actions))[:SAMPLE]
    rows, steps = store.rows[some], store.steps[some]
    for name in (*match_names(data.lookup.names, named), *(x for x in data.feature_names if x in data.lookup.names)):
        cells = data.lookup.cells(name, rows)
        if cells.values.ndim == 1 and not cells.text_rows.any() and np.ptp(firsts := cells.numbers() - steps) == 0:
            return name, float(firsts[0])
    return None
