"""Results on standard output, for people or as JSON."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from offrl.printing import printable

if TYPE_CHECKING:
    from offrl.results.base import Result

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def harmless(text: str) -> str:
    """The names and labels in it come from a file, and must not drive the terminal."""
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def emit(result: Mapping[str, Any], text: str, *, as_json: bool) -> None:
    """Print one of the two forms. A value that is unknown must be None, since JSON has no NaN."""
    click.echo(json.dumps(result, allow_nan=False) if as_json else harmless(text))


def show(result: "Result", *, as_json: bool) -> None:
    emit(result, result.text, as_json=as_json)
