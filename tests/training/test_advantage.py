"""The advantage that is solved for: its formulas by hand, problems whose answer is known, and the run around it."""

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.ope.rows import LogRows
from offrl.training.advantage.effects import Regression
from offrl.training.advantage.solve import later, noise
from offrl.training.advantage.terms import Inputs, Ramp, as_tensors, design
from offrl.training.advantage.worth import Worth
from tests import cases
from tests.ope.logs import log as written

QUICK = {"advantage": "sparse", "steps": 200, "hidden": (16,), "lr": 0.02, "polyak": 0.2, "folds": 0, "holdout": 0}


def rng(seed=0):
    return np.random.default_rng(seed)


def test_terms_by_hand_and_the_fast_design_agrees():
    rising, falling = Ramp(0, 1, 3), Ramp(1, 2, 0)
    terms, inputs = as_tensors([(), (rising,), (rising, falling)]), torch.tensor([[0.0, 0], [2, 1], [9, -4]])
    many = 3 * torch.randn(1_100, 2, generator=torch.Generator().manual_seed(0))

    assert terms.at(inputs).tolist() == [[1, 0, 0], [1, 0.5, 0.25], [1, 1, 1]]
    torch.testing.assert_close(design(terms, many), terms.at(many).T)


def test_later_rewards_and_clustered_noise_by_hand():
    log = LogRows.of(written([(0, 1, 1), (0, 1, 2), (0, 1, 4)], [(0, 0, 8), (0, 0, 8), (0, 0, 8)]), gamma=0.5)
    signs = np.repeat([1.0, -1], 3)

    assert later(log, log.store.rewards.astype(float), 0.5)[:3].tolist() == [0.5 * 2 + 0.125 * 4, 0.5 * 4, 0]
    assert noise(log, signs, np.ones(6)) == pytest.approx(3)  # Each episode's three steps are one.
    assert noise(log, np.resize([1.0, -1], 6), np.ones(6)) == pytest.approx(1)


def test_a_steps_surprises_add_up_to_its_temporal_difference():
    # State 0 pays 0 or 2, and half of the time leads to state 1, which pays 4. So they are worth 2 and 4.
    episodes = [[(0, 0, paid), (1, 0, 4)][:steps] for paid in (0, 2) for steps in (1, 2)]
    log = LogRows.of(written(*episodes * 2_000), gamma=0.5)
    worth = Worth(log, Inputs(log.steps[:, None].astype("f4"), log.acted))
    rewards = log.store.rewards.astype(float)
    paid, staying, onward = (x[:6] for x in worth.surprises(rewards, worth.weights(rewards, 0 * rewards)))

    assert paid == pytest.approx([-1, -1, 0, 1, 1, 0], abs=0.01)
    assert staying == pytest.approx([-1, 1, 0, -1, 1, 0], abs=0.01) and onward == pytest.approx(0, abs=0.01)


def regressed(flags, actions, outcomes):
    columns = torch.tensor(np.column_stack([np.ones(len(flags)), flags]))
    parts = [(columns[actions == x], torch.tensor((outcomes - outcomes.mean())[actions == x])) for x in (0, 1)]
    sums = torch.stack([torch.stack([y @ x, y**2 @ x, y**2 @ x**2]) for x, y in parts], 1)
    regression = Regression(
        torch.stack([x.T @ x for x, _ in parts]), torch.full((flags.shape[1],), 0.9 / flags.shape[1])
    )
    found = regression.fit(sums, outcomes.var())
    return (found.weights[:, 1] - found.weights[:, 0]).numpy(), found.inclusion.numpy()


def test_a_clear_effect_is_kept_and_what_the_actions_share_is_no_effect():
    random = rng()
    flags = 1.0 * (random.random((20_000, 30)) < 0.5)
    actions = 1 * (random.random(20_000) < 0.2 + 0.6 * flags[:, 0])
    effects, inclusion = regressed(
        flags, actions, flags[:, 0] + 0.5 * actions * flags[:, 1] + random.normal(size=20_000)
    )

    assert effects == pytest.approx(0.5 * (np.arange(31) == 2), abs=0.05) and inclusion[2] > 0.99


