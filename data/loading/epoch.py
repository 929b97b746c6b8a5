"""Which targets make up each step of an epoch, for any number of ranks.

The epoch's targets stand in one line, block after block. The line is cut into lanes, and a global batch takes the
next few targets of every lane. A rank takes a contiguous part of each batch, so it stays in the same lanes all epoch
and reads only their blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..jagged import offsets_of

_MIN_LANES = 8
_LANE_WIDTH = 512


class Piece(NamedTuple):
    """A piece is the targets `start` to `stop` of a block, in the block's order for this epoch."""

    block: int
    start: int
    stop: int


def steps_for(targets: int, batch_size: int) -> int:
    """Return the number of steps in an epoch of `targets` targets."""
    return -(-targets // batch_size)


class EpochPlan:
    """An epoch plan assigns every target to one step and one rank.

    Batches differ in size by at most one target, so that no epoch ends in a tiny, noisy step.
    """

    def __init__(self, blocks: np.ndarray, targets: np.ndarray, batch_size: int) -> None:
        """`blocks` are in visiting order, and `targets` counts what each of them gives."""
        self._blocks = blocks
        self._block_starts = offsets_of(targets)
        total = int(self._block_starts[-1])
        self.steps = steps_for(total, batch_size)
        self._size, self._larger_steps = divmod(total, max(self.steps, 1))
        self.lanes = max(_MIN_LANES, 1 << (batch_size // _LANE_WIDTH).bit_length() >> 1)

    def batch_size(self, step: int) -> int:
        """Return the number of targets in a step, over all ranks."""
        return self._size + 1 if step < self._larger_steps else self._size

    def _part(self, step: int, index: int, parts: int) -> tuple[int, int]:
        """Cut a batch into equal parts. The odd target of a larger batch goes to the last."""
        stop = self.batch_size(step) if index == parts - 1 else (index + 1) * self._size // parts
        return index * self._size // parts, stop

    def pieces(self, step: int, rank: int, ranks: int) -> Iterator[Piece]:
        """Yield the pieces of blocks that make up one rank's part of a step."""
        rank_start, rank_stop = self._part(step, rank, ranks)
        for lane in range(self.lanes):
            start, stop = self._part(step, lane, self.lanes)
            if max(start, rank_start) >= min(stop, rank_stop):
                continue
            consumed = step * ((lane + 1) * self._size // self.lanes - start)
            if lane == self.lanes - 1:
                consumed += min(step, self._larger_steps)
            shift = start * self.steps + consumed - start
            yield from self._by_block(shift + max(start, rank_start), shift + min(stop, rank_stop))

    def _by_block(self, start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            index = int(self._block_starts.searchsorted(start, side="right")) - 1
            first, end = int(self._block_starts[index]), min(stop, int(self._block_starts[index + 1]))
            yield Piece(int(self._blocks[index]), start - first, end - first)
            start = end
