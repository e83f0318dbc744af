"""Batch ``k`` as a function of the seed, ``k`` and the rank, and of nothing else.

There is no generator state to save or to keep in step, and a CPU and a GPU draw the same numbers.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from offrl.replay.augment import Augment
from offrl.replay.transitions import Batch, Transitions

Draw = tuple[Batch, Tensor]
"""A batch, and the uniform numbers that its head asked for."""

BLOCK_BYTES = 2**21
BLOCK_BATCHES = 256


class Source(NamedTuple):
    """What one member of a population draws from."""

    seed: int
    rows: NDArray[np.int32]  # The transitions that it may see.
    center: float = 0.0  # Its returns come out as `(return - center) / scale`.
    scale: float = 1.0


class Sampler(nn.Module):
    """Uniform draws with replacement, for each of ``M`` sources as if it were alone.

    The ranks' batches, end to end, are one process's batch.
    """

    # Tensors and not constants, so that one compiled step serves every seed and rank.
    keys: Tensor  # [4, M, 1]
    rows: Tensor  # The sources' rows, end to end.
    spans: Tensor  # [2, M, 1]: where each source's rows start, and how many it has.
    units: Tensor  # [2, M, 1]: centres and scales.
    slots: Tensor
    noise_slots: Tensor

    def __init__(
        self,
        transitions: Transitions,
        sources: Sequence[Source],
        *,
        batch_size: int,
        noise: int = 0,
        augment: Augment | None = None,
        stocks: bool = False,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        super().__init__()
        self.transitions, self.augment, self.batch_size, self.stocks = transitions, augment, batch_size, stocks
        seeds, rows, centers, scales = zip(*sources, strict=True)
        keys = [[stream_key(seed, use) for seed in seeds] for use in ("rows", "noise", "board", "stock")]
        sizes = torch.tensor(list(map(len, rows)))
        self.register_buffer("keys", torch.tensor(keys)[..., None])
        self.register_buffer("rows", torch.from_numpy(np.concatenate(rows)))
        self.register_buffer("spans", torch.stack([sizes.cumsum(0) - sizes, sizes])[..., None])
        self.register_buffer("units", torch.tensor([centers, scales], dtype=torch.float64)[..., None])
        self.register_buffer("slots", torch.arange(batch_size).chunk(ranks)[rank].clone())
        self.register_buffer("noise_slots", torch.arange(noise))

    def forward(self, numbers: Tensor) -> Draw:
        """The batch with this number, as tensors ``[M, B, ...]``, or those with ``[K]`` numbers, ``[K, M, B, ...]``."""
        numbers = numbers[..., None, None]
        slots = numbers * self.batch_size + self.slots
        places = self.spans[0] + bits(self.keys[0], slots) % self.spans[1]
        units = (unit.expand_as(places).flatten() for unit in self.units)
        batch = self.transitions.forward(index := self.rows.index_select(0, places.flatten()), *units)
        if self.augment is not None:
            batch = self.augment(batch, bits(self.keys[2], slots).flatten())
        if self.stocks:
            drawn = torch.stack([uniform(self.keys[3], 2 * slots + x).flatten() for x in (0, 1)], 1)
            steps = self.transitions.links.index_select(0, index)[:, 1:4:2]
            batch = batch._replace(chance=torch.cat([drawn, steps], 1))
        noise = uniform(self.keys[1], numbers * len(self.noise_slots) + self.noise_slots)
        return tree_map_only(Tensor, lambda x: x.unflatten(0, places.shape), batch), noise

    def stream(self, start: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        """The ``tensors`` of batches ``start``, ``start + 1`` and so on, gathered in blocks to share the overhead."""
        size = sum(tensor.nbytes for tensor in tensors(self(torch.tensor(0))))
        length = min(max(BLOCK_BYTES // size, 1), BLOCK_BATCHES)
        # Blocks begin at multiples of their length: BLAS rounds by memory alignment, and a resumed run
        # must see each batch where the first run would have.
        numbers = (torch.arange(first, first + length) for first in count(start - start % length, length))
        blocks: Iterator[list[Tensor]] = (tensors(self(block)) for block in numbers)
        if device.type != "cpu":
            blocks = _prefetched(blocks, device)
        batches = (batch for block in blocks for batch in zip(*map(torch.unbind, block), strict=True))
        return islice(batches, start % length, None)


def resampled(rows: NDArray[np.int64], weights: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """``count`` of the rows, each as often as its weight says, to within one. ``weights`` are by row number."""
    rows = np.random.default_rng(0).permutation(rows)  # Or the rounding would follow a pattern in the log.
    totals = weights[rows].cumsum()
    return np.sort(rows[np.searchsorted(totals, np.arange(0.5, count) / count * totals[-1])])


def _prefetched(blocks: Iterator[list[Tensor]], device: torch.device) -> Iterator[list[Tensor]]:
    """Gather the next block into pinned memory while the device works on this one."""

    def pinned() -> list[Tensor]:
        with torch.cuda.device(device):
            return [tensor.pin_memory() for tensor in next(blocks)]

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(pinned)
        while True:
            block, coming = coming.result(), pool.submit(pinned)
            yield [tensor.to(device, non_blocking=True) for tensor in block]


def tensors(draw: Any) -> list[Tensor]:
    """The tensors in nested tuples, in order."""
    return [leaf for leaf in tree_leaves(draw) if leaf is not None]


def refilled(draw: Draw, others: Iterable[Tensor]) -> Draw:
    """A draw of the same form, with ``others`` for its ``tensors``."""
    remaining = iter(others)
    result: Draw = tree_map_only(Tensor, lambda _: next(remaining), draw)
    return result


def stream_key(seed: int, purpose: str) -> int:
    """An independent stream for each seed and purpose."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{seed}".encode()).digest()[:7])


def bits(key: int | Tensor, counter: Tensor) -> Tensor:
    """63 random bits for each int64 in ``counter``: SplitMix64 (Steele et al. 2014) in wrapping arithmetic."""
    x = (counter + key) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return _shift(x ^ _shift(x, 31), 1)


def uniform(key: int | Tensor, counter: Tensor) -> Tensor:
    """Float32 numbers strictly between 0 and 1."""
    return ((bits(key, counter) >> 40) + 0.5) / 2**23


def _shift(x: Tensor, places: int) -> Tensor:
    """Shift right, filling with zeros where torch would repeat the sign."""
    return (x >> places) & ((1 << (64 - places)) - 1)
