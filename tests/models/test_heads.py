import math
from contextlib import nullcontext

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from offrl.models.action_layers import HeadSize
from offrl.models.heads import HEADS, Target
from offrl.runtime.kernels.ops import training_step


def head(name, members=2, features=6, actions=3, outputs=8, support=(-2.0, 2.0), dueling=True, factors=0):
    torch.manual_seed(0)
    built = HEADS[name](HeadSize(members, features, actions, outputs, support, dueling, factors))
    for parameter in built.parameters():
        parameter.data.normal_()
    return built


def target(reward, discount, following):
    return Target(tensor([reward]), tensor([discount]), tensor([False]), tensor([following]))


@pytest.mark.parametrize("name", ["qr-dqn", "dqn", "iqn", "rem"])
@pytest.mark.parametrize("factors", [0, 2])
def test_the_quick_mean_is_the_mean_of_the_quantiles(name, factors):
    features, built = torch.randn(2, 5, 6), head(name, factors=factors)
    assert_close(built.means(features), built.quantiles(features).mean(3))


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("factors", [0, 2])
def test_one_actions_quantiles_are_those_among_all(name, factors):
    built, features, action = head(name, factors=factors), torch.randn(2, 5, 6), tensor([2, 0, 1, 1, 2])
    whole = built.quantiles(features)
    assert_close(built.quantiles_of(features, action), (whole[:, range(5), action], whole.mean((2, 3))))


def test_many_actions_mix_shared_factors():
    layer = head("dqn", members=1, features=1, actions=2, outputs=1, factors=2).linear
    for parameter, values in (
        (layer.shared, [2.0]),
        (layer.shared_bias, [1.0]),
        (layer.factors.weight, [3.0, 5]),
        (layer.factors.bias, [0.0, -1]),
        (layer.mixtures, [0.0, 0, 1, 10]),
    ):
        parameter.data = tensor(values).view_as(parameter)
    assert layer(torch.full((1, 1, 1), 2.0)).flatten().tolist() == [5, 5 + 6 + 10 * 9]
    assert (layer.weights().flatten().tolist(), layer.bias.flatten().tolist()) == ([2, 55], [1, -9])


@pytest.mark.parametrize("name", ["qr-dqn", "iqn"])
@pytest.mark.parametrize("factors", [0, 2])
def test_picked_quantiles_are_those_of_the_action(name, factors):
    features, action, built = torch.randn(2, 5, 6), tensor([2, 0, 1, 1, 2]), head(name, factors=factors)
    expected = built.quantiles(features)[:, range(5), action].flatten(0, 1)
    assert_close(built.picked(features, action, torch.full((8,), 0.5)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dueling", [False, True])
def test_an_ensemble_picked_first_equals_the_dense_form_in_values_and_gradients(dueling):
    built, features, action = (
        head("qr-dqn", dueling=dueling),
        torch.randn(2, 5, 6, requires_grad=True),
        tensor([2, 0, 2, 2, 0]),
    )
    upstream, results = torch.randn(10, 8), []
    for context in training_step, nullcontext:
        with context():
            picked = built.picked(features, action, None)
        results.append((picked, *torch.autograd.grad(picked, [features, *built.parameters()], upstream)))
    assert_close(*results)


def test_a_dueling_action_adds_a_damped_part_of_its_own_to_the_shared_one():
    built = head("dqn", members=1, features=1, actions=2, outputs=1)
    for parameter, values in (
        (built.linear.shared, [2.0]),
        (built.linear.weight, [0.0, 10]),
        (built.linear.bias, [1.0, 0]),
    ):
        parameter.data = tensor(values).view_as(parameter)
    assert built.means(torch.full((1, 1, 1), 2.0)).flatten().tolist() == pytest.approx([2 * 2 + 1, 2 * (2 + 3)])


def test_the_quantile_loss_is_divided_by_the_count_and_the_threshold():
    loss = head("qr-dqn", outputs=2).loss(tensor([[0.0, 1.0]]), target(1.0, 0.5, [2.0, 2.0]), None, kappa=0.5)
    # The target is 2. Huber 0.5 * 1.75 and 0.5 * 0.75, at weights 0.25 and 0.75.
    assert_close(loss, tensor([(0.25 * 0.875 + 0.75 * 0.375) / 2 / 0.5]))


def test_iqn_draws_one_level_from_each_stratum():
    loss = head("iqn", outputs=2).loss(tensor([[0.0, 1.0]]), target(2.0, 0.0, [0.0, 0.0]), tensor([0.2, 0.8]), 0.0)
    assert_close(loss, tensor([(0.1 * 2 + 0.9 * 1) / 2]))  # Levels 0.2 / 2 and 1.8 / 2.


def test_rem_mixes_prediction_and_target_alike():
    loss = head("rem", outputs=2).loss(tensor([[0.0, 4.0]]), target(1.0, 0.5, [4.0, 12.0]), tensor([0.1, 0.3]), 10.0)
    assert_close(loss, tensor([(1 + 0.5 * 10 - 3) ** 2 / 2]))  # The mixture is 1/4 and 3/4.


def test_c51_takes_the_cross_entropy_with_the_projected_target():
    built = head("c51", outputs=3, support=(0.0, 2.0))
    # A third each at 0.5, 1 and 1.5 projects to 1/6, 2/3 and 1/6.
    loss = built.loss(tensor([[0.5, 0.25, 0.25]]).log(), target(0.5, 0.5, [0.0, 0.0, 0.0]), None, 0.0)
    assert_close(loss, tensor([math.log(2) / 6 + math.log(4) * 5 / 6]))


def test_c51_inverts_its_distribution_at_the_midpoints():
    built = head("c51", members=1, actions=1, outputs=4, support=(0.0, 3.0))
    built.linear.bias.data = tensor([[[0.4, 0.05, 0.05, 0.5]]]).log()
    # Cumulative 0.4, 0.45, 0.5, 1 at the levels 0.125, 0.375, 0.625, 0.875.
    assert built.quantiles(torch.zeros(1, 1, 6)).flatten().tolist() == [0, 0, 3, 3]
    assert built.means(torch.zeros(1, 1, 6)).item() == pytest.approx(0.05 + 0.1 + 1.5)
