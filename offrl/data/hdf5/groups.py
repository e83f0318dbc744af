"""Groups and arrays of an HDF5 file, opened for reading only, and with care.

It uses h5py's low-level calls, which open the thousands of small arrays of an episodic file much faster.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s

from offrl.data.cells import Array
from offrl.data.columns import Column, as_text
from offrl.data.hdf5.files import HDF5_ERRORS, Files, check_storage, inside_folder, is_raw, require_filters
from offrl.data.limits import MAX_DEPTH
from offrl.errors import DatasetError

_MANY_NAMES = 100
_SMALL_BYTES = 2**16  # Read at once, which costs less than opening the array a second time.


def open_root(files: Files, path: Path, folder: Path) -> "Group":
    """The root of a file whose links may lead anywhere inside ``folder``."""
    return Group(files, path, folder, h5g.open(files.open(path).id, b"/"), "", 0)


class Group:
    """Names, and the groups or columns under them."""

    def __init__(self, files: Files, path: Path, folder: Path, handle: Any, name: str, depth: int) -> None:
        self.files, self.path, self.folder = files, path, folder
        self._handle, self.name, self._depth = handle, name, depth

    @cached_property
    def _links(self) -> dict[str, tuple[bytes, int, int]]:
        """Each name as stored, its kind of link and, for a hard link, its header's address."""
        links = {}

        def note(name: bytes, info: Any) -> None:
            links[name.decode(errors="replace")] = (name, info.type, info.u)

        self._handle.links.iterate(note, info=True)
        return links

    @property
    def names(self) -> list[str]:
        return list(self._links)

    @property
    def attribute_names(self) -> list[str]:
        return list(h5py.Group(self._handle).attrs)

    @property
    def root(self) -> "Group":
        return open_root(self.files, self.path, self.folder)

    @property
    def is_matlab(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(6) == b"MATLAB"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def __getitem__(self, name: str) -> "Group | Column":
        return self._child(name, f"{self.name}/{name}".lstrip("/"), self._depth + 1)

    def is_group(self, name: str) -> bool:
        """Whether that name is a group, without judging an array or a link that may not be wanted."""
        raw, kind, _ = self._links[name]
        if kind == h5l.TYPE_HARD:
            return isinstance(h5o.open(self._handle, raw), h5g.GroupID)
        try:
            return isinstance(self[name], Group)
        except DatasetError:
            if any(map(str.isdigit, name)):  # It may be an episode, which must not go missing unnoticed.
                raise
            return False

    def is_records(self, name: str) -> bool:
        raw, kind, _ = self._links[name]
        handle = h5o.open(self._handle, raw) if kind == h5l.TYPE_HARD else None
        return isinstance(handle, h5d.DatasetID) and handle.rank == 1 and bool(handle.dtype.names)

    def group(self, name: str) -> "Group":
        if not isinstance(node := self[name], Group):
            raise DatasetError(f"{node.name} should be a group, but is an array.")
        return node

    def column(self, name: str) -> Column:
        if not isinstance(node := self[name], Column):
            raise DatasetError(f"{node.name} should be an array, but is a group.")
        return node

    def find(self, path: str) -> "Group | Column | None":
        node: Group | Column = self
        for name in filter(None, path.split("/")):
            if not isinstance(node, Group) or name not in node:
                return None
            node = node[name]
        return node

    def attribute(self, name: str, of: str | None = None) -> Any:
        """An attribute of this group, or of one of its arrays. ``None`` if it is absent."""
        holder = h5py.Group(self._handle)
        if of is not None and self._links[of][1] != h5l.TYPE_HARD:
            return None
        value = (holder if of is None else holder[self._links[of][0]]).attrs.get(name)
        return None if isinstance(value, h5py.Empty) else value

    def text(self, name: str, of: str | None = None) -> str | None:
        return None if (value := self.attribute(name, of)) is None else as_text(value)

    def integer(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not text.removesuffix(".0").removeprefix("-").isdecimal() or len(text) > 18:
            raise DatasetError(f"The attribute {name} must be a whole number, but is {text[:40]!r}.")
        return int(text.removesuffix(".0"))

    def _child(self, name: str, label: str, depth: int) -> "Group | Column":
        if depth > MAX_DEPTH:
            raise DatasetError(
                f"{label[:80]} lies more than {MAX_DEPTH} groups or links deep, which is the limit. "
                "Links that form a cycle do this."
            )
        if name not in self._links:
            raise DatasetError(f"{label} is missing: {self.path.name} has no {name!r} in /{self.name}.")
        raw, kind, header = self._links[name]
        if kind == h5l.TYPE_SOFT:
            return self._follow(as_text(self._handle.links.get_val(raw)), label, depth)
        if kind != h5l.TYPE_HARD:
            file, target = map(as_text, self._handle.links.get_val(raw))
            return self._other(file, label)._follow(target, label, depth)
        shortcut = self.files.shortcut(self.path) if len(self._links) > _MANY_NAMES else None
        if shortcut and (array := shortcut.read(header, min(_SMALL_BYTES, self.files.allowance))) is not None:
            self.files.allowance -= array.nbytes
            return Column.of(label, array)
        try:
            handle = h5o.open(self._handle, raw)
            if isinstance(handle, h5g.GroupID):
                return Group(self.files, self.path, self.folder, handle, label, depth)
            if isinstance(handle, h5d.DatasetID):
                column = self._column(handle, label, depth)
                if shortcut and column.is_numeric and column.nbytes <= _SMALL_BYTES and is_raw(handle):
                    shortcut.learn(header, column.read())
                return column
        except DatasetError:
            raise
        except HDF5_ERRORS as error:
            raise _damaged(label, error) from error
        return Column.of(label, np.empty(0, object))  # A named type, which holds nothing.

    def _follow(self, target: str, label: str, depth: int) -> "Group | Column":
        """Resolve a link a name at a time, since HDF5 itself would follow it anywhere."""
        node: Group | Column = self.root if target.startswith("/") else self
        for name in (part for part in target.split("/") if part not in ("", ".")):
            if not isinstance(node, Group):
                raise DatasetError(f"{label} links to {target}, which does not exist.")
            node = node._child(name, label, depth + 1)
        return node

    def _other(self, file: str, label: str) -> "Group":
        path = self.path if file == "." else inside_folder(file, self.path, self.folder, label)
        return open_root(self.files, path, self.folder)

    def _column(self, handle: Any, label: str, depth: int) -> Column:
        shape, dtype, settings = handle.shape, handle.dtype, handle.get_create_plist()
        if shape is None:
            return Column.of(label, np.empty(0, dtype))
        files, path, layout = self.files, self.path, settings.get_layout()
        size = handle.get_space().get_simple_extent_npoints() * dtype.itemsize
        borrowed = layout == h5d.VIRTUAL or settings.get_external_count() > 0
        if layout == h5d.CHUNKED:
            require_filters(settings, label)
        if borrowed:
            self._check_sources(handle, settings, label, depth)
        elif size <= min(_SMALL_BYTES, files.allowance) and dtype.kind in "biuf":
            files.allowance -= size
            array = np.empty(shape, dtype)
            handle.read(h5s.ALL, h5s.ALL, array)
            return Column.of(label, array)
        else:
            check_storage(files, handle, settings, label, size)
        address = h5py.h5i.get_name(handle)

        def pick(index: tuple[slice, ...]) -> Array:
            try:
                dataset = files.dataset(path, address, borrowed=borrowed)
                # Most writers put UTF-8 in strings that they declare as ASCII.
                rows = dataset.asstr("utf-8", "backslashreplace") if h5py.check_string_dtype(dtype) else dataset
                # An H5T_ARRAY's own axes come last, and HDF5 cannot slice them.
                return np.asarray(rows[index[: len(shape)]])[(slice(None),) * len(shape) + (*index[len(shape) :], ...)]
            except HDF5_ERRORS as error:
                raise _damaged(label, error) from error

        column = Column(label, shape + dtype.shape, np.dtype(object) if dtype.kind == "S" else dtype.base, pick)
        plain = layout == h5d.CONTIGUOUS and not borrowed and handle.get_storage_size() == size > 0
        if plain and is_raw(handle):
            return replace(column, location=(path, handle.get_offset()))
        return column

    def _check_sources(self, handle: Any, settings: Any, label: str, depth: int) -> None:
        """HDF5 gives zeros for whatever is missing from a virtual array or from external storage."""
        needed, found = handle.get_space().get_simple_extent_npoints(), 0
        for index in range(settings.get_external_count()):
            name, offset, size = settings.get_external(index)
            path = self.files.note(inside_folder(as_text(name), self.path, self.folder, label, moved=False))
            found += max(0, min(size, path.stat().st_size - offset)) // handle.dtype.itemsize
        for index in range(settings.get_virtual_count() if settings.get_layout() == h5d.VIRTUAL else 0):
            file, target = settings.get_virtual_filename(index), settings.get_virtual_dsetname(index)
            source = self._other(file, label)._follow(target, label, depth)
            wanted = settings.get_virtual_vspace(index).get_select_npoints()
            space = settings.get_virtual_srcspace(index)
            corner = space.get_select_bounds()[1] if space.get_select_type() == h5s.SEL_HYPERSLABS else ()
            if isinstance(source, Column) and all(np.less(corner, source.shape[: len(corner)])):
                found += min(wanted, source.nbytes // source.dtype.itemsize)
        if found < needed:
            raise DatasetError(
                f"{label} declares shape {handle.shape}, but its source files hold only {found:,} of those "
                f"{needed:,} values. Restore the sources, or write the array into the file itself."
            )


def _damaged(label: str, error: Exception) -> DatasetError:
    return DatasetError(f"{label} cannot be read, so the file is damaged: {error}. Copy or write it again.")
