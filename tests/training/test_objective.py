import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from offrl.config.options import OPTIONS, Plan
from offrl.data.actions import Actions
from offrl.data.schema import Leaf, Schema
from offrl.losses import bellman_target
from offrl.models.model import Architecture, Network
from offrl.policy.rule import Rule
from offrl.replay.transitions import Batch, PolicyInput
from offrl.training.objective import Objective, group_lasso


def constant(quantiles, logits=None, **plan):
    """A network that gives these ``[E, A, N]`` quantiles in every state."""
    values = tensor(quantiles, dtype=torch.float32)
    members, actions, outputs = values.shape
    schema = Schema(leaves=(Leaf(key=(), shape=(1,), dtype="float32"),), actions=Actions(count=actions))
    sizes = {"outputs": outputs, "members": members}
    network = Network(
        Architecture(schema=schema, hidden=(2,), head="qr-dqn", cloning=logits is not None, **sizes, **plan)
    )
    for parameter in network.parameters():
        parameter.data.zero_()
    network.head.linear.bias.data.copy_(values)
    if logits is not None:
        network.cloning.bias.data.copy_(tensor(logits))
    return network


def batch(*, gamma=1.0, mask=None, next_mask=None, action=0, terminated=False):
    before, after = (
        PolicyInput((torch.zeros(1, 1),), None, None if m is None else tensor([m]).bool()) for m in (mask, next_mask)
    )
    return Batch(before, tensor([action]), tensor([0.0]), tensor([gamma]), tensor([terminated]), after)


def objective_of(online, target, rule, **options):
    defaults = {name: entry.default for name, entry in OPTIONS.items()}
    return Objective(online, target, rule, Plan(**defaults | {"cloning_weight": 1.0} | options))


def targets(online, step, target=None, **rule):
    (parts,) = objective_of(online, target or online, Rule(**rule), kappa=0, cql_weight=0).bellman(step, None)
    return bellman_target(parts.reward, parts.following, parts.terminated, parts.discount).tolist()


def test_the_target_takes_one_actions_quantiles_and_not_a_maximum_of_each():
    assert targets(constant([[[0, 10], [6, 6]]]), batch()) == [[6, 6]]


def test_the_online_network_chooses_and_the_target_network_values():
    assert targets(constant([[[2], [1]]]), batch(), constant([[[5], [9]]])) == [[5]]


def test_the_target_keeps_to_the_next_mask():
    assert targets(constant([[[1], [100]]]), batch(gamma=0.9, next_mask=[1, 0])) == [[pytest.approx(0.9)]]


def test_the_target_stays_within_the_possible_returns():
    assert targets(constant([[[-5, 1, 9]]], limits=(0.0, 2.0)), batch(gamma=0.5)) == [[0, 0.5, 1]]


def test_the_target_acts_on_risk():
    network = constant([[[20, 0], [6, 6]]])
    assert (targets(network, batch()), targets(network, batch(), level=0.5)) == ([[20, 0]], [[6, 6]])


def test_the_behaviour_weight_moves_the_choice_and_not_the_value():
    network = constant([[[1], [2]]], logits=[math.log(25), 0.0])  # 1 - w against 2 - 5 w.
    assert [targets(network, batch(), behavior_weight=weight) for weight in (0.2, 0.3)] == [[[2]], [[1]]]


def test_rarity_is_measured_among_the_allowed_actions():
    network = constant([[[1], [2], [0]]], logits=[math.log(25), 0.0, 30.0])
    assert targets(network, batch(next_mask=[1, 1, 0]), behavior_weight=0.2) == [[2]]


def test_members_share_a_pessimistic_choice_and_keep_their_own_values():
    network = constant([[[0], [1]], [[4], [2]]])  # Means 2 and 1.5; deviations 2.83 and 0.71.
    assert [targets(network, batch(), pessimism=c) for c in (0.2, 0.3)] == [[[0], [4]], [[1], [2]]]


def test_the_terms_by_hand():
    network = constant([[[1], [2]]], logits=[0.0, math.log(3)])
    objective = objective_of(network, network, Rule(), kappa=0, cql_weight=0.5, cloning_weight=0.02)
    loss, terms = objective(batch(), None)
    assert objective.names == ("bellman", "cql", "cloning")
    assert_close(terms, tensor([0.5 * (2 - 1), math.log(math.e + math.e**2) - 1, math.log(4)]))
    assert_close(loss, terms[0] + 0.5 * terms[1] + 0.02 * terms[2])


