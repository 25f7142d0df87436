"""Nothing travels: one device, or shards that hold whole groups."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqfuse.comm.plans.plan import SavedSizes
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import Attended, BlockActivations, Cotangents
from seqfuse.ops.projections import QKV, Stream, StreamGrads, as_matrix, by_stream
from seqfuse.ops.strategies.base import NOTHING_SAVED, Operands, SavedBuffers, Strategy


class Local(Strategy):
    @staticmethod
    def saved_sizes(layout: HeadLayout, tokens: int) -> SavedSizes:
        """A layer keeps attention's output, the packed QKV and the log-sum-exp of its `tokens`."""
        out, keys = (tokens * heads * layout.head_dim for heads in layout[:2])
        return SavedSizes([out, out + 2 * keys], [tokens * layout.heads])

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        return self.backend.attended(inputs, self.spec), NOTHING_SAVED

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        (q, k, v), result = kept
        assert result is not None
        self.backend.attend_backward((q, k, v), result, cotangents, grads, self.spec, sums)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        ys, shapes = [stream.new_result() for stream in streams], self.call.shapes
        if not self.call.options.save:
            self.backend.block(streams, ys, None, self.spec)
            return ys, NOTHING_SAVED
        sizes = self.saved_sizes(shapes.head_layout, shapes.samples * math.prod(shapes.grid))
        buffers = SavedBuffers.new(ys[0], sizes)
        self.backend.block(streams, ys, self._saved(buffers), self.spec)
        return ys, buffers

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        saved = self._saved(buffers)
        dqkv = torch.empty_like(saved.qkv)
        self._attend_backward_from([g.dy for g in grads], streams, saved, dqkv, self.spec, sums)
        own = by_stream(saved.out, streams), by_stream(dqkv, streams)
        for stream, grad, out, own_dqkv in zip(streams, grads, *own, strict=True):
            self.backend.input_gradient(own_dqkv, stream.qkv.columns, grad.dx)
            grad.out(as_matrix(out), as_matrix(grad.dy))
            grad.qkv(as_matrix(stream.x), as_matrix(own_dqkv))

    def _saved(self, buffers: SavedBuffers) -> BlockActivations:
        """Views of `buffers`, in the order of `saved_sizes`."""
        shapes, cut = self.call.shapes, buffers.statistics.numel() * self.head[1]
        tokens = shapes.samples, math.prod(shapes.grid)
        out, qkv = buffers.activations.tensor_split([cut])
        qkv, out = qkv.view(*tokens, sum(shapes.head_layout.widths)), out.view(*tokens, *self.head)
        return BlockActivations(qkv, out, buffers.statistics.view(*tokens, self.head[0]))
