"""The combinations of a sweep, and the folder of each. This module must not import torch."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any

from offrl.config.config import check_names, checked_option, flag, shown
from offrl.config.options import OPERATIONAL, OPTIONS
from offrl.errors import ConfigError

MOST_RUNS = 10_000


def combinations(seeds: Any, vary: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By its folder's name, each run's own options. The seed changes fastest.

    A list of values may also be text, as the command line has it: ``"0.001,0.003"``.
    """
    if not isinstance(vary, Mapping):
        raise ConfigError(f"vary must map options to their values, such as {{'lr': [0.001, 0.003]}}; got {vary!r}.")
    named = [(str(name).strip().lstrip("-").replace("-", "_"), values) for name, values in vary.items()]
    lists: dict[str, list[Any]] = {}
    for name, values in [*named, *([] if seeds is None else [("seed", seeds)])]:
        check_names([name], OPTIONS)
        if name in OPERATIONAL:
            raise ConfigError(f"{flag(name)} changes nothing that is learnt, so it cannot be varied. Give it once.")
        if OPTIONS[name].metadata["kind"] is list:
            raise ConfigError(f"{flag(name)} cannot be varied. Give it once for all the runs, or sweep each apart.")
        if name in lists or given.get(name) is not None:
            raise ConfigError(f"{flag(name)} is set twice: it is varied, and also given or varied again. Keep one.")
        lists[name] = _values(name, values)
    if not lists:
        raise ConfigError("There is nothing to sweep. Give --seeds 0,1,2 or --vary NAME=A,B, or use offrl train.")
    if (count := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise ConfigError(f"That makes {count:,} runs, and a sweep takes at most {MOST_RUNS:,}. Vary fewer values.")
    rows = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    return {"_".join(f"{flag(name)[2:]}={_in_name(value)}" for name, value in row.items()): row for row in rows}


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str):
        values = [text.strip() for text in values.split(",") if text.strip()]
    listed = list(islice(values, MOST_RUNS + 1)) if isinstance(values, Iterable) else []
    if not listed:
        raise ConfigError(f"A sweep needs a list of values for {flag(name)}, got {values!r}.")
    if len(listed) > MOST_RUNS:
        raise ConfigError(f"{flag(name)} has more values than the {MOST_RUNS:,} runs that a sweep takes.")
    found = [checked_option(name, x) for x in listed]
    if len(set(map(_in_name, found))) < len(found):
        raise ConfigError(f"The values of {flag(name)} hold one twice: {', '.join(map(_in_name, found))}.")
    return found


def _in_name(value: Any) -> str:
    return re.sub(r"[^\w.+-]", "-", shown(value).replace(",", "x"))
