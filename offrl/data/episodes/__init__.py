"""The third stage: a ``Log`` as ordered, bounded and checked ``Episodes``."""
