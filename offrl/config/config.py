"""What was asked: the options that were given, checked. This module must not import torch."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass
from difflib import get_close_matches
from typing import Any

from offrl.config.limit import Limit
from offrl.config.options import OPTIONS, Text
from offrl.config.presets import DISTRIBUTIONAL, PRESETS
from offrl.errors import ConfigError


@dataclass(frozen=True)
class Config:
    given: Mapping[str, Any]  # JSON values, each in its one spelling.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Config":
        """An option that is None is not given."""
        check_names(options, OPTIONS)
        given = {name: checked_option(name, value) for name, value in options.items() if value is not None}
        config = cls(given)
        if "risk" in given:
            level = risk_level(given["risk"], config["algo"])
            given["risk"] = "mean" if level == 1 else f"cvar:{level}"
        if config["limit"]:
            Limit.of(config["limit"])
        for refused, reason in config._conflicts():
            if refused:
                raise ConfigError(reason)
        return config

    def __getitem__(self, name: str) -> Any:
        """The option as it was given, or else its default, or None if that is yet to be decided."""
        return self.given.get(name, None if OPTIONS[name].default is MISSING else OPTIONS[name].default)

    def _conflicts(self) -> Iterable[tuple[object, str]]:
        algo, preset = self["algo"], PRESETS[self["algo"]]
        for name, value in preset.fixed.items():
            yield self.given.get(name, value) != value, f"Leave {flag(name)} out: {preset.reason}."
        yield algo == "c51" and self["quantiles"] == 1, "c51 needs at least 2 atoms. Raise --quantiles."
        yield (
            self["kappa"] == 0 and "kappa" in preset.defaults and not preset.distribution,
            f"--kappa 0 makes the Huber loss of {algo} zero everywhere. Give a positive one, or leave it out.",
        )
        yield self["folds"] == 1, "--folds needs 2 or more, or 0 for none."
        yield self["folds"] and self["holdout"], "--folds holds every episode out of one model, so leave --holdout out."
        yield self["folds"] and self["encoder"] == "custom", "A custom encoder cannot be cross-fitted. Use holdout."
        yield self["forbid"] and self["augment"], "A rule need not hold on a turned board. Leave --augment out."
        yield self["price"] and not self["limit"], "--price is that of the column in --limit, so give both."
        yield algo == "table" and self["risk"] != "mean", "A table is solved for the mean. Give --risk when it is used."
        yield self["pessimism"] and self["ensemble"] == 1, "--pessimism needs an --ensemble of 2 or more."
        yield self["encoder"] == "gru" and self["window"] == 1, "--encoder gru needs a --window of 2 or more."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: Any) -> str:
    """An option's value as it is typed."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower().removesuffix(".0")


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise ConfigError(f"Unknown option {name!r}. {advice}")


def risk_level(risk: str, algo: str) -> float:
    """The CVaR level that ``risk`` names. The mean is level 1."""
    kind, _, number = "".join(str(risk).lower().split()).partition(":")
    if (kind, number) == ("mean", ""):
        return 1.0
    try:
        level = float(number)
    except ValueError:
        level = math.nan
    if kind != "cvar" or not 0 < level <= 1:
        raise ConfigError(f"--risk must be mean or cvar:LEVEL with 0 < LEVEL <= 1, such as cvar:0.25; got {risk!r}.")
    if level < 1 and algo not in DISTRIBUTIONAL:
        raise ConfigError(
            f"--risk {risk} needs a return distribution, and {algo} learns none. "
            f"Train with one of {', '.join(DISTRIBUTIONAL)}."
        )
    return level


def checked_option(name: str, value: Any) -> Any:
    kind, low, high = (OPTIONS[name].metadata[key] for key in ("kind", "low", "high"))

    def refuse(wanted: str) -> ConfigError:
        return ConfigError(f"{flag(name)} must be {wanted}, got {value!r}.")

    if isinstance(kind, tuple):
        spellings = {choice.replace("-", ""): choice for choice in kind}
        if choice := spellings.get(str(value).strip().lower().replace("-", "").replace("_", "")):
            return choice
        raise refuse(f"one of {', '.join(kind)}")
    if kind is Text:
        texts = value if isinstance(value, list | tuple) else [value]
        if len(texts) != 1:
            raise refuse("given once")
        return str(texts[0]).strip()
    if kind is str:
        return str(value).strip().lower()
    if kind is list:
        texts = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise refuse("an expression in quotes, or a list of them")
        return tuple(dict.fromkeys(text.strip() for text in texts if text.strip()))
    if kind is bool:
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if kind is tuple:
        sizes = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
        sizes = list(sizes) if isinstance(sizes, Iterable) else [sizes]
        if not 0 < len(sizes) <= 64 or not all(str(size).isdecimal() and low <= int(size) <= high for size in sizes):
            raise refuse(f"1 to 64 sizes from {low} to {high:,}, such as 256,256")
        return tuple(map(int, sizes))
    noun = "a whole number" if kind is int else "a number"
    wanted = f"{noun} from {low} to {high:,}"
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= number <= high:
        raise refuse(wanted)
    if kind is int and number != int(number):
        raise refuse(wanted)
    return kind(number)
