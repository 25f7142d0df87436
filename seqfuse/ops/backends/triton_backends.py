"""The `triton` and `fused` backends, which launch the kernels. Importing this imports Triton."""

import torch
from torch import Tensor

from seqfuse.kernels import (
    bias_gradient,
    block_forward,
    linear_forward,
    norm_rope_backward,
    norm_rope_forward,
    qkv_forward,
    ring_merge,
    short_backward,
    short_forward,
    streaming_dkdv,
    streaming_dq,
    streaming_forward,
)
from seqfuse.kernels.device import operands, scores
from seqfuse.kernels.device.operands import dense_rows
from seqfuse.kernels.device.short_groups import fitting_tile
from seqfuse.layout.spec import TRANSFORMS, Spec, SpecGrads
from seqfuse.ops.backends.base import (
    Attended,
    Backend,
    BlockActivations,
    Core,
    Cotangents,
    RunningSoftmax,
)
from seqfuse.ops.projections import QKV, Linear, Weights


class Streaming:
    """The `Core` that attends with the streaming kernels."""

    features = scores.FEATURES

    def forward(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        streaming_forward.launch(inputs, *result, spec).run()

    def backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        dout = dense_rows(cotangents.out)
        launch, stats = streaming_dq.launch(inputs, result, (dout, cotangents.lse), grads[0], spec)
        launch.run()
        if sums.bias is not None:
            bias_gradient.launch(inputs, dout, stats, spec, sums.bias).run()
        launch, partials = streaming_dkdv.launch(inputs, dout, grads[1:], stats, spec)
        launch.run()
        for grad, partial in zip(grads[1:], partials, strict=False):
            grad.copy_(partial.sum(3))


class AfterNormRope(Backend):
    """Norm and RoPE in a Triton pass of their own, around the attention of `core`."""

    def __init__(self, core: Core) -> None:
        self.core, self.features = core, core.features | TRANSFORMS

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        ring_merge.launch(running, *part, factors).run()

    def transform(self, q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
        qk_transform = operands.transform(spec)

        def transformed(raw: Tensor, weight: Tensor | None) -> Tensor:
            if weight is None and spec.rotary is None:
                return raw
            out = raw.new_empty(raw.shape)
            norm_rope_forward.launch(raw, out, weight, qk_transform).run()
            return out

        return (
            transformed(dense_rows(q), qk_transform.q_norm),
            transformed(dense_rows(k), qk_transform.k_norm),
        )

    def transform_backward(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads
    ) -> None:
        qk_transform = operands.transform(spec)
        for raw, grad, weight, total in (
            (q, dq, qk_transform.q_norm, sums.q_norm),
            (k, dk, qk_transform.k_norm, sums.k_norm),
        ):
            if weight is not None or spec.rotary is not None:
                launch, partials = norm_rope_backward.launch(
                    dense_rows(raw), grad, weight, qk_transform
                )
                launch.run()
                _add_partials(total, partials)

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        q, k, v = inputs
        seen = *self.transform(q, k, spec), dense_rows(v)
        self.core.forward(seen, result, spec.without_transforms())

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
        seen = *self.transform(q, k, spec), v
        self.core.backward(seen, result, cotangents, grads, spec.without_transforms(), sums)
        self.transform_backward(q, k, grads[0], grads[1], spec, sums)


class TritonBackend(AfterNormRope):
    """Attention in Triton, between torch's matmuls. Groups that fit a tile take one kernel."""

    def __init__(self) -> None:
        super().__init__(Streaming())

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        if tile := fitting_tile("short_forward", *inputs[:2], spec):
            short_forward.launch(_dense(inputs), *result, spec, tile).run()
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
        tile = fitting_tile("short_backward", *inputs[:2], spec)
        if not tile or sums.bias is not None or spec.partial:
            super()._attend_backward(inputs, result, cotangents, grads, spec, sums)
            return
        launch, q_partials, k_partials = short_backward.launch(
            _dense(inputs), dense_rows(cotangents.out), cotangents.lse, grads, spec, tile
        )
        launch.run()
        _add_partials(sums.q_norm, q_partials)
        _add_partials(sums.k_norm, k_partials)


class FusedBackend(TritonBackend):
    """The projections in Triton too, merged with attention where nothing comes between."""

    def project(self, x: Tensor, layer: Linear, out: Tensor, add: bool = False) -> None:
        linear_forward.launch(x, *layer, out, add).run()

    def block(
        self, x: Tensor, weights: Weights, y: Tensor, saved: BlockActivations | None, spec: Spec
    ) -> None:
        x, (heads, _, head_dim) = dense_rows(x), weights.qkv.head_layout
        out = x.new_empty((*x.shape[:2], heads, head_dim)) if saved is None else saved.out
        tile = fitting_tile("block_forward", out, out, spec)
        if x.numel() == 0 or not (tile or spec.transforms):  # no epilogue, so the plain projection
            del out
            super().block(x, weights, y, saved, spec)
        elif tile:
            kept = None if saved is None else (*weights.qkv.split(saved.qkv), saved.lse)
            block_forward.launch(x, weights.qkv.layer, weights.out, y, kept, out, spec, tile).run()
        else:
            if saved is None:
                raw, v = None, out
            else:
                raw_q, raw_k, v = weights.qkv.split(saved.qkv)
                raw = raw_q, raw_k
            inputs = torch.empty_like(out), torch.empty_like(out), v
            qkv_forward.launch(x, weights.qkv.layer, raw, inputs, spec).run()
            self._attend_and_project(inputs, weights, y, saved, spec.without_transforms())


def _dense(inputs: QKV) -> QKV:
    q, k, v = map(dense_rows, inputs)
    return q, k, v


def _add_partials(total: Tensor | None, partials: Tensor | None) -> None:
    """Add the partial sums that a kernel left of a norm weight's gradient."""
    if total is not None and partials is not None:
        total.add_(partials.sum(0))
