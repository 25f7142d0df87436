"""QKV projection, norm, RoPE, attention and output projection of short groups in one launch.

A program takes a tile of whole groups through every head, then projects the result. Attention's
output passes through memory, where training needs it anyway: an accumulator for the projection
would not fit the registers, and atomics across heads would move more than the layer does.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import device, hidden_zero, kernel, opaque, rounded
from seqfuse.kernels.device.linear import project
from seqfuse.kernels.device.norm import Q_SIDE
from seqfuse.kernels.device.operands import (
    HeadShape,
    Linear,
    PackedMasks,
    Packing,
    Strided,
    Transform,
    as_one_head,
    optional,
    strided,
)
from seqfuse.kernels.device.projection import (
    Projected,
    project_keys,
    project_side,
    project_together,
    qkv_layers,
    shared_epilogue,
)
from seqfuse.kernels.device.rope import Angles, hold_angles
from seqfuse.kernels.device.scores import Scoring
from seqfuse.kernels.device.short_groups import (
    as_columns,
    attend_packed,
    shared_arguments,
    tile_count,
)
from seqfuse.kernels.device.tokens import Packed, address, packed_groups
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.kernels.runtime.tiles import Tile
from seqfuse.layout.spec import Spec


@device
def own_tile(packing: Packing, counter: tl.tensor, BLOCK_M: tl.constexpr) -> Packed:
    """This program's tile of groups.

    It is worked out anew for each stage: kept, its addresses, masks and columns would spill.
    """
    tile = packed_groups(packing, tl.program_id(0), hidden_zero(counter), BLOCK_M)
    return Packed(tile.tokens, tile.size, tile.index, tile.entry, as_columns(tl.arange(0, BLOCK_M)))


@kernel
def block_forward(
    X: Strided,
    q_layer: Linear,
    k_layer: Linear,
    v_layer: Linear,
    out_layer: Linear,
    Y: Strided,
    wanted: Projected,
    lse: Strided,
    out: Strided,
    qk_transform: Transform,
    masks: PackedMasks,
    packing: Packing,
    shape: HeadShape,
    scoring: Scoring,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    held: Angles = ()
    # Training's stores, a bias and dropout each need the registers that the angles would take.
    PLAIN: tl.constexpr = masks.bias is None and masks.drop is None and masks.numbers is None
    if q_layer.PACKED and lse is None and PLAIN:
        held = hold_angles(qk_transform, own_tile(packing, heads, BLOCK_M).tokens, shape, True)
    KEY_WIDTH: tl.constexpr = out_layer.INPUTS if q_layer.PACKED else k_layer.OUTPUTS
    Q_PER_KV: tl.constexpr = out_layer.INPUTS // KEY_WIDTH
    for number in tl.range(0, KEY_WIDTH // shape.DIM, disable_licm=True, num_stages=1):
        head = opaque(tl.cast(number, tl.int32))  # or each tensor would get a running pointer
        tokens = own_tile(packing, head, BLOCK_M).tokens
        if q_layer.PACKED:
            q, k, v = project_together(X, q_layer, tokens, head, shape, PRECISION, BLOCK_K)
            if lse is not None:  # training stores q, k and v
                tokens = own_tile(packing, head, BLOCK_M).tokens
            q, k = shared_epilogue(q, k, v, wanted, held, qk_transform, tokens, head, shape)
            tile = own_tile(packing, head, BLOCK_M)
            attend_packed(q, k, v, out, lse, tile, head, masks, shape, scoring, PRECISION)
        else:
            k, v = project_keys(
                X, k_layer, v_layer, wanted, qk_transform, tokens, head, shape, PRECISION, BLOCK_K
            )
            for offset in tl.range(0, Q_PER_KV, disable_licm=True, num_stages=1):
                query = opaque(head * Q_PER_KV + offset)
                rows = own_tile(packing, query, BLOCK_M).tokens
                q = project_side(
                    X,
                    q_layer,
                    Q_SIDE,
                    wanted.raw_q,
                    wanted.q,
                    qk_transform,
                    rows,
                    query,
                    shape,
                    PRECISION,
                    BLOCK_K,
                )
                tile = own_tile(packing, query, BLOCK_M)
                attend_packed(q, k, v, out, lse, tile, query, masks, shape, scoring, PRECISION)

    tl.debug_barrier()  # each thread goes on to read rows that others stored
    tokens = own_tile(packing, heads, BLOCK_M).tokens
    target = address(Y, tokens, 0)[:, None]
    for first in tl.range(0, out_layer.OUTPUTS, BLOCK_N):
        feature = (first + tl.arange(0, BLOCK_N))[None, :]
        y = project(out, tokens, out_layer, feature, PRECISION, BLOCK_K)
        mask = tokens.valid[:, None] & (feature < out_layer.OUTPUTS)
        tl.store(target + feature, rounded(y, Y.data.dtype.element_ty), mask=mask)


def launch(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    out_layer: tuple[Tensor, Tensor | None],
    y: Tensor,
    saved: tuple[Tensor, Tensor, Tensor, Tensor] | None,
    out: Tensor,
    spec: Spec,
    tile: Tile,
) -> Launch:
    """The launch that fills `y` and `out`, and in training `saved`: raw q and k, v and lse.

    `layers` are as in `qkv_layers`.
    """
    raw_q, raw_k, v, lse = map(optional, saved or (None,) * 4)
    arguments = (
        as_one_head(x),
        *qkv_layers(layers),
        operands.linear_layer(*out_layer),
        as_one_head(y),
        Projected(raw_q, raw_k, v),
        lse,
        strided(out),
        *shared_arguments(out, spec),
    )
    return Launch(block_forward, tile, tile_count(x.shape[0], spec.groups, tile), arguments)
