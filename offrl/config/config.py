"""What was asked: the options that were given, checked. This module must not import torch."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any

from offrl.config.limit import Limit
from offrl.config.options import OPTIONS, Text
from offrl.config.presets import BESIDE_ADVANTAGE, DISTRIBUTIONAL, PRESETS
from offrl.config.risk import TIES, Risk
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
            check_distribution(risk := Risk.of(given["risk"]), config["algo"])
            given["risk"] = str(risk)
        if config["limit"]:
            Limit.of(config["limit"])
        for refused, reason in config._conflicts():
            if refused:
                raise ConfigError(reason)
        return config

    def __getitem__(self, name: str) -> Any:
        """The option as it was given, or else its default, or None if that is yet to be decided."""
        return self.given.get(name, None if OPTIONS[name].default is MISSING else OPTIONS[name].default)

    @property
    def against_advantage(self) -> list[str]:
        """The given options that rule out solving for one."""
        return [name for name, value in BESIDE_ADVANTAGE.items() if self.given.get(name, value) != value]

    def _conflicts(self) -> Iterable[tuple[object, str]]:
        algo, preset = self["algo"], PRESETS[self["algo"]]
        for name, value in preset.fixed.items():
            yield self.given.get(name, value) != value, f"Leave {flag(name)} out: {preset.reason}."
        for name in self.against_advantage if self["advantage"] != "none" else ():
            yield True, f"Leave {flag(name)} out, or give --advantage none: it chooses by the mean alone."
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
        risky = self["risk"] != "mean"
        yield self["risk_weight"] != TIES and not risky, "--risk-weight is that of a --risk, so give both."
        yield preset.solved and risky and self["lapse"], "A table with a --risk plans exactly. Leave --lapse out."
        yield self["pessimism"] and self["ensemble"] == 1, "--pessimism needs an --ensemble of 2 or more."
        windowed = self.given.get("window", self["history"] + 1) != self["history"] + 1
        yield self["history"] and windowed, "--history includes those steps' observations, so leave --window out."
        yield (
            self["history"] and self["encoder"] == "gru",
            "--history sets its steps side by side. Leave --encoder out.",
        )
        yield self["history"] and self["augment"], "Past actions are not turned with the board. Leave --augment out."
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


def check_distribution(risk: Risk, algo: str) -> None:
    if risk.kind != "mean" and algo not in DISTRIBUTIONAL:
        raise ConfigError(
            f"--risk {risk} needs a return distribution, and {algo} learns none. "
            f"Train with one of {', '.join(DISTRIBUTIONAL)}."
        )


def checked_option(name: str, value: Any) -> Any:
    """In its one spelling. It may be text, as a flag or a config file has it."""
    from pydantic import ValidationError  # `--help` does not wait for it.

    adapter, wanted = _adapter(name)
    with suppress(ValidationError):
        if not isinstance(value, bool) or OPTIONS[name].metadata["kind"] is bool:
            return adapter.validate_python(value)
    raise ConfigError(f"{flag(name)} must be {wanted}, got {value!r}.")


@cache
def _adapter(name: str) -> tuple[Any, str]:
    """What validates an option, and the same in words."""
    from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, constr

    kind, low, high = (OPTIONS[name].metadata[key] for key in ("kind", "low", "high"))
    if isinstance(kind, tuple):
        spelt = BeforeValidator(lambda value: {letters(choice): choice for choice in kind}.get(letters(str(value))))
        return TypeAdapter(Annotated[str, spelt]), f"one of {', '.join(kind)}"
    listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
    texts: Any = Annotated[tuple[constr(strip_whitespace=True), ...], listed]  # type: ignore[misc]
    within, span = Field(ge=low, le=min(high, 2**63 - 1) if kind is int else high), f"from {low} to {high:,}"
    sizes = Annotated[tuple[Annotated[int, within], ...], Field(min_length=1, max_length=64), BeforeValidator(_sizes)]
    forms: dict[type, tuple[Any, str]] = {
        bool: (bool, "true or false"),
        int: (Annotated[int, within], f"a whole number {span}"),
        float: (Annotated[float, within], f"a number {span}"),
        tuple: (sizes, f"1 to 64 sizes {span}, such as 256,256"),
        str: (Annotated[str, BeforeValidator(lambda value: str(value).strip().lower())], "text"),
        Text: (Annotated[texts, Field(min_length=1, max_length=1), AfterValidator("".join)], "given once"),
        list: (Annotated[texts, AfterValidator(_distinct)], "an expression in quotes, or a list of them"),
    }
    return TypeAdapter(forms[kind][0]), forms[kind][1]


def _sizes(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"(?<=\d)x(?=\d)|,", " ", value.lower().strip("[]() ")).split()
    return value if isinstance(value, Iterable) else [value]


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, texts)))


def letters(name: str) -> str:
    """What the spellings of a name have in common."""
    return re.sub(r"[-_\s]", "", name.lower()).replace("behaviour", "behavior")
