"""The calls whose launches are compiled: the workloads, and each option of the kernels."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import seqfuse
from bench.problem import as_tuple
from bench.workloads import FULL_SIZE, Workload
from seqfuse.layout.groups import equal_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.qk_norm import Norms
from seqfuse.layout.spec import Dropout, Rotary, Spec, SpecGrads
from seqfuse.ops import attention_op, block_op
from seqfuse.ops.backends.base import Cotangents, RunningSoftmax, new_attended
from seqfuse.ops.backends.triton_backends import FusedBackend, TritonBackend
from seqfuse.ops.projections import Linear

Call = Callable[[torch.dtype], None]


@contextlib.contextmanager
def real_ops_on_meta() -> Iterator[None]:
    """Skip the dispatcher, which would hand meta tensors to the ops' fakes."""
    with contextlib.ExitStack() as stack:
        for op in (attention_op.OP, block_op.OP, block_op.SEPARATE_OP, block_op.JOINT_OP):
            stack.enter_context(mock.patch.object(op, "forward_op", op.run_forward))
            stack.enter_context(mock.patch.object(op, "backward_op", op.run_backward))
        yield


def meta(*shape: int, dtype: torch.dtype, grad: bool = True) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def backward(*outputs: torch.Tensor) -> None:
    torch.autograd.backward(outputs, [output.new_empty(output.shape) for output in outputs])


def layer(workload: Workload, dtype: torch.dtype, dropout: float = 0.0, **options: Any) -> None:
    """Training on both Triton backends, and inference on `fused`."""
    module, x = workload.layer("meta", dtype), meta(*workload.shape, dtype=dtype)
    module.dropout, module.causal = dropout, options.pop("causal", False)
    module.softcap = options.pop("softcap", None)
    options = {"rope": workload.tables("meta")} | options
    for backend in ("fused", "triton"):
        with seqfuse.use_backend(backend):
            backward(*as_tuple(module(x, **options)))
    with seqfuse.use_backend("fused"), torch.no_grad():
        module(x, **options)


def attention(
    dtype: torch.dtype,
    length: int = 4096,
    head_dim: int = 72,
    key_heads: int = 16,
    bias: Callable[[torch.dtype], torch.Tensor] | None = None,
    **options: Any,
) -> None:
    q, k = (meta(2, length, heads, head_dim, dtype=dtype) for heads in (16, key_heads))
    with seqfuse.use_backend("triton"):
        result = seqfuse.attention(q, k, k, bias=bias and bias(dtype), **options)
    backward(*(result if isinstance(result, tuple) else [result]))


def grouped_heads(dtype: torch.dtype, window: tuple[int, ...] | None) -> None:
    """Four query heads of 64 to a key head, with separate weights and a layer norm."""
    x, out = meta(2, 1024, 16, 2048, dtype=dtype), meta(2048, 2048, dtype=dtype)
    weights = [meta(rows, 2048, dtype=dtype) for rows in (2048, 512, 512)]
    weight, bias = meta(64, dtype=dtype), meta(64, dtype=dtype)
    options: Any = {
        "qk_norm": seqfuse.QKNorm(weight, weight, kind="layer", q_bias=bias, k_bias=bias),
        "rope": seqfuse.Rope.axial((1024, 16), (32, 32), device="meta"),
    }
    with seqfuse.use_backend("fused"):
        backward(
            seqfuse.attention_block(
                x, weights, None, out, None, 32, num_kv_heads=8, window=window, **options
            )
        )


def sparse(
    dtype: torch.dtype,
    pattern: Any,
    grid: tuple[int, ...] = (30, 48, 80),
    head_dim: int = 128,
    text: int = 0,
    **biases: Callable[[torch.dtype], torch.Tensor],
) -> None:
    q = meta(1, math.prod(grid) + text, 8, head_dim, dtype=dtype)
    options: Any = {name: make(dtype) for name, make in biases.items()}
    options |= {"pattern": pattern, "causal": isinstance(pattern, seqfuse.Packed)}
    with seqfuse.use_backend("triton"):
        backward(*as_tuple(seqfuse.attention(q, q, q, grid=grid, replicated=(0, text), **options)))


def swin(dtype: torch.dtype) -> None:
    """The third stage of Swin-B, shifted."""
    module = seqfuse.nn.SelfAttention(512, 16, window=(7, 7), shift=(4, 4), device="meta")
    x, table = meta(64, 14, 14, 512, dtype=dtype), meta(16, 13, 13, dtype=dtype)
    with seqfuse.use_backend("fused"):
        backward(module.to(dtype)(x, relative_bias=table))


def cross_attention(dtype: torch.dtype) -> None:
    module = seqfuse.nn.CrossAttention(1152, 16, device="meta", dtype=dtype)
    x, text = meta(2, 43200, 1152, dtype=dtype), meta(1, 420, 1152, dtype=dtype)
    with seqfuse.use_backend("triton"):
        backward(module(x, text, [300, 120]))


