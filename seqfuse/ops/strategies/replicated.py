"""Tokens that every rank holds around its shard, for a strategy that knows only shards.

The first rank attends for those in front and the last for those at the back, as part of their
shards. The results then go to every rank, and in backward the ranks' cotangents are summed.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from seqfuse.comm.collectives import all_gather, all_to_all_rows
from seqfuse.comm.group import rank_and_size
from seqfuse.core.dtypes import wide
from seqfuse.layout.shards import chunk_sizes
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents
from seqfuse.ops.call import Call
from seqfuse.ops.projections import QKV, Stream, StreamGrads
from seqfuse.ops.strategies.base import Operands, SavedBuffers, Strategy


class Replicated(Strategy):
    """Runs `inner` on the shard and this rank's own ends, and shares the ends' results.

    They are scattered and then gathered, so that no rank sends them once for each rank.
    """

    def __init__(self, call: Call, inner: Strategy) -> None:
        super().__init__(call, inner.spec)
        assert call.options.group is not None
        self.inner, self.group = inner, call.options.group
        self.rank, ranks = rank_and_size(self.group)
        (front, back), length = call.options.replicated, call.shapes.grid[0]
        first, last = self.rank == 0, self.rank == ranks - 1
        self.own = slice(0 if first else front, length if last else length - back)
        self.ends = front, length - front - back, back
        self.own_ends = front * first, self.ends[1], back * last

        self.pieces = chunk_sizes(front + back, ranks)
        starts = itertools.accumulate(self.pieces, initial=0)
        fronts = [max(0, min(n, front - at)) for n, at in zip(self.pieces, starts, strict=False)]
        backs = [n - of_front for n, of_front in zip(self.pieces, fronts, strict=True)]
        self.scattered = fronts if first else backs if last else [0] * ranks
        self.arriving = [fronts[self.rank], *[0] * (ranks - 2), backs[self.rank]]

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        (out, lse), buffers = self.inner.attention(self._own(inputs))
        out = self._shared(out)
        lse = self._shared(lse) if self.call.options.return_lse else lse.new_empty(out.shape[:3])
        return Attended(out, lse), buffers

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        dout, dlse = cotangents
        if self.call.options.return_lse:
            dlse = dout.new_zeros(dout.shape[:3], dtype=wide(dout.dtype)) if dlse is None else dlse
            dlse = self._summed(dlse)
        summed = Cotangents(self._summed(dout), dlse)
        self.inner.attention_backward(kept, buffers, summed, self._own(grads), sums)
        for grad in grads:
            self._clear_others(grad)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        (stream,) = streams
        (y,), buffers = self.inner.block([stream.on(stream.x[:, self.own])])
        return [self._shared(y)], buffers

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        (stream,), (grad,) = streams, grads
        x = stream.x[:, self.own]
        dx = None if grad.dx is None else x.new_empty(x.shape)
        own = grad._replace(dy=self._summed(grad.dy), dx=dx)
        self.inner.block_backward([stream.on(x)], buffers, [own], sums)
        if grad.dx is not None and dx is not None:
            grad.dx[:, self.own] = dx
            self._clear_others(grad.dx)

    def _own(self, tensors: QKV) -> QKV:
        q, k, v = (tensor[:, self.own] for tensor in tensors)
        return q, k, v

    def _clear_others(self, grad: Tensor) -> None:
        grad[:, : self.own.start] = 0
        grad[:, self.own.stop :] = 0

    def _shared(self, result: Tensor) -> Tensor:
        front, middle, back = result.split(self.own_ends, 1)
        rows = torch.cat([front, back], 1).transpose(0, 1)
        piece = all_to_all_rows(rows, self.scattered, self.arriving, self.group, False)
        ends = all_gather(piece.transpose(0, 1), 1, self.pieces, self.group)
        return _around(ends, self.ends[0], middle)

    def _summed(self, cotangent: Tensor) -> Tensor:
        front, middle, back = cotangent.split(self.ends, 1)
        rows = torch.cat([front, back], 1).transpose(0, 1)
        ranks, size = len(self.pieces), self.pieces[self.rank]
        copies = all_to_all_rows(rows, self.pieces, [size] * ranks, self.group, False)
        piece = copies.unflatten(0, (ranks, size)).sum(0)
        ends = all_to_all_rows(piece, self.arriving, self.scattered, self.group, False)
        return _around(ends.transpose(0, 1), self.own_ends[0], middle)


def _around(ends: Tensor, front: int, middle: Tensor) -> Tensor:
    return torch.cat([ends[:, :front], middle, ends[:, front:]], 1).contiguous()
