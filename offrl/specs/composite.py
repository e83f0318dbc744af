"""A nested mapping of specs."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch
from tensordict import TensorDict, is_tensor_collection

from offrl.specs.base import Locate, SpecError, TensorSpec
from offrl.specs.convert import Device, Shape, as_shape

NestedKey = str | tuple[str, ...]


class CompositeSpec(TensorSpec, MutableMapping[NestedKey, Any]):
    """Specs by name, given as keywords or as one mapping. It checks a TensorDict or a dict.

    A tuple is a nested key, and a plain dict becomes a nested ``CompositeSpec``. The value must have every
    key of the spec, and may have more. ``shape`` is empty and ``dtype`` is ``None``.
    """

    def __init__(self, specs: Mapping[Any, Any] | None = None, /, **named: Any) -> None:
        self.shape = torch.Size()
        self.dtype = None  # type: ignore[assignment]
        # A field may itself be called "device".
        device = None if isinstance(named.get("device"), TensorSpec | Mapping) else named.pop("device", None)
        self._specs: dict[str, TensorSpec] = {}
        self.update(specs or {}, **named)
        if device is not None:
            self._specs = {key: spec.to(device) for key, spec in self._specs.items()}
        self.device = next((spec.device for spec in self._specs.values()), torch.device(device or "cpu"))

    def __getitem__(self, key: NestedKey) -> Any:
        spec: TensorSpec = self
        for part in _path(key):
            if not isinstance(spec, CompositeSpec) or part not in spec._specs:
                raise KeyError(key)
            spec = spec._specs[part]
        return spec

    def __setitem__(self, key: NestedKey, spec: Any) -> None:
        if not isinstance(spec, TensorSpec | Mapping):
            raise TypeError(f"{key!r}: expected a spec or a mapping of specs, got {type(spec).__name__}")
        first, *rest = _path(key)
        if not isinstance(first, str):
            raise TypeError(f"a key must be a string or a tuple of strings, got {key!r}")
        if not rest:
            self._specs[first] = spec if isinstance(spec, TensorSpec) else CompositeSpec(spec)
        elif isinstance(inner := self._specs.setdefault(first, CompositeSpec()), CompositeSpec):
            inner[tuple(rest)] = spec
        else:
            raise KeyError(f"cannot set {key!r}: {first!r} is not a CompositeSpec")

    def __delitem__(self, key: NestedKey) -> None:
        if key not in self:
            raise KeyError(key)
        *parents, last = _path(key)
        del self[tuple(parents)]._specs[last]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __repr__(self) -> str:
        return f"CompositeSpec({', '.join(f'{key}={spec!r}' for key, spec in self._specs.items())})"

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> Any:
        """The keys, with the options of ``TensorDict.keys``."""
        found: list[NestedKey] = []
        for key, spec in self._specs.items():
            if not (leaves_only and isinstance(spec, CompositeSpec)):
                found.append(key)
            if include_nested and isinstance(spec, CompositeSpec):
                found += [(key, *_path(inner)) for inner in spec.keys(True, leaves_only)]
        return dict.fromkeys(found).keys()

    def assert_is_in(self, value: Any, name: str = "", *, first_row: int = 0, locate: Locate | None = None) -> None:
        for _, spec, field, path in self._fields(value, name):
            spec.assert_is_in(field, path, first_row=first_row, locate=locate)

    def type_check(self, value: Any, name: str = "") -> None:
        for _, spec, field, path in self._fields(value, name):
            spec.type_check(field, path)

    def encode(self, value: Any) -> TensorDict:
        """Every field encoded. The batch size is that of a TensorDict, or what a dict's fields share."""
        encoded = {}
        for key, spec, field, path in self._fields(value):
            try:
                encoded[key] = spec.encode(field)
            except SpecError as error:
                inner = str(error).removeprefix("value") if not isinstance(spec, CompositeSpec) else f"/{error}"
                raise SpecError(path + inner) from None
        return self._batch(value, encoded)

    def to_numpy(self, value: Any, safe: bool = True) -> dict[str, Any]:
        if safe:
            self.assert_is_in(value)
        return {key: spec.to_numpy(field, safe=False) for key, spec, field, _ in self._fields(value)}

    def project(self, value: Any) -> TensorDict:
        """A new TensorDict with every field projected, and the keys that have no spec as they were."""
        projected = {key: spec.project(field) for key, spec, field, _ in self._fields(value)}
        return self._batch(value, dict(value.items()) | projected)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> TensorDict:
        fields = {key: spec.rand(shape, generator=generator) for key, spec in self._specs.items()}
        return TensorDict(fields, batch_size=as_shape(shape))

    def to(self, dest: torch.dtype | Device) -> Self:
        """A copy with every field cast, or moved."""
        return type(self)({key: spec.to(dest) for key, spec in self._specs.items()})

    def to_json(self) -> dict[str, Any]:
        return {"type": "CompositeSpec", "specs": {key: spec.to_json() for key, spec in self._specs.items()}}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls({key: TensorSpec.from_json(inner) for key, inner in arguments["specs"].items()})

    def _fields(self, value: Any, name: str = "") -> Iterator[tuple[str, TensorSpec, Any, str]]:
        """Each key with its spec, its part of ``value`` and its name in messages."""
        if not isinstance(value, Mapping) and not is_tensor_collection(value):
            raise SpecError(f"{name or 'value'}: expected the keys {list(self)}, got a {type(value).__name__}")
        present = list(value.keys())
        for key, spec in self._specs.items():
            path = f"{name}/{key}" if name else key
            if key not in present:
                raise SpecError(f"{path}: missing; found the keys {present}")
            yield key, spec, value[key], path

    def _batch(self, source: Any, fields: dict[str, Any]) -> TensorDict:
        if is_tensor_collection(source):
            return TensorDict(fields, batch_size=source.batch_size)
        leading = {fields[key].shape[: fields[key].ndim - len(spec.shape)] for key, spec in self._specs.items()}
        return TensorDict(fields, batch_size=leading.pop() if len(leading) == 1 else ())


def _path(key: NestedKey) -> tuple[str, ...]:
    return key if isinstance(key, tuple) else (key,)
