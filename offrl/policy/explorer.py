"""Now and then another allowed action, with its propensity, so that the next log can evaluate other policies."""

import secrets
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.errors import ConfigError

DIGESTED_ROWS = 256


class Explorer:
    """With the chance ``share``, it takes one of a row's other allowed actions, all equally likely.

    The draws depend on the rows as well as on the seed. Otherwise a monthly job with a fixed seed would explore
    with the same customers each time, and the propensities that it wrote would not be true.

    Args:
        seed: None for a fresh one.
        leaves: The observations of ``digested`` rows.
    """

    def __init__(self, share: float, seed: int | None, leaves: Iterable[Any] = ()) -> None:
        if isinstance(share, bool) or not isinstance(share, int | float | np.floating) or not 0 <= share < 1:
            raise ConfigError(f"--explore must be a chance from 0 to below 1, such as 0.1; got {share!r}.")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise ConfigError(f"--seed must be a whole number from 0, got {seed!r}.")
        self.share, self.seed = float(share), secrets.randbits(32) if seed is None else int(seed)
        digests = [zlib.crc32(np.nan_to_num(np.asarray(leaf, np.float64)).tobytes()) for leaf in leaves]
        self._random = np.random.default_rng([self.seed, *digests])

    def propensities(self, usual: Tensor, allowed: Tensor) -> Tensor:
        """``[B, A]`` float64, from the policy's ``[B]`` actions and the ``[B, A]`` mask."""
        others = (allowed.sum(1, keepdim=True) - 1).double()
        propensities = allowed.double() * self.share / others.clamp(min=1)
        return propensities.scatter(1, usual[:, None], 1 - self.share * others.clamp(max=1))

    def draw(self, propensities: Tensor) -> Tensor:
        """``[B]`` actions. One whose propensity is 0 is never drawn."""
        totals = propensities.cumsum(1)
        return (totals <= torch.from_numpy(self._random.random((len(propensities), 1))) * totals[:, -1:]).sum(1)


def digested(rows: int) -> slice:
    """Those of the rows that vary the draws."""
    return slice(None, None, rows // DIGESTED_ROWS + 1)
