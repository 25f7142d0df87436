"""The buffers in which one tensor travels between shards and the owners of their groups."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.comm.plans.assignment import TokenAssignment
from seqfuse.comm.plans.windows import WindowsPlan
from seqfuse.layout.cache import cached, lasting


@dataclass(frozen=True, eq=False)
class TokenRoute:
    """One rank's part in a plan, for each chunk. Tokens are counted per sample."""

    samples: int
    rows: tuple[Tensor, ...]  # of this rank's shard, by owner
    sent: list[list[int]]  # to each rank
    received: list[list[int]]
    travels: tuple[bool, ...]

    @property
    def held(self) -> int:
        """The tokens of all samples that this rank attends with."""
        return self.samples * sum(map(sum, self.received))

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.rows)


@cached
def token_route(
    plan: WindowsPlan, assignment: TokenAssignment, rank: int, device: torch.device
) -> TokenRoute:
    counts = assignment.counts.unflatten(1, (len(plan.travels), -1))
    sent, received = counts[rank].tolist(), counts[:, :, rank].T.tolist()
    rows = lasting(torch.cat(assignment.leaving(rank)), device).split(
        [sum(chunk) for chunk in sent]
    )
    return TokenRoute(plan.geometry.samples, rows, sent, received, plan.travels)


class TokenBuffers:
    """Carries `[B, tokens, *shape]`. What this rank holds as an owner lies in the flat `storage`.

    Messages are token-major, and held chunks sample-major. With one sample these are the same, and
    an owner works in the message. With more it copies once, in `arrive` or `depart`.
    """

    def __init__(self, route: TokenRoute, shape: Sequence[int], storage: Tensor) -> None:
        self.route, self.shape, self.storage = route, tuple(shape), storage
        self._unit = route.samples * math.prod(shape)  # elements per token
        tokens = [sum(chunk) for chunk in route.received]
        pieces = zip(storage.split([n * self._unit for n in tokens]), tokens, strict=True)
        self.held = [piece.view(route.samples, n, *shape) for piece, n in pieces]

    def twin(self) -> "TokenBuffers":
        """Buffers of the same layout with memory of their own, for the gradient."""
        return TokenBuffers(self.route, self.shape, self.storage.new_empty(self.storage.shape))

    def as_rows(self) -> Tensor:
        """All held tokens of all samples, `[rows, features]`, in an order that buffers share."""
        return self.storage.view(self.route.held, math.prod(self.shape))

    @functools.cached_property
    def _sides(self) -> list[tuple[Tensor, Tensor]]:
        """For each chunk, `[tokens, B, *shape]` on the shard's side and on the owner's."""
        sides = []
        for chunk, held in enumerate(self.held):
            home = away = held.transpose(0, 1)
            if self.route.travels[chunk]:
                home = held.new_empty((len(self.route.rows[chunk]), *away.shape[1:]))
                away = away if away.is_contiguous() else held.new_empty(away.shape)
            sides.append((home, away))
        return sides

    def pack(self, chunk: int, shard: Tensor) -> None:
        rows = self.route.rows[chunk]
        torch.index_select(shard.transpose(0, 1), 0, rows, out=self._sides[chunk][0])

    def unpack(self, chunk: int, shard: Tensor) -> None:
        rows = self.route.rows[chunk].long()
        shard.transpose(0, 1).index_copy_(0, rows, self._sides[chunk][0])

    def arrive(self, chunk: int) -> None:
        if (message := self._apart(chunk)) is not None:
            self.held[chunk].copy_(message)

    def depart(self, chunk: int) -> None:
        if (message := self._apart(chunk)) is not None:
            message.copy_(self.held[chunk])

    def dispatch(self, chunk: int) -> list[Exchange]:
        """The exchange that brings a chunk to its owners, or none if no rank sends any of it."""
        home, away = self._sides[chunk]
        if not self.route.travels[chunk]:
            return []
        counts = self.route.sent[chunk], self.route.received[chunk]
        sent, received = ([n * self._unit for n in tokens] for tokens in counts)
        return [Exchange(home.view(-1), away.view(-1), sent, received)]

    def combine(self, chunk: int) -> list[Exchange]:
        return [there.reversed() for there in self.dispatch(chunk)]

    def _apart(self, chunk: int) -> Tensor | None:
        """The owner's message buffer for a chunk, or None if that is the held chunk itself."""
        message = self._sides[chunk][1].transpose(0, 1)
        return None if message.is_contiguous() else message
