"""A script's own command line, and the ``offrl`` command as a user runs it."""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import ROOT
from offrl.data.writing import write_dataset

OFFRL = (sys.executable, "-m", "offrl")


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def quiet_on_one_thread():
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)


def checkout_environment():
    """That of a subprocess which imports offrl from this checkout, whatever is installed."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "cli")]), "PYTHONSAFEPATH": "1"}


def run_offrl(*words):
    """What the command printed, and its CPU seconds from start to exit."""
    before = sum(os.times()[2:4])
    done = subprocess.run([*OFFRL, *map(str, words)], env=checkout_environment(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"offrl {words[0]} failed: {done.stderr}")
    return done.stdout, round(sum(os.times()[2:4]) - before, 1)


def timed_train(data, out, gamma, seed, *more):
    """The CPU seconds of a bare ``offrl train``, on one thread."""
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(data, log := Path(folder) / "log.h5")
        flags = ["--dataset", log, "--out", out, "--gamma", gamma, "--seed", seed, *more]
        return run_offrl("train", *flags, "--threads", 1, "--device", "cpu")[1]
