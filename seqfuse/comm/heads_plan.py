"""The plan of `heads`, `ring` and their hybrids: who attends with which heads, and to what.

Consecutive ranks form teams. A team's ranks get the same tokens and share out the heads, and keys
circulate among the teams. `heads` is one team, and `ring` is teams of one.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from seqfuse.comm.geometry import Geometry
from seqfuse.comm.links import Link, default_chunks
from seqfuse.comm.ring_plan import RingPlan, plan_ring


class Block(NamedTuple):
    """`ranks` neighbouring ranks that get equal shares of the consecutive `heads`."""

    ranks: int
    heads: slice


@dataclass(frozen=True)
class Chunk:
    """Consecutive heads from `first` on, of which a team's rank r takes the next `counts[r]`."""

    first: int
    counts: tuple[int, ...]

    def heads_of(self, rank: int) -> slice:
        start = self.first + sum(self.counts[:rank])
        return slice(start, start + self.counts[rank])

    @property
    def blocks(self) -> list[Block]:
        """One block, or two when heads do not divide. Each is one matmul or one copy."""
        blocks, start = [], self.first
        for count, equal in itertools.groupby(self.counts):
            ranks = len(list(equal))
            if count:
                blocks.append(Block(ranks, slice(start, start + ranks * count)))
            start += ranks * count
        return blocks


@dataclass(frozen=True, eq=False)
class HeadsPlan:
    """Under GQA a head here is a key head, with all the query heads that share it."""

    geometry: Geometry
    chunks: tuple[Chunk, ...]
    ring: RingPlan
    moves: bool  # whether any token leaves its rank before the keys circulate
    overlap: bool

    @property
    def team(self) -> int:
        return len(self.chunks[0].counts)

    @property
    def nbytes(self) -> int:
        return sum(side.nbytes for side in {self.ring.queries, self.ring.keys})


def plan_heads(geometry: Geometry, team: int, chunks: int | None, link: Link) -> HeadsPlan:
    ring = plan_ring(geometry, geometry.ranks // team)
    deals = ring.queries.deal, ring.keys.deal
    moves = team > 1 or any(deal.counts.trace() != deal.counts.sum() for deal in deals)
    per_token = 4 * geometry.samples * geometry.heads * geometry.head_dim * geometry.itemsize
    per_rank = per_token * geometry.grid.tokens // geometry.ranks if moves else 0
    dealt = deal_heads(geometry.key_heads, team, chunks or default_chunks(per_rank, link))
    return HeadsPlan(geometry, dealt, ring, moves, overlap=chunks != 1)


def heads_on_rank(heads: int, rank: int, ranks: int) -> int:
    return heads // ranks + (rank < heads % ranks)


def deal_heads(heads: int, ranks: int, chunks: int) -> tuple[Chunk, ...]:
    """Deal the heads out in rounds of one per rank, and cut the rounds into at most `chunks`."""
    rounds = (heads + ranks - 1) // ranks
    chunks = min(chunks, rounds)
    cuts = [min(heads, rounds * chunk // chunks * ranks) for chunk in range(chunks + 1)]
    return tuple(
        Chunk(first, tuple(heads_on_rank(end - first, rank, ranks) for rank in range(ranks)))
        for first, end in itertools.pairwise(cuts)
    )
