"""The gradient of `norm_rope_forward`, in a pass of its own after attention's backward."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import load_head, product, store_head, widen
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import (
    load_parameter,
    new_partials,
    standardised,
    standardised_back,
    store_partials,
)
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import angles_of, rotated_back, shared_angles
from seqfuse.kernels.device.tokens import HEADS_PER_PASS, consecutive, even_heads, head_shares
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import Spec


@kernel
def norm_rope_backward(
    raw: Strided,
    grad: Strided,
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    qk_transform: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    tile, first, end = even_heads(heads)
    tokens = consecutive(tile, samples, length, BLOCK_M)
    held = shared_angles(qk_transform, tokens, shape, False, True)
    weights = load_parameter(weight, shape, False)
    for head in tl.range(first, end):
        x = widen(load_head(raw, tokens, head, shape))
        dx = widen(load_head(grad, tokens, head, shape))
        if qk_transform.rope is not None:
            angles = angles_of(held, qk_transform, tokens, head, shape, False)
            dx = rotated_back(dx, angles, qk_transform, shape, raw.data.dtype.element_ty)
        if weight is not None:
            unit, inverse = standardised(x, qk_transform, tokens, shape, 0, False)
            store_partials(partials, tile * heads + head, dx, unit, bias, shape)
            dx = product(dx, weights)
            dx = standardised_back(dx, unit, inverse, qk_transform, tokens, shape, 0, False)
        tl.debug_barrier()  # every thread has read what is overwritten here
        store_head(grad, tokens, head, shape, dx)


def launch(
    raw: Tensor, grad: Tensor, norm: Affine | None, spec: Spec
) -> tuple[Launch, Tensor | None]:
    """The launch that turns `grad` into the gradient of `raw`, in place.

    Also returns the partial sums of the norm's gradients that it will fill.
    """
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("norm_rope_backward", raw)
    tiles = ceil_div(samples * length, tile.rows)
    partials, programs = (
        new_partials(norm, tiles * heads),
        tiles * head_shares(heads, HEADS_PER_PASS),
    )
    shared = *operands.one_side(norm, spec), operands.head_shape(head_dim), samples, length, heads
    arguments = strided(raw), strided(grad), partials, *shared
    return Launch(norm_rope_backward, tile, programs, arguments), partials
