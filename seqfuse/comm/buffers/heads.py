"""The buffers in which one tensor travels between sequence shards and head shards.

Both sides are token-major. What arrives from all ranks is therefore the group's whole sequence,
ready for attention, and attention's result is ready to be sent back: the head side is never copied.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.comm.plans.assignment import TokenAssignment
from seqfuse.comm.plans.head_chunks import Chunk, HeadBlock
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.layout.cache import cached, lasting


@dataclass(frozen=True, eq=False)
class HeadRoute:
    """One rank's part in a plan. Tokens are counted per sample."""

    chunks: tuple[Chunk, ...]
    ulysses_rank: int  # this rank's number within its Ulysses group
    samples: int
    rows: tuple[slice | Tensor, ...]  # of this rank's shard, for each ring rank
    sent: tuple[int, ...]  # their counts
    received: tuple[int, ...]  # from each rank
    moves: bool = True

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.rows if isinstance(rows, Tensor))

    def tokens(self) -> Iterator[tuple[int, slice | Tensor]]:
        """The ring ranks that get any tokens, and which."""
        return (
            (ring_rank, rows) for ring_rank, rows in enumerate(self.rows) if self.sent[ring_rank]
        )


@cached
def head_route(
    plan: HeadsPlan, assignment: TokenAssignment, rank: int, device: torch.device
) -> HeadRoute:
    def index(rows: Tensor) -> slice | Tensor:
        first, end = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
        return slice(first, end) if end - first == len(rows) else lasting(rows, device)

    ring_rank, ulysses_rank = divmod(rank, plan.ulysses_degree)
    counts = (
        tuple(assignment.counts[rank].tolist()),
        tuple(assignment.counts[:, ring_rank].tolist()),
    )
    rows = tuple(map(index, assignment.leaving(rank)))
    return HeadRoute(plan.chunks, ulysses_rank, plan.geometry.samples, rows, *counts, plan.moves)


class HeadBuffers:
    """Carries `[B, tokens, slots, heads, width]`; `slots` is 3 for a packed QKV, and otherwise 1.

    The head side lies in the flat `storage`. The token side is made when an exchange needs it; if
    nothing moves, it is the head side.
    """

    def __init__(self, route: HeadRoute, slots: int, width: int, storage: Tensor) -> None:
        self.route, self.slots, self.width, self.storage = route, slots, width, storage
        self._unit = route.samples * slots * width  # elements per token and head
        whole = sum(route.received) * self._unit
        self._head_side = storage.split(
            [whole * c.counts[route.ulysses_rank] for c in route.chunks]
        )

    @functools.cached_property
    def _token_side(self) -> Sequence[Tensor]:
        if not self.route.moves:
            return self._head_side
        local = sum(self.route.sent) * self._unit
        sizes = [local * sum(chunk.counts) for chunk in self.route.chunks]
        return self.storage.new_empty(sum(sizes)).split(sizes)

    def twin(self) -> "HeadBuffers":
        """Buffers of the same layout with memory of their own, for the gradient."""
        return HeadBuffers(
            self.route, self.slots, self.width, self.storage.new_empty(self.storage.shape)
        )

    def head_side(self, chunk: int) -> Tensor:
        """This rank's heads of its Ulysses group's tokens: `[B, tokens, slots, heads, width]`."""
        route = self.route
        heads = route.chunks[chunk].counts[route.ulysses_rank]
        shape = sum(route.received), route.samples, self.slots, heads, self.width
        return self._head_side[chunk].view(shape).transpose(0, 1)

    def token_side(self, chunk: int) -> Iterator[tuple[int, HeadBlock, Tensor]]:
        """This rank's tokens, by ring rank and block: `[ranks, tokens, B, slots, heads, width]`."""
        route, start = self.route, 0
        for ring_rank, _ in route.tokens():
            for block in route.chunks[chunk].blocks:
                heads = (block.heads.stop - block.heads.start) // block.ranks
                shape = (
                    block.ranks,
                    route.sent[ring_rank],
                    route.samples,
                    self.slots,
                    heads,
                    self.width,
                )
                end = start + math.prod(shape)
                yield ring_rank, block, self._token_side[chunk][start:end].view(shape)
                start = end

    def pack(self, chunk: int, shard: Tensor) -> None:
        """Copy a chunk's heads of `shard[B, tokens, slots, heads, width]` to the token side."""
        for ring_rank, block, buffer in self.token_side(chunk):
            buffer.copy_(_by_rank(shard, block)[:, self.route.rows[ring_rank]])

    def unpack(self, chunk: int, shard: Tensor) -> None:
        """The reverse of `pack`."""
        for ring_rank, block, buffer in self.token_side(chunk):
            _by_rank(shard, block)[:, self.route.rows[ring_rank]] = buffer

    def dispatch(self, chunk: int) -> Exchange:
        token_counts, head_counts = self._counts(chunk)
        return Exchange(self._token_side[chunk], self._head_side[chunk], token_counts, head_counts)

    def combine(self, chunk: int) -> Exchange:
        token_counts, head_counts = self._counts(chunk)
        return Exchange(self._head_side[chunk], self._token_side[chunk], head_counts, token_counts)

    def _counts(self, chunk: int) -> tuple[list[int], list[int]]:
        route, heads = self.route, self.route.chunks[chunk].counts
        per_token = heads[route.ulysses_rank] * self._unit
        token_side = [tokens * count * self._unit for tokens in route.sent for count in heads]
        return token_side, [per_token * tokens for tokens in route.received]


def _by_rank(shard: Tensor, block: HeadBlock) -> Tensor:
    return shard[:, :, :, block.heads].unflatten(3, (block.ranks, -1)).permute(3, 1, 0, 2, 4, 5)
