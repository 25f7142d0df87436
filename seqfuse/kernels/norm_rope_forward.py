"""RMSNorm and RoPE of q or of k, in a pass of their own before attention."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import (
    load_head,
    store_head,
    widen,
)
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import transformed
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import angles_of, hold_angles
from seqfuse.kernels.device.tokens import consecutive, head_shares, own_heads
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile


@kernel
def norm_rope_forward(
    raw: Strided,
    out: Strided,
    weight: tl.tensor,
    qk_transform: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    tile, first, end = own_heads(heads)
    tokens = consecutive(tile, samples, length, BLOCK_M)
    held = hold_angles(qk_transform, tokens, shape, False)
    for head in tl.range(first, end):
        x = widen(load_head(raw, tokens, head, shape))
        angles = angles_of(held, qk_transform, tokens, head, shape, False)
        x = transformed(
            x, weight, angles, qk_transform, tokens, shape, raw.data.dtype.element_ty, False
        )
        store_head(out, tokens, head, shape, x)


def launch(raw: Tensor, out: Tensor, weight: Tensor | None, qk_transform: Transform) -> Launch:
    """The launch that normalises `raw` with `weight`, if there is one, and rotates it to `out`."""
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("norm_rope_forward", raw)
    programs = ceil_div(samples * length, tile.rows) * head_shares(heads)
    shared = weight, qk_transform, operands.head_shape(head_dim), samples, length, heads
    return Launch(norm_rope_forward, tile, programs, (strided(raw), strided(out), *shared))
