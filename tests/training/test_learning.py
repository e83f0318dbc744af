"""Every algorithm on problems whose answers are known."""

import math
from itertools import product

import numpy as np
import pytest

import offrl
from tests.logs import bandit

SMALL = {"hidden": (64,), "batch_size": 128, "holdout": 0, "device": "cpu", "compile": False}
# At a higher rate, and with a target that follows sooner, these problems need far fewer updates.
QUICK = {**SMALL, "lr": 0.01, "polyak": 0.2}
ONE_STATE = np.zeros((1, 1), "f4")


def coin_chain(flips, scale):
    """Every sequence of coin flips once. The observation is the number of flips so far."""
    rewards = np.array(list(product((0, scale), repeat=flips)), "f4").ravel()
    steps = np.arange(len(rewards)) % flips
    columns = {"actions": np.zeros(len(steps), int), "rewards": rewards, "terminals": steps == flips - 1}
    return offrl.Dataset.from_arrays(observations=steps, **columns)


def distance_to_binomial(quantiles, flips):
    """Wasserstein-1, in standard deviations of the binomial."""
    levels = (np.arange(10_000) + 0.5) / 10_000
    below = np.cumsum([math.comb(flips, heads) for heads in range(flips + 1)]) / 2**flips
    learnt = quantiles[(levels * len(quantiles)).astype(int)]
    return np.abs(learnt - np.searchsorted(below, levels)).mean() / math.sqrt(flips / 4)


@pytest.mark.parametrize(
    ("algo", "scale", "tolerance"),
    [*(("qr-dqn", x, 0.2) for x in (0.001, 1, 1000)), ("iqn", 1000, 0.3), ("c51", 0.001, 0.3), ("table", 1000, 0.1)],
)
def test_quantiles_of_coin_flips_are_the_binomials(tmp_path, algo, scale, tolerance):
    pace = {**SMALL, "steps": 2500} if scale == 1 else {**QUICK, "steps": 800}  # One case keeps the default rates.
    policy = offrl.train(coin_chain(8, scale), tmp_path, algo=algo, gamma=1, **pace)
    quantiles = policy.quantiles(np.arange(8))[:, 0] / scale
    assert distance_to_binomial(quantiles[0], 8) < tolerance
    assert distance_to_binomial(quantiles[4], 4) < tolerance


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"hidden": (64, 64)}], ids=["bare", "a network"])
def test_the_tuned_quantiles_of_coin_flips_are_the_binomials(tmp_path, options):
    policy = offrl.train(coin_chain(8, 1), tmp_path, gamma=1, **options)
    quantiles = policy.quantiles(np.arange(8))[:, 0]
    assert policy.run.tuning and max(distance_to_binomial(quantiles[8 - flips], flips) for flips in (4, 8)) < 0.2


@pytest.mark.parametrize("scale", [0.001, 1000])
def test_a_bet_has_its_true_mean_and_worst_quarter_and_risk_refuses_it(tmp_path, scale):
    rows = np.arange(2000)
    data = bandit(rows % 2, scale * np.where(rows % 2, 0.75, rows % 10 > 0))
    policy = offrl.train(data, tmp_path, quantiles=100, steps=400, **QUICK)
    bet = policy.quantiles(ONE_STATE)[0, 0] / scale
    assert (bet.mean(), bet[:25].mean()) == pytest.approx((0.8, 0.2), abs=0.03)
    assert policy.predict(ONE_STATE) == 0 and offrl.load_policy(tmp_path, risk="cvar:0.25").predict(ONE_STATE) == 1


@pytest.mark.parametrize("options", [{"steps": 500, **QUICK, "batch_size": 2048, "hidden": (8,)}, {"algo": "table"}])
def test_a_rare_prize_counts_in_the_mean_and_not_in_the_worst_quarter(tmp_path, options):
    rows = np.arange(2000)
    policy = offrl.train(bandit(rows % 2, np.where(rows % 2, 200 * (rows % 200 == 1), 1)), tmp_path, **options)
    assert policy.q_values(ONE_STATE)[0] == pytest.approx([1, 2], abs=0.2)
    assert policy.predict(ONE_STATE) == 1 and offrl.load_policy(tmp_path, risk="cvar:0.25").predict(ONE_STATE) == 0


