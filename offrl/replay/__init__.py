"""From episodes to batches: windows over time, rollout helpers and board symmetries."""

from offrl.replay.rollouts import iterate_minibatches, transition_view
from offrl.replay.symmetries import (
    apply_horizontal_flip,
    apply_random_transformation,
    apply_rotation,
    apply_vertical_flip,
)
from offrl.replay.views import (
    PaddedRollingWindow,
    RollingWindow,
    View,
    ViewRequirement,
    pad_last_sequence,
    pad_whole_sequence,
    rolling_window,
)

__all__ = [
    "PaddedRollingWindow",
    "RollingWindow",
    "View",
    "ViewRequirement",
    "apply_horizontal_flip",
    "apply_random_transformation",
    "apply_rotation",
    "apply_vertical_flip",
    "iterate_minibatches",
    "pad_last_sequence",
    "pad_whole_sequence",
    "rolling_window",
    "transition_view",
]
