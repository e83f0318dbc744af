"""Policy to evidence: rollouts, estimates from logs, and the report."""
