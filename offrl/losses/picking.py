"""Selecting each row's action. A gather never touches the other actions, which may be infinite."""

from torch import Tensor

from offrl.losses.shapes import column, expect


def pick_value_by_action(values: Tensor, action: Tensor, keepdim: bool = False) -> Tensor:
    """``[B, A]`` values and ``[B]`` or ``[B, 1]`` actions give ``[B]``, or ``[B, 1]``."""
    expect("values", values, "[B, A]", (None, None))
    picked = values.gather(1, column("action", action, values.shape[0]).long())
    return picked if keepdim else picked.squeeze(1)


def pick_quantile_value_by_action(values: Tensor, action: Tensor, keepdim: bool = False) -> Tensor:
    """``[B, A, N]`` quantiles and ``[B]`` or ``[B, 1]`` actions give ``[B, N]``, or ``[B, 1, N]``."""
    expect("values", values, "[B, A, N]", (None, None, None))
    index = column("action", action, values.shape[0]).long().unsqueeze(2)
    picked = values.gather(1, index.expand(-1, 1, values.shape[2]))
    return picked if keepdim else picked.squeeze(1)
