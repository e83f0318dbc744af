import numpy as np
import pandas as pd
import pytest

from offrl import ConfigError, DatasetError
from offrl.data.cells import Cells
from offrl.data.expressions import Expression, expressions_in

FRAME = pd.DataFrame(
    {
        "price": [10, 20, 30],
        "unit cost": [1.5, 2.0, 40.0],
        "bonus": [np.nan, 5, np.nan],
        "status": ["won", "Lost", None],
        "country": ["NA", "US", "NA"],
        "left": [True, False, True],
        "day": ["2024-01-09", "2024-01-10", "2024-02-01"],
    }
)


def evaluate(text):
    return Expression.parse(text, FRAME.columns).evaluate(lambda name: Cells.of(name, FRAME[name])).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-price", [-10, -20, -30]),
        ("price - 2 * `unit cost`", [7, 16, -50]),
        ("(Price + 10) / 4", [5, 7.5, 10]),
        ("price + bonus", [10, 25, 30]),
        ("10 < price <= 20", [0, 1, 0]),
        ("price * (status == 'won')", [10, 0, 0]),
        ("status in ('lost', \"a `b`\")", [0, 1, 0]),
        ("status not in ['won']", [0, 1, 0]),
        ("status != 'won'", [0, 1, 0]),
        ("bonus < 9 or bonus != 5", [0, 1, 0]),
        ("bonus + 1 < 9", [0, 1, 0]),
        ("missing(bonus) and not missing(status)", [1, 0, 0]),
        ("country == 'NA' and not missing(country)", [1, 0, 1]),
        ("not left or price in (30, -1)", [0, 1, 1]),
        ("left == True", [1, 0, 1]),
        ("day >= '2024-01-10'", [0, 1, 1]),
    ],
)
def test_expressions_worked_by_hand(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "print(price)",
        "price.real",
        "price[0]",
        "price ** 2",
        "lambda: 1",
        "[x for x in price]",
        "f'{price}'",
        "price if left else 0",
        "(x := 1)",
        "price is None",
        "missing(price, bonus)",
        "price in ()",
        "price; price",
        "price +",
        "'a' * 9",
        "status < 'z'",
        "1" * 400,
        "-" * 1500 + "price",
        "+".join(["price"] * 1000),
    ],
    ids=lambda text: text[:20],
)
def test_nothing_else_is_in_the_language(text):
    with pytest.raises(ConfigError, match=r"at character \d|limit"):
        evaluate(text)


def test_a_mistake_shows_the_nearest_name_or_the_row():
    with pytest.raises(DatasetError, match="Did you mean 'price'"):
        evaluate("1 - prize")
    with pytest.raises(DatasetError, match=r"status must hold numbers.*'won', at row 0.*status == "):
        evaluate("price - status")


def test_a_column_with_the_exact_name_wins_and_a_sign_is_never_dropped():
    names = ["a-b", "a", "b", "net_gain", "Cost (USD)"]

    assert not expressions_in({"reward": "a-b", "terminated": "net-gain", "action_prob": "cost (usd)"}, names)
    assert expressions_in({"reward": "a - b"}, names)["reward"].summed == ("a", "b")
    with pytest.raises(ConfigError, match="backticks"):
        expressions_in({"reward": "-Cost (USD)"}, names)
