"""Flips and rotations of board states ``[B, C, H, W]``, together with their per-cell policies.

A policy is ``[B, H * W]`` in row-major order, or ``[B, H * W + 1]`` with a last pass move, which stays put.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


def apply_horizontal_flip(state: Tensor, policy: Tensor) -> tuple[Tensor, Tensor]:
    """Swap left and right."""
    return _transform(state, policy, lambda board: board.flip(-1))


def apply_vertical_flip(state: Tensor, policy: Tensor) -> tuple[Tensor, Tensor]:
    """Swap top and bottom."""
    return _transform(state, policy, lambda board: board.flip(-2))


def apply_rotation(state: Tensor, policy: Tensor, angle: int) -> tuple[Tensor, Tensor]:
    """Turn anticlockwise by 90, 180 or 270 degrees. A quarter turn swaps ``H`` and ``W``."""
    if angle not in (90, 180, 270):
        raise ValueError(f"angle must be 90, 180 or 270, got {angle!r}")
    return _transform(state, policy, lambda board: board.rot90(int(angle) // 90, (-2, -1)))


def apply_random_transformation(
    state: Tensor, policy: Tensor, value: Value, *, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor, Value]:
    """Give each row one of the 8 symmetries of a square board, or the 4 of any other. ``value`` is kept."""
    _check(state, policy)
    permutations = cell_permutations(*state.shape[-2:]).to(state.device)
    device = generator.device if generator else state.device
    drawn = torch.randint(len(permutations), (len(state),), generator=generator, device=device)
    cells = permutations[drawn.to(state.device)]  # [B, H * W]

    def move(board: Tensor) -> Tensor:
        return board.flatten(-2).gather(-1, cells[:, None].expand(-1, board.shape[1], -1)).view(board.shape)

    return *_transform(state, policy, move), value


def cell_permutations(height: int, width: int) -> Tensor:
    """``[S, H * W]``: ``board.flatten(-2)[..., permutations[s]]`` is the board under symmetry ``s``.

    ``S`` is 8, or 4 if the board is not square, and row 0 is the identity. A row names the cell that each
    new cell comes *from*, so an action on cell ``a`` moves to ``permutations.argsort(-1)[s, a]``.
    """
    cells = torch.arange(height * width).view(height, width)
    boards = torch.stack([cells, cells.flip(1), cells.flip(0), cells.flip(0, 1)])
    if height == width:
        boards = torch.cat([boards, boards.transpose(1, 2)])
    return boards.flatten(1)


def _check(state: Tensor, policy: Tensor) -> None:
    if state.ndim != 4:
        raise ValueError(f"state must have shape [B, C, H, W], got {list(state.shape)}")
    batch, cells = len(state), state.shape[2] * state.shape[3]
    if policy.shape not in ((batch, cells), (batch, cells + 1)):
        raise ValueError(
            f"policy must have shape [{batch}, {cells}], or [{batch}, {cells + 1}] with a pass move, "
            f"got {list(policy.shape)}"
        )


def _transform(state: Tensor, policy: Tensor, move: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Apply ``move`` to the state, and to the policy laid out as a board of one channel."""
    _check(state, policy)
    batch, _, height, width = state.shape
    board = policy[:, : height * width].reshape(batch, 1, height, width)
    return move(state), torch.cat([move(board).flatten(1), policy[:, height * width :]], dim=1)
