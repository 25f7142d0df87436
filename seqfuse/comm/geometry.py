"""What a plan is made from. It is the same on every rank, and so is the plan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.groups import Members, members
from seqfuse.layout.shards import Grid


@dataclass(frozen=True)
class Geometry:
    grid: Grid  # global, with its shards
    key_grid: Grid
    heads: int
    key_heads: int
    head_dim: int
    window: tuple[int, ...] | None = None
    shift: tuple[int, ...] | None = None
    causal: bool = False
    numbered: bool = False  # a bias, key lengths or dropout tells the tokens apart by number
    samples: int = 1
    itemsize: int = 2
    widths: tuple[int, int] | None = None  # of x and y; None if q, k and v are given

    @property
    def ranks(self) -> int:
        return len(self.grid.shards)

    def members(self, grid: Grid) -> Members:
        """Of `grid` or of `key_grid`."""
        return members(grid, self.window, self.shift)

    @property
    def flops_per_token(self) -> int:
        """Of the two projections."""
        inputs, outputs = self.widths or (0, 0)
        return 2 * self.samples * self.heads * self.head_dim * (3 * inputs + outputs)

    @property
    def flops_per_pair(self) -> int:
        """Of one query and one key, over all heads."""
        return 4 * self.samples * self.heads * self.head_dim

    def pairs(self) -> Tensor:
        """How many pairs of a query and a key each group has, in float64."""
        queries, keys = (self.members(grid).sizes.double() for grid in (self.grid, self.key_grid))
        return pairs_before(queries, keys, self.causal)


def pairs_before(queries: Tensor, keys: Tensor, causal: bool) -> Tensor:
    """The pairs of a group's first `queries` queries."""
    if not causal:
        return queries * keys
    square = torch.minimum(queries, keys)
    return square * (square + 1) / 2 + (queries - square) * keys
