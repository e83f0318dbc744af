"""The ``offrl`` command in a process of its own, without the seconds that importing torch again would take."""

import multiprocessing
import os
import tempfile
from pathlib import Path

from offrl_cli.main import main

# Forked from a server that has only done the imports. The test process has threads, which a fork would not survive.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["offrl.training.train", "offrl.training.scorers"])


def _run(arguments, folder, environment, output):
    os.chdir(folder)
    os.environ.update(environment)
    with Path(output).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments, prog_name="offrl")


class Command(CONTEXT.Process):
    """A started ``offrl ARGUMENTS``, in ``folder``, with more variables in its ``environment``."""

    def __init__(self, arguments, folder, environment=()):
        handle, self.output = tempfile.mkstemp(suffix=".txt", dir=folder)
        os.close(handle)
        super().__init__(target=_run, args=(list(map(str, arguments)), folder, dict(environment), self.output))
        self.daemon = True
        self.start()

    def finish(self):
        """Its exit status, and all that it printed."""
        self.join(300)
        assert self.exitcode is not None, "It did not end."
        return self.exitcode, Path(self.output).read_text()
