"""Signals and full devices, in a process of its own."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.logs import flat, write
from tests.evaluation.toys import refusal

# The signal arrives in the middle of the file, in code that swallows every exception.
STOPPED = """
import contextlib, signal, sys
from offrl.data import writing
from offrl_cli.main import main

def write_rows(*_, **__):
    with contextlib.suppress(BaseException):
        signal.raise_signal(int(sys.argv[1]))

signal.signal(signal.SIGINT, signal.default_int_handler)
writing._write_rows = write_rows
main(["convert", *sys.argv[2:]])
"""
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_command_at_once_and_leaves_nothing(tmp_path, stop):
    source = write(tmp_path / "log.h5", flat())
    command = [sys.executable, "-c", STOPPED, str(stop.value), source, tmp_path / "out.h5"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (128 + stop, "", [source])
    assert done.stderr.endswith(f"Stopped by {stop.name}. No unfinished file is left.\n")


@needs_full_device
def test_a_full_standard_output_gets_one_message(tmp_path):
    for arguments in ["--help"], ["inspect", write(tmp_path / "log.h5", flat())]:
        with Path("/dev/full").open("w") as full:
            done = subprocess.run([sys.executable, "-m", "offrl", *arguments], stdout=full, stderr=subprocess.PIPE)

        assert done.returncode == 1
        assert done.stderr == b"Error: Cannot write the output: No space left on device. Free some space.\n"


@needs_full_device
def test_convert_does_not_replace_a_device(tmp_path):
    (tmp_path / "out.h5").symlink_to("/dev/full")
    assert "a folder or a device" in refusal("convert", write(tmp_path / "log.h5", flat()), tmp_path / "out.h5")
