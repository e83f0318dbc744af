"""Choosing the options that were left open, from the log alone. The method is in ``docs/tuning.md``."""
