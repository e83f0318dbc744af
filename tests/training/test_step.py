import logging

import pytest
import torch

from offrl.models import action_layers
from offrl.replay.sampler import tensors
from offrl.runtime import step as step_module
from offrl.runtime.compiler import trace
from offrl.runtime.kernels import ops
from offrl.runtime.population import Population
from offrl.runtime.processes import ProcessGroup
from offrl.runtime.tape import taped
from tests.logs import STEP_VARIANTS, learner, random_log, single_step, step_of, transitions_for, unlike_learners


@pytest.mark.parametrize(("variant", "members"), [*((name, 3) for name in STEP_VARIANTS), ("default", 1)])
def test_a_gpus_step_has_no_host_read_and_no_shape_that_depends_on_data(variant, members, monkeypatch):
    for module in ops, action_layers:  # A GPU's layers are plain torch.
        monkeypatch.setattr(module, "has_layer_kernels", lambda _: False)
    log, options = STEP_VARIANTS[variant]
    data = random_log(**log)
    learners = unlike_learners(data, **options)[:members]
    transitions = transitions_for(data, learners[0].plan)
    sampler = step_module._sampler(learners, transitions, ProcessGroup(torch.device("cpu")))
    module = Population(learners, sampler(torch.tensor(0)), sampler)

    graph, own = trace(module, (torch.tensor(0),))

    for node in graph.graph.nodes:
        tags = set(getattr(node.target, "tags", ()))
        assert not tags & {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}, node
        assert not any(isinstance(size, torch.SymInt) for size in getattr(node.meta.get("val"), "shape", ())), node
        assert "lift_fresh" not in str(node.target), "a constant would be copied from the host"
    # Traced at batch 0, it gives batch 5 too.
    torch.testing.assert_close(graph(*own, torch.tensor(5)), module(torch.tensor(5)))


@pytest.mark.long
def test_a_compiled_population_makes_the_eager_ones_updates():
    data, options = random_log(actions=16, masks=True), {"cql_weight": 0.5, "quantiles": 64, "window": 2}
    eager, compiled = (step_of(data, *unlike_learners(data, compile=choice, **options)) for choice in (False, True))
    for _ in range(20):
        eager(), compiled()
    assert compiled.compiled and not eager.compiled
    assert compiled._gradient.__module__ == taped.__module__, "the tape no longer finds Inductor's loops"
    torch.testing.assert_close(compiled.totals, eager.totals, rtol=1e-4, atol=0)
    torch.testing.assert_close(compiled.population.state[:, 0], eager.population.state[:, 0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("variant", STEP_VARIANTS)
def test_the_tape_and_the_kernels_make_plain_torchs_updates(variant, monkeypatch):
    log, options = STEP_VARIANTS[variant]
    data = random_log(**log)
    taped, untaped, plain = (step_of(data, learner(data, **options), capture=choice) for choice in (True, False, False))
    monkeypatch.setattr(step_module, "lowered", None)
    in_torch = step_of(data, learner(data, **options))
    for _ in range(5):
        taped(), untaped(), in_torch()
    assert torch.equal(in_torch.population.state, untaped.population.state)
    for module in ops, action_layers:
        monkeypatch.setattr(module, "has_layer_kernels", lambda _: False)
    for _ in range(5):
        plain()
    torch.testing.assert_close(taped.totals, plain.totals, rtol=1e-4, atol=0)
    torch.testing.assert_close(taped.population.state[:, 2], plain.population.state[:, 2], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("actions", [4, 20])
def test_a_members_updates_do_not_depend_on_the_populations_size(actions):
    data = random_log(actions=actions)
    steps = [step_of(data, *(learner(data, batch_size=64) for _ in range(size))) for size in (1, 12)]
    for step in steps * 3:
        step()
    assert torch.equal(steps[0].population.state[0], steps[1].population.state[0])


def test_a_tape_follows_its_inputs_and_what_is_said_to_change_and_replays_work_in_place():
    weight = torch.tensor([1.0, 2.0])

    def function(x):
        total = torch.zeros(2)
        total += (x * weight).flip(0)
        return total * 2 + torch.arange(2.0) + x

    run = taped(function, [torch.zeros(2)], [weight])
    assert run(torch.tensor([1.0, 1.0])).tolist() == [5, 4]
    weight += 1
    assert run(torch.tensor([10.0, 0.0])).tolist() == [10, 41]


@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x + torch.rand(2)])
def test_a_tape_refuses_what_it_could_not_repeat(function):
    with pytest.raises(RuntimeError, match="on the host or draws"):
        taped(function, [torch.zeros(2)], [])


def test_without_a_compiler_the_eager_step_runs_with_one_notice(monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("InvalidCxxCompiler: No working C++ compiler found\nA long tail")

    monkeypatch.setattr(step_module, "compiled", no_compiler)
    step = single_step(random_log(), compile=True)
    step()
    assert not step.compiled and int(step.population.count) == 1
    (notice,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert notice.endswith("No working C++ compiler found")


def test_preparing_a_step_changes_nothing():
    parts = learner(data := random_log())
    before = parts.weights.state.clone()
    step = step_of(data, parts)
    assert torch.equal(parts.weights.state, before) and int(parts.weights.count) == 0 and not step.totals.any()


def test_bfloat16_gives_nearly_the_float32_losses():
    steps = [single_step(random_log(), precision=precision) for precision in ("float32", "bfloat16")]
    for step in steps:
        step()
    assert not torch.equal(steps[0].totals, steps[1].totals)
    torch.testing.assert_close(steps[0].totals, steps[1].totals, rtol=0.02, atol=0)


def test_tensors_lists_the_leaves_of_nested_tuples_in_order():
    assert tensors((1, (None, (2, 3)), 4)) == [1, 2, 3, 4]
