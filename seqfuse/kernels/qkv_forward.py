"""The QKV projection, one key head at a time, with norm and RoPE in its epilogue."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import kernel, opaque
from seqfuse.kernels.device.norm import Q_SIDE
from seqfuse.kernels.device.operands import HeadShape, Linear, Strided, Transform, optional
from seqfuse.kernels.device.projection import (
    Projected,
    project_keys,
    project_side,
    project_together,
    qkv_layers,
    shared_epilogue,
)
from seqfuse.kernels.device.tokens import afresh, consecutive
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile, precision
from seqfuse.layout.spec import Spec


@kernel
def qkv_forward(
    X: Strided,
    q_layer: Linear,
    k_layer: Linear,
    v_layer: Linear,
    wanted: Projected,
    qk_transform: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    key_heads: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head = tl.program_id(0) % key_heads
    tokens = consecutive(tl.program_id(0) // key_heads, samples, length, BLOCK_M)
    if q_layer.PACKED:
        q, k, v = project_together(X, q_layer, tokens, head, shape, PRECISION, BLOCK_K)
        shared_epilogue(q, k, v, wanted, (), qk_transform, afresh(tokens, head), head, shape)
    else:
        project_keys(
            X, k_layer, v_layer, wanted, qk_transform, tokens, head, shape, PRECISION, BLOCK_K
        )
        Q_PER_KV: tl.constexpr = q_layer.OUTPUTS // k_layer.OUTPUTS
        for number in tl.range(0, Q_PER_KV, disable_licm=True, num_stages=1):
            query = opaque(head * Q_PER_KV + number)
            project_side(
                X,
                q_layer,
                Q_SIDE,
                wanted.raw_q,
                wanted.q,
                qk_transform,
                afresh(tokens, query),
                query,
                shape,
                PRECISION,
                BLOCK_K,
            )


def launch(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    raw: tuple[Tensor, Tensor] | None,
    qkv: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
) -> Launch:
    """The launch that projects `x[B, tokens, C]` into `qkv`, by `layers` as in `qkv_layers`.

    `raw` gets q and k as they are before norm and RoPE.
    """
    q, k, v = qkv
    samples, length, key_heads, head_dim = k.shape
    tile = choose_tile("qkv_forward", q)
    arguments = (
        operands.as_one_head(x),
        *qkv_layers(layers),
        Projected(*map(optional, (*(raw or (None, None)), v, q, k))),
        operands.transform(spec),
        operands.head_shape(head_dim),
        *(samples, length, key_heads, precision(x)),
    )
    return Launch(qkv_forward, tile, ceil_div(samples * length, tile.rows) * key_heads, arguments)
