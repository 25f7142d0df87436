"""The plan of the `heads` strategy: which rank attends with which heads, and in which chunk.

A plan is plain data, made from global values alone, so it is the same on every rank.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from seqfuse.layout.cache import cached


class Block(NamedTuple):
    """`ranks` neighbouring ranks that get equal shares of the consecutive `heads`."""

    ranks: int
    heads: slice


@dataclass(frozen=True)
class Chunk:
    """Consecutive heads from `first` on, of which rank r attends with the next `counts[r]`."""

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


def heads_on_rank(heads: int, rank: int, ranks: int) -> int:
    return heads // ranks + (rank < heads % ranks)


@cached
def plan_heads(heads: int, ranks: int, chunks: int) -> tuple[Chunk, ...]:
    """Deal the heads out in rounds of one per rank, and cut the rounds into at most `chunks`."""
    rounds = (heads + ranks - 1) // ranks
    chunks = min(chunks, rounds)
    cuts = [min(heads, rounds * chunk // chunks * ranks) for chunk in range(chunks + 1)]
    return tuple(
        Chunk(first, tuple(heads_on_rank(end - first, rank, ranks) for rank in range(ranks)))
        for first, end in itertools.pairwise(cuts)
    )
