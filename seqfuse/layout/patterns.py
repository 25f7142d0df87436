"""Patterns: which keys each query attends to.

A `Pattern` knows no grid, and is what plans ask. Laid on the tokens in a rank's memory it gives a
`Walk`, which is what backends ask. Kernels ask `kernels/device/pattern.py`.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from seqfuse.layout.cache import cached
from seqfuse.layout.groups import Groups, Members, members, token_groups
from seqfuse.layout.shards import Grid


@dataclass(frozen=True, eq=False)
class Walk:
    """The order in which tokens are visited, and the pairs that are allowed.

    The queries of group g attend to the keys of key group g. Both are numbered by their place
    within the group.
    """

    groups: Groups
    key_groups: Groups  # `groups` itself, unless the keys have a length of their own
    causal: bool = False

    def keys_for(self, queries: slice, keys: int) -> slice:
        """Those of a group's `keys` keys that a block of its queries must visit."""
        return slice(0, min(queries.stop, keys) if self.causal else keys)

    def hidden(self, queries: slice, keys: slice, device: torch.device) -> Tensor | None:
        """`[queries, keys]`, True where a pair of that block is not allowed; None if all are."""
        if not self.causal:
            return None
        query, key = (torch.arange(s.start, s.stop, device=device) for s in (queries, keys))
        return key > query[:, None]


class Pattern(Protocol):
    """A hashable value, equal on every rank."""

    @property
    def causal(self) -> bool:
        """Whether a query sees only the keys up to its own place, so later queries cost more."""

    @property
    def grouped(self) -> bool:
        """Whether a grid may have several groups. If not, every query is in one."""

    def stays_on(self, axis: int) -> bool:
        """Whether tokens never attend across grid axis `axis`, whatever its length."""

    def members(self, grid: Grid) -> Members:
        """Each token's group. A shard needs the keys of the groups that its queries are in."""

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        """How many pairs the first `queries` queries have, in groups of `keys` keys."""

    def walk(self, grid: Grid, key_grid: Grid, numbered: bool, device: torch.device) -> Walk:
        """The pattern on these grids, with its tables on `device`.

        `numbered` says that something else, such as a bias, depends on the tokens' places.
        """


@dataclass(frozen=True)
class Windows:
    """Attention within windows that do not overlap. Without a `size` it is full attention.

    Coordinate c is in window `(c + shift) // size`, and a size of -1 is the whole axis.
    """

    size: tuple[int, ...] | None = None
    shift: tuple[int, ...] | None = None
    causal: bool = False

    @property
    def grouped(self) -> bool:
        return self.size is not None

    def stays_on(self, axis: int) -> bool:
        return self.size is not None and self.size[axis] == 1

    def members(self, grid: Grid) -> Members:
        return members(grid, self.size, self.shift)

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        if not self.causal:
            return queries * keys
        square = torch.minimum(queries, keys)
        return square * (square + 1) / 2 + (queries - square) * keys

    def walk(self, grid: Grid, key_grid: Grid, numbered: bool, device: torch.device) -> Walk:
        ordered = numbered or self.causal
        groups = self._groups(grid, ordered, device)
        keys = groups if key_grid == grid else self._groups(key_grid, ordered, device)
        return Walk(groups, keys, self.causal)

    def _groups(self, grid: Grid, ordered: bool, device: torch.device) -> Groups:
        """The groups of `grid`. Unless they must be `ordered`, a single one needs no row table.

        It is walked in whatever order the shards arrive. RoPE has a table of its own.
        """
        if not grid.row_major and not ordered and (self.size is None or _one_group(self, grid)):
            return token_groups(Grid(grid.shape), None, None, device)
        return token_groups(grid, self.size, self.shift, device)


FULL_ATTENTION = Windows()


@cached  # so that a repeated call does not keep `members`, four times the size of a row table
def _one_group(pattern: Pattern, grid: Grid) -> bool:
    return len(pattern.members(grid).sizes) == 1
