"""The training options: their defaults, limits and help. This module must not import torch."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from offrl.errors import ConfigError

ALGOS = ("qr-dqn", "dqn", "iqn", "c51", "rem", "bc")
DISTRIBUTIONAL = ("qr-dqn", "iqn", "c51")
LARGEST = 1e30  # Training is in float32, which ends at 3e38.


def option(default: Any, kind: Any, text: str, low: float = 0, high: float = LARGEST) -> Any:
    """``kind`` is a type or a tuple of choices. A default of None is chosen from the data."""
    return field(default=default, metadata={"kind": kind, "help": text, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Frozen, made of JSON values, and checked when built."""

    algo: str = option("qr-dqn", ALGOS, "The head that is learnt; bc only clones the log.")
    steps: int | None = option(None, int, "Updates in all.", 1, 10**10)
    batch_size: int | None = option(None, int, "Transitions an update, over all processes.", 1, 2**20)
    lr: float = option(1e-3, float, "Adam's first rate. It falls linearly to 0.", 1e-12)
    hidden: tuple[int, ...] | None = option(None, tuple, "Hidden layer sizes, such as 256,256.", 1, 2**16)
    quantiles: int | None = option(None, int, "Quantiles, C51 atoms or REM heads.", 1, 4096)
    kappa: float | None = option(None, float, "Huber threshold, relative to the spread of returns.")
    gamma: float = option(0.99, float, "Discount.", 0, 1)
    n_step: int = option(1, int, "Logged rewards summed before bootstrapping.", 1, 1024)
    window: int = option(1, int, "Observations that the policy sees at once.", 1, 1024)
    behavior_weight: float | None = option(None, float, "Preference for the log's likely actions.")
    cql_weight: float = option(0.0, float, "Weight of the CQL penalty.")
    ensemble: int = option(1, int, "Networks trained side by side.", 1, 256)
    pessimism: float = option(0.0, float, "Standard deviations of the ensemble taken off each value.")
    augment: bool = option(False, bool, "Train on the symmetries of a board whose cells are the actions.")
    risk: str = option("mean", str, "mean, or cvar:LEVEL to act on the worst share of returns.")
    holdout: float | None = option(None, float, "Share of the episodes kept for evaluation.", 0, 0.99)
    seed: int = option(0, int, "Seed of the weights, the batches and the split.", 0, 2**63 - 1)
    encoder: str = option("stack", ("stack", "gru", "custom"), "How the steps of a window are joined.")
    channels: str | None = option(None, ("first", "last"), "An image's channel axis, if its shape leaves doubt.")
    layer_norm: bool = option(True, bool, "Normalise the hidden layers.")
    dueling: bool = option(True, bool, "Let the actions share most of the last layer.")
    polyak: float | None = option(None, float, "How far the target moves to the weights an update.", 1e-9, 1)
    weight_decay: float = option(0.0, float, "Decoupled weight decay, as in AdamW.")
    precision: str = option("float32", ("float32", "bfloat16"), "Of the encoder's products.")
    compile: bool | None = option(None, bool, "Compile the step. By default, when the run is long.")
    device: str = option("auto", str, "auto, cpu, cuda or cuda:N.")
    threads: int | None = option(None, int, "CPU threads.", 1, 1024)
    checkpoint_every: int | None = option(None, int, "Updates between saves. By default, each minute.", 1)
    eval_every: int | None = option(None, int, "Score this often, and keep the best weights too.", 1)
    tensorboard: bool = option(False, bool, "Also write the metrics for TensorBoard.")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if value is not None or entry.default is not None:
                object.__setattr__(self, entry.name, _checked(entry.name, value, entry.metadata))
        level = risk_level(self.risk, self.algo)
        object.__setattr__(self, "risk", "mean" if level == 1 else f"cvar:{level}")
        for refused, reason in self._conflicts():
            if refused:
                raise ConfigError(reason)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Config":
        check_names(options, OPTIONS)
        return cls(**options)

    def _conflicts(self) -> Iterable[tuple[object, str]]:
        algo = self.algo
        if algo == "bc":
            for name in ("behavior_weight", "cql_weight", "pessimism", "kappa", "quantiles"):
                yield getattr(self, name), f"{flag(name)} acts on values, and bc learns none. Leave it out."
            yield self.n_step > 1, "--n-step acts on values, and bc learns none. Leave it out."
        yield (
            algo == "dqn" and self.quantiles not in (None, 1),
            "dqn learns only the mean. Leave --quantiles out, or use --algo qr-dqn.",
        )
        yield algo == "c51" and self.quantiles == 1, "c51 needs at least 2 atoms. Raise --quantiles."
        yield (
            algo == "c51" and self.kappa,
            "c51 has a cross-entropy loss and no threshold. Leave --kappa out.",
        )
        yield (
            algo in ("dqn", "rem") and self.kappa == 0,
            f"--kappa 0 makes the Huber loss of {algo} zero everywhere. Give a positive one, or leave it out.",
        )
        yield self.pessimism and self.ensemble == 1, "--pessimism needs an --ensemble of 2 or more."
        yield self.encoder == "gru" and self.window == 1, "--encoder gru needs a --window of 2 or more."


OPTIONS = tuple(entry.name for entry in fields(Config))
# These say how a run is carried out and not what it learns, so they may change when it is resumed.
OPERATIONAL = ("device", "threads", "checkpoint_every", "tensorboard")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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


def _checked(name: str, value: Any, rule: Mapping[str, Any]) -> Any:
    kind, low, high = rule["kind"], rule["low"], rule["high"]

    def refuse(wanted: str) -> ConfigError:
        return ConfigError(f"{flag(name)} must be {wanted}, got {value!r}.")

    if isinstance(kind, tuple):
        spellings = {choice.replace("-", ""): choice for choice in kind}
        if choice := spellings.get(str(value).strip().lower().replace("-", "").replace("_", "")):
            return choice
        raise refuse(f"one of {', '.join(kind)}")
    if kind is str:
        return str(value).strip().lower()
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
