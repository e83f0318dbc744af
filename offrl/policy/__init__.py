"""Distributions to actions: risk, the policy, its actor and its export."""
