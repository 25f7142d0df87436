"""The buffers in which tensors travel between sequence shards and head shards.

Both sides are token-major. What arrives from all ranks is therefore the group's whole sequence,
ready for attention, and attention's result is ready to be sent back: the head side is never copied.

Every rank holds the replicated tokens, so it takes its own heads of their q, k and v without any
exchange. Their results go to every rank, and the cotangents that come back are summed.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.comm.plans.assignment import TokenAssignment
from seqfuse.comm.plans.head_chunks import Chunk, HeadBlock
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.shards import BACK, FRONT, SHARD, part_rows


class Leg(NamedTuple):
    """Where one part of a rank's tokens goes. Tokens are counted per sample."""

    rows: tuple[slice | Tensor, ...]  # of the part, for each ring rank
    sent: tuple[int, ...]  # their counts
    received: tuple[int, ...]  # from each rank

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.rows if isinstance(rows, Tensor))


@dataclass(frozen=True, eq=False)
class HeadRoute:
    """One rank's part in a plan."""

    chunks: tuple[Chunk, ...]
    ring_rank: int
    ulysses_rank: int  # this rank's number within its Ulysses group
    samples: int
    legs: dict[int, Leg]  # of the shard, and of each end that has replicated tokens
    moves: bool = True  # whether any token of a shard leaves its rank

    @property
    def nbytes(self) -> int:
        return sum(leg.nbytes for leg in self.legs.values())

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        """How many replicated tokens this rank attends for, in front and at the back."""
        legs, own = self.legs, self.ring_rank
        front, back = (legs[end].sent[own] if end in legs else 0 for end in (FRONT, BACK))
        return front, back

    @functools.cached_property
    def tokens(self) -> int:
        """How many tokens this rank attends for."""
        return sum(self.legs[SHARD].received) + sum(self.ends)


@cached
def head_route(
    plan: HeadsPlan, assignment: TokenAssignment, rank: int, device: torch.device
) -> HeadRoute:
    def index(rows: Tensor) -> slice | Tensor:
        first, end = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
        return slice(first, end) if end - first == len(rows) else lasting(rows, device)

    geometry, (ring_rank, ulysses_rank) = plan.geometry, divmod(rank, plan.ulysses_degree)
    counts = assignment.of_shards(geometry.replicated)
    front, _, back = part_rows(len(assignment.target), geometry.replicated)
    start = front.stop + int(counts[:rank].sum())
    legs = {}
    for part, rows in enumerate((front, slice(start, start + int(counts[rank].sum())), back)):
        leaving = assignment.by_target(rows)
        sent = tuple(map(len, leaving))
        received = (
            counts[:, ring_rank].tolist() if part == SHARD else [sent[ring_rank]] * len(counts)
        )
        if part == SHARD or any(sent):
            legs[part] = Leg(tuple(map(index, leaving)), sent, tuple(received))
    return HeadRoute(plan.chunks, ring_rank, ulysses_rank, geometry.samples, legs, plan.moves)


class Piece(NamedTuple):
    """Some of this rank's tokens, with the heads that a block of ranks gets of them."""

    part: int
    ring_rank: int  # which tokens: `legs[part].rows[ring_rank]`
    block: HeadBlock
    buffer: Tensor  # [ranks, tokens, B, features]


