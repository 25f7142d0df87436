"""Nothing travels: one device, or shards that hold whole groups."""

import torch
from torch import Tensor

from seqfuse.comm.plans.plan import SavedSizes
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import Attended, BlockActivations, Cotangents
from seqfuse.ops.projections import QKV, Weights, as_matrix
from seqfuse.ops.strategies.base import NOTHING_SAVED, SavedBuffers, Strategy, WeightGradients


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
        local: tuple[QKV, Attended] | None,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        assert local is not None
        self.backend.attend_backward(*local, cotangents, grads, self.spec, sums)

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, SavedBuffers]:
        samples, tokens, _ = x.shape
        y = x.new_empty((samples, tokens, weights.out.weight.shape[0]))
        if not self.call.options.save:
            self.backend.block(x, weights, y, None, self.spec)
            return y, NOTHING_SAVED
        sizes = self.saved_sizes(self.call.shapes.head_layout, samples * tokens)
        buffers = SavedBuffers.new(x, sizes)
        self.backend.block(x, weights, y, self._saved(x, weights, buffers), self.spec)
        return y, buffers

    def block_backward(
        self,
        x: Tensor,
        weights: Weights,
        buffers: SavedBuffers,
        dy: Tensor,
        dx: Tensor | None,
        sums: SpecGrads,
        weight_gradients: WeightGradients,
    ) -> None:
        saved = self._saved(x, weights, buffers)
        dqkv = torch.empty_like(saved.qkv)
        self._attend_backward_from(dy, weights, saved, dqkv, self.spec, sums)
        self._project_back(dqkv, weights, dx)
        weight_gradients.out(as_matrix(saved.out), as_matrix(dy))
        weight_gradients.qkv(x.flatten(0, 1), as_matrix(dqkv))

    def _saved(self, x: Tensor, weights: Weights, buffers: SavedBuffers) -> BlockActivations:
        """Views of `buffers`, in the order of `saved_sizes`."""
        tokens, cut = x.shape[:2], buffers.statistics.numel() * self.head[1]
        out, qkv = buffers.activations.tensor_split([cut])
        qkv, out = qkv.view(*tokens, *weights.qkv.token_shape), out.view(*tokens, *self.head)
        return BlockActivations(qkv, out, buffers.statistics.view(*tokens, self.head[0]))
