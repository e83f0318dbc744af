"""Batch ``k`` as a function of the seed, ``k`` and the rank, and of nothing else."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from offrl.replay import draws
from offrl.replay.augment import Augment
from offrl.replay.transitions import Batch, Transitions

Draw = tuple[Batch, Tensor]
"""A batch, and the uniform numbers that its head asked for."""

BLOCK_BYTES = 2**20
BLOCK_BATCHES = 64


class Sampler(nn.Module):
    """Uniform draws with replacement. The ranks' batches, end to end, are one process's batch."""

    # Tensors and not constants, so that one compiled step serves every seed and rank.
    keys: Tensor
    slots: Tensor
    noise_slots: Tensor

    def __init__(
        self,
        transitions: Transitions,
        *,
        batch_size: int,
        seed: int,
        noise: int = 0,
        augment: Augment | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        super().__init__()
        self.transitions, self.augment, self.batch_size = transitions, augment, batch_size
        self.register_buffer("keys", torch.tensor([draws.key(seed, use) for use in ("rows", "noise", "board")]))
        self.register_buffer("slots", torch.arange(batch_size).chunk(ranks)[rank].clone())
        self.register_buffer("noise_slots", torch.arange(noise))

    def forward(self, numbers: Tensor) -> Draw:
        """The batches with these ``[K]`` numbers, or one scalar number, end to end."""
        numbers = numbers.reshape(-1, 1)
        slots = (numbers * self.batch_size + self.slots).flatten()
        batch = self.transitions(draws.bits(self.keys[0], slots) % len(self.transitions))
        if self.augment is not None:
            batch = self.augment(batch, draws.bits(self.keys[2], slots))
        if not len(self.noise_slots):
            return batch, self.noise_slots
        return batch, draws.uniform(self.keys[1], numbers * len(self.noise_slots) + self.noise_slots).flatten()

    def stream(self, start: int, device: torch.device) -> Iterator[Draw]:
        """Batches ``start``, ``start + 1`` and so on, gathered many at a time to share the overhead."""
        leaves, form = tree_flatten(self(torch.tensor(0)))
        size = sum(leaf.nbytes for leaf in leaves if leaf is not None)
        length = min(max(BLOCK_BYTES // size, 1), BLOCK_BATCHES)
        # Blocks begin at multiples of their length: BLAS rounds by memory alignment, and a resumed run
        # must see each batch where the first run would have.
        numbers = (torch.arange(first, first + length) for first in count(start - start % length, length))
        blocks = map(self, numbers) if device.type == "cpu" else self._prefetch(numbers, device)

        def batches() -> Iterator[Draw]:
            for block in blocks:
                columns = tree_flatten(block)[0]
                parts = [[None] * length if x is None else x.tensor_split(length) for x in columns]
                yield from (tree_unflatten(row, form) for row in zip(*parts, strict=True))

        return islice(batches(), start % length, None)

    def _prefetch(self, numbers: Iterator[Tensor], device: torch.device) -> Iterator[Draw]:
        """Gather the next block into pinned memory while the device works on this one."""

        def pinned() -> Draw:
            block: Draw = self(next(numbers))
            if device.type != "cuda":
                return block
            with torch.cuda.device(device):
                return tree_map_only(Tensor, Tensor.pin_memory, block)  # type: ignore[no-any-return]

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(pinned)
            while True:
                block, coming = coming.result(), pool.submit(pinned)
                yield tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), block)
