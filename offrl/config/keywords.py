"""The options as Python's keywords, for editors and type checkers. Tests hold them to the options themselves."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import wraps
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, get_args

from offrl.config.config import check_names
from offrl.errors import ConfigError
from offrl.spelling import ROLES

Location = str | os.PathLike[str]
Names = str | Sequence[str] | None
Period = Literal["step", "hour", "day", "week", "month", "year", "unit"]
P = ParamSpec("P")
R = TypeVar("R")


class Roles(TypedDict, total=False):
    """The column or columns of each. A reward, an end flag or a chance may be an expression."""

    observation: Names
    action: Names
    reward: Names
    episode: Names
    step: Names
    time: Names
    terminated: Names
    truncated: Names
    done: Names
    action_prob: Names
    action_mask: Names
    confounder: Names
    cluster: Names
    weight: Names


class Reading(Roles, total=False):
    """As ``load_dataset`` describes them."""

    num_actions: int | None
    max_episode_steps: int | None
    action_base: int | None
    reward_alignment: Literal["step", "arrival"] | None
    autoreset: Literal["same_step", "next_step"] | None
    field: Mapping[str, str | Sequence[str]] | None
    categorical: Names
    actions: Sequence[Any] | None
    episode_end: Literal["terminated", "truncated"] | None
    one_step: bool | None
    stage: Sequence[str] | None
    duplicates: Literal["drop", "keep"] | None
    sample: float | None
    sheet: str | None
    encoding: str | None
    date_format: str | None


class Training(Reading, total=False):
    """As ``offrl train --help`` describes them."""

    algo: str | None
    tune: bool | None
    steps: int | None
    batch_size: int | None
    lr: float | None
    hidden: int | Sequence[int] | None
    quantiles: int | None
    kappa: float | None
    gamma: float | None
    per: Period | None
    n_step: int | None
    window: int | None
    history: int | None
    advantage: Literal["none", "sparse", "average"] | None
    behavior_weight: float | None
    cloning_weight: float | None
    lapse: float | None
    emphasis: bool | None
    lasso: float | None
    mean_head: bool | None
    cql_weight: float | None
    ensemble: int | None
    pessimism: float | None
    augment: bool | None
    risk: str | None
    risk_weight: float | None
    forbid: Names
    limit: str | None
    price: float | None
    adjust: bool | None
    holdout: float | None
    folds: int | None
    seed: int | None
    split_seed: int | None
    channels: Literal["first", "last"] | None
    layer_norm: bool | None
    dueling: bool | None
    polyak: float | None
    weight_decay: float | None
    precision: Literal["float32", "bfloat16"] | None
    compile: bool | None
    device: str | None
    threads: int | None
    checkpoint_every: int | None
    eval_every: int | None
    tensorboard: bool | None
    from_run: Location | None
    unfinished: bool | None


class Serving(Reading, total=False):
    risk: str | None
    risk_weight: float | None
    unfinished: bool | None


class Judging(Serving, total=False):
    """As ``evaluate`` describes them."""

    env: Any
    held_out: bool | None
    episodes: int | None
    max_steps: int | None
    parallel: int | None
    seed: int | None
    gamma: float | None
    per: Period | None
    since: str | float | date | None
    capacity: Mapping[str, float] | None


def with_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Spells out the ``**options: Unpack[...]`` in a function's signature, and puts the roles in ``field``."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    kinds = get_args(rest.annotation)[0].__annotations__
    added = [inspect.Parameter(x, rest.KEYWORD_ONLY, default=None, annotation=kind) for x, kind in kinds.items()]
    known = [x.name for x in own + added]

    @wraps(function)
    def call(*args: Any, **given: Any) -> R:
        check_names(given, known)
        given = {name: x for name, x in given.items() if x is not None or name not in kinds}
        if roles := {name: given.pop(name) for name in ROLES if name in given}:
            if not isinstance(field := given.get("field", {}), Mapping) or field.keys() & roles.keys():
                raise ConfigError("Give each role once: as a keyword, or in the mapping field.")
            given["field"] = {**field, **roles}
        return function(*args, **given)

    call.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    return call