class HeadBuffers:
    """Carries tensors `[B, tokens, heads, width]` in one message, one for each of `widths`.

    A token's features are the heads of the first tensor, then those of the next. The head side
    lies in the flat `storage`. The token side is made when an exchange needs it; if nothing moves,
    it is the head side.

    Args:
        shared: these are results or their cotangents, of which every rank has the replicated ones.
    """

    def __init__(
        self, route: HeadRoute, widths: Sequence[int], storage: Tensor, shared: bool = False
    ) -> None:
        self.route, self.widths, self.storage, self.shared = route, widths, storage, shared
        self._unit = route.samples * sum(widths)  # elements per token and head
        self._own = [chunk.counts[route.ulysses_rank] for chunk in route.chunks]  # heads
        pieces = storage.split([route.tokens * self._unit * heads for heads in self._own])
        self._head_side = [
            piece.view(route.tokens, route.samples, heads * sum(widths))
            for piece, heads in zip(pieces, self._own, strict=True)
        ]
        self._rows = part_rows(route.tokens, route.ends)  # of each part, on the head side
        self._travelling = [p for p in route.legs if (route.moves if p == SHARD else shared)]

    def twin(self) -> "HeadBuffers":
        """Buffers of the same layout with memory of their own, for the gradient."""
        storage = self.storage.new_empty(self.storage.shape)
        return HeadBuffers(self.route, self.widths, storage, self.shared)

    def head_side(self, chunk: int) -> list[Tensor]:
        """This rank's heads of its Ulysses group's tokens: `[B, tokens, heads, width]` of each."""
        heads = self._own[chunk]
        columns = self._columns(self._head_side[chunk].transpose(0, 1), heads)
        return [c.unflatten(2, (heads, w)) for c, w in zip(columns, self.widths, strict=True)]

    def token_side(self, chunk: int) -> Iterator[Piece]:
        """Where this rank's tokens go in a chunk, or come back."""
        route, heads = self.route, self.route.chunks[chunk]
        for part, leg in route.legs.items():
            if part not in self._travelling:
                own = self._head_side[chunk][None, self._rows[part]]
                if own.numel():
                    block = HeadBlock(1, heads.heads_of(route.ulysses_rank))
                    yield Piece(part, route.ring_rank, block, own)
                continue
            message, start = self._messages[part][chunk][0], 0
            for ring_rank, tokens in enumerate(leg.sent):
                for block in heads.blocks if tokens else ():
                    shape = block.ranks, tokens, route.samples, block.each * sum(self.widths)
                    end = start + math.prod(shape)
                    yield Piece(part, ring_rank, block, message[start:end].view(shape))
                    start = end

    def pack(self, chunk: int, parts: Mapping[int, Sequence[Tensor]]) -> None:
        """Copy a chunk's heads to the token side.

        `parts[part]` has the first few of the tensors, as `[B, tokens, n, channels]`: a head here
        may be several of those n.
        """
        for buffer, tensor, rows in self._pairs(chunk, parts):
            buffer.copy_(tensor[:, rows])

    def unpack(self, chunk: int, parts: Mapping[int, Sequence[Tensor]]) -> None:
        """The reverse of `pack`. Unless they are `shared`, the ends get only this rank's heads."""
        for buffer, tensor, rows in self._pairs(chunk, parts):
            tensor[:, rows] = buffer

    def dispatch(self, chunk: int) -> list[Exchange]:
        heads, exchanges = self.route.chunks[chunk].counts, []
        for part in self._travelling:
            leg = self.route.legs[part]
            sent = [tokens * count * self._unit for tokens in leg.sent for count in heads]
            received = [tokens * self._own[chunk] * self._unit for tokens in leg.received]
            home, away = self._messages[part][chunk]
            exchanges.append(Exchange(home, away.view(-1), sent, received))
        return exchanges

    def combine(self, chunk: int) -> list[Exchange]:
        return [there.reversed() for there in self.dispatch(chunk)]

    @property
    def has_copies(self) -> bool:
        """Whether the head side needs `arrive` after a dispatch, and `depart` before a combine."""
        return self.shared and len(self.route.legs) > 1

    def arrive(self, chunk: int) -> None:
        """Sum what the ranks have sent for the replicated tokens."""
        for copies, own in self._copies(chunk):
            torch.sum(copies, 0, out=own)

    def depart(self, chunk: int) -> None:
        """Give every rank a copy of the replicated tokens."""
        for copies, own in self._copies(chunk):
            copies.copy_(own)

    @functools.cached_property
    def _messages(self) -> dict[int, list[tuple[Tensor, Tensor]]]:
        """For each part that travels and each chunk: the token side, and its other end."""
        messages = {}
        for part in self._travelling:
            leg = self.route.legs[part]
            sizes = [sum(leg.sent) * self._unit * sum(c.counts) for c in self.route.chunks]
            away = [side[self._rows[part]] for side in self._head_side]
            if part != SHARD:
                away = [own.new_empty((len(leg.received), *own.shape)) for own in away]
            home = self.storage.new_empty(sum(sizes)).split(sizes)
            messages[part] = list(zip(home, away, strict=True))
        return messages

    def _copies(self, chunk: int) -> Iterator[tuple[Tensor, Tensor]]:
        for part in self._travelling:
            if part != SHARD:
                yield self._messages[part][chunk][1], self._head_side[chunk][self._rows[part]]

    def _columns(self, features: Tensor, heads: int) -> Sequence[Tensor]:
        """Each tensor's columns, of the features of so many `heads`."""
        return features.split([heads * width for width in self.widths], -1)

    def _pairs(
        self, chunk: int, parts: Mapping[int, Sequence[Tensor]]
    ) -> Iterator[tuple[Tensor, Tensor, slice | Tensor]]:
        """Each piece of each tensor: its buffer, the tensor with the same axes, and its rows."""
        for part, ring_rank, block, buffer in self.token_side(chunk):
            rows = self.route.legs[part].rows[ring_rank]
            columns = self._columns(buffer, block.each)
            for own, tensor, width in zip(columns, parts[part], self.widths, strict=False):
                n, channels = width // tensor.shape[3], tensor.shape[3]
                chosen = tensor[:, :, block.heads.start * n : block.heads.stop * n]
                by_rank = chosen.unflatten(2, (block.ranks, -1)).permute(2, 1, 0, 3, 4)
                yield own.unflatten(3, (-1, channels)), by_rank, rows
