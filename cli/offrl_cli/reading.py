"""The reading options, which every command that reads data takes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def _fields(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    fields: dict[str, str] = {}
    for pair in pairs:
        role, equals, name = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not ROLE=NAME, such as reward=profit.")
        fields[role] = f"{fields[role]},{name}" if role in fields else name
    return fields or None


_OPTIONS: dict[str, dict[str, Any]] = {
    "num_actions": {
        "type": click.IntRange(min=1),
        "metavar": "N",
        "help": "The number of actions, if some were never logged.",
    },
    "max_episode_steps": {
        "type": click.IntRange(min=1),
        "metavar": "N",
        "help": "The time limit, if the file leaves it unmarked or records it as a termination.",
    },
    "action_base": {"type": click.Choice([0, 1]), "help": "The number of the first action."},
    "reward_alignment": {
        "type": click.Choice(["step", "arrival"]),
        "help": "Whether a reward and its flags lie in their action's row or in the next.",
    },
    "autoreset": {
        "type": click.Choice(["same_step", "next_step"]),
        "help": "Whether the row after an episode's end starts the next one or holds the final observation.",
    },
    "field": {
        "multiple": True,
        "callback": _fields,
        "metavar": "ROLE=NAME",
        "help": "The field that plays a role, such as observation=age,dose, action=channel,discount or "
        "'reward=revenue - cost'. Repeatable.",
    },
    "categorical": {
        "multiple": True,
        "callback": lambda ctx, param, lists: ",".join(lists) or None,
        "metavar": "A,B",
        "help": "Columns of a table whose numbers are codes. Text is a category without being named.",
    },
    "actions": {"metavar": "A,B,C", "help": "The actions' labels in order, logged or not."},
    "episode_end": {
        "type": click.Choice(["terminated", "truncated"]),
        "help": "Whether an episode's last row is its end, or only where the log stops.",
    },
    "one_step": {"is_flag": True, "default": None, "help": "Every row is a whole episode."},
    "stage": {
        "multiple": True,
        "callback": lambda ctx, param, stages: list(stages) or None,
        "metavar": "FEATURES:ACTION",
        "help": "Every row is a whole episode. Give this for each of its decisions, with the features that are new.",
    },
    "duplicates": {
        "type": click.Choice(["drop", "keep"]),
        "help": "Whether the copies of a table's row count once, or are decisions of their own.",
    },
    "sample": {
        "type": float,
        "metavar": "SHARE",
        "help": "Of a Parquet table's episodes.  [default: all, but a large table is sampled for train and eval]",
    },
    "sheet": {"metavar": "NAME", "help": "The sheet of an Excel workbook."},
    "encoding": {"metavar": "NAME", "help": "A text file's encoding, such as cp1252 or utf-16.  [default: UTF-8]"},
    "date_format": {
        "metavar": "FORMAT",
        "help": "As for strptime, such as %d/%m/%Y, where the dates do not settle it.",
    },
}


def reading_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass those that were given as ``reading``, ready for ``load_dataset``."""

    @wraps(function)
    def command(*args: Any, **kwargs: Any) -> None:
        given = {name: value for name in _OPTIONS if (value := kwargs.pop(name)) is not None}
        function(*args, reading=given, **kwargs)

    for name, settings in reversed(_OPTIONS.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(command)
    return command
