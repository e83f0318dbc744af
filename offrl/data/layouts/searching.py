"""Where in a hand-made file the log lies."""

from collections.abc import Callable, Iterator, Mapping

from offrl.data.columns import Column
from offrl.data.hdf5 import Group
from offrl.data.layouts import frames
from offrl.data.roles import ESSENTIAL_ROLES, find_roles, match_names, natural

Holder = tuple[Group, dict[str, Column] | None]
"""A group that holds a log, and the log's columns if it is a table."""


def holds_log(names: list[str], field: Mapping[str, str]) -> bool:
    usual = find_roles(tuple(names))
    found = [bool(match_names(names, field[role])) if role in field else role in usual for role in ESSENTIAL_ROLES]
    return sum(found) >= 2 or ("next" in names and found[1])


def chosen_group(root: Group, field: Mapping[str, str]) -> Holder | None:
    """The group that a path in ``--field`` points into."""
    for wanted in field.values():
        parent, _, _ = wanted.partition(",")[0].rpartition("/")
        if parent and isinstance(group := root.find(parent), Group):
            inner = relative(field, group)
            if group.text("pandas_type") in frames.LAYOUTS:
                return group, frames.frame_columns(group)
            if holds_log(group.names, inner):
                return group, None
    return None


def narrowed(root: Group, field: Mapping[str, str]) -> tuple[Group, Mapping[str, str]]:
    """A path such as ``train/*/rewards`` chooses the episodes in one group."""
    for wanted in field.values():
        parent, star, _ = wanted.partition("/*/")
        if star and isinstance(group := root.find(parent), Group):
            return group, {role: name.replace(parent + star, "") for role, name in field.items()}
    return root, field


def relative(field: Mapping[str, str], group: Group) -> dict[str, str]:
    """``field``, with paths into the group reduced to names."""
    prefix = f"{group.name}/"
    return {
        role: ",".join(part.lstrip("/").removeprefix(prefix) for part in name.split(",")) if prefix in name else name
        for role, name in field.items()
    }


def search(root: Group, wanted: Callable[[list[str]], bool]) -> tuple[list[Holder], list[str]]:
    """The outermost groups and tables whose names are ``wanted``, and what was passed on the way to them."""
    seen: set[Group] = set()
    passed: list[str] = []

    def visit(group: Group) -> Iterator[Holder]:
        if group in seen:
            return
        seen.add(group)
        if wanted(group.names):
            yield group, None
            return
        tables = [frames.frame_columns(group)] if group.text("pandas_type") in frames.LAYOUTS else []
        for name in [] if tables else sorted(group.names, key=natural):
            if name.startswith("#"):  # MATLAB's own.
                continue
            if group.is_group(name):
                inner = group.group(name)
                if not (found := list(visit(inner))):
                    passed.append(f"{inner.name}/")
                yield from found
            elif group.is_records(name):
                tables.append(frames.record_columns(group.column(name)))
            else:
                passed.append(f"{group.name}/{name}".lstrip("/"))
        for table in tables:
            if wanted(list(table)):
                yield group, table
            else:
                passed.extend(table)

    return list(visit(root)), passed
