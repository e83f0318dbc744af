"""The budget that ``--limit`` sets. This module must not import torch."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

from offrl.errors import ConfigError


class Limit(NamedTuple):
    """An episode's discounted sum averages at most ``bound`` or, with a ``sign`` of -1, at least that."""

    expression: str
    bound: float
    sign: int

    @classmethod
    def of(cls, text: str) -> "Limit":
        """The bound may stand on either side, and the other may hold comparisons of its own."""
        typed = text.replace("≤", "<=").replace("≥", ">=")
        for pattern, side in (
            (r"(?P<what>.+)(?P<op>[<>])=?(?P<bound>.+)", 1),
            (r"(?P<bound>.+?)(?P<op>[<>])=?(?P<what>.+)", -1),
        ):
            with suppress(ValueError):
                if (parts := re.fullmatch(pattern, typed)) and math.isfinite(bound := float(parts["bound"])):
                    return cls(parts["what"].strip(), bound, side * (1 if parts["op"] == "<" else -1))
        raise ConfigError(f'--limit needs a column, <= or >=, and a plain number, such as "cost <= 2.5"; got {text!r}.')