def test_a_few_rare_outcomes_in_a_small_group_are_little_evidence():
    rows = np.arange(10_000)
    outcomes = 1.0 * ((rows % 500 >= 498) | np.isin(rows, (1, 3)))  # Two of the group's ten who got the action.

    assert regressed(1.0 * (rows[:, None] < np.full(20, 20) * (np.arange(20) == 0)), rows % 2, outcomes)[1][1] < 0.5


def customers(seed=0, count=20_000):
    """They differ a hundred times more than the offer does. It pays only old customers who use little."""
    random = rng(seed)
    log = pd.DataFrame(random.normal(size=(count, 20))).add_prefix("x")
    log["plan"], log["action"] = random.choice(["basic", "pro"], count), random.integers(2, size=count)
    effect = np.where((log.x0 > 0.3) & (log.x1 < 0), 0.5, -0.2)
    log["reward"] = 30 * (log.plan == "pro") + 5 * log.x2 + log.action * effect + random.normal(size=count)
    return log, effect


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    return offrl.train(customers()[0], tmp_path_factory.mktemp("runs") / "offers", one_step=True, **QUICK)


def test_it_finds_an_interaction_of_thresholds_beside_large_differences(offers):
    log, effect = customers(1)

    assert (offers.decide(log).action * effect).mean() > 0.85 * np.maximum(effect, 0).mean()
    assert np.polyfit(log.reward, offers.decide(log).value, 1)[0] == pytest.approx(1, abs=0.05)


def test_the_values_rank_the_actions_as_the_policy_does(offers):
    found = offers.decide(customers(1)[0], why=True)

    assert (found.why_not == "").mean() > 0.95 and set(found.why_not) <= {"", "rarely logged"}


def test_the_average_is_the_best_single_action(tmp_path):
    log = customers()[0]
    policy = offrl.train(log, tmp_path, one_step=True, **QUICK | {"advantage": "average", "behavior_weight": 0})

    assert set(policy.decide(log).action) == {0}


def investing(*, shown):
    """Action 1 costs 1. Shown, it lets the next step's action 2 earn 3. Unseen, it pays 2 at the next step anyway."""
    random, rows, ready = rng(), [], np.zeros(2_000)
    for step in range(8):
        action = random.choice(3, 2_000, p=[0.7, 0.15, 0.15])
        paid = np.where(ready, 3, -0.5) * (action == 2) if shown else 2 * ready - (action == 2)
        seen = {"episode": np.arange(2_000), "step": step, "ready": ready * shown, "idle": random.normal(size=2_000)}
        rows.append(pd.DataFrame(seen | {"action": action, "reward": paid - (action == 1) + random.normal(size=2_000)}))
        ready = 1.0 * (action == 1)
    return pd.concat(rows), {"field": {"observation": "ready,idle"}, "episode_end": "truncated", "gamma": 0.9}


def test_it_invests_where_only_a_better_policy_than_the_logs_would_collect(tmp_path):
    log, reading = investing(shown=True)
    cases = pd.DataFrame({"ready": [0.0, 1], "idle": 0.0})
    found = offrl.train(log, tmp_path / "a", **reading, **QUICK | {"steps": 600}).decide(cases)

    assert found.action.tolist() == [1, 2]
    assert found.value[0] == pytest.approx((-1 + 0.9 * 3) / (1 - 0.9**2), rel=0.15)
    assert offrl.train(log, tmp_path / "b", **reading, **QUICK, forbid="action == 2").decide(cases).action[0] == 0


def test_it_finds_a_delayed_effect_that_no_feature_shows(tmp_path):
    log, reading = investing(shown=False)

    assert set(offrl.train(log, tmp_path, **reading, **QUICK).decide(log).action) == {1}


