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
    choices = symmetry_sources(state.shape[2], state.shape[3], policy.shape[1]).to(state.device)
    device = generator.device if generator else state.device
    drawn = torch.randint(len(choices), (len(state),), generator=generator, device=device)
    sources = choices[drawn.to(state.device)]
    return move_cells(state, sources, state.shape[2] * state.shape[3]), policy.gather(1, sources), value


def symmetry_sources(height: int, width: int, actions: int) -> Tensor:
    """``[S, A]``: under each symmetry, the old place of what each cell, and any pass, now holds.

    ``S`` is 8, or 4 if the board is not square, and row 0 is the identity.
    """
    found = [(torch.zeros(1, 1, height, width), torch.arange(actions)[None])]
    found += [apply_horizontal_flip(*pair) for pair in found]
    found += [apply_vertical_flip(*pair) for pair in found]
    if height == width:
        found += [apply_vertical_flip(*apply_rotation(*pair, 90)) for pair in found]
    return torch.cat([places for _, places in found])


def move_cells(boards: Tensor, sources: Tensor, cells: int, trailing: int = 1) -> Tensor:
    """Move ``[B, ...]`` boards by their ``[B, A]`` sources. ``trailing`` values follow each cell in memory."""
    planes = torch.unflatten(boards.flatten(1), 1, (-1, cells, trailing))
    return planes.gather(2, sources[:, None, :cells, None].expand_as(planes)).view(boards.shape)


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
