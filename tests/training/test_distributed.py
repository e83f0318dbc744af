import json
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
from offrl.runs.folder import LAST, METRICS, read_checkpoint
from offrl.runs.run import Run
from tests.logs import random_log
from tests.processes import Command

OPTIONS = {
    "folds": 0,
    "algo": "iqn",
    "hidden": "16",
    "batch_size": 12,
    "cql_weight": 0.5,
    "device": "cpu",
    "threads": 1,
}


@pytest.fixture(autouse=True)
def log(tmp_path):
    write_dataset(random_log(), tmp_path / "log.h5")


def arguments(out, steps):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return ["train", "--dataset=log.h5", f"--out={out}", f"--steps={steps}", "--resume", *flags]


def meeting_place():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}


def two_ranks(folder, out, steps):
    """The status and output of each of two processes that are told what torchrun would tell them."""
    shared = {**meeting_place(), "WORLD_SIZE": "2"}
    ranks = [Command(arguments(out, steps), folder, {**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    return [rank.finish() for rank in ranks]


def torchrun(folder, out, steps):
    place = meeting_place()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={place['MASTER_PORT']}", "-m", "offrl", *arguments(out, steps)]
    return subprocess.Popen(command, cwd=folder, env=os.environ | place, stderr=subprocess.PIPE, text=True)


@pytest.mark.long
def test_two_processes_make_one_processs_update_on_the_joined_batch(tmp_path):
    ranks = two_ranks(tmp_path, "two", 10)
    assert [(status, output.count("Trained")) for status, output in ranks] == [(0, 1), (0, 0)], ranks
    offrl.train(tmp_path / "log.h5", tmp_path / "one", steps=10, **OPTIONS)
    one, two = (read_checkpoint(tmp_path / name / LAST)[0] for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_a_job_stopped_through_torchrun_resumes_to_the_same_bits(tmp_path):
    job, metrics = torchrun(tmp_path, "parts", 410), tmp_path / "parts" / METRICS
    while job.poll() is None and not metrics.exists():
        time.sleep(0.005)
    job.send_signal(signal.SIGTERM)
    assert job.communicate(timeout=300)[1].count("Stopped and saved") == 1
    for name in "parts", "whole":
        two_ranks(tmp_path, name, 410)
    parts, whole = (read_checkpoint(tmp_path / name / LAST)[0] for name in ("parts", "whole"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert [row["step"] for row in Run.open(tmp_path / "parts").metrics()] == [200, 400, 410]


def test_a_failed_rank_fails_the_job(tmp_path):
    (status, output), (other, _) = two_ranks(tmp_path, "log.h5/run", 10)  # Only the writer finds that it cannot.
    assert "Cannot write" in output and status != 0 and other != 0


def test_two_ranks_share_out_a_sweep_and_give_the_same_runs_as_one(tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = ["sweep", "--dataset=log.h5", "--out=two", "--steps=20", "--seeds=0,1,2", "--vary=lr=0.01,1e30", *flags]
    shared = {**meeting_place(), "WORLD_SIZE": "2"}
    ranks = [Command([*command, "--json"], tmp_path, {**shared, "RANK": rank}) for rank in "01"]
    (status, output), (other_status, other_output) = (rank.finish() for rank in ranks)
    summary = json.loads(output.splitlines()[-1])
    assert (status, other_status, other_output.count("diverged")) == (0, 0, 2), output + other_output
    assert (len(summary["runs"]), len(summary["diverged"]), summary["updates"]) == (3, 3, 120)
    policies = offrl.sweep(tmp_path / "log.h5", tmp_path / "one", seeds=[0, 1, 2], lr=0.01, steps=20, **OPTIONS)
    for policy, path in zip(policies, summary["runs"], strict=True):
        one, two = (read_checkpoint(folder / LAST)[0] for folder in (policy.run.path, tmp_path / path))
        torch.testing.assert_close(two, one, rtol=0, atol=0)


def bare(folder, out):
    shared = {**meeting_place(), "WORLD_SIZE": "2"}
    command = ["train", "--dataset=log.h5", f"--out={out}", "--tune", "--steps=210", "--resume", "--threads=1"]
    return [Command([*command, "--device=cpu"], folder, {**shared, "RANK": rank}) for rank in "01"]


@pytest.mark.long
def test_two_ranks_give_one_processs_tuned_run_and_a_killed_one_loses_nothing_that_was_saved(tmp_path):
    leader, helper = bare(tmp_path, "two")
    while helper.is_alive() and not any((tmp_path / "two").glob(f"*/*/{LAST}")):
        time.sleep(0.005)
    helper.kill()
    helper.finish()
    status, output = leader.finish()
    assert status != 0 and "Another process has stopped" in output and "Traceback" not in output
    assert any((tmp_path / "two").glob(f"*/*/{LAST}"))

    ranks = [rank.finish() for rank in bare(tmp_path, "two")]
    assert [(status, output.count("Trained")) for status, output in ranks] == [(0, 1), (0, 0)], ranks
    one = offrl.train(tmp_path / "log.h5", tmp_path / "one", tune=True, steps=210, threads=1, device="cpu")
    two = offrl.load_policy(tmp_path / "two")
    assert two.run.tuning == json.loads(json.dumps(one.run.tuning)) and two.run.plan.folds == 4
    for name in LAST, f"folds/1/{LAST}", f"folds/2/{LAST}":
        weights = (read_checkpoint(tmp_path / run / name)[0] for run in ("one", "two"))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert offrl.evaluate(two)["gain_interval"] == offrl.evaluate(one)["gain_interval"]
