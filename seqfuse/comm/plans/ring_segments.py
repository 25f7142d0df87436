"""Which tokens each place in a ring holds, and which of them meet.

A ring rank is a place in the ring: one rank, or in a hybrid one Ulysses group. Every token group is
cut into pieces of consecutive places. A ring rank holds one piece of each group, or under a causal
mask an early and a late one (zigzag), which gives all the same work. Very short windows are given
out whole instead.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.plans.assignment import TokenAssignment, sources
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.layout.groups import runs_of
from seqfuse.layout.shards import Grid

# In a shorter window, the rounding of its few partial results would show in the gradients.
SHORTEST_CUT = 16
# The piece of a group that is not cut. It comes after all others, and never travels.
WHOLE = 1 << 30


class Segment(NamedTuple):
    """`size` places from `first` on, of each of `groups` equal groups, held from `row` on."""

    row: int
    groups: int
    size: int
    first: int
    run: int
    piece: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.groups * self.size)

    @property
    def places(self) -> slice:
        return slice(self.first, self.first + self.size)


class BlockPair(NamedTuple):
    """One call of attention. A causal one begins on the diagonal."""

    queries: Segment
    keys: Segment
    causal: bool


@dataclass(frozen=True, eq=False)
class Pieces:
    """How the queries, or the keys, are cut and shared out."""

    assignment: TokenAssignment  # to ring ranks
    segments: tuple[tuple[Segment, ...], ...]  # of each ring rank, none of them empty
    order: Tensor | None  # [tokens]: sorts rows into their segments; None if they are

    @property
    def nbytes(self) -> int:
        return self.assignment.nbytes + (0 if self.order is None else self.order.nbytes)


@dataclass(frozen=True, eq=False)
class RingSegments:
    """The pieces that each ring rank holds."""

    queries: Pieces
    keys: Pieces
    causal: bool

    @property
    def degree(self) -> int:
        return len(self.queries.segments)

    def block_pairs(self, ring_rank: int, other: int) -> Iterator[BlockPair]:
        """The calls of attention between the queries of `ring_rank` and the keys of `other`."""
        for queries, keys in itertools.product(
            self.queries.segments[ring_rank], self.keys.segments[other]
        ):
            if queries.run != keys.run or (keys.piece == WHOLE and other != ring_rank):
                continue
            if keys.piece <= queries.piece or not self.causal:
                yield BlockPair(queries, keys, self.causal and keys.piece == queries.piece)

    def needed(self, ring_rank: int, other: int) -> int:
        """How many of the first keys of `other` travel to `ring_rank`."""
        last = self._last_piece(ring_rank)
        return max((k.rows.stop for k in self.keys.segments[other] if k.piece <= last), default=0)

    def all_needed(self) -> Tensor:
        """`needed` of every pair, as `[other, ring_rank]`."""
        last = torch.tensor(
            [self._last_piece(ring_rank) for ring_rank in range(self.degree)], device="cpu"
        )
        table = last.new_zeros(self.degree, self.degree)
        for row, segments in zip(table, self.keys.segments, strict=True):
            for piece, end in {keys.piece: keys.rows.stop for keys in segments}.items():
                row.masked_fill_(last >= piece, end)  # pieces ascend
        return table

    def _last_piece(self, ring_rank: int) -> int:
        """The last piece of the keys that the queries of `ring_rank` see."""
        own = [
            queries.piece for queries in self.queries.segments[ring_rank] if queries.piece != WHOLE
        ]
        return -1 if not own else own[-1] if self.causal else WHOLE - 1


def ring_segments(geometry: Geometry, degree: int) -> RingSegments:
    grids = dict.fromkeys([geometry.grid, geometry.key_grid])
    in_order = not geometry.numbered or all(grid.row_major for grid in grids)
    if degree == 1 or (not geometry.pattern.grouped and not geometry.pattern.causal and in_order):
        sides = [_as_sharded(grid, degree) for grid in grids]
    else:
        sides = [_cut(geometry, grid, degree) for grid in grids]
    return RingSegments(sides[0], sides[-1], geometry.pattern.causal)


def _as_sharded(grid: Grid, degree: int) -> Pieces:
    """Pieces that are what each Ulysses group holds already, so that no token leaves it."""
    assignment = TokenAssignment.of(grid, sources(grid) // (len(grid.shards) // degree), degree)
    sizes = assignment.counts.sum(0).tolist()
    segments = tuple(
        (Segment(0, 1, size, end - size, 0, ring_rank),) if size else ()
        for ring_rank, (size, end) in enumerate(
            zip(sizes, itertools.accumulate(sizes), strict=True)
        )
    )
    return Pieces(assignment, segments, None)


def _cut(geometry: Geometry, grid: Grid, degree: int) -> Pieces:
    members, pieces = geometry.members(grid), 2 * degree if geometry.pattern.causal else degree
    # Causal keys are cut where the queries are. Those beyond the last query join the last piece.
    spans = (geometry.members(geometry.grid) if geometry.pattern.causal else members).sizes.clamp(
        min=1
    )
    place = members.entry - (members.sizes.cumsum(0) - members.sizes)[members.group]
    piece = (((place + 1) * pieces - 1) // spans[members.group]).clamp(max=pieces - 1)
    whole = (members.sizes < SHORTEST_CUT)[members.group] & geometry.pattern.grouped
    ring_rank_of = torch.where(
        whole, members.group % degree, torch.minimum(piece, 2 * degree - 1 - piece)
    )
    assignment = TokenAssignment.of(grid, ring_rank_of, degree)

    runs = runs_of(members.sizes)
    lengths = [run.size for run in runs] if len(runs) > 1 else [int(spans[0])]
    starts = list(itertools.accumulate((run.count for run in runs), initial=0))
    cut = sum(run.size >= SHORTEST_CUT or not geometry.pattern.grouped for run in runs)

    def segments(ring_rank: int) -> Iterator[Segment]:
        row = 0
        for own in (ring_rank, pieces - 1 - ring_rank)[: pieces // degree]:
            for number, (run, span) in enumerate(zip(runs[:cut], lengths, strict=False)):
                first = span * own // pieces
                end = run.size if own == pieces - 1 else min(run.size, span * (own + 1) // pieces)
                if end > first:
                    yield Segment(row, run.count, end - first, first, number, own)
                    row += run.count * (end - first)
        for number in range(cut, len(runs)):
            start, size = starts[number], runs[number].size
            count = len(range(start + (ring_rank - start) % degree, starts[number + 1], degree))
            if count * size:
                yield Segment(row, count, size, 0, number, WHOLE)
                row += count * size

    order = piece.masked_fill(whole, WHOLE) * grid.tokens + members.entry
    return Pieces(
        assignment, tuple(tuple(segments(ring_rank)) for ring_rank in range(degree)), order
    )
