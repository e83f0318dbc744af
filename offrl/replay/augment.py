"""Random board symmetries for a batch whose actions are the board's cells."""

import math

from torch import Tensor, nn

from offrl.data.schema import Leaf, Schema
from offrl.errors import ConfigError
from offrl.replay.symmetries import move_cells, symmetry_sources
from offrl.replay.transitions import Batch, PolicyInput


class Augment(nn.Module):
    """Moves each row's observations, action and masks by one symmetry.

    Args:
        height, width: The board. Action ``height * width``, if there is one, is a pass.
        actions: How many there are.
        trailing: For each leaf, how many values follow each cell in memory; None if it is no board.
    """

    sources: Tensor  # [S, A], the old place of what each cell now holds.
    places: Tensor  # [S, A], the new place of each old cell.

    def __init__(self, height: int, width: int, actions: int, trailing: tuple[int | None, ...]) -> None:
        super().__init__()
        self.cells, self.trailing = height * width, trailing
        sources = symmetry_sources(height, width, actions)
        self.register_buffer("sources", sources)
        self.register_buffer("places", sources.argsort(1))

    def forward(self, batch: Batch, draws: Tensor) -> Batch:
        """``draws`` is ``[B]`` random integers, none negative."""
        symmetry = draws % len(self.sources)
        sources = self.sources[symmetry]
        return batch._replace(
            before=self._move(batch.before, sources),
            action=self.places[symmetry, batch.action],
            after=self._move(batch.after, sources),
        )

    def _move(self, given: PolicyInput, sources: Tensor) -> PolicyInput:
        pairs = zip(given.observation, self.trailing, strict=True)
        leaves = [leaf if after is None else move_cells(leaf, sources, self.cells, after) for leaf, after in pairs]
        mask = None if given.action_mask is None else given.action_mask.gather(1, sources)
        return PolicyInput(tuple(leaves), given.padding_mask, mask)


def board_augment(schema: Schema, channels: str) -> Augment:
    """Find the board: the pair of axes, or the one flat square, that has a cell for each action."""
    found = [_board(field, schema.actions.count, channels) for field in schema.leaves]
    sizes = {board[:2] for board in found if board}
    if len(sizes) != 1:
        shapes = ", ".join(str(list(field.shape)) for field in schema.leaves)
        raise ConfigError(
            f"--augment needs one board with a cell for each action (and at most one pass), but there are "
            f"{schema.actions.count} actions and the observation is {shapes}. If the log never plays the last "
            "cells, give --num-actions; otherwise leave --augment out."
        )
    height, width = sizes.pop()
    for field, board in zip(schema.leaves, found, strict=True):
        if board is None and math.prod(field.shape) >= height * width:
            raise ConfigError(
                f"--augment cannot tell how {'/'.join(field.key)} {list(field.shape)} moves with the board. "
                f"Store it as {height}x{width} planes, or leave --augment out."
            )
    return Augment(height, width, schema.actions.count, tuple(board[2] if board else None for board in found))


def _board(field: Leaf, actions: int, channels: str | None) -> tuple[int, int, int] | None:
    """Height, width and the number of values that follow each cell."""
    shape, counts = field.shape, (actions, actions - 1)
    if len(shape) == 1:
        side = math.isqrt(shape[0])
        return (side, side, 1) if side > 1 and side * side == shape[0] in counts else None
    axes = [axis for axis in range(len(shape) - 1) if shape[axis] * shape[axis + 1] in counts]
    if len(axes) > 1 and not channels:
        raise ConfigError(
            f"--augment cannot tell which axes of the {list(shape)} observation are the board. "
            "Give --channels first or --channels last."
        )
    if not axes:
        return None
    axis = axes[-1] if channels == "first" else axes[0]
    return shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])
