"""The norm of each head and RoPE, of q or of k, in a pass of their own before attention."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import load_head, store_head, widen
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.norm import affine, load_parameter, standardised
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.device.rope import angles_of, rotated, shared_angles
from seqfuse.kernels.device.tokens import HEADS_PER_PASS, consecutive, even_heads, head_shares
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.spec import Spec


@kernel
def norm_rope_forward(
    raw: Strided,
    out: Strided,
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
    weights, biases = load_parameter(weight, shape, False), load_parameter(bias, shape, False)
    for head in tl.range(first, end, num_stages=3):  # the next heads load while this one works
        x = widen(load_head(raw, tokens, head, shape))
        if weight is not None:
            x, _ = standardised(x, qk_transform, tokens, shape, 0, False)
            x = affine(x, weights, biases)
        if qk_transform.rope is not None:
            angles = angles_of(held, qk_transform, tokens, head, shape, False)
            x = rotated(x, angles, qk_transform, shape, raw.data.dtype.element_ty)
        store_head(out, tokens, head, shape, x)


def launch(raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> Launch:
    """The launch that normalises `raw`, if there is a `norm`, and rotates it to `out`."""
    samples, length, heads, head_dim = raw.shape
    tile = choose_tile("norm_rope_forward", raw)
    programs = ceil_div(samples * length, tile.rows) * head_shares(heads, HEADS_PER_PASS)
    shared = *operands.one_side(norm, spec), operands.head_shape(head_dim), samples, length, heads
    return Launch(norm_rope_forward, tile, programs, (strided(raw), strided(out), *shared))
