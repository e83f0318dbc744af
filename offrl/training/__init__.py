"""Loss to weights: the config, the objective, the step, the loop and the run folder."""
