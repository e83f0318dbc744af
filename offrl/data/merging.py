"""The episodes of one or more files, as one store."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offrl.data.actions import Actions
from offrl.data.cache import Cache
from offrl.data.columns import Array, Column, concatenate
from offrl.data.episodes import Episodes
from offrl.data.limits import MAX_ACTIONS, MAX_STATES
from offrl.data.roles import natural, plain
from offrl.data.store import Store
from offrl.data.values import Places
from offrl.errors import DatasetError
from offrl.schema import Key


def join(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def check_agreement(parts: Sequence[Episodes], names: Sequence[str]) -> None:
    """Refuse files that do not describe the same task."""
    facts = [_facts(part) for part in parts]
    for subject in facts[0]:
        stated = [(name, fact[subject]) for name, fact in zip(names, facts, strict=True) if fact[subject] is not None]
        for name, value in stated:
            if value != stated[0][1]:
                raise DatasetError(
                    f"The files do not agree on the {subject}: {stated[0][0]} has {stated[0][1]}, and {name} has "
                    f"{value}. Only logs of the same task can be read as one dataset."
                )


def _facts(part: Episodes) -> dict[str, object]:
    """What files must have in common. ``None`` agrees with anything."""
    leaves = sorted(part.observations.items())
    return {
        "observations": ", ".join(f"{'/'.join(key)} {_kind(leaf)} {leaf.shape[1:]}".strip() for key, leaf in leaves),
        "features and their order": ", ".join(map(plain, part.log.feature_names)) or None,
        "number of actions": None if part.actions.names else part.actions.count,
        "first action": part.actions.base,
        "kind of actions": "names" if part.actions.names else "numbers",
    }


def _kind(leaf: Column) -> str:
    """An integer may be a state, and bytes may be pixels. In a vector, the type changes nothing."""
    if len(leaf.shape) == 2:
        return "numbers"
    return "floats" if leaf.dtype.kind == "f" else leaf.dtype.name


def merge_actions(parts: Sequence[Episodes]) -> Actions:
    each = [part.actions for part in parts]
    declared = max(actions.count or 0 for actions in each)
    if each[0].names and len({actions.names for actions in each}) > 1:
        spelling = {name.casefold(): name for actions in each[::-1] for name in actions.names or ()}
        number = {name: index for index, name in enumerate(sorted(spelling, key=natural))}
        if len(number) > MAX_ACTIONS or any(part.action_masks is not None for part in parts):
            raise DatasetError("The files name different actions. Convert them with the same names in each.")
        each = [
            replace(
                actions,
                values=np.array([number[name.casefold()] for name in actions.names or ()])[actions.values],
                names=tuple(spelling[name] for name in number),
            )
            for actions in each
        ]
        declared = max(declared, len(number))
    values = join([actions.values for actions in each])
    count = declared or int(values.max()) + 1
    if values.max() >= count:
        raise DatasetError(
            f"One file declares {count} actions, and another holds action {values.max() + each[0].base}. "
            "Only logs of the same task can be read as one dataset."
        )
    names = each[0].names
    if names:
        names += tuple(f"action {index}" for index in range(len(names), count))
    return Actions(values, count, each[0].base, names and names[:count])


def merge_steps(parts: Sequence[Episodes], actions: Actions, cache: Cache, warnings: list[str]) -> Store:
    """Every logged step, usable or not."""
    leaves = {key: concatenate([part.observations[key] for part in parts]) for key in parts[0].observations}
    large = cache.is_large(leaves.values())
    sizes = [len(next(iter(part.observations.values()))) for part in parts]
    shifts = np.cumsum([0, *sizes[:-1]])
    probabilities = [part.action_probs for part in parts if part.action_probs is not None]
    if 0 < len(probabilities) < len(parts):
        warnings.append("Only some of the files have action_probs, so they are not used.")
    masks = None
    if any(part.action_masks is not None for part in parts):
        masks = join(
            [
                np.ones((size, actions.count or 0), np.bool_) if part.action_masks is None else part.action_masks
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
    return Store(
        observations={key: cache.array(key, leaf, large=large) for key, leaf in leaves.items()},
        action_masks=masks,
        actions=actions.values,
        rewards=join([part.rewards for part in parts]),
        terminated=join([part.terminated for part in parts]),
        action_probs=join(probabilities) if len(probabilities) == len(parts) else None,
        offsets=np.concatenate([[0], np.cumsum(join([part.lengths for part in parts]))]),
        first_rows=join([part.first_rows + shift for part, shift in zip(parts, shifts, strict=True)]),
    )


def count_states(parts: Sequence[Episodes], store: Store) -> dict[Key, int]:
    """The number of states of each leaf that is one small, non-negative integer."""
    counts = {}
    for key, leaf in store.observations.items():
        if leaf.ndim == 1 and leaf.dtype.kind == "i":
            declared = max(part.log.num_states.get(key, 0) for part in parts)
            if 0 < declared <= MAX_STATES:
                remedy = f"The file declares {declared:,} states: correct that, or the values."
                name = parts[0].observations[key].name
                Places(None, store.first_rows).check(name, leaf, remedy, 0, declared - 1, whole=True)
                counts[key] = declared
            elif leaf.min() >= 0 and leaf.max() < MAX_STATES:
                counts[key] = int(leaf.max()) + 1
    return counts
