"""Every constant that the estimator's results depend on, with its reason.

Those that were tuned were tuned on the "choosing" problems of ``benchmarks/verdict_coverage.py``.
"""

WIDTH = 64
"""Hidden units, principal components, columns for a category, and bins of value. Half as many fit control worse."""

FEW = 8
"""Pieces of a trend, columns for each part of the history, and neighbours. Each further column adds noise."""

UPDATES, RATE = 500, 0.005
"""The most that a network trains, half a second. A noisy log stops far sooner. A higher rate kills units."""

FOLDS = 5
"""One stops each network, and each step's surprise comes from the others. With fewer, surprises are overstated."""

WIDEST = 1_024
"""The most states in a table, and numbers in an input that is not projected. A solve costs their cube."""

RARE = 0.05
"""How often a step may be alone in its state, in a table; and how often in an episode an action may be unheard of."""

FADES = (0.0, 0.6, 0.95)
"""How fast summaries of the past or the future forget: after one step, after a few, and after about twenty."""

FAINT = 0.02
"""In standard deviations, an effect of the past or the calendar too small to join the state. Misfit reaches 0.016."""

PENALTY = 25.0
"""Times the root of the steps, so that its bias shrinks with the noise. With less, small logs' errors grow."""

LONGEST = 25
"""Times the longest logged episode. A policy that seems to go on for longer is taken never to end."""

MISPLACED = 6.0
"""The visits that are taken to be misplaced for each negative one. At least 2 are, and control tasks need this many."""

BLUR = 2.0
"""The bias that a fitted boundary may leave, over what it removed. On a small log a curved one removes only a third."""

UNSEEN = 0.75
"""From images, the share of the return's unforeseen spread that bounds the bias. Catch and Forage need this much."""

SURE = 0.001
"""The chance of a false alarm, in a test that refuses a log or a part of it. Ten times that where it costs width."""

SLIGHT = 0.1
"""A share too small to matter. As a change of practice, five points in an action that is taken half the time."""

FEWEST = 10
"""Independent episodes. With fewer, their spread is too uncertain for any verdict or test."""

MOST_UNSUPPORTED = 0.15
"""The share of a policy's steps that may have no precedent. Beyond it, the estimate is mostly of another policy."""

RESAMPLES = 16
"""For the intervals of the tails. Student's t makes up for their small number, at 9% in width."""

SAMPLE = 20_000
"""Rows, wherever a sample serves. Its error, under 1% of a standard deviation, is lost in the others."""

LARGEST = (2_000_000, 2**31)
"""The most steps that are used, and observed numbers in them. A narrow table's estimate then takes about 3 GB."""
