"""What a backend asks of any sliding, sparse or packed pattern.

Tokens are named by their *number*, which is their place in the whole flat sequence. They stay in
whatever rows of memory they lie in.

- Kernels ask for `blocks`, an order in which nearby tokens share a block, and for `lists` of the
  blocks that each block visits.
- Torch ops ask for `gathers`: tiles of queries, each with exactly the keys that it needs.

Global tokens come after the grid's, in blocks of their own that end every list.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.sparse.axis import numbers

# The time of a pair in a block of each size, over that in the largest. Below 64 rows a dot does not
# reach Hopper's matrix units.
BLOCK_COSTS = {128: 1.0, 64: 1.25, 32: 3.0, 16: 6.0}


@dataclass(frozen=True, eq=False)
class Held:
    """The queries, or the keys, that a walk covers."""

    numbers: Tensor  # on the CPU: of each row of memory, or -1 if the walk leaves the row alone
    tokens: int  # in the whole sequence
    ends: tuple[int, int]  # its global tokens
    device: torch.device

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes

    @property
    def on_grid(self) -> slice:
        return slice(self.ends[0], self.tokens - self.ends[1])

    def rows(self) -> Tensor:
        """Each number's row, or -1, on the CPU. A last entry serves the number -1."""
        rows = torch.full((self.tokens + 1,), -1, device="cpu")
        rows[self.numbers.long()] = numbers(len(self.numbers))
        rows[-1] = -1
        return rows

    def global_numbers(self) -> Tensor:
        """Those of the global tokens that the walk covers, on the CPU."""
        ends = torch.cat([numbers(self.ends[0]), self.on_grid.stop + numbers(self.ends[1])])
        return ends[self.rows()[ends] >= 0]

    def in_blocks(self, grid: Tensor, bounds: Tensor | None = None) -> "Side":
        """The `Side` that has the numbers `grid[blocks, size]`, and then the global tokens."""
        ends = self.global_numbers()
        padding = ends.new_full((-len(ends) % grid.shape[1],), -1)
        order = torch.cat([grid.flatten(), ends, padding])
        tables = self.rows()[order], order.clamp(min=0)
        rows, own = (lasting(table, self.device) for table in tables)
        bounds = None if bounds is None else lasting(bounds[:, tables[1]], self.device)
        return Side(rows, own, bounds, grid.numel())


class HeldTables(NamedTuple):
    """`Held` on the device, as int32."""

    rows: Tensor  # as `Held.rows`
    by_row: Tensor  # as `Held.numbers`
    covered: Tensor | None  # the rows of memory that the walk covers; None if all
    numbers: Tensor  # theirs
    global_numbers: Tensor

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + 3 * self.by_row.nbytes


@cached
def tables_of(held: Held) -> HeldTables:
    covered = (held.numbers >= 0).nonzero()[:, 0]
    tables = held.rows(), held.numbers, covered, held.numbers[covered], held.global_numbers()
    rows, by_row, some, own, ends = (lasting(table, held.device) for table in tables)
    return HeldTables(rows, by_row, None if len(some) == len(by_row) else some, own, ends)


class Side(NamedTuple):
    """The queries or the keys, block by block. The tables are int32, with an entry per place."""

    rows: Tensor  # -1 where a block is not full
    numbers: Tensor
    bounds: Tensor | None  # [2, entries], from `axis.codes`; None if a listed block hides no pair
    on_grid: int  # the entries before the global tokens

    @property
    def nbytes(self) -> int:
        return (2 if self.bounds is None else 4) * self.rows.nbytes


class Blocks(NamedTuple):
    size: int  # tokens in a block: a multiple of 16
    queries: Side
    keys: Side
    guard: int = 0  # the guard bits of the bounds

    @property
    def nbytes(self) -> int:
        return self.queries.nbytes + self.keys.nbytes


