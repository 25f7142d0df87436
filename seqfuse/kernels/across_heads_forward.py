"""A norm across heads and RoPE, of q or of k, in one pass.

The rows of a tile are the heads of one token, so each value is read once. A program goes through
`BLOCK_M` tokens, with the norm's parameters in registers.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import load_head, store_head, widen
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import affine, load_by_head, standardised
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import rotated, token_angles
from seqfuse.kernels.device.tokens import heads_of_token
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile
from seqfuse.kernels.runtime.tiles import head_rows
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import Spec


@kernel
def across_heads_forward(
    raw: Strided,
    out: Strided,
    weight: tl.tensor,
    bias: tl.tensor,
    qk_transform: Transform,
    shape: HeadShape,
    tokens: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    head, first = tl.arange(0, HEAD_ROWS), tl.program_id(0) * BLOCK_M
    weights = load_by_head(weight, head, shape, HEADS)
    biases = load_by_head(bias, head, shape, HEADS)
    for index in tl.range(first, tl.minimum(first + BLOCK_M, tokens), num_stages=3):
        token = heads_of_token(index, length, head < HEADS)
        x = widen(load_head(raw, token, head, shape))
        x, _ = standardised(x, qk_transform, token, shape, HEADS, False)
        x = affine(x, weights, biases)
        if qk_transform.rope is not None:
            angles = token_angles(qk_transform, index, length, head, shape, HEADS)
            x = rotated(x, angles, qk_transform, shape, raw.data.dtype.element_ty)
        store_head(out, token, head, shape, x)


def launch(raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> Launch:
    """The launch that normalises each token of `raw`, and rotates it to `out`."""
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("across_heads_forward", raw, head_rows(heads))
    sizes = operands.head_shape(head_dim), samples * length, length, heads, head_rows(heads)
    arguments = strided(raw), strided(out), *operands.one_side(norm, spec), *sizes
    return Launch(across_heads_forward, tile, ceil_div(samples * length, tile.rows), arguments)
