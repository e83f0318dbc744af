"""Variables and limits that a scheduler, a container or a debugger sets."""

import gc
import os
import resource
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import offrl
from offrl.runtime import hardware, openmp
from offrl.runtime.hardware import choose_device
from offrl.runtime.kernels import cpu_dense
from offrl.runtime.kernels.jit import sources_digest
from offrl.runtime.step import Step
from offrl.training.defaults import gains_from_a_gpu
from tests.logs import TINY, random_log, single_step

MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"WORLD_SIZE": "2", **MEETING}, "RANK is not set"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR is not set and MASTER_PORT is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2", **MEETING}, "RANK is 2"),
        ({"WORLD_SIZE": "two", "RANK": "0", **MEETING}, "whole numbers"),
    ],
)
def test_half_of_torchruns_variables_get_a_message(tmp_path, monkeypatch, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(offrl.ConfigError, match=f"{named}.*unset WORLD_SIZE"):
        offrl.train(random_log(), tmp_path, steps=1, **TINY)


def test_a_limit_on_the_processs_memory_counts_as_the_memory_that_there_is(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**8, 10**8))
    with pytest.raises(offrl.ConfigError, match=r"has 0\.1 GB"):
        offrl.train(random_log(), tmp_path, steps=1, hidden=(2048, 2048), device="cpu")


@pytest.mark.long
def test_kernels_give_the_same_bits_when_fresh_and_when_cached(tmp_path):
    code = "from tests.logs import *; s = single_step(random_log(), hidden=(64, 64), batch_size=256); s(); s()"
    code += "; print(s.population.state.tolist())"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(2))
    assert list(tmp_path.rglob("*.nbc")) and hash(fresh) == hash(cached)


@pytest.mark.long
def test_with_numbas_compiler_off_plain_torch_trains():
    code = "from tests.logs import *; s = single_step(random_log(actions=16), quantiles=64); s(); s()"
    code += "; print(*s.totals[0].tolist())"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    output = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    step = single_step(random_log(actions=16), quantiles=64)
    step(), step()
    assert list(map(float, output.stdout.split())) == pytest.approx(step.totals[0].tolist(), rel=1e-4)


@pytest.mark.parametrize("crowded", [False, True])
def test_an_idle_team_stops_the_spinning_only_while_threads_stand_in_line(monkeypatch, crowded):
    looks, enough = [], threading.Event()

    def seconds_in_line():
        looks.append(threading.current_thread())
        if len(looks) >= 5:
            enough.set()
        return 100.0 * len(looks) * crowded

    monkeypatch.setattr(openmp, "_seconds_in_line", seconds_in_line)
    monkeypatch.setattr(openmp, "HOLD_SECONDS", 0.01)
    with hardware.threads(2):
        assert enough.wait(60) and torch.get_num_threads() == 2
    assert len(set(looks)) == 1 + crowded and not any(thread.is_alive() for thread in looks)
    assert torch.get_num_threads() == 1


def test_a_change_to_any_kernels_file_outdates_the_cache_of_all(tmp_path):
    (tmp_path / "helper.py").write_text("a")
    before = sources_digest.__wrapped__(tmp_path)
    (tmp_path / "helper.py").write_text("b")

    assert sources_digest.__wrapped__(tmp_path) != before
    assert sources_digest(Path(cpu_dense.__file__).parent) in cpu_dense._forward._cache._cache_file._source_stamp


def test_auto_takes_the_cpu_if_torch_cannot_use_the_card(monkeypatch, caplog):
    def ones(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)

    assert choose_device("auto").type == "cpu" and "no kernel image" in caplog.text


def test_only_a_long_job_gains_from_a_gpu(tmp_path):
    run = offrl.train(random_log(), tmp_path, steps=1, **TINY).run
    # 15 seconds at 1e10 weights times rows a second, in batches of 16.
    brief = int(1.5e11 / 16 / run.architecture.count_weights())

    def gains(**options):
        return gains_from_a_gpu(replace(run.plan, **{"steps": brief, "threads": 1, **options}), run.architecture)

    assert not gains() and not gains(folds=4, threads=5)
    assert gains(steps=brief + 1) and gains(folds=4, threads=4) and gains(compile=True)


def test_a_step_is_freed_when_its_training_ends_with_no_help_from_the_collector(tmp_path, monkeypatch):
    steps, close = [], Step.close
    monkeypatch.setattr(Step, "close", lambda step: (steps.append(weakref.ref(step)), close(step)))
    gc.disable()
    try:
        offrl.train(random_log(), tmp_path, steps=2, **TINY)
        assert steps and not any(step() for step in steps)
    finally:
        gc.enable()
