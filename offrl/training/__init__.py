"""Loss to weights: what was asked, what was decided, the objective, the step and the loop."""
