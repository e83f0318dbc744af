"""Simulated problems, on which a policy's true value can be measured.

``world.py`` says what a world is. ``problems.py`` lists those that verdicts are measured on, and ``tasks.py`` those
that learning is measured on.
"""
