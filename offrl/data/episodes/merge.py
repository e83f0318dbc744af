"""The episodes of several files, as those of one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from offrl.data.actions import Actions, title_key
from offrl.data.cells import Array, Cells
from offrl.data.columns import Column, concatenate
from offrl.data.episodes.labels import Taken, sort_key
from offrl.data.episodes.steps import Episodes
from offrl.data.limits import MAX_ACTIONS
from offrl.data.schema import Key
from offrl.errors import DatasetError


def merge(parts: Sequence[Episodes], sources: Sequence[Path]) -> Episodes:
    _check_agreement(parts, sources)
    actions, sizes = _merge_actions(parts), [len(next(iter(part.observations.values()))) for part in parts]
    warnings = [f"{path.name}: {text}" for path, part in zip(sources, parts, strict=True) for text in part.warnings]
    probabilities = [part.action_probs for part in parts if part.action_probs is not None]
    if 0 < len(probabilities) < len(parts):
        warnings.append("Only some of the files have action_probs, so they are not used.")
    env_ids = list(dict.fromkeys(part.env_id for part in parts if part.env_id))
    setups = {part.env_setup for part in parts} - {None}
    if len(env_ids) > 1 or len(setups) > 1:
        warnings.append(f"The files name different environments or arguments ({', '.join(env_ids)}), so none is used.")
        env_ids, setups = [], set()
    masks = None
    if any(part.action_masks is not None for part in parts):
        free = [np.ones((size, actions.count or 0), np.bool_) for size in sizes]
        each = [x if part.action_masks is None else part.action_masks for part, x in zip(parts, free, strict=True)]
        masks = np.concatenate(each)
    plain = ("rewards", "terminated", "file_rows", "reward_rows", "lengths", "has_final", "unmeasured")
    shifts = np.cumsum([0, *sizes[:-1]])
    return Episodes(
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in plain},
        observations={key: concatenate([part.observations[key] for part in parts]) for key in parts[0].observations},
        action_masks=masks,
        actions=actions,
        action_probs=np.concatenate(probabilities) if len(probabilities) == len(parts) else None,
        context=_merge_context(parts),
        first_rows=np.concatenate([part.first_rows + shift for part, shift in zip(parts, shifts, strict=True)]),
        num_states={key: max(part.num_states.get(key, 0) for part in parts) for key in parts[0].observations},
        layout="+".join(dict.fromkeys(part.layout for part in parts)),
        is_table=parts[0].is_table,
        env_id=next(iter(env_ids), None),
        env_setup=next(iter(setups), None),
        kept={x: np.concatenate([p.kept[x] for p in parts]) for x in parts[0].kept if all(x in p.kept for p in parts)},
        uses={name: use for part in parts for name, use in part.uses.items()},
        warnings=tuple(warnings),
    )


def _merge_context(parts: Sequence[Episodes]) -> dict[Key, Array]:
    """The columns that all have. One that is numbers in some files and text in others is text."""
    merged = {}
    for key in (key for key in parts[0].context if all(key in part.context for part in parts)):
        arrays = [part.context[key] for part in parts]
        mixed = len({"f" if array.dtype.kind in "biu" else array.dtype.kind for array in arrays}) > 1
        merged[key] = np.concatenate([Cells.of("", array).text() for array in arrays] if mixed else arrays)
    return merged


def _check_agreement(parts: Sequence[Episodes], names: Sequence[Path]) -> None:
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
        "number of actions": None if part.actions.labels else part.actions.count,
        "first action": part.actions.base or 0,
        "kind of actions": "names" if _as_actions(part.actions).names else "numbers",
    }


def _kind(leaf: Column) -> str:
    """An integer may be a state, and bytes may be pixels. In a vector, the type changes nothing."""
    if len(leaf.shape) == 2:
        return "numbers"
    return "floats" if leaf.dtype.kind == "f" else leaf.dtype.name


def _merge_actions(parts: Sequence[Episodes]) -> Taken:
    each = [part.actions for part in parts]
    count, labels, values = max(taken.count or 0 for taken in each), each[0].labels, [taken.values for taken in each]
    if len({taken.labels for taken in each}) > 1:
        found = [_as_actions(taken) for taken in each]
        spelt = {
            title_key(title): row for x in found[::-1] for title, row in zip(x.titles, x.labels or (), strict=True)
        }
        labels = tuple(sorted(spelt.values(), key=sort_key))
        if len(labels) > MAX_ACTIONS or any(part.action_masks is not None for part in parts):
            raise DatasetError("The files name different actions. List them all with --actions.")
        count, merged = max(count, len(labels)), Actions(count=len(labels), labels=labels)
        values = [merged.numbers_of(x)[taken.values] for x, taken in zip(found, each, strict=True)]
    joined = np.concatenate(values)
    if count and joined.max() >= count:
        raise DatasetError(
            f"One file declares {count} actions, and another holds action {joined.max() + (each[0].base or 0)}. "
            "Only logs of the same task can be read as one dataset."
        )
    return Taken(joined, count or None, each[0].base, labels, each[0].columns)


def _as_actions(taken: Taken) -> Actions:
    """With labels, even if the file numbers them."""
    labels = taken.labels or tuple((index,) for index in range(taken.count or int(taken.values.max()) + 1))
    return Actions(count=len(labels), labels=labels)
