"""Nothing travels: one device, or shards that hold whole groups."""

from torch import Tensor

from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    BlockResult,
    Cotangents,
    Weights,
    new_attended,
    one_piece,
)
from seqfuse.ops.strategies.base import Kept, Projections, Strategy


class Local(Strategy):
    def attention(self, inputs: QKV) -> tuple[Attended, Kept]:
        result = new_attended(inputs[0], inputs[0].shape)
        self.backend.attend(inputs, result, self.spec)
        return result, Kept.new(inputs[0])

    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        assert local is not None
        self.backend.attend_backward(*local, cotangents, grads, self.spec, sums)

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Kept]:
        y = x.new_empty((*x.shape[:2], weights.out_weight.shape[0]))
        if self.call.options.save:
            rows = x.shape[0] * x.shape[1] * self.head[0]
            kept = Kept.new(x, 4 * rows * self.head[1], rows)
            result = self._result(y, kept)
        else:
            kept = Kept.new(x)
            result = BlockResult(y, None, *new_attended(x, (*x.shape[:2], *self.head)))
        self.backend.block(x, weights, result, self.spec)
        return y, kept

    def block_backward(
        self,
        x: Tensor,
        weights: Weights,
        kept: Kept,
        dy: Tensor,
        dx: Tensor | None,
        sums: SpecGrads,
        projections: Projections,
    ) -> None:
        saved, dqkv = self._result(dy, kept), x.new_empty((*x.shape[:2], 3, *self.head))
        self._attend_backward_from(dy, weights, saved, dqkv, self.spec, sums)
        self._project_back(dqkv, weights, dx)
        projections.out(one_piece(saved.out)[0], one_piece(dy)[0])
        projections.qkv(x.flatten(0, 1), one_piece(dqkv)[0])

    def _result(self, y: Tensor, kept: Kept) -> BlockResult:
        """The stash is attention's output, and the packed QKV after it."""
        tokens, cut = y.shape[:2], kept.stats.numel() * self.head[1]
        qkv = kept.stash[cut:].view(*tokens, 3, *self.head)
        out = kept.stash[:cut].view(*tokens, *self.head)
        return BlockResult(y, qkv, out, kept.stats.view(out.shape[:3]))