def head_shard(dtype: torch.dtype) -> None:
    """What one of 8 ranks launches under `heads`, in 2 chunks: one head, so rows of 216."""
    rows, packed = meta(5400, 1152, dtype=dtype, grad=False), meta(43200, 1, 3, 1, 72, dtype=dtype)
    weight, bias = meta(1728, 1152, dtype=dtype, grad=False), meta(1728, dtype=dtype, grad=False)
    project = FusedBackend().project
    project(rows, Linear(weight, bias), rows.new_empty(8, 5400, 216))
    project(rows, Linear(weight[:1152, :576].T), rows.new_empty(8, 5400, 72))
    project(rows[:, 576:], Linear(weight[:1152, 576:]), rows.new_empty(1, 5400, 1152), add=True)
    q, k, v = packed.transpose(0, 1).unbind(2)
    with seqfuse.use_backend("triton"):
        backward(seqfuse.attention(q, k, v, return_lse=False))  # type: ignore[arg-type]


def ring_step(dtype: torch.dtype) -> None:
    """Some keys with the dropout mask of all, their merge, and float32 sums through the norm."""
    q, k, v, dout, dq, dk, dv = (meta(1, 4096, 8, 72, dtype=dtype, grad=False) for _ in range(7))
    entries, weight = (meta(n, dtype=t, grad=False) for n, t in ((4096, torch.int32), (72, dtype)))
    groups, dropout = equal_groups(1, 4096), Dropout(0.1, entries[:2], 3, entries, 4099)
    backend, result = TritonBackend(), new_attended(q, q.shape)
    spec = Spec(Walk(groups, groups), 0.1, frozenset({"dropout_p"}), dropout=dropout, partial=True)
    backend.attend((q, k, v), result, spec)
    backend.merge(RunningSoftmax(q.float(), result.lse, result.lse), result, None)
    backend.attend_backward((q, k, v), result, Cotangents(dout), (dq, dk, dv), spec, SpecGrads())
    angles = meta(1, 4096, 1, 72, dtype=torch.float32, grad=False)
    spec = replace(
        spec,
        norms=Norms.of(weight, weight, None, None),
        rotary=Rotary(angles, angles, entries, False),
    )
    backend.transform_backward(q, k, dq.float(), dk.float(), spec, SpecGrads.zeros(spec, False))


def _mask(*shape: int) -> Callable[[torch.dtype], torch.Tensor]:
    return lambda _: meta(*shape, dtype=torch.bool, grad=False)


def _learned(*shape: int) -> Callable[[torch.dtype], torch.Tensor]:
    return lambda dtype: meta(*shape, dtype=dtype)


_TEMPORAL = FULL_SIZE["temporal-16"]
_TOKENS = replace(_TEMPORAL, batch=512, grid=(64,), window=None, rope=None)

WORKLOADS: dict[str, Call] = {name: partial(layer, w) for name, w in FULL_SIZE.items()}
OPTIONS: dict[str, Call] = {
    "windows-of-128": partial(layer, replace(_TEMPORAL, window=(2, 8, 8), rope=(24, 24, 24))),
    "short-layer-norm": partial(
        layer, replace(_TEMPORAL, qk_norm="layer", width=1920, heads=30, rope=(64, 0, 0))
    ),
    "grouped-heads": partial(grouped_heads, window=None),
    "short-grouped-heads": partial(grouped_heads, window=(1, -1)),
    "joint-samples": partial(layer, replace(FULL_SIZE["flux"], batch=2)),
    "neighborhood": partial(sparse, pattern=seqfuse.Neighborhood((18, 24, 24))),
    "sliding-tiles-and-text": partial(
        sparse,
        pattern=seqfuse.Neighborhood((18, 24, 24), (6, 8, 8)),
        text=256,
        bias=_mask(1, 1, 1, 30 * 48 * 80 + 256),
    ),
    "top-blocks": partial(sparse, pattern=seqfuse.TopBlocks((4, 4, 4), 0.125), grid=(16, 28, 52)),
    "packed": partial(sparse, pattern=seqfuse.Packed([3000, 1096]), grid=(4096,), head_dim=72),
    "relative-bias": partial(
        sparse,
        pattern=seqfuse.Sliding(6, 6),
        grid=(56, 56),
        head_dim=64,
        relative_bias=_learned(8, 13, 13),
        bias=_learned(1, 1, 1, 56 * 56),
    ),
    "swin": swin,
    "cross-attention": cross_attention,
    "head-shard": head_shard,
    "ring-step": ring_step,
    "causal-gqa-lse": partial(attention, causal=True, key_heads=4, return_lse=True),
    "boolean-bias": partial(attention, bias=_mask(2, 1, 4096, 4096)),
    "learned-bias": partial(attention, bias=_learned(16, 4096, 4096)),
    "padding-bias": partial(attention, bias=_mask(2, 1, 1, 4096), key_lengths=[4096, 100]),
    "dropout": partial(attention, dropout_p=0.1),
    "softcap": partial(attention, softcap=30.0),
    "short-softcap": partial(layer, _TEMPORAL, softcap=30.0),
    "short-masked": partial(
        layer,
        _TOKENS,
        dropout=0.1,
        causal=True,
        key_lengths=[50] * 512,
        bias=_mask(512, 1, 1, 64)(torch.bool),
    ),
}
