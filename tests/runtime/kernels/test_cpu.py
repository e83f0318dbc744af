import pytest
import torch

from offrl.runtime.kernels import jit, library, ops, reference
from tests.runtime.kernels.checks import check_adam, check_loss


@pytest.fixture(params=[1, 2])
def threads(request, monkeypatch):
    monkeypatch.setattr(jit, "PARALLEL_WORK", 0)
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


def test_the_loss_equals_the_reference_on_odd_sizes(threads):
    check_loss(library.quantile_huber)


def test_the_loss_equals_the_reference_on_random_sizes():
    sizes = torch.randint(1, 70, (30, 3), generator=torch.Generator().manual_seed(0)).tolist()
    check_loss(library.quantile_huber, sizes=sizes)


def test_the_written_out_gradient_equals_autograds():
    check_loss(lambda *inputs: (reference.quantile_huber(*inputs), reference.quantile_huber_gradient(*inputs)))


@pytest.mark.parametrize("kappa", [0.0, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_rows_loss(kappa, bad):
    targets = torch.zeros(2, 9)
    targets[1, 3] = bad
    loss, _ = library.quantile_huber(torch.ones(2, 11), targets, torch.full((1, 11), 0.5), kappa)
    assert loss.isfinite().tolist() == [True, False]


@pytest.mark.parametrize(
    ("rows", "actions", "outputs", "size"), [(1, 1, 1, 1), (7, 9, 5, 3), (37, 4, 34, 67), (64, 2, 8, 32)]
)
def test_picking_first_equals_the_dense_layer_in_values_and_gradients(threads, rows, actions, outputs, size):
    torch.manual_seed(0)
    shapes = (3, rows, size), (3, actions, outputs, size), (3, actions, outputs)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    inputs[1] = inputs[1].mT.contiguous().mT if rows == 7 else inputs[1]
    action, upstream = torch.randint(actions, (3, rows)), torch.randn(3, rows, outputs)
    results = []
    for function in ops.picked_linear, reference.picked_linear:
        value = function(*inputs, action)
        results.append((value, *torch.autograd.grad(value, inputs, upstream)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


# Every width of tile, with a last one cut short, and a weight too large for the cache.
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (3, 7, 5, 3), (1, 13, 33, 117), (2, 70, 100, 16), (1, 14, 700, 200), (2, 70, 128, 192)]
)
@pytest.mark.parametrize(("norm", "relu", "turned"), [(False, False, True), (False, True, False), (True, True, False)])
def test_the_dense_layer_equals_the_reference_in_values_and_gradients(threads, sizes, norm, relu, turned):
    torch.manual_seed(0)
    members, rows, width, outputs = sizes
    weight = torch.randn(members, outputs, width).mT if turned else torch.randn(members, width, outputs)
    inputs = torch.randn(1, rows, width).expand(members, -1, -1), weight / width**0.5, torch.randn(members, 1, outputs)
    upstream, exact = torch.randn(members, rows, outputs), [x.double().requires_grad_() for x in inputs]
    expected = reference.dense(*exact, norm, relu)
    with ops.training_step():
        value = ops.dense(*(x.requires_grad_() for x in inputs), norm=norm, relu=relu)
    assert "Dense" in value.grad_fn.name()
    torch.testing.assert_close(
        (value, *torch.autograd.grad(value, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream.double())),
        rtol=1e-4,
        atol=1e-4,
        check_dtype=False,
    )


def layer(x, weight, bias):
    return library.dense(x, weight, bias, False, False, False)[0]


@pytest.mark.parametrize("depth", [1, 14, 64, 65, 200])
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("turned", [False, True])
def test_skipping_zeros_changes_no_bit(threads, depth, share, turned):
    torch.manual_seed(0)
    x = torch.randn(2, depth, 37) * (torch.rand(2, depth, 37) < share)
    x, weight, bias = x.mT if turned else x.mT.contiguous(), torch.randn(2, depth, 150), torch.randn(2, 1, 150)
    # Only whole blocks of 64 columns are summed over the nonzero values.
    narrow = [layer(x, *parts) for parts in zip(weight.split(50, 2), bias.split(50, 2), strict=True)]
    assert torch.equal(layer(x, weight, bias), torch.cat(narrow, 2))
    torch.testing.assert_close(layer(x, weight, bias), x @ weight + bias, rtol=1e-4, atol=1e-4)


def test_a_value_that_is_not_a_number_is_not_skipped():
    x = torch.zeros(1, 3, 100)
    x[0, 1, 70] = torch.nan
    assert layer(x, torch.ones(1, 100, 64), torch.zeros(1, 1, 64)).isnan().all(2).tolist() == [[False, True, False]]


def test_the_dense_layer_by_hand():
    x, weight = torch.tensor([[[1.0, 2.0]]]), torch.tensor([[[1.0, 0.0], [1.0, 4.0]]])
    with ops.training_step():
        outputs = [ops.dense(x, weight, torch.tensor([[[-5.0, 0.0]]]), norm=norm, relu=True) for norm in (False, True)]
    # 1 + 2 - 5 and 8, whose mean is 3 and whose spread is 5.
    torch.testing.assert_close(torch.cat(outputs).flatten(), torch.tensor([0.0, 8, 0, 1]))


def test_adam_equals_the_reference(threads):
    check_adam(ops.adam_for(torch.device("cpu")))


def test_the_reference_is_torchs_adamw_at_a_falling_rate():
    torch.manual_seed(0)
    weights = torch.randn(5, requires_grad=True)
    state = torch.cat([weights.detach().expand(2, 5), torch.zeros(2, 5)])
    optimiser = torch.optim.AdamW([weights], lr=0.1, weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, 4)
    for count in torch.arange(4):
        weights.grad = torch.randn(5)
        settings = torch.tensor([reference.Adam(0.1, 4, polyak=0.5, weight_decay=0.2)])
        reference.adam(state[None], weights.grad[None], count, settings)
        optimiser.step(), schedule.step()
    torch.testing.assert_close(state[0], weights.detach())


def test_the_first_update_moves_a_weight_by_the_rate_and_the_target_by_its_share():
    state = torch.tensor([[1.0], [0.0], [0.0], [0.0]])
    settings = torch.tensor([reference.Adam(lr=0.1, steps=10, polyak=0.5)], dtype=torch.float64)
    ops.adam_for(torch.device("cpu"))(state[None], torch.tensor([[4.0]]), torch.tensor(0), settings)
    # 1 - 0.1;  0.5 * 0.9;  0.1 * 4;  0.001 * 16
    torch.testing.assert_close(state[:, 0], torch.tensor([0.9, 0.45, 0.4, 0.016]))


def test_the_kernels_stay_within_torchs_thread_count(threads):
    assert jit.shares(10**9) <= threads == torch.get_num_threads()


def test_the_op_passes_torchs_own_checks():
    arguments = torch.randn(3, 5), torch.randn(3, 4), torch.rand(1, 5), 0.5
    outcome = torch.library.opcheck(torch.ops.offrl.quantile_huber.default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}
