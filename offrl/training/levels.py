"""Which labels of a category a run keeps. One that is too rare to be learnt may be private, and is kept nowhere."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offrl.data.cells import Array, level_key
from offrl.data.dataset import Dataset, aligned
from offrl.data.schema import Feature, Schema, fewest_rows
from offrl.models.features import MOST_LEVELS
from offrl.policy.constraints import Constraints, with_empty_levels


def with_kept_levels(data: Dataset, rules: Sequence[str], origin: Schema | None) -> Dataset:
    """``data`` with its rare labels as the one other level. Those of a rule stay, as do those of an ``origin``."""
    leaf, named = data.schema.leaves[0], Constraints(data.schema, rules).labels
    rows = data.logged.observations[leaf.key].reshape(-1, len(leaf.features))
    earlier = [len(x.levels) for x in origin.leaves[0].features] if origin else []
    features = tuple(
        _kept(x, rows[data.logged.rows, place], {*named.get(x.name, ()), *x.levels[: sum(earlier[place : place + 1])]})
        for place, x in enumerate(leaf.features)
    )
    schema = replace(data.schema, leaves=(replace(leaf, features=features), *data.schema.leaves[1:]))
    return aligned(data, with_empty_levels(schema, rules))


def _kept(feature: Feature, codes: Array, needed: set[str]) -> Feature:
    if not feature.levels:
        return feature
    counts = np.bincount(codes.astype(np.int64), minlength=len(feature.levels))[: len(feature.levels)]
    common = {x for x in np.argsort(-counts, kind="stable")[:MOST_LEVELS] if counts[x] >= fewest_rows(len(codes))}
    levels = tuple(x for place, x in enumerate(feature.levels) if place in common or x in needed or not x) or ("",)
    keys = set(map(level_key, levels))
    return replace(feature, levels=levels, spellings=tuple(x for x in feature.spellings if level_key(x) in keys))
