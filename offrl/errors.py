"""Errors that a user can mend. The command line prints them without a traceback."""

from importlib import import_module
from types import ModuleType

from offrl.spelling import spelt


class OffrlError(Exception):
    """A mistake in what offrl was given. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return spelt(super().__str__())


class DatasetError(OffrlError, ValueError):
    """The data cannot be read, or holds values that it must not."""


class Question(DatasetError):
    """Only the user can tell how the data is meant. The message gives the options to type for each answer."""


class ConfigError(OffrlError, ValueError):
    """An option is invalid, alone or beside another."""


class RunError(OffrlError):
    """A run cannot be found, read, written or continued."""


class Interrupted(KeyboardInterrupt):
    """Training was stopped by a signal, and saved first. The message says how to go on."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

    def __str__(self) -> str:
        return spelt(super().__str__())


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise OffrlError(f'{purpose} needs {module}. In the offrl checkout, run: pip install ".[{extra}]"') from error
