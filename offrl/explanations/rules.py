"""A list of short rules: what it says, and what it chooses."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cells import Array, spell
from offrl.data.store import Flags, Indices
from offrl.explanations.conditions import Condition

Columns = Mapping[str, Array]
"""By each feature's name, its ``[N]`` values."""


class Clause(NamedTuple):
    conditions: tuple[Condition, ...]  # All must hold. The last clause of a list has none.
    actions: tuple[int, ...]  # The first that is allowed is chosen. Only the last clause has more than one.


def follow(clauses: Sequence[Clause], columns: Columns, allowed: Flags) -> tuple[Indices, Indices]:
    """``[N]`` actions, and the clause that decides each: the first that holds and has an action that is ``allowed``.

    Where none has, as may be in rows that the clauses were not fitted on, it is the first allowed action.
    """
    chosen, deciders = allowed.argmax(1), np.full(len(allowed), len(clauses) - 1)
    for number, clause in reversed(list(enumerate(clauses))):
        holds = np.all([x.holds(columns[x.feature.name]) for x in clause.conditions], 0)
        for action in reversed(clause.actions):
            rows = holds & allowed[:, action]
            chosen[rows], deciders[rows] = action, number
    return chosen, deciders


def worded(clauses: Sequence[Clause], actions: Actions, restricted: Flags) -> list[str]:
    """A sentence for each. ``restricted`` marks the ``[A]`` actions that are not always allowed."""
    sentences = []
    for number, (conditions, choices) in enumerate(clauses):
        offers = ", or else ".join(_action(actions, x) + " if that is allowed" * bool(restricted[x]) for x in choices)
        if conditions:
            opening = f"{'Otherwise, if' if number else 'If'} {' and '.join(x.text for x in conditions)}, choose"
        else:
            opening = "Otherwise, choose" if number else "Always choose"
        sentences.append(f"{opening} {offers}.")
    return sentences


def _action(actions: Actions, number: int) -> str:
    if actions.one_hot:
        return actions.columns[number]
    labels = actions.labels[number] if actions.labels else (actions.base + number,)
    words = (repr(x) if isinstance(x, str) else "empty" if x is None else spell(x) for x in labels)
    return " with ".join(f"{column} {word}" for column, word in zip(actions.columns, words, strict=True))
