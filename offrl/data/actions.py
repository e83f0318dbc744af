"""The schema's actions: their labels in the log, and how another log's are matched to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import Array, Cells, folded, spell
from offrl.data.names import listing
from offrl.errors import DatasetError

Label = str | int | float | bool | None
Labels = tuple[tuple[Label, ...], ...]
"""For each action, its value in each of the action columns."""


@dataclass(frozen=True, kw_only=True)
class Actions:
    """The choices. Inside offrl they are always numbered from 0."""

    count: int
    base: int = 0  # The log's own number for the first.
    labels: Labels | None = None  # Unless the log numbers them from ``base``.
    columns: tuple[str, ...] = ("action",)

    @cached_property
    def titles(self) -> tuple[str, ...]:
        """What a person calls each."""
        labels = self.labels or [(self.base + index,) for index in range(self.count)]
        return tuple(
            "/".join(x if isinstance(x, str) else "" if x is None else spell(x) for x in row) for row in labels
        )

    @cached_property
    def one_hot(self) -> bool:
        """Whether each has a column of its own. It is then known by its place."""
        return len(self.columns) == self.count > 1 and self.labels == tuple(map(tuple, np.eye(self.count).tolist()))

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """The titles, unless each action is one number."""
        numbers = not self.labels or all(len(row) == 1 and not isinstance(row[0], str) for row in self.labels)
        return None if numbers or self.one_hot else self.titles

    @cached_property
    def answers(self) -> Array:
        """The number that a policy gives for each: the log's own, or the place of a name."""
        counted = self.names or self.one_hot or not self.labels
        return self.base + np.arange(self.count) if counted else np.array(self.labels)[:, 0] + 0

    def by_column(self) -> dict[str, Array]:
        """Each action column's labels."""
        columns = zip(*self.labels, strict=True) if self.labels else [tuple(self.answers)]
        texts = [(column, any(isinstance(label, str) for label in column)) for column in columns]
        arrays = [np.array(x, object if text else float if None in x else None) for x, text in texts]
        return dict(zip(self.columns, arrays, strict=True))

    def with_those_of(self, found: "Actions") -> "Actions":
        """With another log's new actions after these, which keep their numbers."""
        if not (self.labels or found.labels):
            return replace(self, count=max(self.count, found.count))
        if self.one_hot or found.one_hot or len(self.columns) != len(found.columns):
            return self  # Aligning says what differs.
        if self.names and not found.labels:
            return self  # The log gives their places.
        before, now = (x.labels or tuple((x.base + index,) for index in range(x.count)) for x in (self, found))
        known = set(map(title_key, self.titles))
        new = tuple(row for row, title in zip(now, found.titles, strict=True) if title_key(title) not in known)
        if not new or (found.names and not self.labels):
            return self
        return replace(self, count=self.count + len(new), labels=before + new)

    def numbers_in(self, columns: Sequence[Any], source: str) -> NDArray[np.int64]:
        """Each row's action, from the columns of its labels. ``source`` begins the error for an unknown one."""
        parts = [Cells.of("", column).as_words() for column in columns]
        distinct, index = np.unique(np.stack([part.values for part in parts], 1), axis=0, return_inverse=True)
        titles = ["/".join((part.words or ())[code] for part, code in zip(parts, row, strict=True)) for row in distinct]
        known = {title_key(title): number for number, title in enumerate(self.titles)}
        if unknown := [title for title in titles if title_key(title) not in known]:
            raise DatasetError(
                f"{source} {repr(unknown[0]) if unknown[0].strip('/') else 'an empty action'}, but the log's actions "
                f"are {listing(map(repr, self.titles))}. Give one of them for every row, or list others with --actions."
            )
        return np.array([known[title_key(title)] for title in titles])[index.ravel()]

    def numbers_of(self, found: "Actions") -> NDArray[np.int64]:
        """For each of another log's actions, its number here."""
        if found.names and not self.labels:
            raise DatasetError("The log names its actions, and the policy's log numbered them. Number them alike.")
        by_place = (found.one_hot and not self.labels) or (not found.labels and (self.names or self.one_hot))
        if (found.labels or self.labels) and not by_place:
            known = {title_key(title): index for index, title in enumerate(self.titles)}
            if unknown := [title for title in found.titles if title_key(title) not in known]:
                raise DatasetError(
                    f"The log takes the action {unknown[0]!r}, but the policy knows only "
                    f"{listing(map(repr, self.titles))}. Give a log with those actions, or list all with --actions."
                )
            return np.array([known[title_key(title)] for title in found.titles])
        if found.base != self.base:
            raise DatasetError(
                f"The policy numbers its actions from {self.base}, but the log was read as numbering them "
                f"from {found.base}. If they are the same actions, give --action-base {self.base}."
            )
        if found.count > self.count:
            raise DatasetError(
                f"The policy has {self.count} actions, but the log has {found.count}. Give a log of the "
                f"task that it was trained on, or train with --num-actions {found.count}."
            )
        return np.arange(found.count)


def title_key(title: str) -> tuple[str, ...]:
    """What all spellings of one action's title have in common."""
    return tuple(map(folded, title.split("/")))
