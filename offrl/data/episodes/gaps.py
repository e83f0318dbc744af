"""Empty cells in the columns that a table's reward is made of. An outcome that was never measured is not 0."""

import numpy as np

from offrl.data.episodes.boundaries import Boundaries
from offrl.data.expressions import Expression, ticked
from offrl.data.log import Log, Places, flags
from offrl.data.names import MissingFieldError, field_option
from offrl.data.store import Flags
from offrl.errors import Question


def unmeasured(log: Log, bounds: Boundaries, places: Places, notices: list[str]) -> Flags:
    """The steps at which a record stops without its outcome.

    Other empty cells were read as 0. That is right only if all but last rows are empty, and no termination is.
    """
    steps, ends, terminated = (np.roll(x, int(bounds.arrival)) for x in (bounds.steps, bounds.ends, bounds.terminated))
    unknown, summed = np.zeros(len(steps), np.bool_), [name for (name,) in log.leaves("reward_gap")]
    if ("unmeasured",) in log.fields:  # As a converted file has them.
        unknown |= flags(log.fields["unmeasured",], places)
    for (name,), column in (log.leaves("reward_gap") | log.leaves("compared_gap")).items():
        empty = column.read() & steps
        sparse = not (steps & ~ends & ~empty).any()
        faulty = empty & terminated if sparse else empty
        first = f"{faulty.sum():,} of its {len(faulty):,} cells"
        place = places.describe(int(faulty.argmax()))
        if name in summed and faulty.any():
            reward = log.reward or Expression.parse(ticked(name), [name])
            remedy = "An episode that has ended needs its reward." if (faulty & terminated).any() else "Fill them in."
            raise MissingFieldError(
                f"{name} must hold numbers, but {first} do not: the first is empty, at {place}. {remedy} If empty "
                f"means 0, give {field_option('reward', reward.with_zeros(summed))}."
                f"{_if_unknown(name, bounds) * sparse}"
            )
        if sparse and faulty.any() and log.reward:
            raise Question(
                f"Is an empty {name} an outcome, or was none measured? An episode ends in {first} that are empty, "
                f"first at {place}. If the comparison is simply false there, give "
                f"{field_option('reward', f'({log.reward.text}) + 0 * missing({ticked(name)})')}."
                f"{_if_unknown(name, bounds)}"
            )
        if sparse and empty.any():
            unknown |= empty & ends
            notices.append(f"{name} is given only on episodes' last rows, and counts as 0 before them.")
            if count := np.count_nonzero(empty & ends):
                notices[-1] += f" The outcome of the {count:,} episodes that stop without it is unknown, and not 0."
    return np.roll(unknown, -int(bounds.arrival))


def _if_unknown(name: str, bounds: Boundaries) -> str:
    if bounds.ends[bounds.steps].all():
        return " If the outcome is unknown there, remove those rows."
    ending = field_option("terminated", f"not missing({ticked(name)})")
    return f" If the outcome is unknown there, end only the others: give {ending}, and no --episode-end."
