import pytest
import torch
from torch import inf, tensor
from torch.testing import assert_close

from offrl.losses import (
    compute_huber_loss,
    compute_quantile_huber_loss,
    compute_quantile_loss,
    compute_reduce,
    pick_quantile_value_by_action,
    pick_value_by_action,
    project,
)
from offrl.runtime.kernels import reference

TAUS = tensor([[0.25, 0.75]])


@pytest.mark.parametrize("action", [tensor([1, 0]), tensor([[1], [0]], dtype=torch.int32)])
def test_picking_ignores_infinite_values_on_other_actions(action):
    values = tensor([[inf, 2.0], [3.0, -inf]])
    assert pick_value_by_action(values, action).tolist() == [2, 3]
    assert pick_value_by_action(values, action, keepdim=True).tolist() == [[2], [3]]
    quantiles = torch.stack([values, 10 * values], 2)
    assert pick_quantile_value_by_action(quantiles, action).tolist() == [[2, 20], [3, 30]]
    assert pick_quantile_value_by_action(quantiles, action, keepdim=True).tolist() == [[[2, 20]], [[3, 30]]]


def test_huber_is_quadratic_below_beta_and_linear_above():
    # 1 / 2;  4 / 2;  2 * (5 - 1)
    assert compute_huber_loss(torch.zeros(3), tensor([1.0, -2.0, 5.0]), beta=2).tolist() == [0.5, 2, 8]
    assert compute_huber_loss(torch.zeros(1), tensor([1.0, -2.0, 5.0]), beta=2).tolist() == [0.5, 2, 8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantile_huber_sums_over_quantiles_and_averages_over_targets(dtype):
    y, target = tensor([[[1.0, 3.0]]], dtype=dtype), tensor([[[0.0], [1.5], [7.0]]], dtype=dtype)
    # target   errors       huber, kappa 2   weights      weighted sum
    # 0        -1, -3       0.5, 4           0.75, 0.25   1.375
    # 1.5      0.5, -1.5    0.125, 1.125     0.25, 0.25   0.3125
    # 7        6, 4         10, 6            0.25, 0.75   7
    loss = compute_quantile_huber_loss(y, target, TAUS[None].to(dtype), kappa=2)
    assert_close(loss, tensor([(1.375 + 0.3125 + 7) / 3], dtype=dtype))


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
def test_the_axes_are_not_swapped_at_any_batch_size(rows):
    y = tensor([[[0.0, 1.0]]]).repeat(rows, 1, 1).requires_grad_()
    target = torch.full((rows, 3, 1), 2.0, requires_grad=True)
    loss = compute_quantile_huber_loss(y, target, TAUS[None], kappa=0)
    loss.sum().backward()
    assert_close(loss, torch.full((rows,), 0.25 * 2 + 0.75 * 1))
    assert_close(y.grad, tensor([[[-0.25, -0.75]]]).expand(rows, 1, 2))
    assert target.grad is None


@pytest.mark.parametrize("terminals", [tensor([False, True]), tensor([[0.0], [1.0]]), tensor([0, 1])])
def test_a_terminal_row_ignores_even_an_infinite_target(terminals):
    quantiles = torch.zeros(2, 2, requires_grad=True)
    target = tensor([[2.0, 6.0], [inf, torch.nan]])
    loss = compute_quantile_loss(quantiles, tensor([1.0, -3.0]), target, terminals, TAUS, tensor([0.5, 0.9]), kappa=0)
    # Targets 2 and 4, then -3 twice. Each pair of levels weighs 1 in all.
    assert_close(loss, tensor([3.0, 3.0]))
    assert torch.autograd.grad(loss.sum(), quantiles)[0].isfinite().all()


def test_strided_inputs_and_upstream_gradients_match_the_reference():
    torch.manual_seed(0)
    base, target, taus, upstream = (
        torch.randn(7, 5, requires_grad=True),
        torch.randn(5, 6)[:, ::2],
        torch.rand(7, 5).T,
        torch.randn(5),
    )
    fused = compute_quantile_huber_loss(base.T[:, None], target[:, :, None], taus[:, None], kappa=0.3)
    plain = reference.quantile_huber(base.T, target, taus, 0.3)
    assert "QuantileHuber" in type(fused.grad_fn).__name__
    assert_close(fused, plain)
    assert_close(*(torch.autograd.grad(loss, base, upstream) for loss in (fused, plain)))


def test_learnt_levels_get_their_gradient():
    taus = TAUS[None].clone().requires_grad_()
    compute_quantile_huber_loss(tensor([[[0.0, 3.0]]]), tensor([[[2.0]]]), taus, kappa=0).backward()
    assert taus.grad.tolist() == [[[2, -1]]]


def test_the_loss_runs_inside_a_users_compiled_function():
    y, target = torch.randn(3, 1, 2, requires_grad=True), torch.randn(3, 4, 1)
    compiled = torch.compile(compute_quantile_huber_loss, backend="aot_eager", fullgraph=True)
    gradients = [
        torch.autograd.grad(f(y, target, TAUS[None]).sum(), y) for f in (compiled, compute_quantile_huber_loss)
    ]
    assert_close(*gradients)


def test_the_loss_runs_under_functional_transforms():
    y, target = torch.randn(3, 1, 2, requires_grad=True), torch.randn(3, 4, 1)

    def total(y):
        return compute_quantile_huber_loss(y, target, TAUS[None]).sum()

    assert_close(torch.func.grad(total)(y), torch.autograd.grad(total(y), y)[0])


def test_reductions():
    value = tensor([[1.0, 2.0], [3.0, 6.0]])
    assert [compute_reduce(value, kind).tolist() for kind in ("mean", "sum", "none")] == [3, 12, [[1], [2], [3], [6]]]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda z: compute_reduce(z(1), "max"), "reduction_type"),
        (lambda z: pick_value_by_action(z(3, 2), z(2)), "action"),
        (lambda z: pick_quantile_value_by_action(z(3, 2), z(3)), "values"),
        (lambda z: compute_huber_loss(z(3), z(3, 1)), "as many axes"),
        (lambda z: compute_quantile_huber_loss(z(3, 2), z(3, 3, 1), z(1, 1, 2)), "y must"),
        (lambda z: compute_quantile_huber_loss(z(3, 1, 2), z(3, 1, 3), z(1, 1, 2)), "target"),
        (lambda z: compute_quantile_huber_loss(z(3, 1, 2), z(3, 3, 1), z(2, 1, 2)), "taus"),
        (lambda z: compute_quantile_huber_loss(z(3, 1, 2), z(3, 3, 1), z(1, 1, 2), kappa=-1), "kappa"),
        (lambda z: compute_quantile_loss(z(3, 2), z(1, 3), z(3, 3), z(3), z(1, 2), 0.9), "rewards"),
        (lambda z: compute_quantile_loss(z(3, 2), z(3), z(3, 3), z(3), z(1, 2), z(1, 3)), "gamma"),
    ],
)
def test_a_wrong_argument_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call(torch.zeros)


def test_projection_shares_mass_by_distance_and_keeps_it_on_the_support():
    # On the atoms 0, 1, 2: -4 goes to 0; 0.25 goes three quarters to 0 and one to 1; 2 stays.
    projected = project(tensor([[-4.0, 0.25, 2.0]]), tensor([[0.1, 0.4, 0.5]]), tensor(0.0), tensor(2.0))
    assert_close(projected, tensor([[0.4, 0.1, 0.5]]))


def test_transposed_shapes_are_refused_with_a_remedy_that_works():
    y, target = torch.tensor([[[0.0], [2.0]]]), torch.tensor([[[3.0, 3.0, 3.0]]])  # [B, N, 1] and [B, 1, M]
    taus = torch.tensor([[[0.25, 0.75]]])
    with pytest.raises(ValueError, match=r"pass y\.mT and target\.mT"):
        compute_quantile_huber_loss(y, target, taus)
    assert compute_quantile_huber_loss(y.mT, target.mT, taus).tolist() == [0.25 * 2.5 + 0.75 * 0.5]
