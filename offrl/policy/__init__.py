"""Distributions to actions: risk, the rule, the policy and its actor."""
