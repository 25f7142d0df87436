"""Shares heads out among ranks, in chunks that travel one after another."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple


class HeadBlock(NamedTuple):
    """`ranks` neighbouring ranks that get equal shares of the consecutive `heads`."""

    ranks: int
    heads: slice

    @property
    def each(self) -> int:
        """How many heads each rank gets."""
        return (self.heads.stop - self.heads.start) // self.ranks


@dataclass(frozen=True)
class Chunk:
    """Consecutive heads from `first` on, of which Ulysses rank r takes the next `counts[r]`."""

    first: int
    counts: tuple[int, ...]

    def heads_of(self, rank: int) -> slice:
        start = self.first + sum(self.counts[:rank])
        return slice(start, start + self.counts[rank])

    @property
    def blocks(self) -> list[HeadBlock]:
        """Runs of ranks with equal counts, each one matmul or copy: two if heads do not divide."""
        blocks, start = [], self.first
        for count, equal in itertools.groupby(self.counts):
            ranks = len(list(equal))
            if count:
                blocks.append(HeadBlock(ranks, slice(start, start + ranks * count)))
            start += ranks * count
        return blocks


def heads_on_rank(heads: int, rank: int, ranks: int) -> int:
    """How many of `heads` go to `rank`. The first ranks get one more if they do not divide."""
    return heads // ranks + (rank < heads % ranks)


def even_parts(count: int, parts: int) -> list[int]:
    """`count` heads or other things, shared out as by `heads_on_rank`."""
    return [heads_on_rank(count, part, parts) for part in range(parts)]


def assign_heads(heads: int, ranks: int, chunks: int) -> tuple[Chunk, ...]:
    """At most `chunks` chunks of heads, cut from rounds in which each rank gets one head."""
    rounds = (heads + ranks - 1) // ranks
    chunks = min(chunks, rounds)
    cuts = [min(heads, rounds * chunk // chunks * ranks) for chunk in range(chunks + 1)]
    return tuple(
        Chunk(first, tuple(even_parts(end - first, ranks)))
        for first, end in itertools.pairwise(cuts)
    )
