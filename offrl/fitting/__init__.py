"""A call to train or to sweep, from start to end: plan each run, search for what was left open, and train it."""
