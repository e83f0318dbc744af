from offrl.evaluation.comparison import rank


def test_a_rank_counts_only_the_runs_that_are_clearly_better():
    # b clearly beats a. c lies between them, and cannot be told from either.
    differences = {(0, 1): (-3.0, -1.0), (0, 2): (-2.5, 0.5), (1, 2): (-0.5, 2.5)}
    b, c, a = rank("abc", [1, 3, 2], [{"interval": None}] * 3, differences)

    assert [(entry.run, entry.rank, entry.tied_with) for entry in (b, c, a)] == [
        ("b", 1, ["c"]),
        ("c", 1, ["b", "a"]),
        ("a", 2, ["c"]),
    ]
    assert (b.behind_best, a.behind_best) == (None, (1, 3))
