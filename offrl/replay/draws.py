"""Random numbers as a pure function of a key and a counter.

There is no generator state to save or to keep in step, and a CPU and a GPU draw the same numbers.
"""

import hashlib

from torch import Tensor


def key(seed: int, purpose: str) -> int:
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