class Lists(NamedTuple):
    """For each block of one side, the blocks of the other side's grid that it visits.

    A span `(a, b, c, d)` lists `blocks[a:d]`. Those from b to c hide no pair and have no gap.
    """

    spans: Tensor  # int32 [B or 1, heads or 1, blocks, 4]
    blocks: Tensor  # int32, flat

    @classmethod
    def of(cls, own: Tensor, other: Tensor, full: Tensor, count: int) -> "Lists":
        """From pairs of blocks, `[B or 1, heads or 1, pairs]`, with no sync and no atomics.

        `count` is the number of own blocks. A pair whose own block is `count` is left out.
        """
        keys, order = (2 * own + full).sort(stable=True)
        marks = torch.arange(2 * count + 1, device=own.device).expand(*own.shape[:2], -1)
        rows = torch.arange(own.shape[:2].numel(), device=own.device).view(*own.shape[:2], 1)
        cuts = torch.searchsorted(keys, marks.contiguous()) + rows * own.shape[2]
        ends = cuts[..., 2::2]
        spans = torch.stack([cuts[..., :-1:2], cuts[..., 1::2], ends, ends], -1)
        return cls(spans.int(), other.gather(2, order).flatten().int())

    @property
    def nbytes(self) -> int:
        return self.spans.nbytes + self.blocks.nbytes

    def with_global_blocks(self, blocks: Blocks, by_key: bool) -> "Lists":
        """These lists of the grid's blocks, and for each global block a list of all."""
        own, other = (blocks.keys, blocks.queries) if by_key else (blocks.queries, blocks.keys)
        ends = (len(own.rows) - own.on_grid) // blocks.size
        everything = other.on_grid // blocks.size if ends else 0
        spans = self.spans.new_full((*self.spans.shape[:2], ends, 4), len(self.blocks))
        spans[..., 3] += everything
        # One entry more, so that the table is never empty.
        listed = torch.arange(everything + 1, dtype=torch.int32, device=self.blocks.device)
        return Lists(torch.cat([self.spans, spans], 2), torch.cat([self.blocks, listed]))


class Gather(NamedTuple):
    """Equally large tiles of queries, each with its keys. A number of -1 stands for no token."""

    queries: Tensor  # [tiles, M]
    keys: Tensor  # [B or 1, heads or 1, tiles, K]
    masked: bool  # whether any key is -1, or is hidden from a query by the bounds
    causal: bool = False  # whether a tile's query m sees only its keys up to m


class Bounds(NamedTuple):
    """The result of `axis.codes` for both sides, by number."""

    queries: Tensor
    keys: Tensor
    guard: int

    @property
    def nbytes(self) -> int:
        return self.queries.nbytes + self.keys.nbytes


@dataclass(frozen=True, eq=False)
class SparseWalk(ABC):
    """A pattern, laid on the tokens in a rank's memory. Tables are built when first asked for."""

    queries: Held
    keys: Held
    causal: bool  # whether a query also sees only the keys up to its own number

    @property
    def nbytes(self) -> int:
        return sum(side.nbytes for side in {self.queries, self.keys})

    @abstractmethod
    def blocks(self) -> Blocks: ...

    @abstractmethod
    def lists(self, by_key: bool) -> Lists:
        """The key blocks of each query block, or `by_key` the reverse."""

    @abstractmethod
    def grid_gathers(self, room: int) -> Iterator[Gather]:
        """Every query of the grid once, with about `room` keys in each gather."""

    def bounds(self) -> Bounds | None:
        """What hides pairs in a masked gather, if anything does."""
        return None

    def gathers(self, room: int) -> Iterator[Gather]:
        """`grid_gathers` with the global keys, and then the global queries with all keys."""
        queries, keys = tables_of(self.queries), tables_of(self.keys)
        for gather in self.grid_gathers(room):
            if len(ends := keys.global_numbers):
                more = ends.expand(*gather.keys.shape[:3], -1)
                gather = gather._replace(keys=torch.cat([gather.keys, more], 3))
            yield gather
        if len(queries.global_numbers):
            yield Gather(queries.global_numbers[None], keys.numbers[None, None, None], False)

    def given(self, indices: Tensor | None, counts: Tensor | None) -> "SparseWalk":
        """The walk of one call, whose pattern has these values. Raises if they are wrong."""
        return self

    @property
    def chooses(self) -> bool:
        """Whether it needs `chosen` before it can be walked."""
        return False

    def chosen(self, q: Tensor, k: Tensor) -> "SparseWalk":
        """The walk for these q and k, which are normalised and rotated."""
        return self

    def for_heads(self, heads: slice) -> "SparseWalk":
        return self
