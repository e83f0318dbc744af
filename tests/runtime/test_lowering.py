import pytest
import torch
from torch.nn import functional

from offrl.runtime import tape
from offrl.runtime.kernels.cpu_arrays import GATHER
from offrl.runtime.lowering import RULES, aten, lowered

SHAPES = [(1,), (700,), (9, 3), (5, 40), (2, 6, 1, 17), (2, 3, 4, 5)]


def index(x):
    return (torch.arange(x.numel()).view(x.shape) * 7) % x.shape[-1]


OPERATIONS = {
    "clone": lambda x, y: x.clone(),
    "add": lambda x, y: x.add(y, alpha=0.3),
    "add_": lambda x, y: x.clone().add_(y),
    "sub": lambda x, y: x.sub(y, alpha=2),
    "rsub": lambda x, y: 1 - x,
    "mul": lambda x, y: x * y * 3,
    "div": lambda x, y: x / y / 7,
    "neg": lambda x, y: -x,
    "sqrt": lambda x, y: x.sqrt(),
    "relu": lambda x, y: x.relu(),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y.expand_as(x), 0),
    "clamp": lambda x, y: x.clamp(y - 1, y).clamp(max=0.5).clamp(min=-1),
    "pow": lambda x, y: x.pow(2).pow(1),
    "exp": lambda x, y: x.exp(),
    "_log_softmax": lambda x, y: x.log_softmax(0) + x.log_softmax(-1),
    "_log_softmax_backward_data": lambda x, y: aten._log_softmax_backward_data(y.expand_as(x), x, 0, x.dtype),
    "huber_loss": lambda x, y: functional.huber_loss(x, y.expand_as(x), reduction="none", delta=0.7),
    "huber_loss_backward": lambda x, y: aten.huber_loss_backward(x * 2, x, y.expand_as(x), 0, 0.7),
    "where": lambda x, y: torch.where(index(x) > 1, x, y),
    "cat": lambda x, y: torch.cat([x, x[..., :0], x * y], -1),
    "stack": lambda x, y: torch.stack([x, x * y], 1),
    "sum": lambda x, y: x.sum(0) + x.sum(-1, keepdim=True).sum() + x.sum((0, -1) if x.ndim > 1 else 0).sum(),
    "mean": lambda x, y: x.mean(-1, keepdim=True) + x.mean(0) + x.mean(),
    "amax": lambda x, y: x.amax(-1, keepdim=True) + x.amax(0),
    "argmax": lambda x, y: torch.stack([x.clamp(max=0.5).argmax(-1), x.argmax(-1), x.nan_to_num().argmax(-1)]),
    "gather": lambda x, y: x.gather(-1, index(x)[..., :2]),
    "scatter_add": lambda x, y: x.scatter_add(-1, index(x), x * y),
}


def operands(shape, turned, odd):
    x = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) if turned else torch.randn(shape)
    if odd:
        x[torch.rand(shape) < 0.1], x[torch.rand(shape) < 0.1] = torch.nan, -torch.inf
    return x, torch.randn([size if torch.rand(()) < 0.5 else 1 for size in shape])


def test_every_rule_has_a_case():
    assert {op.__name__ for op in RULES} == OPERATIONS.keys()


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_loops_give_what_torch_gives_in_any_layout(name):
    torch.manual_seed(0)
    function, used = OPERATIONS[name], set()

    def lower(op, *rest):
        if instructions := lowered(op, *rest):
            used.add(op.overloadpacket.__name__)
        return instructions

    for shape, turned in ((shape, turned) for shape in SHAPES for turned in (False, True)):
        x, y = operands(shape, turned, odd=False)
        run = tape.taped(function, [x, y], [], lower)
        for odd in False, True:
            x, y = operands(shape, turned, odd)[0], torch.randn_like(y)
            torch.testing.assert_close(run(x, y), function(x, y), equal_nan=True, rtol=1e-5, atol=1e-4)
    assert name in used


@pytest.mark.parametrize(
    "function",
    [lambda x: x.double() * 2, lambda x: x.long() + 1, lambda x: x.div(2, rounding_mode="floor"), lambda x: x**3],
)
def test_other_types_and_forms_are_left_to_torch(function):
    x = torch.tensor([1.5, -3.0])
    assert torch.equal(tape.taped(function, [torch.zeros(2)], [], lowered)(x), function(x))


def test_a_count_goes_up_without_torch():
    count, used = torch.tensor(2**40), []
    run = tape.taped(lambda x: count.add_(3), [torch.zeros(1)], [], lambda *x: used.append(lowered(*x)) or used[-1])
    assert run(torch.zeros(1)).item() == 2**40 + 6
    assert all(used)


def test_an_index_out_of_bounds_is_an_error():
    run = tape.taped(lambda x, i: x.gather(1, i), [torch.zeros(2, 3), torch.zeros(2, 1).long()], [], lowered)
    with pytest.raises(IndexError):
        run(torch.zeros(2, 3), torch.tensor([[0], [3]]))


def test_a_kernel_refuses_an_array_of_another_type():
    with pytest.raises(TypeError, match="int32"):
        GATHER(torch.zeros(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1))


def test_a_repeated_call_runs_once_unless_its_input_changed_in_between():
    def function(x):
        y = x + 0
        first, second = y.exp(), y.exp()
        y += 1
        return first + second + y.exp()

    seen = []
    run = tape.taped(function, [torch.ones(1)], [], lambda op, *_: seen.append(op))
    assert run(torch.zeros(1)).item() == pytest.approx(2 + torch.e)
    assert seen.count(aten.exp.default) == 2
