"""The options of a run: their kinds, limits and conflicts. Nothing here imports torch, so ``--help`` is quick."""
