"""Training options from a TOML file."""

import logging
import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from offrl.config.config import check_names, letters
from offrl.config.options import OPTIONS
from offrl.errors import ConfigError

logger = logging.getLogger(__name__)

_UNQUOTED = {"resume", "unfinished", "num_actions", "max_episode_steps", "action_base", "one_step"}
_UNQUOTED |= {name for name, entry in OPTIONS.items() if entry.metadata["kind"] in (int, float, bool)}


def read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Keys are the flags' names, in any letter case, with ``-`` or ``_``. Tables only group them."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text, as TOML must be. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f'{path} is not valid TOML: {error}. Lines look like: lr = 0.001, or algo = "dqn"') from error
    spellings = {letters(name): name for name in known} | {"from": "from_run"}
    options: dict[str, Any] = {}
    for key, value in _entries(document):
        name = spellings.get(letters(key), key)
        if name in options:
            raise ConfigError(f"{path} sets {name} twice. Keep one.")
        options[name] = _unquoted(value) if name in _UNQUOTED else value
    if not options:
        logger.warning("%s sets no option.", path)
    try:
        check_names(options, known)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    paths = options.get("dataset", [])
    paths = [*(paths if isinstance(paths, list) else [paths]), options.get("out", ""), options.get("from_run", "")]
    if not all(isinstance(x, str) for x in paths):
        raise ConfigError(f'{path}: from, dataset and out must be paths in quotes, such as out = "runs/a".')
    if not isinstance(options.get("resume", False), bool):
        raise ConfigError(f"{path}: resume must be true or false.")
    return options


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and letters(key) != "field":
            yield from _entries(value)
        else:
            yield key, value


def _unquoted(value: Any) -> Any:
    """A number or a truth value in quotes means what it would without them."""
    if isinstance(value, str):
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {value.lower()}")["value"]
    return value
