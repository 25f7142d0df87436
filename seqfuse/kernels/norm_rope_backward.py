"""The gradient of norm and RoPE, in a pass of its own after attention's backward."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import (
    load_head,
    store_head,
    widen,
)
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import new_partials, norm_gradient
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import angles_of, hold_angles, rotated_back
from seqfuse.kernels.device.tokens import consecutive, head_shares, own_heads
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile


@kernel
def norm_rope_backward(
    raw: Strided,
    grad: Strided,
    partials: tl.tensor,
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
        dx = widen(load_head(grad, tokens, head, shape))
        if qk_transform.rope is not None:
            angles = angles_of(held, qk_transform, tokens, head, shape, False)
            dx = rotated_back(dx, angles, qk_transform, shape, raw.data.dtype.element_ty)
        if weight is not None:
            slot = tile * heads + head
            dx = norm_gradient(
                dx, x, weight, partials, slot, qk_transform.eps, tokens, shape, False
            )
        tl.debug_barrier()  # every thread has read what is overwritten here
        store_head(grad, tokens, head, shape, dx)


def launch(
    raw: Tensor, grad: Tensor, weight: Tensor | None, qk_transform: Transform
) -> tuple[Launch, Tensor | None]:
    """The launch that turns `grad` into the gradient of `raw`, in place.

    Also returns the partial sums of the weight's gradient that it will fill.
    """
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("norm_rope_backward", raw)
    tiles = ceil_div(samples * length, tile.rows)
    partials = new_partials(weight, tiles * heads)
    shared = weight, qk_transform, operands.head_shape(head_dim), samples, length, heads
    arguments = strided(raw), strided(grad), partials, *shared
    return Launch(norm_rope_backward, tile, tiles * head_shares(heads), arguments), partials
