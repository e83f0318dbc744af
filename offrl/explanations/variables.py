"""The parts of an observation that an explanation can name."""

import math
from dataclasses import dataclass

import numpy as np

from offrl.data.cells import Array
from offrl.data.schema import Feature, Leaf, Schema
from offrl.data.store import Indices, Store

MOST_UNNAMED = 128  # A larger array without names counts as one feature, or an image as one for each channel.


@dataclass(frozen=True, kw_only=True)
class Variable:
    feature: Feature
    leaf: int
    place: tuple[int | slice, ...]  # In one observation's leaf.

    @property
    def single(self) -> bool:
        """Whether it is one value a row, so that a rule can speak of it."""
        return self.feature.kind != "array"

    def values(self, store: Store, rows: Indices) -> Array:
        """``[N]`` in the log's own type. A category is its place among the levels."""
        return np.asarray(list(store.observations.values())[self.leaf][(rows, *self.place)])


def variables(schema: Schema) -> list[Variable]:
    return [
        Variable(feature=feature, leaf=number, place=place)
        for number, leaf in enumerate(schema.leaves)
        for feature, place in _parts(leaf)
    ]


def _parts(leaf: Leaf) -> list[tuple[Feature, tuple[int | slice, ...]]]:
    name = "_".join(leaf.key) or "observation"
    if leaf.states is not None:
        name = leaf.features[0].name if leaf.features else name
        return [(Feature(name=name, kind="code", levels=tuple(map(str, range(leaf.states)))), (0,) * len(leaf.shape))]
    if leaf.features:
        return list(zip(leaf.features, np.ndindex(leaf.shape), strict=True))
    places: list[tuple[int | slice, ...]] = [()]
    if single := math.prod(leaf.shape) <= MOST_UNNAMED:
        places = list(np.ndindex(leaf.shape))
    elif leaf.grid_axis is not None and len(leaf.shape) == 3:
        grid = slice(None), slice(None)
        places = [(c, *grid) if leaf.grid_axis else (*grid, c) for c in range(leaf.shape[0 if leaf.grid_axis else 2])]
    indexes = [", ".join(":" if isinstance(x, slice) else str(x) for x in place) for place in places]
    # A vector's columns are called as --forbid calls them.
    names = [f"{name}_{x}" if x.isdecimal() else f"{name}[{x}]" if x else name for x in indexes]
    return [(Feature(name=x, kind="number" if single else "array"), at) for x, at in zip(names, places, strict=True)]