def test_the_lasso_silences_the_features_that_do_not_matter(tmp_path):
    rng = np.random.default_rng(0)
    seen, taken = rng.normal(size=(2000, 8)), rng.integers(2, size=2000)
    rewards = seen[:, 0] * (2 * taken - 1) + rng.normal(size=2000)
    data = offrl.Dataset.from_arrays(observations=seen, actions=taken, rewards=rewards, terminals=np.ones(2000))
    policy = offrl.train(data, tmp_path, lasso=0.1, steps=400, **QUICK)
    sizes = policy.readout.network.encoder.first_weights[0].norm(dim=1)
    assert sizes[1:].max() < 0.1 * sizes[0] and np.mean(policy.predict(seen) == (seen[:, 0] > 0)) > 0.95


@pytest.mark.parametrize("options", [{"steps": 400, **QUICK}, {"algo": "table", "holdout": 0}])
def test_lapses_make_it_avoid_a_path_that_the_log_gets_wrong_and_leave_the_forecasts_true(tmp_path, options):
    # Action 0 leads to a sure 1. Action 1 leads to a choice of 2 or -6, which the log makes at random.
    first, second = np.array(list(product(range(2), range(2))) * 100).T
    columns = [(0 * first, 1 + first), (first, second), (0 * first, np.where(first, 2 - 8 * second, 1))]
    seen, taken, paid = (np.stack(pair, 1).ravel() for pair in columns)
    data = offrl.Dataset.from_arrays(observations=seen, actions=taken, rewards=paid, terminals=np.arange(800) % 2)
    policy = offrl.train(data, tmp_path, gamma=1, lapse=0.5, **options)
    assert policy.predict(np.arange(3))[[0, 2]].tolist() == [0, 0]
    assert policy.q_values(np.arange(1))[0] == pytest.approx([1, 2], abs=0.1)


@pytest.mark.parametrize("algo", ["qr-dqn", "dqn", "iqn", "c51", "rem", "table"])
def test_each_head_reaches_the_values_of_value_iteration(tmp_path, algo):
    # In each state and action, the two equally likely (next state, reward); state 3 is the end.
    moves = np.array(
        [
            [[(1, 0), (1, 0)], [(3, 1), (2, 0)]],
            [[(0, 0), (2, 1)], [(3, 0), (3, 2)]],
            [[(3, 3), (3, 3)], [(0, 1), (1, -1)]],
        ]
    )
    values = np.zeros((4, 2))
    for _ in range(200):
        values[:3] = (moves[..., 1] + 0.8 * values.max(1)[moves[..., 0]]).mean(2)
    state, action, outcome = np.array(list(product(range(3), range(2), range(2))) * 20).T
    following, reward = moves[state, action, outcome].T
    data = offrl.Dataset.from_arrays(
        observations=np.eye(4)[state],
        next_observations=np.eye(4)[following],
        actions=action,
        rewards=reward,
        terminals=following == 3,
        timeouts=following < 3,
    )
    policy = offrl.train(data, tmp_path, algo=algo, gamma=0.8, behavior_weight=0, steps=500, **QUICK)
    np.testing.assert_allclose(policy.q_values(np.eye(4)[:3]), values[:3], atol=0.1)
    assert policy.predict(np.eye(4)[:3]).tolist() == values[:3].argmax(1).tolist()


def test_cloning_takes_the_logs_likeliest_action(tmp_path):
    state = np.arange(300) % 3
    actions = np.where(np.arange(300) % 5 < 3, 2 - state, state * 0 + 3)
    data = offrl.Dataset.from_arrays(observations=state, actions=actions, rewards=actions == 3, terminals=state == 2)
    assert offrl.train(data, tmp_path, algo="bc", steps=100, **QUICK).predict(np.arange(3)).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("options", "action"), [({}, 0), ({"behavior_weight": 0, "cql_weight": 1.0}, 0), ({"behavior_weight": 0}, 1)]
)
def test_only_a_regulariser_refuses_an_action_that_was_lucky_once(tmp_path, options, action):
    data = bandit(np.arange(1000) == 0, np.where(np.arange(1000) == 0, 0.55, np.arange(1000) % 2))
    assert offrl.train(data, tmp_path / "a", algo="dqn", steps=300, **options, **QUICK).predict(ONE_STATE) == action


