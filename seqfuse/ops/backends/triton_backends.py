"""The `triton` and `fused` backends. Importing this module imports Triton."""

import torch
from torch import Tensor

from seqfuse.kernels import (
    block,
    linear,
    merge,
    norm_rope,
    qkv,
    short,
    streaming,
    streaming_backward,
)
from seqfuse.kernels.operands import dense_rows
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    Backend,
    BlockResult,
    Cotangents,
    RunningSoftmax,
    Weights,
    split_qkv,
)


class AfterNormRope(Backend):
    """Norm and RoPE in a Triton pass of their own, around the attention of `core`."""

    def __init__(self, core: Backend) -> None:
        self.core = core

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        merge.merge(running, *part, factors)

    def transform(self, q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
        return norm_rope.forward(dense_rows(q), dense_rows(k), spec)

    def transform_backward(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads
    ) -> None:
        norm_rope.backward(dense_rows(q), dense_rows(k), dq, dk, spec, sums)

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        q, k, v = _dense(inputs)
        self.core.attend((*norm_rope.forward(q, k, spec), v), result, spec.without_transforms())

    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        q, k, v = _dense(inputs)
        seen, plain = (*norm_rope.forward(q, k, spec), v), spec.without_transforms()
        self.core.attend_backward(seen, result, cotangents, grads, plain, sums)
        norm_rope.backward(q, k, grads[0], grads[1], spec, sums)


class Streaming(Backend):
    """The streaming kernels alone: `spec` must ask for no norm and no RoPE."""

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        streaming.forward(*inputs, *result, spec)

    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        dout = dense_rows(cotangents.out)
        streaming_backward.backward(inputs, *result, dout, cotangents.lse, grads, spec, sums.bias)


class TritonBackend(AfterNormRope):
    """Attention in Triton, between torch's matmuls."""

    def __init__(self) -> None:
        super().__init__(Streaming())

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        if tile := short.fitting_tile("short_forward", *inputs[:2], spec):
            short.forward(*_dense(inputs), *result, spec, tile)
        else:
            super()._attend(inputs, result, spec)

    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        tile = short.fitting_tile("short_backward", *inputs[:2], spec)
        if tile and sums.bias is None and not spec.partial:
            dout = dense_rows(cotangents.out)
            short.backward(_dense(inputs), dout, cotangents.lse, grads, spec, sums, tile)
        else:
            super()._attend_backward(inputs, result, cotangents, grads, spec, sums)


class FusedBackend(TritonBackend):
    """The projections in Triton too, merged with attention where nothing comes between."""

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False
    ) -> None:
        linear.linear(x, weight, bias, out, add)

    def block(self, x: Tensor, weights: Weights, result: BlockResult, spec: Spec) -> None:
        x = dense_rows(x)
        tile = short.fitting_tile("block_forward", result.out, result.out, spec)
        if x.numel() == 0 or not (tile or spec.transforms):  # no epilogue, so the plain projection
            super().block(x, weights, result, spec)
            return
        first = weights.qkv_weight, weights.qkv_bias
        if tile:
            saved = None if result.qkv is None else (*split_qkv(result.qkv), result.lse)
            second = weights.out_weight, weights.out_bias
            block.forward(x, first, second, result.y, saved, result.out, spec, tile)
            return

        if result.qkv is None:
            raw, v = None, torch.empty_like(result.out)
        else:
            raw_q, raw_k, v = split_qkv(result.qkv)
            raw = raw_q, raw_k
        q, k = torch.empty_like(result.out), torch.empty_like(result.out)
        qkv.forward(x, *first, raw, (q, k, v), spec)
        self.attend((q, k, v), Attended(result.out, result.lse), spec.without_transforms())
        self.project_out(result, weights)


def _dense(inputs: QKV) -> QKV:
    q, k, v = map(dense_rows, inputs)
    return q, k, v
