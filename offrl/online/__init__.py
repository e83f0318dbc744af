"""Playing a policy in an environment: its score, its calibration, and logging new episodes."""
