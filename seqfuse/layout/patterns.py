"""Patterns: which keys each query attends to.

A `Pattern` knows no grid, and is what plans ask. Laid on the tokens in a rank's memory it gives a
`Walk`, which is what backends ask. Kernels ask `kernels/device/pattern.py`.
"""

import math
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from seqfuse.layout.cache import cached
from seqfuse.layout.groups import Groups, Members, members, token_groups
from seqfuse.layout.shards import Grid
from seqfuse.layout.sparse.axis import CODE_BITS
from seqfuse.layout.sparse.box_walk import BoxWalk
from seqfuse.layout.sparse.boxes import Boxes, Shape, Tiles
from seqfuse.layout.sparse.given import TopBlocks, tile_counts
from seqfuse.layout.sparse.packed_walk import PackedWalk
from seqfuse.layout.sparse.rules import Rule, Runs
from seqfuse.layout.sparse.tile_walk import TileWalk
from seqfuse.layout.sparse.walk import Held, SparseWalk


@dataclass(frozen=True, eq=False)
class Walk:
    """The order in which tokens are visited, and the pairs that are allowed.

    The queries of group g attend to the keys of key group g. Both are numbered by their place
    within the group.

    With `sparse`, that describes the pairs instead, and tokens are numbered by their place in the
    whole sequence. If the groups still hold too, a kernel for short groups may use them.
    """

    groups: Groups
    key_groups: Groups  # `groups` itself, unless the keys have a length of their own
    causal: bool = False
    sparse: SparseWalk | None = None
    groups_hold: bool = True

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

    @property
    def boxes(self) -> Boxes | None:
        """The rule, if the keys that a shard needs lie around it, and in no groups."""

    def members(self, grid: Grid) -> Members:
        """Each token's group. A shard needs the keys of the groups that its queries are in."""

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        """How many pairs the first `queries` queries have, in groups of `keys` keys."""

    def share(self, grid: Grid, key_grid: Grid) -> float:
        """Which share of those `pairs` is allowed."""

    def walk(self, grid: Grid, key_grid: Grid, numbered: bool, device: torch.device) -> Walk:
        """The pattern on these grids, with its tables on `device`.

        `numbered` says that something else, such as a bias, depends on the tokens' places.
        """

    def among(
        self, grid: Grid, key_grid: Grid, queries: Tensor, keys: Tensor, device: torch.device
    ) -> SparseWalk | None:
        """`Walk.sparse` for memory whose rows hold these numbers; -1 is a row to leave alone."""


@dataclass(frozen=True)
class Windows:
    """Attention within windows that do not overlap. Without a `size` it is full attention.

    Coordinate c is in window `(c + shift) // size`, and a size of -1 is the whole axis.
    """

    size: tuple[int, ...] | None = None
    shift: tuple[int, ...] | None = None
    causal: bool = False
    shape: Shape | None = None  # the grid that the windows lie on, if the tokens come flat
    numbered: bool = False  # whether something within a window depends on the tokens' numbers

    @property
    def grouped(self) -> bool:
        return self.size is not None

    @property
    def boxes(self) -> None:
        return None

    def members(self, grid: Grid) -> Members:
        return members(grid, self.size, self.shift, self.shape)

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        if not self.causal:
            return queries * keys
        square = torch.minimum(queries, keys)
        return square * (square + 1) / 2 + (queries - square) * keys

    def share(self, grid: Grid, key_grid: Grid) -> float:
        return 1.0

    def walk(self, grid: Grid, key_grid: Grid, numbered: bool, device: torch.device) -> Walk:
        ordered = numbered or self.causal
        groups = self._groups(grid, ordered, device)
        keys = groups if key_grid == grid else self._groups(key_grid, ordered, device)
        sparse = _whole(self, grid, key_grid, device) if self.numbered else None
        return Walk(groups, keys, self.causal, sparse)

    def among(
        self, grid: Grid, key_grid: Grid, queries: Tensor, keys: Tensor, device: torch.device
    ) -> SparseWalk | None:
        if not self.numbered:
            return None
        boxes = Sparse(Tiles(self.size, self.shift), self.shape, in_order=self.causal)
        return boxes.among(grid, key_grid, queries, keys, device)

    def _groups(self, grid: Grid, ordered: bool, device: torch.device) -> Groups:
        """The groups of `grid`. Unless they must be `ordered`, a single one needs no row table.

        It is walked in whatever order the shards arrive. RoPE has a table of its own.
        """
        if not grid.row_major and not ordered and (self.size is None or _one_group(self, grid)):
            return token_groups(Grid(grid.shape), None, None, device)
        return token_groups(grid, self.size, self.shift, device, self.shape)


