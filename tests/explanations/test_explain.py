import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import offrl
from offrl.evaluation.evidence import Request
from offrl.explanations import explanation
from offrl.explanations.distiller import Distiller
from offrl.explanations.regrets import allowed_at, regrets_at
from offrl.explanations.variables import variables
from offrl.ope.rows import LogRows
from offrl_cli.main import main
from tests.explanations.sentences import obey
from tests.logs import TINY, random_log

FORBIDDEN = "plan == 'basic' and offer == 'gift'"


def customers(seed, rows=1_500):
    """A call pays only with a ticket, and a gift only below a usage of 40. Nothing else matters."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "plan": random.choice(["basic", "plus", "pro"], rows),
            "tickets": random.integers(2, size=rows),
            "usage": np.where(random.random(rows) < 0.1, np.nan, random.choice([20, 35, 50, 80], rows)),
            "region": random.choice(["north", "south"], rows),
            "offer": random.choice(["call", "gift", "none"], rows, p=[0.25, 0.25, 0.5]),
        }
    )
    return frame.assign(reward=paid(frame, frame.offer) + random.normal(0, 0.2, rows))


def paid(frame, offers):
    return np.select([offers == "call", offers == "gift"], [5 * frame.tickets - 2, 2 * (frame.usage < 40) - 1])


def followed(found, frame):
    said = obey(found["rules"], frame, lambda action: action != "offer 'gift'" or frame.plan.to_numpy() != "basic")
    return np.array([action.split("'")[1] for action in said])


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    customers(0).to_csv(folder / "log.csv", index=False)
    options = {**TINY, "folds": 2, "steps": 200, "batch_size": 64, "lr": 0.02, "forbid": [FORBIDDEN]}
    return offrl.train(folder / "log.csv", folder / "run", field={"action": "offer"}, one_step=True, **options)


@pytest.fixture(scope="module")
def found(policy):
    result = CliRunner().invoke(main, ["explain", str(policy.run.path), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def without_estimate(policy, data=None, **options):
    return explanation(policy, Request(data=data).episodes_for([policy])[0], None, **options)


def test_importance_goes_to_the_columns_that_pay(found):
    importance = found["importance"]
    assert list(importance)[:2] == ["tickets", "usage"] and set(importance) == {"plan", "tickets", "usage", "region"}
    assert sum(importance.values()) == pytest.approx(1)
    assert importance["region"] < 0.01


def test_importance_is_the_value_that_is_lost_without_the_feature(policy):
    def values(rows):
        """The true ones, but with a near-tie between the offers that the region decides."""
        _, region, tickets, usage = rows.unbind(2)
        gift = torch.where(usage < 40, 1.0, 0.001 * (2 * region - 1))
        return torch.stack([5 * tickets - 2, gift, 0 * gift], 2)

    exact = policy.run.policy()
    assert exact.feature_names == ("plan", "region", "tickets", "usage")
    exact.readout.features = lambda given: given.observation[0][None]
    network = exact.readout.network
    network.means, network.preferences, network.cloning = values, values, None
    importance = without_estimate(exact, customers(2, 20_000), rules=1).importance
    # tickets: a quarter of the rows miss a call and lose 3 - 0.3, and a quarter get one and lose 2 + 0.3,
    #          since a gift is allowed and worth 1 in 2/3 * 0.45 = 0.3 of them.
    # usage:   of the 1/2 * 0.3 that should get a gift, 0.55 borrow a high usage, and half of those then lose 1.
    tickets, usage = (2.7 + 2.3) / 4, 0.15 * 0.55 / 2
    assert importance["usage"] == pytest.approx(usage / (tickets + usage), rel=0.1)
    # The region changes twice as many decisions as the usage does.
    assert 0 < importance["region"] < 0.001


def test_the_shares_of_actions_are_the_policys_and_the_logs(policy, found):
    log = customers(0)
    log["chosen"] = policy.decide(log).offer
    with_ticket = next(group for group in found["groups"]["tickets"] if group["title"] == "tickets is 1")
    assert with_ticket["share"] == pytest.approx(log.tickets.mean())
    for shares, rows in (found["actions"], log), (with_ticket["actions"], log[log.tickets == 1]):
        for offer in "call", "gift", "none":
            assert shares[offer] == {"policy": (rows.chosen == offer).mean(), "logged": (rows.offer == offer).mean()}


def test_the_sentences_are_the_rule_that_is_reported_and_estimated(policy, found):
    log = customers(0)
    offers = followed(found, log)
    assert found["agreement"] == (offers == policy.decide(log).offer).mean() > 0.98
    assert not ((offers == "gift") & (log.plan == "basic")).any()
    assert any(FORBIDDEN in note for note in found["notes"])
    # The rules earn 3 in half of the rows and 1 in 0.15 of them, and the log 0.25 * (0.5 - 0.1).
    low, high = found["rules_gain_interval"]
    assert 1.3 < low < 1.65 - 0.1 < high < 1.8 and found["rules_verdict"] == "better"


def test_a_rule_is_credited_with_the_rows_that_get_its_fallback(policy):
    gifts = policy.run.policy()
    gifts.readout.network.preferences = lambda features: torch.tensor([0, 9.0, 5]).expand(1, features.shape[1], 3)
    log = customers(0)
    alike = (log.offer == np.where(log.plan == "basic", "none", "gift")).mean()
    assert f"The policy does so in 100% of them, the log {alike:.0%}." in without_estimate(gifts, rules=1).text()


def test_a_price_counts_in_full_in_what_an_action_loses(policy):
    priced, store = policy.run.policy(), policy.run.dataset().store
    priced.readout.network.cloning = None
    priced.readout.network.preferences = lambda features: torch.tensor([-50.0, -1, 0]).expand(1, features.shape[1], 3)
    assert regrets_at(priced, store, np.arange(5)).losses[:, 0].tolist() == [50] * 5


def test_on_a_fresh_log_the_estimate_is_that_of_a_function_which_follows_the_sentences(policy):
    fresh = customers(1, 400)
    found = offrl.explain(policy, data=fresh.rename(columns={"reward": "margin"}), field={"reward": "margin"}, rules=2)
    assert len(found["rules"]) == 2
    options = {"field": {"action": "offer"}, "one_step": True}
    same = offrl.evaluate(lambda frame: followed(found, frame), data=fresh, **options)
    assert found["rules_gain_interval"] == pytest.approx(same["gain_interval"])


def test_an_episode_gets_the_rules_of_a_model_that_did_not_learn_from_it(policy):
    (logged,) = Request().episodes_for([policy])
    store, (first, (second, its_rows)) = logged.data.store, logged.models
    second.readout.network.preferences = lambda features: torch.tensor([0, 0, 9.0]).expand(1, features.shape[1], 3)
    distiller = Distiller(store, variables(policy.schema), 2, np.random.default_rng(0))
    allowed = allowed_at(policy, store, np.arange(len(store.actions)))
    clauses = distiller.clauses(policy, allowed)
    candidate = distiller.candidate(clauses, policy, replace(logged, models=[first, (second, its_rows)]), allowed)
    choices, its = candidate.choose(LogRows.of(logged.data, gamma=1)), np.isin(store.rows, its_rows)
    assert choices.folds == 2 and (choices.chances[its].argmax(1) == 2).all()
    assert choices.served.argmax(1).tolist() == distiller.follow(clauses, store, allowed)[0].tolist()
    assert choices.chances[~its, 0].mean() == pytest.approx(0.5, abs=0.05)


def test_the_text_has_all_three_parts(policy):
    found = without_estimate(policy, rules=1)
    text = found.text()
    assert [rule.sentence for rule in found.rules] == ["Always choose offer 'call'."]
    assert all(part in text for part in ("  tickets ", "tickets is 1", "call (100%)", "1. Always choose"))


@pytest.mark.parametrize(
    ("log", "options", "note"),
    [
        ({"masks": True}, {"algo": "bc", "window": 2}, "looks back over 2 steps"),
        ({"shape": (), "dtype": "int64"}, {"risk": "cvar:0.5"}, "only a number"),
        ({"shape": (9, 9, 2), "dtype": "bool"}, {}, "train on a table"),
    ],
)
def test_other_logs_get_what_can_be_said(log, options, note, tmp_path):
    data = random_log(**log)
    policy = offrl.train(data, tmp_path / "run", steps=2, **TINY | options)
    before = data.store.observations[()].copy()
    found = without_estimate(policy, data, rules=3)
    assert sum(found.importance.values()) == pytest.approx(1) and note in found.text()
    assert bool(found.rules) == (note != "train on a table") == (found.to_json()["agreement"] is not None)
    assert (data.store.observations[()] == before).all()


def test_mistakes_are_refused_with_their_cause(policy):
    for options, message in [
        ({"rules": 0}, "at least 1"),
        ({"rules": 2.5}, "whole number"),
        ({"feild": {}}, "field"),
        ({"one_step": True}, "says how a --dataset is read"),
    ]:
        with pytest.raises(offrl.ConfigError, match=message):
            offrl.explain(policy, **options)
    with pytest.raises(offrl.ConfigError, match="trained policy or a run folder"):
        offrl.explain(lambda frame: frame)
