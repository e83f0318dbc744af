"""The ``offrl`` command."""

import errno
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import click

from offrl import OffrlError, __version__
from offrl.errors import Interrupted
from offrl.files import SCRATCH_FILES
from offrl.spelling import in_shell
from offrl_cli.output import harmless

# Each is a module of this package with a `command`, and imports the library only when it runs.
COMMANDS = (
    "inspect",
    "train",
    "sweep",
    "eval",
    "compare",
    "explain",
    "report",
    "predict",
    "export",
    "convert",
    "collect",
)


def _stop(number: int, _: object) -> None:
    """End here, because NumPy swallows an exception from a signal handler, and DuckDB turns it into another."""
    for scratch in SCRATCH_FILES:
        with suppress(OSError):
            scratch.unlink()
    with suppress(OSError):
        os.write(2, f"\nStopped by {signal.Signals(number).name}. No unfinished file is left.\n".encode())
    os._exit(128 + number)


class Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As a whole program. While training runs, it handles the signals itself."""
        with ExitStack() as restore:
            for number in signal.SIGINT, signal.SIGTERM:
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, _stop))
            try:
                return self.main(*args, **kwargs)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                with suppress(OSError):
                    sys.stdout.close()  # Or Python would try to write the rest as it exits.
                sys.exit(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"offrl_cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        with in_shell():
            try:
                return super().invoke(ctx)
            except OffrlError as error:
                raise click.ClickException(harmless(str(error))) from error
            except Interrupted as stop:
                click.echo(str(stop), err=True)
                ctx.exit(128 + stop.signal)


class Notices(logging.Handler):
    """Shows the library's notices and warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + harmless(record.getMessage()), err=True)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="offrl")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Learn a policy from a log of decisions, and find out whether it beats the log."""
    logger, handler = logging.getLogger("offrl"), Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
