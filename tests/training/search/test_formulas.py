import math

import numpy as np
import pytest

from offrl.config.config import Config
from offrl.config.limit import Limit
from offrl.errors import ConfigError
from offrl.intervals import Uncertain
from offrl.training.search.candidates import CLONING, FAINT_HABIT, TABLE, habit
from offrl.training.search.choice import first_choice, lead, selection_bias
from offrl.training.search.gains import Entry
from offrl.training.search.screen import effects_explained, in_order, is_safe

SIGNS = np.resize([1.0, -1.0], 10_000)  # Their mean has a standard error of 0.01.


def test_the_share_that_the_actions_explain_by_hand():
    targets, logger, actions = np.array([3.0, -1.0]), np.full((2, 2), 0.5), np.array([0, 1])
    right, half, wrong = (np.array([[1 + x, 1 - x]] * 2) for x in (2, 1, -2))
    shares = effects_explained(targets, [right, half, wrong], logger, actions)
    assert [x.sum() for x in shares] == pytest.approx([1, 0.75, -3])


def test_a_lead_takes_off_paired_noise_its_own_bias_and_what_the_other_may_be_short_of():
    shared = 50 * np.roll(SIGNS, 1) * np.resize([1, 1, -1, -1], 10_000)
    found = lead(Uncertain(shared + 1 + SIGNS, below=0.25), Uncertain(shared, below=7, above=0.1))
    assert found == pytest.approx(1 - 0.25 - 0.1 - 0.0125, abs=1e-3)


def test_no_bias_bound_hands_the_win_to_a_policy_that_is_plainly_worse():
    assert lead(Uncertain(120 + SIGNS, below=900), Uncertain(50 + SIGNS)) == pytest.approx(10)
    assert lead(Uncertain(80 + SIGNS, below=900), Uncertain(70 + SIGNS)) < 0
    assert lead(Uncertain(-27 + SIGNS), Uncertain(66 + SIGNS, below=117)) < 0


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([(2, 1.0), (3, 0), (1, 0)], 0),
        ([(2, 1.1), (1, 0.5), (3, 0)], 1),
        ([(2, 1.1), (2, 9), (1, 9)], 2),
        ([(-1, 0.05), (2, 0), (1, 0)], 0),
    ],
)
def test_the_first_choice_is_the_first_that_the_log_vouches_for_or_else_cloning(gains, expected):
    entries = [
        Entry(x, Uncertain(mean + SIGNS, below=bias)) for x, (mean, bias) in zip(({}, {}, CLONING), gains, strict=True)
    ]
    assert first_choice(entries, 1) is entries[expected]


@pytest.mark.parametrize(
    ("gain", "error", "safe"),
    [(0, 0.1, True), (-0.1, 0.1, True), (-0.1, 0.05, False), (0, 0.3, False), (1, 0.6, True)],
)
def test_a_gain_is_safe_unless_it_is_a_clear_loss_or_may_be_a_large_one(gain, error, safe):
    assert is_safe(Uncertain(np.full(100, float(gain)), error**2), spread=1) == safe


@pytest.mark.parametrize(
    ("chances", "habits"), [([0.35, 0.33, 0.32], False), ([0.5, 0.5, 0], False), ([0.6, 0.4, 0], True)]
)
def test_a_random_log_has_nothing_to_clone(chances, habits):
    assert (habit(np.array([chances])) > FAINT_HABIT) == habits


@pytest.mark.parametrize(("lead", "first"), [(0.005, "table"), (0.1, None)])
def test_an_advantage_goes_before_a_table_only_if_it_clearly_explains_more(lead, first):
    scores = [({"advantage": "sparse"}, Uncertain(lead + SIGNS)), (TABLE, Uncertain(0 * SIGNS))]
    assert in_order(scores)[0][0].get("algo") == first


@pytest.mark.parametrize(("gap", "expected"), [(0, 0.01 / math.sqrt(math.pi)), (1, 0)])
def test_only_a_close_choice_flatters(gap, expected):
    values = Uncertain(SIGNS), Uncertain(np.resize([1.0, 1, -1, -1], 10_000))
    judged = [Entry({}, value, score=score) for value, score in zip(values, (gap, 0), strict=True)]
    assert selection_bias(judged, np.random.default_rng(0)) == pytest.approx(expected, abs=3e-4)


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
