import logging

import pytest
import torch

from offrl.training import step as step_module
from offrl.training.compiling import tensors, trace
from offrl.training.step import Gradient
from tests.logs import VARIANTS, learner, random_log


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_step_has_no_host_read_and_no_shape_that_depends_on_data(variant):
    log, options = VARIANTS[variant]
    parts = learner(random_log(**log), **options)
    module = Gradient(parts.objective, parts.sampler)

    graph, own = trace(module, (torch.tensor(0),))

    for node in graph.graph.nodes:
        tags = set(getattr(node.target, "tags", ()))
        assert not tags & {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}, node
        assert not any(isinstance(size, torch.SymInt) for size in getattr(node.meta.get("val"), "shape", ())), node
        assert "lift_fresh" not in str(node.target), "a constant would be copied from the host"
    # Traced at batch 0, it gives batch 5 too.
    torch.testing.assert_close(graph(*own, torch.tensor(5)), module(torch.tensor(5)))


def test_the_compiled_step_makes_the_eager_steps_updates():
    data, options = random_log(actions=16, masks=True), {"cql_weight": 0.5, "quantiles": 64, "window": 2}
    eager, compiled = (learner(data, compile=choice, **options).step() for choice in (False, True))
    for _ in range(20):
        eager(), compiled()
    assert compiled.compiled and not eager.compiled
    torch.testing.assert_close(compiled.totals, eager.totals, rtol=1e-4, atol=0)
    torch.testing.assert_close(compiled.weights.state[0], eager.weights.state[0], rtol=0, atol=1e-3)


def test_without_a_compiler_the_eager_step_runs_with_one_notice(monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("InvalidCxxCompiler: No working C++ compiler found\nA long tail")

    monkeypatch.setattr(step_module, "compiled", no_compiler)
    step = learner(random_log(), compile=True).step()
    step()
    assert not step.compiled and int(step.weights.count) == 1
    (notice,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert notice.endswith("No working C++ compiler found")


def test_preparing_a_step_changes_nothing():
    parts = learner(random_log())
    before = parts.weights.state.clone()
    step = parts.step()
    assert torch.equal(parts.weights.state, before) and int(parts.weights.count) == 0 and not step.totals.any()


def test_bfloat16_gives_nearly_the_float32_losses():
    steps = [learner(random_log(), precision=precision).step() for precision in ("float32", "bfloat16")]
    for step in steps:
        step()
    assert not torch.equal(steps[0].totals, steps[1].totals)
    torch.testing.assert_close(steps[0].totals, steps[1].totals, rtol=0.02, atol=0)


def test_tensors_lists_the_leaves_of_nested_tuples_in_order():
    assert tensors((1, (None, (2, 3)), 4)) == [1, 2, 3, 4]
