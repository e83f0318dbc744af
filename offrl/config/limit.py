"""The budget that ``--limit`` sets. This module must not import torch."""

import re
from typing import NamedTuple

from offrl.errors import ConfigError

_BOUND = r"\s*(?P<bound>[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?)\s*"
# With the bound on the right, and on the left.
_FORMS = {re.compile(rf"(?P<what>.+)(?P<op>[<>])=?{_BOUND}"): 1, re.compile(rf"{_BOUND}(?P<op>[<>])=?(?P<what>.+)"): -1}
_ENCLOSED = re.compile(r"""\([^()]*\)|`[^`]*`|'[^']*'|"[^"]*\"""")
_JOINS = re.compile(r"[<>&|]|\b(and|or)\b", re.IGNORECASE)


class Limit(NamedTuple):
    """An episode's discounted sum averages at most ``bound`` or, with a ``sign`` of -1, at least that."""

    expression: str
    bound: float
    sign: int

    @classmethod
    def of(cls, text: str) -> "Limit":
        for form, side in _FORMS.items():
            if parts := form.fullmatch(text.replace("≤", "<=").replace("≥", ">=")):
                if _JOINS.search(_bare(parts["what"])):
                    raise ConfigError(
                        f"--limit takes one bound, and {text!r} has more. To count the steps at which something "
                        'is true, put that in brackets: "(dose > 5) <= 0.1".'
                    )
                return cls(parts["what"].strip(), float(parts["bound"]), side * (1 if parts["op"] == "<" else -1))
        raise ConfigError(f'--limit needs a column, <= or >=, and a plain number, such as "cost <= 2.5"; got {text!r}.')

    def holds(self, total: float) -> bool:
        return self.sign * (total - self.bound) <= 0


def _bare(text: str) -> str:
    """Without what is in brackets or quotes."""
    while (shorter := _ENCLOSED.sub("", text)) != text:
        text = shorter
    return text
