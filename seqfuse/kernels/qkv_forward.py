"""The QKV projection, one head at a time, with norm and RoPE in its epilogue."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.operands import HeadShape, Linear, Strided, Transform, optional
from seqfuse.kernels.device.projection import (
    Projected,
    project_apart,
    project_together,
    shared_epilogue,
)
from seqfuse.kernels.device.tokens import afresh, consecutive
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile, precision
from seqfuse.layout.spec import Spec


@kernel
def qkv_forward(
    X: Strided,
    layer: Linear,
    wanted: Projected,
    qk_transform: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head = tl.program_id(0) % heads
    tokens = consecutive(tl.program_id(0) // heads, samples, length, BLOCK_M)
    if shape.SMALL:
        q, k, v = project_together(X, layer, tokens, head, shape, PRECISION, BLOCK_K)
        shared_epilogue(q, k, v, wanted, (), qk_transform, afresh(tokens, head), head, shape)
    else:
        project_apart(X, layer, wanted, qk_transform, tokens, head, shape, PRECISION, BLOCK_K)


def launch(
    x: Tensor,
    layer: tuple[Tensor, Tensor | None],
    raw: tuple[Tensor, Tensor] | None,
    qkv: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
) -> Launch:
    """The launch that projects `x[B, tokens, C]` into `qkv`.

    `raw` gets q and k as they are before norm and RoPE.
    """
    q, k, v = qkv
    samples, length, heads, head_dim = q.shape
    tile = choose_tile("qkv_forward", q)
    arguments = (
        operands.as_one_head(x),
        operands.linear_layer(*layer),
        Projected(*map(optional, (*(raw or (None, None)), v, q, k))),
        operands.transform(spec),
        operands.head_shape(head_dim),
        *(samples, length, heads, precision(x)),
    )
    return Launch(qkv_forward, tile, ceil_div(samples * length, tile.rows) * heads, arguments)
