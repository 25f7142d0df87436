"""One device: nothing travels."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    Cotangents,
    Weights,
    new_attended,
    one_piece,
    split_qkv,
)
from seqfuse.ops.strategies.base import Kept, Strategy


class Local(Strategy):
    def attention(self, inputs: QKV) -> tuple[Attended, Kept]:
        result = new_attended(inputs[0], inputs[0].shape)
        self.backend.attend(inputs, result, self.spec)
        return result, Kept.nothing(inputs[0])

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

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Kept]:
        options = self.call.options
        result = self.backend.block(x, weights, options.heads, self.spec, options.save)
        return result.y, result.out, Kept(result.qkv.view(-1), result.lse.view(-1))

    def block_backward(
        self,
        attended: Tensor,
        kept: Kept,
        weights: Weights,
        dy: Tensor,
        dqkv: Tensor,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        dout = torch.empty_like(attended)
        self.backend.project(one_piece(dy)[0], weights.out_weight.T, None, one_piece(dout))
        inputs = split_qkv(kept.stash.view(dqkv.shape))
        result = Attended(attended, kept.stats.view(attended.shape[:3]))
        grads = split_qkv(dqkv)
        self.backend.attend_backward(inputs, result, Cotangents(dout), grads, self.spec, sums)
        del dout
        meanwhile()