def test_it_adjusts_for_a_season_that_the_policy_does_not_see(tmp_path):
    log = cases.rollout(rng()).drop(columns=["chance", "rule"])

    assert set(offrl.train(log, tmp_path, one_step=True, **QUICK).decide(log).action) == {"old"}


def test_an_action_that_a_group_never_got_is_not_chosen_for_it_on_a_guess(tmp_path):
    random = rng()
    new = random.random(8_000) < 0.2
    action = ~new * random.integers(2, size=8_000)
    log = pd.DataFrame({"new": new, "action": action, "reward": 0.15 * action + random.normal(size=8_000)})
    policy = offrl.train(log, tmp_path, one_step=True, **QUICK | {"steps": 600})

    assert policy.decide(pd.DataFrame({"new": [False, True]})).action.tolist() == [1, 0]


def test_a_resumed_run_keeps_its_advantage(offers):
    before = offers.readout.network.advantage.weights
    longer = offrl.train(customers()[0], offers.run.path, resume=True, steps=201)

    assert before.any() and torch.equal(longer.readout.network.advantage.weights, before)


@pytest.mark.parametrize("options", [{}, {"advantage": "none"}, {"risk": "cvar:0.5"}])
def test_a_later_run_starts_from_it_with_a_new_action_or_without_an_advantage(tmp_path, options):
    log = customers(count=600)[0]
    old = offrl.train(log, tmp_path / "a", one_step=True, **QUICK | {"advantage": None, "steps": 20, "tune": True})
    newer = log.assign(action=log.action.mask(log.x3 > 1, 2))
    policy = offrl.train(newer, tmp_path / "b", from_run=tmp_path / "a", **options)

    assert old.run.plan.advantage != "none" and policy.num_actions == 3
    assert (policy.run.plan.advantage == "none") == bool(options) == (policy.run.plan.behavior_weight < 0.5)
    assert offrl.evaluate(old, data=newer.assign(x4=newer.x5))["episodes"] == 600


@pytest.mark.parametrize(
    "options", [{"window": 2, "encoder": "gru"}, {"risk": "cvar:0.5"}, {"algo": "bc"}, {"cql_weight": 1}]
)
def test_options_that_would_choose_otherwise_are_refused(tmp_path, options):
    with pytest.raises(offrl.ConfigError, match="Leave --"):
        offrl.train(customers(count=50)[0], tmp_path / "run", one_step=True, **QUICK | options)


def test_images_are_refused_with_the_remedy(tmp_path):
    ends = np.ones(40, bool)
    frames = rng().random((40, 8, 8))
    data = offrl.Dataset.from_arrays(observations=frames, actions=np.arange(40) % 2, rewards=1.0 * ends, terminals=ends)
    with pytest.raises(offrl.ConfigError, match="--advantage none"):
        offrl.train(data, tmp_path / "run", **QUICK)


TARGETED = {
    "threshold": lambda log: log.x0 > 0.37,
    "conjunction": lambda log: (log.x0 > 0.3) & (log.x1 > 0) & (log.x2 > -0.5),
    "distance": lambda log: np.sqrt(log.x0**2 + log.x1**2 + log.x2**2) - 1,
    "store": lambda log: log.store.str[1:].astype(int) % 2 == 1,
}


@pytest.mark.parametrize("rule", TARGETED)
def test_a_harmful_offer_that_went_to_the_best_customers_is_not_made(tmp_path, rule):
    random = rng()
    log = pd.DataFrame(random.normal(size=(4_000, 4))).add_prefix("x")
    log["store"] = [f"s{x}" for x in random.integers(100, size=len(log))]
    best = TARGETED[rule](log)
    log["action"] = 1 * (random.random(len(log)) < np.where(best > 0.5, 0.9, 0.1))
    log["reward"] = 4 * best - 0.5 * log.action + random.normal(size=len(log))

    assert offrl.train(log, tmp_path, one_step=True, **QUICK).decide(log).action.mean() < 0.05
