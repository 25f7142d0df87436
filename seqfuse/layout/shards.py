"""How one axis of a token grid is cut among ranks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The parts of a sequence with replicated tokens: those in front, the others, those at the back.
FRONT, SHARD, BACK = range(3)


def part_rows(tokens: int, ends: tuple[int, int]) -> tuple[slice, slice, slice]:
    """The rows of each part, among `tokens` that begin and end with so many replicated ones."""
    front, end = ends[0], tokens - ends[1]
    return slice(0, front), slice(front, end), slice(end, tokens)


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """Shard sizes as `torch.chunk` and DTensor cut them: 5 on 4 ranks is (2, 2, 1, 0)."""
    size = (length + ranks - 1) // ranks
    # Branches, not min and max: nested over a symbolic length, those take the compiler minutes.
    sizes, left = [], length
    for _ in range(ranks - 1):
        sizes.append(size if size <= left else left)
        left = left - sizes[-1]
    return (*sizes, left)


@dataclass(frozen=True)
class Grid:
    """A token grid, and the order in which one sample's tokens lie in memory.

    Without `shards` the order is row-major. With them it is what an all-to-all delivers: the
    pieces along `axis` one after another, each of them row-major.
    """

    shape: tuple[int, ...]
    axis: int = 0
    shards: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return math.prod(self.shape)

    @property
    def shard_tokens(self) -> tuple[int, ...]:
        """The number of tokens in each shard."""
        across = math.prod(n for axis, n in enumerate(self.shape) if axis != self.axis)
        return tuple(size * across for size in self.shards)

    def own_rows(self, rank: int, ends: tuple[int, int]) -> tuple[slice, slice, slice]:
        """The rows of each part that a rank holds. The first and last shards include the ends."""
        (front, between, back), sizes = part_rows(self.tokens, ends), self.shard_tokens
        start, end = sum(sizes[:rank]), sum(sizes[: rank + 1])
        return front, slice(max(start, between.start), min(end, between.stop)), back

    @property
    def row_major(self) -> bool:
        return len(self.shards) < 2 or math.prod(self.shape[: self.axis]) == 1

    def in_memory_order(self, values: Tensor) -> Tensor:
        """`values`, broadcastable to the grid, as one entry per row of memory."""
        values = values.expand(self.shape)
        if self.row_major:
            return values.flatten()
        return torch.cat([shard.flatten() for shard in values.split(self.shards, self.axis)])


def by_token(tensor: Tensor, trailing: int) -> Tensor:
    """`[B, *grid, ...]` as `[B, tokens, ...]`, where `...` is `trailing` axes."""
    return tensor if tensor.dim() == 2 + trailing else tensor.flatten(1, -1 - trailing)


def as_grid(tensor: Tensor, grid: tuple[int, ...]) -> Tensor:
    """`[B, tokens, ...]` as `[B, *grid, ...]`."""
    return tensor if len(grid) == 1 else tensor.view(tensor.shape[0], *grid, *tensor.shape[2:])
