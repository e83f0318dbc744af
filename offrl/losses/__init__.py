"""Distributions to losses. ``B`` is batch, ``A`` actions, ``N`` quantiles and ``M`` target samples."""

from offrl.losses.picking import pick_quantile_value_by_action, pick_value_by_action
from offrl.losses.regression import (
    compute_huber_loss,
    compute_quantile_huber_loss,
    compute_quantile_loss,
    compute_reduce,
)

__all__ = [
    "compute_huber_loss",
    "compute_quantile_huber_loss",
    "compute_quantile_loss",
    "compute_reduce",
    "pick_quantile_value_by_action",
    "pick_value_by_action",
]
