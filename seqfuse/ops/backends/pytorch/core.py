"""Attention in torch ops, one batch of groups at a time: gather, norm, RoPE, attend, scatter."""

from collections.abc import Iterator

import torch
from torch import Tensor

from seqfuse.layout.spec import SPARSE, TRANSFORMS, Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents, too_coarse
from seqfuse.ops.backends.pytorch import gathered, sdpa
from seqfuse.ops.backends.pytorch.blockwise import Blockwise
from seqfuse.ops.backends.pytorch.group_batches import GroupBatch, Rows, group_batches
from seqfuse.ops.backends.pytorch.group_masks import GroupMasks
from seqfuse.ops.backends.pytorch.norm_rope import Angles, Transformed
from seqfuse.ops.options import LSE_GRADIENT
from seqfuse.ops.projections import QKV

# Elements of q in one batch. On a CPU a batch stays in the cache from the gather to the scatter; on
# a GPU it is large enough to hide its launches.
BATCH_ON_CPU, BATCH_ON_GPU = 1 << 17, 1 << 26


# What the batches take care of, before a kernel of PyTorch's sees them.
AROUND_KERNEL = TRANSFORMS | {"window", "key_lengths", "packed keys", "return_lse", LSE_GRADIENT}
FUSED_FEATURES = sdpa.FEATURES | AROUND_KERNEL


class TorchCore:
    """A `Core` that also does norm and RoPE, while each batch is in the cache."""

    features = Blockwise.features | AROUND_KERNEL | SPARSE | {"cache"}

    def forward(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        if spec.walk.sparse is not None:
            gathered.forward(inputs, result, spec)
            return
        if (index := _unpacking(spec)) is not None:
            inputs = inputs[0], inputs[1][0, index], inputs[2][0, index]
        for batch in batches(inputs[0], spec):
            rows = batch.queries
            if batch.keys.size == 0:
                result.out[rows.samples], result.lse[rows.samples] = 0, float("-inf")
                continue
            _, _, seen = _gather(inputs, spec, batch)
            kernel = fused_kernel(seen, spec, backward=False)
            fused = kernel.forward(seen) if kernel else None
            out, lse = fused or _blockwise(seen, spec, rows).forward()
            rows.put(result.out, _by_token(out, rows))
            rows.put(result.lse, _by_token(lse, rows))

    def backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        if spec.walk.sparse is not None:
            gathered.backward(inputs, result, cotangents, grads, spec, sums)
            return
        if spec.key_ranges is not None:  # some keys are in no batch
            grads[1].zero_()
            grads[2].zero_()
        packed = grads[1:]
        fusable = cotangents.lse is None and (spec.partial or not too_coarse(result))
        if (index := _unpacking(spec)) is not None:
            inputs = inputs[0], inputs[1][0, index], inputs[2][0, index]
            grads = grads[0], torch.empty_like(inputs[1]), torch.empty_like(inputs[2])
        for batch in batches(inputs[0], spec):
            rows, keys = batch
            if keys.size == 0:
                grads[0][rows.samples] = 0
                continue
            q, k, seen = _gather(inputs, spec, batch)
            dout = _by_head(rows.take(cotangents.out))
            dlse = None if cotangents.lse is None else _by_head(rows.take(cotangents.lse))
            kernel = fused_kernel(seen, spec, backward=True) if fusable else None
            saved = None
            if kernel or spec.partial:
                saved = Attended(*(_by_head(rows.take(tensor)) for tensor in result))
            if kernel and saved:
                dq, dk, dv = kernel.backward(seen, *saved, dout)
            else:
                dq, dk, dv = _blockwise(seen, spec, rows).backward(saved, dout, dlse, sums)
            rows.put(grads[0], q.backward(_by_token(dq, rows), sums.norms.q))
            keys.put(grads[1], k.backward(_by_token(dk, keys), sums.norms.k))
            keys.put(grads[2], _by_token(dv, keys))
        if index is not None:
            for total, grad in zip(packed, grads[1:], strict=True):
                total[0].index_add_(0, index.flatten(), grad.flatten(0, 1))


def _blockwise(inputs: QKV, spec: Spec, rows: Rows) -> Blockwise:
    return Blockwise(inputs, spec, GroupMasks(spec, rows, inputs[0].device))


def _unpacking(spec: Spec) -> Tensor | None:
    """Each sample's rows of packed keys, if their lengths are on a GPU and cannot be sliced by."""
    ranges, keys = spec.key_ranges, spec.key_groups.longest
    if ranges is None or ranges.starts is None or ranges.known is not None:
        return None
    return (ranges.starts[:, None] + torch.arange(keys, device=ranges.starts.device)) % keys


def batch_tokens(q: Tensor) -> int:
    """How many tokens of `q[B, L, heads, D]` make a batch."""
    elements = BATCH_ON_CPU if q.device.type == "cpu" else BATCH_ON_GPU
    return max(1, elements // (q.shape[2] * q.shape[3]))


def batches(q: Tensor, spec: Spec) -> Iterator[GroupBatch]:
    return group_batches(spec, q.shape[0], min(batch_tokens(q), sdpa.CUDA_GRID_LIMIT))


def _transformed(
    q: Tensor, k: Tensor, spec: Spec, batch: GroupBatch
) -> tuple[Transformed, Transformed]:
    q_angles = k_angles = None
    if spec.rotary is not None:
        q_angles = Angles.of(spec.rotary, batch.queries)
        k_angles = q_angles if batch.keys == batch.queries else Angles.of(spec.rotary, batch.keys)
    return (
        Transformed(batch.queries.take(q), spec.norms.q, spec, q_angles),
        Transformed(batch.keys.take(k), spec.norms.k, spec, k_angles),
    )


def _gather(inputs: QKV, spec: Spec, batch: GroupBatch) -> tuple[Transformed, Transformed, QKV]:
    """The batch's q and k through norm and RoPE, and all three as `[N, heads, L, D]`."""
    q, k = _transformed(inputs[0], inputs[1], spec, batch)
    return q, k, (_by_head(q.value()), _by_head(k.value()), _by_head(batch.keys.take(inputs[2])))


def fused_kernel(inputs: QKV, spec: Spec, backward: bool) -> sdpa.Kernel | None:
    """PyTorch's own kernel for `[N, heads, L, D]`, if one can do all that `spec` asks."""
    lengths_on_gpu = spec.key_ranges is not None and spec.key_ranges.known is None
    # With a single key they give q and k rounding noise, for a gradient that is exactly zero.
    if not spec.features <= FUSED_FEATURES or lengths_on_gpu or inputs[1].shape[2] == 1:
        return None
    return sdpa.kernel_for(inputs, spec.walk.causal, spec.scale, backward)


def _by_head(x: Tensor) -> Tensor:
    """`[samples, count, size, heads, ...]` as `[N, heads, size, ...]`, with dense channels."""
    if x.dim() == 5 and x.stride(4) != 1:
        x = x.contiguous()
    return x.flatten(0, 1).transpose(1, 2)


def _by_token(x: Tensor, rows: Rows) -> Tensor:
    """The reverse of `_by_head`."""
    return x.transpose(1, 2).unflatten(0, (-1, rows.count))
