"""Named features, put in the order in which a policy learnt them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from offrl.data.dataset import Dataset
from offrl.data.roles import listing, plain
from offrl.errors import DatasetError

# From strict to loose: as written, in any spelling, and in any group.
_SPELLINGS: tuple[Callable[[str], str], ...] = (str, plain, lambda name: plain(name.rpartition("/")[2]))


def feature_order(found: Sequence[str], wanted: Sequence[str], *, renamed: bool = False) -> list[int]:
    """Where each of ``wanted`` is in ``found``. If they were ``renamed``, new names count by their place."""
    for spell in _SPELLINGS:
        have, need = list(map(spell, found)), list(map(spell, wanted))
        if len(set(need)) == len(need) and all(have.count(name) == 1 for name in need):
            return [have.index(name) for name in need]
    numbers = [_number(name) for name in wanted]
    numbered = all(numbers) and len(set(numbers)) == len(numbers) and numbers == [_number(name) for name in found]
    unmoved = len(have) == len(need) and all(a == b or a not in need for a, b in zip(have, need, strict=True))
    if unmoved and (renamed or numbered):  # Such as obs_0, obs_1 and state_0, state_1.
        return list(range(len(found)))
    raise DatasetError(
        f"The policy takes the features {listing(wanted, 40)}, but these are {listing(found, 40)}. "
        "Rename the columns, or list a file's in the policy's order with --field observation=NAME,NAME."
    )


def with_features(data: Dataset, wanted: Sequence[str], *, renamed: bool = False) -> Dataset:
    """``data`` with those features, in that order. Where either has no names, they count by their place."""
    if not (data.feature_names and wanted):
        return data
    order = feature_order(data.feature_names, wanted, renamed=renamed)
    logged = data.logged
    if order != list(range(len(data.feature_names))):
        (key, leaf), *_ = logged.observations.items()
        logged = replace(logged, observations=logged.observations | {key: leaf.take(order, axis=-1)})
    return replace(data, logged=logged, feature_names=tuple(wanted))


def _number(name: str) -> str:
    return "".join(re.findall(r"\d+$", plain(name)))
