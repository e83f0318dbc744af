"""Random board symmetries for a batch whose actions are the board's cells."""

from torch import Tensor, nn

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