def test_masks_give_no_penalty_for_the_only_action_and_no_nan():
    network = constant([[[1], [100]]], logits=[0.0, 50.0])
    objective = objective_of(network, network, Rule(behavior_weight=1), kappa=1, cql_weight=1)
    loss, terms = objective(batch(mask=[1, 0], next_mask=[0, 0], terminated=True), None)
    loss.backward()
    assert terms[1:].tolist() == [0, 0]
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert objective.rule.choose(network, torch.zeros(1, 1, 2), tensor([[True, False]])) == 0


def test_a_logged_action_outside_its_mask_counts_as_allowed():
    network = constant([[[0], [0], [0]]])
    _, terms = objective_of(network, network, Rule(), kappa=1, cql_weight=1)(batch(mask=[1, 0, 0], action=1), None)
    assert terms[1] == pytest.approx(math.log(2))


def with_means(network, **heads):
    for name, values in heads.items():
        getattr(network, name).linear.bias.data.copy_(tensor(values)[None, :, None])
    return network


def test_the_mean_head_chooses_and_is_fitted_by_squared_error_however_far_the_target():
    network = with_means(constant([[[9], [0]]], mean_head=True), mean=[1.0, 101.0])
    objective = objective_of(network, network, Rule(), kappa=0, cql_weight=0)
    assert objective.names == ("bellman", "mean")
    assert_close(objective(batch(), None)[1], tensor([0.5 * 9, 0.5 * 100**2]))


def test_the_planning_head_chooses_and_alone_has_the_lapses_and_the_price():
    network = with_means(constant([[[7], [5]]], logits=[math.log(3), 0.0], planning_head=True), planning=[0.0, 8.0])
    objective = objective_of(network, network, Rule(), kappa=0, cql_weight=0, lapse=0.5, price=2)
    forecast, planning = objective.bellman(batch()._replace(cost=tensor([3.0])), None)
    assert (forecast.reward.item(), forecast.following.item()) == (0, 5)
    assert (planning.reward.item(), planning.following.item()) == pytest.approx((-6, 0.5 * 8 + 0.5 * 8 / 4))


@pytest.mark.parametrize(
    ("planning_head", "action", "weight"), [(True, 1, 1.6), (True, 0, 0.1), (False, 0, 1), (False, 1, 1)]
)
def test_a_mean_that_only_forecasts_is_fitted_chiefly_where_the_policy_acts(planning_head, action, weight):
    network = constant([[[0], [0]]], planning_head=planning_head, mean_head=True)
    network = with_means(network, mean=[2.0, 2.0], **({"planning": [0.0, 8.0]} if planning_head else {}))
    objective = objective_of(network, network, Rule(), kappa=0, cql_weight=0, emphasis=True)
    _, terms = objective(batch(action=action, terminated=True), None)
    assert terms[objective.names.index("mean")] == pytest.approx(weight * 2**2 / 2)


def test_every_member_stresses_the_same_rows():
    network = with_means(constant([[[0], [0]]] * 2, planning_head=True, mean_head=True), planning=[0.0, 8.0])
    objective = objective_of(network, network, Rule(), kappa=0, cql_weight=0)
    weights = objective.emphasis(torch.zeros(2, 3, 2), batch()._replace(action=tensor([1, 0, 0])))
    assert weights.tolist() == pytest.approx([1.6, 0.1, 0.1] * 2)


def test_the_stress_follows_the_policy_to_its_second_choice_where_the_first_is_forbidden():
    network = with_means(constant([[[0], [0]]], planning_head=True, mean_head=True), planning=[0.0, 8.0])
    rows = batch()._replace(action=tensor([0, 1, 0]), permitted=tensor([[True, False], [True, False], [True, True]]))
    weights = objective_of(network, network, Rule(), kappa=0, cql_weight=0).emphasis(torch.zeros(1, 3, 2), rows)
    assert weights.tolist() == pytest.approx([1.6, 0.1, 0.1])


def test_risk_keeps_what_the_planning_head_adds_to_the_mean():
    network = with_means(constant([[[0, 10], [4, 4]]], planning_head=True), planning=[5.0, 1.0])
    assert Rule(level=0.5).scores(network, torch.zeros(1, 1, 2), None).tolist() == [[0, 1]]


def test_the_lasso_sums_the_length_of_each_inputs_weights():
    assert group_lasso(tensor([[[3.0, 4], [0, 0]], [[0, 1], [6, 8]]])) == pytest.approx((5 + 11) / 2, abs=1e-3)
