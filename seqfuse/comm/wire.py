"""The buffers in which one tensor travels between sequence shards and head shards.

Both sides are token-major. What arrives from all ranks is therefore the whole sequence, ready for
attention, and attention's result is ready to be sent back: the head side is never copied.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.comm.plan import Block, Chunk


@dataclass(frozen=True)
class Route:
    """Who holds which tokens, and who gets which heads."""

    chunks: tuple[Chunk, ...]
    rank: int
    samples: int
    tokens: tuple[int, ...]  # per sample, on each rank


class Wire:
    """Carries `[B, tokens, slots, heads, width]`; `slots` is 3 for a packed QKV, and otherwise 1.

    The head side lies in the flat `storage`. The token side is made when an exchange needs it.
    """

    def __init__(self, route: Route, slots: int, width: int, storage: Tensor) -> None:
        self.route, self.slots, self.width, self.storage = route, slots, width, storage
        self._unit = route.samples * slots * width  # elements per token and head
        whole = sum(route.tokens) * self._unit
        self._head_side = storage.split([whole * c.counts[route.rank] for c in route.chunks])

    @functools.cached_property
    def _token_side(self) -> Sequence[Tensor]:
        local = self.route.tokens[self.route.rank] * self._unit
        sizes = [local * sum(chunk.counts) for chunk in self.route.chunks]
        return self.storage.new_empty(sum(sizes)).split(sizes)

    def twin(self) -> "Wire":
        """A wire of the same layout with buffers of its own, for the gradient."""
        return Wire(self.route, self.slots, self.width, self.storage.new_empty(self.storage.shape))

    def head_side(self, chunk: int) -> Tensor:
        """This rank's heads of all tokens: `[B, tokens, slots, heads, width]`."""
        route = self.route
        heads = route.chunks[chunk].counts[route.rank]
        shape = sum(route.tokens), route.samples, self.slots, heads, self.width
        return self._head_side[chunk].view(shape).transpose(0, 1)

    def token_side(self, chunk: int) -> Iterator[tuple[Block, Tensor]]:
        """This rank's tokens, by block of ranks: `[ranks, tokens, B, slots, heads, width]`."""
        route, start = self.route, 0
        for block in route.chunks[chunk].blocks:
            heads = (block.heads.stop - block.heads.start) // block.ranks
            tokens = route.tokens[route.rank]
            shape = block.ranks, tokens, route.samples, self.slots, heads, self.width
            yield block, self._token_side[chunk][start : start + math.prod(shape)].view(shape)
            start += math.prod(shape)

    def pack(self, chunk: int, shard: Tensor) -> None:
        """Copy a chunk's heads of `shard[B, tokens, slots, heads, width]` to the token side."""
        for block, buffer in self.token_side(chunk):
            buffer.copy_(_by_rank(shard, block))

    def unpack(self, chunk: int, shard: Tensor) -> None:
        for block, buffer in self.token_side(chunk):
            _by_rank(shard, block).copy_(buffer)

    def to_heads(self, chunk: int) -> Exchange:
        token_counts, head_counts = self._counts(chunk)
        return Exchange(self._token_side[chunk], self._head_side[chunk], token_counts, head_counts)

    def to_tokens(self, chunk: int) -> Exchange:
        token_counts, head_counts = self._counts(chunk)
        return Exchange(self._head_side[chunk], self._token_side[chunk], head_counts, token_counts)

    def _counts(self, chunk: int) -> tuple[list[int], list[int]]:
        route, heads = self.route, self.route.chunks[chunk].counts
        per_head, per_token = route.tokens[route.rank] * self._unit, heads[route.rank] * self._unit
        return [per_head * n for n in heads], [per_token * n for n in route.tokens]


def _by_rank(shard: Tensor, block: Block) -> Tensor:
    return shard[:, :, :, block.heads].unflatten(3, (block.ranks, -1)).permute(3, 1, 0, 2, 4, 5)
