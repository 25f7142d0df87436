"""Norm, RoPE and attention for short groups: a program does a few heads of one tile."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    load_head,
    widen,
)
from seqfuse.kernels.device.language import hidden_zero, kernel
from seqfuse.kernels.device.norm import K_SIDE, Q_SIDE, transformed
from seqfuse.kernels.device.operands import (
    HeadShape,
    PackedMasks,
    Packing,
    Strided,
    Transform,
    strided,
)
from seqfuse.kernels.device.rope import Angles, angles_of, hold_angles
from seqfuse.kernels.device.scores import Scoring
from seqfuse.kernels.device.short_groups import (
    as_keys,
    attend_packed,
    shared_arguments,
    tile_count,
)
from seqfuse.kernels.device.tokens import (
    head_shares,
    own_heads,
    packed_groups,
)
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.kernels.runtime.tiles import Tile
from seqfuse.layout.spec import Spec


@kernel
def short_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    qk_transform: Transform,
    masks: PackedMasks,
    packing: Packing,
    shape: HeadShape,
    scoring: Scoring,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    number, first, end = own_heads(heads)
    tile = packed_groups(packing, number, 0, BLOCK_M)
    # On a small tile the angles stay in registers, and the next head loads while this one works.
    ROOMY: tl.constexpr = BLOCK_M <= 64 and shape.SMALL and Q.data.dtype.element_ty != tl.float32
    held: Angles = ()
    if ROOMY:
        held = hold_angles(qk_transform, tile.tokens, shape, False)
    PLAIN: tl.constexpr = masks.bias is None and masks.drop is None and masks.numbers is None
    PIPELINED: tl.constexpr = ROOMY and PLAIN and (qk_transform.rope is None or len(held) > 0)
    for head in tl.range(first, end, num_stages=2 if PIPELINED else 1, disable_licm=not PIPELINED):
        if not PIPELINED:
            tile = packed_groups(packing, number, hidden_zero(head), BLOCK_M)
        tokens, keys = tile.tokens, as_keys(tile, masks)
        q, k = load_head(Q, tokens, head, shape), load_head(K, keys, head, shape)
        angles = angles_of(held, qk_transform, tokens, head, shape, False)
        q = transformed(widen(q), Q_SIDE, angles, qk_transform, tokens, shape, q[0].dtype, False)
        k = transformed(widen(k), K_SIDE, angles, qk_transform, keys, shape, k[0].dtype, False)
        v = load_head(V, keys, head, shape)
        again = packed_groups(packing, number, hidden_zero(head, True), BLOCK_M)
        attend_packed(q, k, v, out, lse, again, head, masks, shape, scoring, PRECISION)


def launch(
    inputs: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, spec: Spec, tile: Tile
) -> Launch:
    """The launch that fills `out` and `lse` from the raw q, k and v."""
    q = inputs[0]
    programs = tile_count(q.shape[0], spec.groups, tile) * head_shares(q.shape[2])
    arguments = *map(strided, (*inputs, out, lse)), *shared_arguments(q, spec)
    return Launch(short_forward, tile, programs, arguments)
