import json
import logging

import numpy as np
import pytest
import torch
from torch import nn

import offrl
from offrl.losses import compute_quantile_huber_loss
from offrl.replay.transitions import Transitions
from offrl.runtime import step as step_module
from offrl.runtime.kernels import library, ops
from offrl.runtime.processes import ProcessGroup
from offrl.training import defaults
from offrl.training.train import fit
from tests.logs import STEP_VARIANTS, bandit, learner, random_log, single_step, step_of, unlike_learners
from tests.runtime.kernels.checks import SIZES, check_adam, check_loss

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def losses_after(step, updates=12):
    for _ in range(updates):
        step()
    return step.totals.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_kernel_equals_the_reference(dtype):
    assert ops.kernel_name(torch.device("cuda")) == "triton"
    check_loss(torch.ops.offrl.quantile_huber, "cuda", dtype, [*SIZES[1:3], (1025, 300, 13)])


def test_the_optimiser_kernel_equals_the_reference():
    check_adam(ops.adam_for(torch.device("cuda")), "cuda")


def test_the_loss_stores_no_pairs():
    y = torch.randn(512, 1, 200, device="cuda", requires_grad=True)
    target, taus = torch.randn(512, 200, 1, device="cuda"), torch.rand(1, 1, 200, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compute_quantile_huber_loss(y, target, taus).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 5 * y.nbytes


@pytest.mark.parametrize("variant", STEP_VARIANTS)
def test_a_captured_step_makes_the_cpus_updates_and_never_waits(variant):
    log, options = STEP_VARIANTS[variant]
    data = random_log(**log)
    step = single_step(data, "cuda", **options)
    assert step.captured
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(losses_after(step, 11), losses_after(single_step(data, **options)), rtol=2e-3, atol=0)


@pytest.mark.parametrize("variant", STEP_VARIANTS)
def test_a_captured_population_makes_the_cpus_updates(variant):
    log, options = STEP_VARIANTS[variant]
    data = random_log(**log)
    gpu, cpu = (step_of(data, *unlike_learners(data, device, **options)) for device in ("cuda", "cpu"))
    assert gpu.captured
    torch.testing.assert_close(losses_after(gpu), losses_after(cpu), rtol=2e-3, atol=0)


def test_a_compiled_step_makes_the_cpus_updates():
    log, options = STEP_VARIANTS["board ensemble"]
    data = random_log(**log)
    step = single_step(data, "cuda", compile=True, **options)
    assert step.compiled and step.captured
    torch.testing.assert_close(losses_after(step), losses_after(single_step(data, **options)), rtol=2e-3, atol=0)


def test_a_log_too_large_for_the_device_is_streamed_to_the_same_updates(monkeypatch):
    data = random_log((24, 24), "uint8")
    resident = losses_after(single_step(data, "cuda", window=2), 70)
    monkeypatch.setattr(step_module, "RESIDENT_SHARE", 0)
    step = single_step(data, "cuda", window=2)
    assert step.captured and not step.population.sampler
    torch.testing.assert_close(losses_after(step, 70), resident, rtol=2e-3, atol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_auto_takes_the_gpu_and_learns_a_bet(tmp_path, monkeypatch, precision):
    data = bandit(np.zeros(1000, int), np.arange(1000) % 5 > 0)
    monkeypatch.setattr(defaults, "BRIEF_SECONDS", 0)
    outcome = fit(
        {"dataset": data, "out": tmp_path, "steps": 2000, "quantiles": 100, "holdout": 0, "precision": precision}
    )
    assert (outcome.device, outcome.kernel, outcome.captured) == ("cuda", "triton", True)
    quantiles = offrl.load_policy(tmp_path).quantiles(np.zeros((1, 1)))[0, 0]
    assert (quantiles.mean(), quantiles[:25].mean()) == pytest.approx((0.8, 0.2), abs=0.03)


def test_a_run_moves_between_devices(tmp_path):
    for steps, device in (200, "cuda"), (400, "cpu"), (600, "cuda"):
        offrl.train(random_log(), tmp_path, steps=steps, device=device, resume=True)
    rows = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [200, 400, 600]


def test_an_all_reduce_is_captured_with_the_step(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        data, world = (
            random_log(),
            ProcessGroup(torch.device("cuda"), size=2),
        )  # The first of two, whose partner adds nothing.
        step, plain = (
            step_module.Step([learner(data, "cuda")], Transitions(data.store, gamma=0.99), world, capture=capture)
            for capture in (True, False)
        )
        assert step.captured
        torch.testing.assert_close(losses_after(step), losses_after(plain))
    finally:
        torch.distributed.destroy_process_group()


def test_without_triton_the_plain_path_trains_with_one_warning(monkeypatch, caplog):
    expected = losses_after(single_step(random_log(), "cuda"))
    monkeypatch.setattr(library, "import_module", lambda name: __import__("no_such_triton"))
    library.triton_kernels.cache_clear()
    try:
        step = single_step(random_log(), "cuda")
        torch.testing.assert_close(losses_after(step), expected, rtol=2e-3, atol=0)
    finally:
        library.triton_kernels.cache_clear()
    assert ["Triton" in record.message for record in caplog.records if record.levelno == logging.WARNING] == [True]


def test_a_step_that_cannot_be_captured_trains_with_one_warning(caplog):
    class Peeking(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.01) if x.sum().item() < 1e9 else -x

    step = single_step(random_log(), "cuda", encoder=Peeking())
    assert not step.captured
    assert losses_after(step).isfinite().all() and int(step.population.count) == 12
    assert ["captured" in record.message for record in caplog.records if record.levelno == logging.WARNING] == [True]


@pytest.mark.parametrize("options", [{}, {"risk": "cvar:0.25"}, {"history": 2}])
def test_the_bare_command_trains_and_is_judged(tmp_path, monkeypatch, options):
    monkeypatch.setattr(defaults, "BRIEF_SECONDS", 0)
    outcome = fit({"dataset": random_log(), "out": tmp_path, **options})

    assert outcome.device == "cuda" and outcome.run.tuning
    assert np.isfinite(offrl.evaluate(outcome.policy)["gain"])


def test_a_brief_job_stays_on_the_cpu(tmp_path):
    assert fit({"dataset": random_log(), "out": tmp_path, "steps": 100}).device == "cpu"
