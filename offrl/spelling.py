"""Messages in the caller's language. Each is written as a shell has it, and Python gets keywords for the flags."""

import logging
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

ROLES = (
    *("observation", "action", "reward", "episode", "step", "time", "terminated", "truncated", "done"),
    *("action_prob", "action_mask", "confounder", "cluster", "weight"),
)
"""Those that are keywords too. The others go in ``field``."""

_RENAMED = {
    "dataset": "data",
    "from": "from_run",
    "env-factory": "env",
    "eval-env": "score",
    "eval-env-factory": "score",
}
_SWITCHES = "resume one-step unfinished held-out tune augment adjust emphasis compile tensorboard mean-head details"
_CHOICES = {
    "algo": "qr-dqn iqn c51 dqn rem table bc",
    "advantage": "none sparse average",
    "per": "step hour day week month year unit",
    "episode-end": "terminated truncated",
    "duplicates": "drop keep",
    "reward-alignment": "step arrival",
    "autoreset": "same_step next_step",
    "encoder": "stack gru",
    "channels": "first last",
    "device": "auto cpu cuda",
    "risk": "mean",
    "history-from": "none",
    "encoding": "cp1252 utf-16",
}
# Any flag that a message may name. Other text that begins with two dashes is the user's.
_OTHERS = """
action-base actions arm batch-size behavior-weight by capacity categorical checkpoint-every cloning-weight config
cql-weight date-format discount dueling earned ensemble env episodes epsilon eval-every explore field folds forbid gamma
hidden history holdout interval kappa keep lapse lasso layer-norm limit lr max-episode-steps max-steps n-step
num-actions out outcome parallel pessimism policy policy-column polyak precision price quantiles risk-weight rules seed
sample seeds sheet since split-seed stage steps steps-taken threads trial vary weight-decay window
"""
_FLAGS = {*_RENAMED, *_SWITCHES.split(), *_CHOICES, *_OTHERS.split()}
_QUOTED = r"""(?:'[^'\n]*'(?:"'"'[^'\n]*')*|"[^"\n]*")"""
_WORD = r"[^\s'\"`]*[^\s'\"`.,;:)]"
_FLAG = re.compile(rf"(?<![\w'\"-])--(no-)?([a-z][a-z-]*[a-z])(?![\w-])(?:([ =])(?!--)({_QUOTED}|{_WORD}))?( (?=--))?")
_COMMAND = re.compile(
    rf"`?offrl (train|eval|inspect|convert|compare|sweep)\b((?: --[a-z-]+(?: (?!--)(?:{_QUOTED}|{_WORD}))?)*)`?"
)
_NUMBER = re.compile(r"-?\d[\d.]*(e-?\d+)?")

_in_shell = False


class OffrlWarning(UserWarning):
    """A doubt about a log or a request, which does not stop the work."""


@contextmanager
def in_shell(shell: bool = True) -> Iterator[None]:
    """For all threads, as a command has the process to itself."""
    global _in_shell
    before, _in_shell = _in_shell, shell
    try:
        yield
    finally:
        _in_shell = before


def spelt(message: str, python: str = "") -> str:
    """``python`` is for a remedy that is more than the same options there."""
    return message if _in_shell else python or in_python(message)


def in_python(message: str) -> str:
    return _FLAG.sub(_listed, _COMMAND.sub(_call, message))


def _call(found: re.Match[str]) -> str:
    name = {"eval": "evaluate"}.get(found[1], found[1])
    keywords = _FLAG.sub(lambda flag: _listed(flag, has_value=True), found[2].strip())
    return f"offrl.{name}({keywords})" if keywords else f"offrl.{name}"


def _listed(found: re.Match[str], *, has_value: bool = False) -> str:
    negated, flag, gap, word, more = found.groups("")
    return _keyword(negated, flag, gap, word, has_value) + ", " * bool(more) if flag in _FLAGS else found[0]


def _keyword(negated: str, flag: str, gap: str, word: str, has_value: bool) -> str:
    """The word after a flag may be its value, or the rest of the sentence."""
    name = _RENAMED.get(flag, flag.replace("-", "_"))
    if negated or flag in _SWITCHES.split():
        return f"{name}={not negated}{gap}{word}"
    plain = word.islower() and word.isalpha() and word not in _CHOICES.get(flag, "").split()
    if not word or (plain and gap == " " and not has_value):
        return f"{name}={gap}{word}"
    with suppress(ValueError):
        word = "".join(shlex.split(word))
    if flag != "field":
        return f"{name}={word if _NUMBER.fullmatch(word) or (len(word) == 1 and word.isupper()) else _text(word)}"
    role, _, columns = word.partition("=")
    return f"{role}={_text(columns)}" if role in ROLES else f"field={{{_text(role)}: {_text(columns)}}}"


def _text(value: str) -> str:
    return repr(value) if '"' in value or "\\" in value else f'"{value}"'


class _Warner(logging.Handler):
    """Makes each of the library's warnings one of Python's, which shows it once and can filter it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[object, object] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if _in_shell:
            return
        record.msg, record.args = in_python(record.getMessage()), None
        if record.levelno >= logging.WARNING:
            warnings.warn_explicit(record.msg, OffrlWarning, "offrl", 0, "offrl", self._shown)  # type: ignore[arg-type]


logging.getLogger("offrl").addHandler(_Warner())
