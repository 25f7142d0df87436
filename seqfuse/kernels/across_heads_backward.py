"""The gradient of `across_heads_forward`, in one pass and with the same tiles."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import (
    added,
    channels,
    load_head,
    product,
    store_head,
    widen,
    zero_head,
)
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import load_by_head, new_partials, standardised, standardised_back
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import rotated_back, token_angles
from seqfuse.kernels.device.tokens import heads_of_token
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile
from seqfuse.kernels.runtime.tiles import head_rows
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import Spec


@kernel
def across_heads_backward(
    raw: Strided,
    grad: Strided,
    partials: tl.tensor,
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
    dweight, dbias = zero_head(shape, HEAD_ROWS), zero_head(shape, HEAD_ROWS)
    for index in tl.range(first, tl.minimum(first + BLOCK_M, tokens), num_stages=3):
        token = heads_of_token(index, length, head < HEADS)
        x, dx = load_head(raw, token, head, shape), widen(load_head(grad, token, head, shape))
        if qk_transform.rope is not None:
            angles = token_angles(qk_transform, index, length, head, shape, HEADS)
            dx = rotated_back(dx, angles, qk_transform, shape, raw.data.dtype.element_ty)
        unit, inverse = standardised(widen(x), qk_transform, token, shape, HEADS, False)
        dweight = added(dweight, product(dx, unit))
        if bias is not None:
            dbias = added(dbias, dx)
        # Its sum over the token needs every thread's values, so all are read before the store.
        dx = product(dx, weights)
        dx = standardised_back(dx, unit, inverse, qk_transform, token, shape, HEADS, False)
        store_head(grad, token, head, shape, dx)

    WIDTH: tl.constexpr = HEADS * shape.DIM
    slot = tl.program_id(0).to(tl.int64) * ((1 if bias is None else 2) * WIDTH)
    at, c = partials + slot + head[:, None] * shape.DIM, channels(shape)
    for i in tl.static_range(len(c)):
        mask = (head[:, None] < HEADS) & (c[i] < shape.DIM)
        tl.store(at + c[i], dweight[i], mask=mask)
        if bias is not None:
            tl.store(at + WIDTH + c[i], dbias[i], mask=mask)


def launch(
    raw: Tensor, grad: Tensor, norm: Affine | None, spec: Spec
) -> tuple[Launch, Tensor | None]:
    """The launch that turns `grad` into the gradient of `raw`, in place.

    Also returns the partial sums of the norm's gradients that it will fill.
    """
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("across_heads_backward", raw, head_rows(heads))
    programs = ceil_div(samples * length, tile.rows)
    partials = new_partials(norm, programs)
    sizes = operands.head_shape(head_dim), samples * length, length, heads, head_rows(heads)
    arguments = strided(raw), strided(grad), partials, *operands.one_side(norm, spec), *sizes
    return Launch(across_heads_backward, tile, programs, arguments), partials
