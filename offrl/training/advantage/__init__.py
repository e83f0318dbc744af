"""Solving for the advantage of each action, apart from the worth of the case."""
