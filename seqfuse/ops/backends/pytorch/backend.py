"""The `torch` backend: any device, any floating dtype, every option."""

from collections.abc import Iterator

from torch import Tensor

from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Backend, Cotangents, too_coarse
from seqfuse.ops.backends.pytorch import sdpa
from seqfuse.ops.backends.pytorch.core import TorchCore, batch_tokens, fused_kernel
from seqfuse.ops.backends.pytorch.group_batches import Rows, fill
from seqfuse.ops.backends.pytorch.norm_rope import Angles, Transformed
from seqfuse.ops.projections import QKV

# With no other feature, q, k and v can go to PyTorch's kernel whole and as they lie.
WHOLE_FEATURES = sdpa.FEATURES | {"return_lse"}


class TorchBackend(Backend):
    features = TorchCore.features
    core = TorchCore()

    def _transform(self, raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> None:
        for rows, transformed in _in_batches(raw, norm, spec):
            rows.take(out).copy_(transformed.value())

    def _transform_backward(
        self, raw: Tensor, grad: Tensor, norm: Affine | None, total: Affine | None, spec: Spec
    ) -> None:
        for rows, transformed in _in_batches(raw, norm, spec):
            own = rows.take(grad)
            own.copy_(transformed.backward(own, total))

    def _fuses(self, spec: Spec, head_dim: int) -> bool:
        return spec.walk.sparse is None and spec.fusable(head_dim)  # a key is gathered many times

    def attended(self, inputs: QKV, spec: Spec) -> Attended:
        if (found := _attend_whole(inputs, spec)) is None:
            return super().attended(inputs, spec)
        return Attended(found.out, found.lse.contiguous())

    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        if (found := _attend_whole(inputs, spec)) is None:
            self.core.forward(inputs, result, spec)
        else:
            fill(result.out, found.out)
            fill(result.lse, found.lse)

    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        whole = None if cotangents.lse is not None else _whole(inputs, spec, backward=True)
        if whole is None or (not spec.partial and too_coarse(result)):
            self.core.backward(inputs, result, cotangents, grads, spec, sums)
            return
        kernel, seen = whole
        dout = cotangents.out if cotangents.out.stride(3) == 1 else cotangents.out.contiguous()
        others = (tensor.transpose(1, 2) for tensor in (*result, dout))
        for grad, found in zip(grads, kernel.backward(seen, *others), strict=True):
            fill(grad, found.transpose(1, 2))


def _in_batches(raw: Tensor, norm: Affine | None, spec: Spec) -> Iterator[tuple[Rows, Transformed]]:
    """Consecutive tokens of all samples, so that only a batch is ever held in float32."""
    samples, tokens = raw.shape[:2]
    step = max(1, batch_tokens(raw) // samples)
    for start in range(0, tokens, step):
        rows = Rows(slice(0, samples), start, 1, min(step, tokens - start), None)
        angles = None if spec.rotary is None else Angles.of(spec.rotary, rows)
        yield rows, Transformed(rows.take(raw), norm, spec, angles)


def _whole(inputs: QKV, spec: Spec, backward: bool) -> tuple[sdpa.Kernel, QKV] | None:
    """PyTorch's kernel and its inputs, if it can take the call in one piece, with no gather."""
    q, k, v = inputs
    walk = spec.walk
    in_order = walk.groups.rows is None and walk.key_groups.rows is None
    if not (spec.features <= WHOLE_FEATURES and in_order and q.numel() and k.numel()):
        return None
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    seen = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    kernel = fused_kernel(seen, spec, backward)
    return None if kernel is None else (kernel, seen)


def _attend_whole(inputs: QKV, spec: Spec) -> Attended | None:
    """The results with the strides that PyTorch's kernel gave them, if it could take the call."""
    whole = _whole(inputs, spec, backward=False)
    found = whole and whole[0].forward(whole[1])
    return Attended(found[0].transpose(1, 2), found[1].transpose(1, 2)) if found else None
