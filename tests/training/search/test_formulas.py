import math

import numpy as np
import pytest

from offrl.config.config import Config
from offrl.config.limit import Limit
from offrl.errors import ConfigError
from offrl.intervals import Uncertain
from offrl.training.budget import PricePoint, crossing
from offrl.training.search.candidates import CLONING
from offrl.training.search.choice import Entry, lead, scores, selection_bias
from offrl.training.search.screen import effects_explained

SIGNS = np.resize([1.0, -1.0], 10_000)  # Their mean has a standard error of 0.01.


def test_the_share_that_the_actions_explain_by_hand():
    targets, logger, actions = np.array([3.0, -1.0]), np.full((2, 2), 0.5), np.array([0, 1])
    right, half, wrong = (np.array([[1 + x, 1 - x]] * 2) for x in (2, 1, -2))
    shares = effects_explained(targets, [right, half, wrong], logger, actions)
    assert [x.sum() for x in shares] == pytest.approx([1, 0.75, -3])


def test_a_lead_takes_off_paired_noise_and_the_bias_bound_of_each():
    shared = 50 * np.roll(SIGNS, 1) * np.resize([1, 1, -1, -1], 10_000)
    found = lead(Uncertain(shared + 1 + SIGNS, below=0.25), Uncertain(shared, below=0.1), 2)
    assert found == pytest.approx(1 - 0.25 + 0.1 - 0.02, abs=1e-3)


def test_the_incumbent_is_the_first_to_beat_cloning_and_only_a_clear_gain_replaces_it():
    other = np.resize([1.0, 1, -1, -1], 10_000)
    values = [Uncertain(2 + SIGNS, below=3), *(Uncertain(1 + SIGNS + x + other) for x in (0.01, 0.02))]
    values.insert(1, Uncertain(1 + SIGNS))
    entries = [*(Entry({}, value) for value in values), Entry(CLONING, Uncertain(0 * SIGNS))]
    assert scores(entries, 0) == pytest.approx([-1.005, 0.995, 0.9925, 1.0025, 0], abs=1e-4)


@pytest.mark.parametrize(("doubt", "expected"), [(0.5, [0.005, 0, -0.02]), (1.25, [-0.0025, 0, -0.0025])])
def test_a_doubted_candidate_leaves_cloning_the_incumbent(doubt, expected):
    entries = [Entry({}, Uncertain(0.01 + SIGNS), doubt), Entry(CLONING, Uncertain(0 * SIGNS))]
    entries.append(Entry({}, Uncertain(0.01 - SIGNS)))
    assert scores(entries, 0) == pytest.approx(expected, abs=1e-4)


def test_doubt_about_cloning_does_not_help_a_bolder_candidate_behind_it():
    entries = [Entry(x, Uncertain(SIGNS, below=room)) for x, room in ((CLONING, 3), ({}, 1), (dict(CLONING), 1))]
    assert scores(entries, 0) == pytest.approx([0, -1, 2])


@pytest.mark.parametrize(("gap", "expected"), [(0, 0.01 / math.sqrt(math.pi)), (1, 0)])
def test_only_a_close_choice_flatters(gap, expected):
    values = Uncertain(SIGNS), Uncertain(np.resize([1.0, 1, -1, -1], 10_000))
    judged = [Entry({}, value, score=score) for value, score in zip(values, (gap, 0), strict=True)]
    assert selection_bias(judged, np.random.default_rng(0)) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(("bound", "price"), [(9, 0), (5, 1.5), (1.01, 4), (0.5, None)])
def test_the_price_is_where_the_cost_and_one_standard_error_cross_the_limit(bound, price):
    curve = [PricePoint(x, Uncertain(SIGNS), Uncertain(y - 0.01 + SIGNS)) for x, y in ((0, 8), (2, 4), (4, 1))]
    assert crossing(curve, bound) == (price and pytest.approx(price, abs=0.01))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("Cost<=2", ("Cost", 2, 1)),
        (" cost < 1e3 ", ("cost", 1000, 1)),
        ("visits ≥ -0.5", ("visits", -0.5, -1)),
        ("2 >= cost", ("cost", 2, 1)),
        ("(dose > 5) <= 0.1", ("(dose > 5)", 0.1, 1)),
    ],
)
def test_a_limit_is_read_as_it_is_typed(text, limit):
    assert Limit.of(text) == limit


@pytest.mark.parametrize("text", ["cost", "cost = 2", "cost <= two", "cost <= 1,5", "cost <= nan", "<= 2"])
def test_any_other_limit_is_refused(text):
    with pytest.raises(ConfigError, match="plain number"):
        Limit.of(text)


@pytest.mark.parametrize("limit", ["cost <= 1 and revenue >= 0.5", "0.5 <= cost <= 1", ["cost <= 1", "revenue >= 0"]])
def test_two_bounds_are_not_read_as_one(limit):
    with pytest.raises(ConfigError, match=r"one bound|given once"):
        Config.of({"limit": limit})
