import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

import offrl
from offrl.data.writing import write_dataset
from offrl.training.runs.checkpoint import read_checkpoint
from offrl.training.runs.run import LAST, METRICS, Run
from tests.logs import random_log

OPTIONS = {"algo": "iqn", "hidden": "16", "batch_size": 12, "cql_weight": 0.5, "device": "cpu", "threads": 1}


@pytest.fixture
def torchrun(tmp_path):
    write_dataset(random_log(), tmp_path / "log.h5")

    def start(out, **options):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in {**OPTIONS, **options}.items()]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command += [f"--master-port={port}", "-m", "offrl", "train", "--dataset=log.h5", f"--out={out}", "--resume"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, *flags], cwd=tmp_path, env=environment, **pipes)

    return start


def test_two_processes_make_one_processs_update_on_the_joined_batch(tmp_path, torchrun):
    output, errors = torchrun("two", steps=10).communicate(timeout=300)
    assert output.count("Trained") == 1, errors
    offrl.train(tmp_path / "log.h5", tmp_path / "one", steps=10, **OPTIONS)
    one, two = (read_checkpoint(tmp_path / name / LAST)[0] for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


def test_a_stopped_job_resumes_to_the_same_bits(tmp_path, torchrun):
    job, metrics = torchrun("parts", steps=810), tmp_path / "parts" / METRICS
    while job.poll() is None and not metrics.exists():
        time.sleep(0.005)
    job.send_signal(signal.SIGTERM)
    assert job.communicate(timeout=300)[1].count("Stopped and saved") == 1
    for name in "parts", "whole":
        torchrun(name, steps=810).communicate(timeout=300)
    parts, whole = (read_checkpoint(tmp_path / name / LAST)[0] for name in ("parts", "whole"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert [row["step"] for row in Run.open(tmp_path / "parts").metrics()] == [200, 400, 600, 800, 810]


def test_a_failed_rank_fails_the_job(tmp_path, torchrun):
    job = torchrun("log.h5/run", steps=10)  # Only the rank that writes finds that it cannot.
    assert "Cannot write" in job.communicate(timeout=300)[1] and job.returncode != 0