@dataclass(frozen=True)
class Sparse:
    """A sliding, sparse or packed pattern. To a plan that knows only groups, it is one group."""

    rule: Rule
    shape: Shape | None = None  # the grid, if the tokens come flat
    ends: tuple[int, int] = (0, 0)  # the global tokens around it
    in_order: bool = False  # whether a query also sees only the keys up to its number

    causal = False
    grouped = False

    @property
    def boxes(self) -> Boxes | None:
        sliding = isinstance(self.rule, Boxes) and not isinstance(self.rule, Tiles)
        return cast(Boxes, self.rule) if sliding else None

    def members(self, grid: Grid) -> Members:
        return members(grid, None, None)

    def pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries * keys

    def shapes(self, grid: Grid, key_grid: Grid) -> tuple[Shape, Shape]:
        """The grids that the rule lies on, of the queries and of the keys."""
        return self.shape or grid.shape, self.shape or key_grid.shape

    def share(self, grid: Grid, key_grid: Grid) -> float:
        """About which share of all pairs is allowed. Where values decide, all of them count."""
        (shape, key_shape), share = self.shapes(grid, key_grid), 1.0
        if isinstance(self.rule, Boxes):
            pairs = math.prod(axis.pairs() for axis in self.rule.axes(shape, key_shape))
            share = pairs / max(1, math.prod(shape) * math.prod(key_shape))
        elif isinstance(self.rule, TopBlocks):
            tiles = max(1, math.prod(tile_counts(shape, tuple(self.rule.tile))))
            share = self.rule.kept(tiles) / tiles
        on_grid = math.prod(shape) * math.prod(key_shape) / max(1, grid.tokens * key_grid.tokens)
        return 1 - on_grid * (1 - share)

    def walk(self, grid: Grid, key_grid: Grid, numbered: bool, device: torch.device) -> Walk:
        groups, keys = (
            token_groups(Grid((g.tokens,)), None, None, device) for g in (grid, key_grid)
        )
        return Walk(groups, keys, False, _whole(self, grid, key_grid, device), groups_hold=False)

    def among(
        self, grid: Grid, key_grid: Grid, queries: Tensor, keys: Tensor, device: torch.device
    ) -> SparseWalk:
        (shape, key_shape), rule = self.shapes(grid, key_grid), self.rule
        own = Held(queries.int(), grid.tokens, self.ends, device)
        other = own if keys is queries else Held(keys.int(), key_grid.tokens, self.ends, device)
        if isinstance(rule, Boxes):
            if (bits := sum(axis.bits for axis in rule.axes(shape, key_shape))) > CODE_BITS:
                raise ValueError(
                    f"the grid {shape} is too large for this pattern: its coordinates need {bits} "
                    f"bits with one more for each axis, and may have {CODE_BITS}"
                )
            return BoxWalk(own, other, self.in_order, rule, shape, key_shape)
        if isinstance(rule, Runs):
            if shape[0] >= 1 << CODE_BITS - 1:
                raise ValueError(f"the pattern Packed takes under 2**30 tokens, got {shape[0]}")
            return PackedWalk(own, other, False, self.in_order)
        top = rule if isinstance(rule, TopBlocks) else None
        return TileWalk(own, other, False, shape, tuple(rule.tile), top)


def numbers_in_memory(grid: Grid) -> Tensor:
    """Each row's place in the row-major order of the grid."""
    return grid.in_memory_order(torch.arange(grid.tokens, device="cpu").view(grid.shape))


@cached
def _whole(pattern: Pattern, grid: Grid, key_grid: Grid, device: torch.device) -> SparseWalk | None:
    queries = numbers_in_memory(grid)
    keys = queries if key_grid == grid else numbers_in_memory(key_grid)
    return pattern.among(grid, key_grid, queries, keys, device)


FULL_ATTENTION = Windows()


@cached  # so that a repeated call does not keep `members`, four times the size of a row table
def _one_group(pattern: Pattern, grid: Grid) -> bool:
    return len(pattern.members(grid).sizes) == 1
