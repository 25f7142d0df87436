"""What a plan is made from. It is the same on every rank, and so is the plan."""

from dataclasses import dataclass

from torch import Tensor

from seqfuse.layout.groups import Members
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.patterns import FULL_ATTENTION, Pattern
from seqfuse.layout.shards import Grid


@dataclass(frozen=True)
class Geometry:
    """The sizes of one call, over all ranks."""

    grid: Grid  # global, with its shards
    key_grid: Grid
    heads: int
    key_heads: int
    head_dim: int
    pattern: Pattern = FULL_ATTENTION
    numbered: bool = False  # a bias, key lengths or dropout tells the tokens apart by number
    samples: int = 1
    itemsize: int = 2
    widths: tuple[int, int] | None = None  # of x and y; None if q, k and v are given
    replicated: tuple[int, int] = (0, 0)  # counted in the first and in the last shard of `grid`
    joint: bool = False  # whether those are a second stream, with projections of its own

    @property
    def ranks(self) -> int:
        return len(self.grid.shards)

    @property
    def head_layout(self) -> HeadLayout:
        return HeadLayout(self.heads, self.key_heads, self.head_dim)

    @property
    def attention_features(self) -> int:
        """The features of one token's q, k, v and result together."""
        return 2 * (self.heads + self.key_heads) * self.head_dim

    def members(self, grid: Grid) -> Members:
        """The group of each token of `grid`, which is `self.grid` or `self.key_grid`."""
        return self.pattern.members(grid)

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of the two projections for one token of every sample."""
        inputs, outputs = self.widths or (0, 0)
        widths = self.head_layout.widths
        return 2 * self.samples * (sum(widths) * inputs + widths[0] * outputs)

    @property
    def flops_per_pair(self) -> int:
        """The FLOPs of one query with one key, over all heads and samples."""
        return 4 * self.samples * self.heads * self.head_dim

    def pairs(self) -> Tensor:
        """How many pairs of a query and a key each group has, in float64."""
        queries, keys = (self.members(grid).sizes.double() for grid in (self.grid, self.key_grid))
        return self.pattern.pairs(queries, keys) * self.pattern.share(self.grid, self.key_grid)
