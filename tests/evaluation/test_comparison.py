import pytest

import offrl
from offrl.evaluation.comparison import over_seeds, rank
from offrl.intervals import student
from tests.logs import TINY, random_log


def test_a_rank_counts_only_the_runs_that_are_clearly_better():
    # b clearly beats a. c lies between them, and cannot be told from either.
    differences = {(0, 1): (-3.0, -1.0), (0, 2): (-2.5, 0.5), (1, 2): (-0.5, 2.5)}
    b, c, a = rank("abc", [1, 3, 2], [{"objective_interval": None}] * 3, differences)

    assert [(entry.run, entry.rank, entry.tied_with) for entry in (b, c, a)] == [
        ("b", 1, ["c"]),
        ("c", 1, ["b", "a"]),
        ("a", 2, ["c"]),
    ]
    assert (b.behind_best, a.behind_best) == (None, (1, 3))


def test_seeds_of_one_setting_give_a_mean_and_students_interval(tmp_path):
    policies = offrl.sweep(random_log(), tmp_path, seeds=[0, 1, 2], vary={"lr": [0.1, 0.2]}, steps=1, **TINY)
    runs = [policy.run for policy in policies[:4]]
    lone, three = over_seeds(runs, {run.name: value for run, value in zip(runs, [1, 2, 3, 9], strict=True)})
    assert (lone.options, lone.value, lone.interval) == ({"lr": 0.2}, 9, None)
    margin = student(2) / 3**0.5  # The spread is 1.
    assert three.value == 2 and three.interval == pytest.approx((2 - margin, 2 + margin))
    assert three.row()[:3] == ["--lr 0.1", "3", "2"]
    assert over_seeds(runs[2:], dict.fromkeys((run.name for run in runs), 0)) == []
