"""One safetensors file with a checksum. It holds numbers only, so loading it runs no code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from offrl.errors import RunError
from offrl.files import atomic_path
from offrl.runs.migrations import current_name


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    own = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    metadata = {**facts, "checksums": {name: _checksum(tensor) for name, tensor in own.items()}}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(own, {"offrl": json.dumps(metadata)}))


def read_checkpoint(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names begin with ``prefix``, without it, and the facts saved beside them."""
    with _opened(path) as file:
        facts = json.loads(file.metadata()["offrl"])
        checksums = dict(facts.pop("checksums"))
        tensors = {name: file.get_tensor(name) for name in checksums}
        for name, tensor in tensors.items():
            if _checksum(tensor) != checksums[name]:
                raise ValueError(f"{name} fails its checksum")
    tensors = {current_name(name): x for name, x in tensors.items()}
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}, facts


def read_facts(path: Path) -> dict[str, Any]:
    """Without reading the tensors."""
    with _opened(path) as file:
        return dict(json.loads(file.metadata()["offrl"]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"{path} is damaged ({error}). Copy the run again, or train a new one.") from error


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)
