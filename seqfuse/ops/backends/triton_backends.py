"""The `triton` and `fused` backends, which launch the kernels. Importing this imports Triton."""

from collections.abc import Sequence

from torch import Tensor

from seqfuse.kernels import (
    across_heads_backward,
    across_heads_forward,
    bias_gradient,
    block_forward,
    linear_forward,
    norm_rope_backward,
    norm_rope_forward,
    qkv_forward,
    relative_gradient,
    ring_merge,
    short_backward,
    short_forward,
    sparse_bias_gradient,
    streaming_dkdv,
    streaming_dq,
    streaming_forward,
)
from seqfuse.kernels.device import scores
from seqfuse.kernels.device.norm import add_partials
from seqfuse.kernels.device.operands import dense_rows
from seqfuse.kernels.device.short_groups import fitting_tile
from seqfuse.kernels.runtime.tiles import is_small_head
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import TRANSFORMS, Spec, SpecGrads
from seqfuse.ops.backends.base import (
    Attended,
    Backend,
    BlockActivations,
    Core,
    Cotangents,
    RunningSoftmax,
)
from seqfuse.ops.projections import QKV, Linear, Projection, Stream, side_by_side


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
            kernel = bias_gradient if spec.walk.sparse is None else sparse_bias_gradient
            kernel.launch(inputs, dout, stats, spec, sums.bias).run()
        if sums.relative is not None:
            launch, by_place = relative_gradient.launch(inputs, dout, stats, spec)
            launch.run()
            relative_gradient.add_sums(sums.relative, by_place, spec)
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

    def _transform(self, raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> None:
        kernel = across_heads_forward if _spans_heads(norm, raw) else norm_rope_forward
        kernel.launch(dense_rows(raw), out, norm, spec).run()

    def _transform_backward(
        self, raw: Tensor, grad: Tensor, norm: Affine | None, total: Affine | None, spec: Spec
    ) -> None:
        kernel = across_heads_backward if _spans_heads(norm, raw) else norm_rope_backward
        launch, partials = kernel.launch(dense_rows(raw), grad, norm, spec)
        launch.run()
        add_partials(total, partials)

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        q, k, v = _dense(inputs)
        seen = *self.transform(q, k, spec), v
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
        if not tile or sums.bias is not None or sums.relative is not None or spec.partial:
            super()._attend_backward(inputs, result, cotangents, grads, spec, sums)
            return
        launch, q_partials, k_partials = short_backward.launch(
            _dense(inputs), dense_rows(cotangents.out), cotangents.lse, grads, spec, tile
        )
        launch.run()
        add_partials(sums.norms.q, q_partials)
        add_partials(sums.norms.k, k_partials)


class FusedBackend(TritonBackend):
    """The projections in Triton too, merged with attention where nothing comes between."""

    def project(self, x: Tensor, layer: Linear, out: Tensor, add: bool = False) -> None:
        linear_forward.launch(x, *layer, out, add).run()

    def block(
        self,
        streams: Sequence[Stream],
        ys: Sequence[Tensor],
        saved: BlockActivations | None,
        spec: Spec,
    ) -> None:
        x, projection, out_layer = streams[0]
        heads, key_heads, head_dim = projection.head_layout
        # Backward must choose from the same bits, so then both normalise in a pass of their own.
        own_pass = spec.across_heads(head_dim) or spec.chooses
        if own_pass or not any(stream.x.numel() for stream in streams):
            super().block(streams, ys, saved, spec)
            return
        if len(streams) == 1:
            out = x.new_empty((*x.shape[:2], heads, head_dim)) if saved is None else saved.out
            if tile := fitting_tile("block_forward", out, out, spec, key_heads < heads):
                kept = None if saved is None else (*projection.split(saved.qkv), saved.lse)
                operands = dense_rows(x), _layers(projection), out_layer, ys[0], kept, out
                block_forward.launch(*operands, spec, tile).run()
                return
            del out
        if spec.transforms:
            inputs = _project_and_transform(streams, saved, spec)
            self._attend_and_project(inputs, streams, ys, saved, spec.without_transforms())
        else:  # no epilogue, so the plain projection
            super().block(streams, ys, saved, spec)


def _project_and_transform(
    streams: Sequence[Stream], saved: BlockActivations | None, spec: Spec
) -> QKV:
    """q and k after norm and RoPE, which the projection's epilogue does, and v."""
    x, projection, _ = streams[0]
    (heads, key_heads, head_dim), lengths = projection.head_layout, [s.x.shape[1] for s in streams]
    q, k = (x.new_empty((len(x), sum(lengths), n, head_dim)) for n in (heads, key_heads))
    *raw, v = (k.new_empty(k.shape),) if saved is None else projection.split(saved.qkv)
    for stream, rows in zip(streams, side_by_side(lengths), strict=True):
        if stream.x.numel():
            before = (raw[0][:, rows], raw[1][:, rows]) if raw else None
            after, own = (q[:, rows], k[:, rows], v[:, rows]), spec.for_rows(rows, sum(lengths))
            qkv_forward.launch(dense_rows(stream.x), _layers(stream.qkv), before, after, own).run()
    return q, k, v


def _layers(projection: Projection) -> Sequence[Linear]:
    """The packed layer, if a head's q, k and v can come from one pass over x; otherwise three."""
    layout = projection.head_layout
    together = layout.q_per_kv == 1 and is_small_head(layout.head_dim)
    return projection.layers if together else projection.apart


def _spans_heads(norm: Affine | None, raw: Tensor) -> bool:
    return norm is not None and len(norm.weight) != raw.shape[3]


def _dense(inputs: QKV) -> QKV:
    q, k, v = map(dense_rows, inputs)
    return q, k, v