@pytest.mark.parametrize("algo", ["qr-dqn", "dqn"])
def test_a_time_limit_is_not_the_end(tmp_path, algo):
    flags = {"terminals": np.zeros(100, bool), "timeouts": np.arange(100) % 5 == 4}
    data = offrl.Dataset.from_arrays(
        observations=np.ones((100, 1), "f4"), actions=np.zeros(100, int), rewards=np.ones(100), **flags
    )
    policy = offrl.train(data, tmp_path, algo=algo, gamma=0.9, steps=200, **QUICK)
    assert policy.q_values(np.ones((1, 1))).item() == pytest.approx(10, abs=0.05)


def test_a_forbidden_action_does_not_raise_the_value_before_it(tmp_path):
    # Two steps. The second pays 1 or 100, and where the first step saw 1, the 100 is forbidden.
    kind, choice = np.array([(0, 0), (0, 1), (1, 0)] * 50).T
    columns = {
        "observations": np.stack([kind, np.full(150, 2)], 1).ravel(),
        "actions": np.stack([0 * choice, choice], 1).ravel(),
        "rewards": np.stack([0 * choice, 1 + 99 * choice], 1).ravel(),
        "action_masks": np.stack([np.ones(300), np.stack([0 * kind, 1 - kind], 1).ravel()], 1),
    }
    data = offrl.Dataset.from_arrays(**columns, terminals=np.arange(300) % 2)
    policy = offrl.train(data, tmp_path, gamma=0.9, steps=400, **QUICK)
    assert policy.q_values(np.arange(2))[:, 0] == pytest.approx([90, 0.9], abs=1)


@pytest.mark.parametrize(
    ("options", "solved"), [({}, False), ({"window": 4}, True), ({"window": 4, "encoder": "gru"}, True)]
)
def test_a_cue_from_three_steps_earlier_needs_a_window(tmp_path, options, solved):
    def episode(cue):
        return np.array([[2 * cue - 1, 0], [0, 1], [0, 2], [0, 3]], "f4")

    cues, actions = np.arange(200) % 2, np.random.default_rng(0).integers(2, size=(200, 4))
    rewards = (actions == cues[:, None]) * (np.arange(4) == 3)
    observations = np.concatenate([episode(cue) for cue in cues])
    data = offrl.Dataset.from_arrays(
        observations=observations, actions=actions.ravel(), rewards=rewards.ravel(), terminals=np.arange(800) % 4 == 3
    )
    actor, last = offrl.train(data, tmp_path, steps=100, **options, **QUICK).actor(), []
    for cue in 0, 1:
        actor.reset()
        last.append([actor.act(observation) for observation in episode(cue)][-1])
    assert (last == [0, 1]) == solved


@pytest.mark.long
def test_many_actions_learn_from_one_another(tmp_path):
    rng, rows, count = np.random.default_rng(0), 12_000, 300
    tastes, x = rng.normal(size=(count, 2)), rng.normal(size=(rows, 2)).astype(np.float32)
    action, means = rng.integers(count, size=rows), x @ tastes.T
    rewards = means[np.arange(rows), action] + rng.normal(0, 0.5, rows)
    data = offrl.Dataset.from_arrays(observations=x, actions=action, rewards=rewards, terminals=np.ones(rows))

    policy = offrl.train(data, tmp_path, steps=1_500, lr=0.004, hidden=(32,), quantiles=4, folds=0, threads=1)

    assert policy.architecture.factors
    assert means[np.arange(rows), policy.predict(x)].mean() > 0.85 * means.max(1).mean()
