"""Rows that get a decision, although training had none like them."""

import logging

import numpy as np

from offrl.data.cells import Array
from offrl.data.schema import Encoding, Feature, Leaf

logger = logging.getLogger(__name__)

UNMASKED = "The policy was trained with action masks, and was given none: every action is allowed."
FAR = 1.0  # How far beyond the training rows a value may lie without remark, in multiples of their range.
_CHECKED_VALUES = 2**27  # A log that is larger than memory is not read again for this.


def usual_range(feature: Feature | None, encoding: Encoding) -> tuple[float, float]:
    """The values that need no remark."""
    if feature and feature.levels:
        return 0, len(feature.levels) - 1
    reach = FAR * (encoding.high - encoding.low or encoding.spread)
    return encoding.low - reach, encoding.high + reach


def input_warnings(leaf: Leaf, values: Array) -> dict[str, str]:
    """By feature, a sentence that counts its unusual rows in the aligned ``[..., F]`` values."""
    if not leaf.encodings or not 0 < values.size <= _CHECKED_VALUES:
        return {}
    rows, found = values.reshape(-1, len(leaf.encodings)), {}
    lows, highs = np.fmin.reduce(rows).astype(np.float64), np.fmax.reduce(rows).astype(np.float64)
    for place, encoding in enumerate(leaf.encodings):
        feature, column = leaf.features[place] if leaf.features else None, rows[:, place]
        name = feature.name if feature else f"{leaf.label}[{place}]"
        low, high = usual_range(feature, encoding)
        if feature and feature.levels:
            unusual = column == len(feature.levels)
            what = "a category that training never saw, or too seldom, and is treated as a rare or average one"
            unusual &= unusual.mean() > 2 * encoding.shares[-1]  # The training rows had rare ones too.
        elif lows[place] < low or highs[place] > high:
            unusual = (column < low) | (column > high)
            what = f"a value far outside its training range of {encoding.low:g} to {encoding.high:g}. Check its unit"
        elif leaf.is_mixed and not encoding.shares:
            unusual, what = np.isnan(column), "no value. It always had one in training, so its average is used"
        else:
            continue
        if unusual.any():
            found[name] = f"In {unusual.sum():,} of {len(rows):,} rows, {name} has {what}."
    return found


def warn_of_inputs(leaf: Leaf, values: Array) -> None:
    for sentence in list(input_warnings(leaf, values).values())[:20]:
        logger.warning("%s", sentence)
