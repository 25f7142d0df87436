"""QKV projection, norm, RoPE, attention and output projection of short groups in one launch.

A program takes a tile of whole groups through every head, then projects the result. Attention's
output passes through memory, where training needs it anyway: an accumulator for the projection
would not fit the registers, and atomics across heads would move more than the layer does.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands, short
from seqfuse.kernels.language import device, hidden_zero, kernel, opaque, rounded
from seqfuse.kernels.launch import launch
from seqfuse.kernels.linear import project
from seqfuse.kernels.operands import (
    HeadShape,
    Linear,
    PackedMasks,
    Packing,
    Strided,
    Transform,
    optional,
    strided,
)
from seqfuse.kernels.qkv import Projected, project_apart, project_together, shared_epilogue
from seqfuse.kernels.rope import Angles, hold_angles
from seqfuse.kernels.short import as_columns, attend_packed
from seqfuse.kernels.tiles import Tile
from seqfuse.kernels.tokens import Packed, address, packed_groups
from seqfuse.layout.spec import Spec


@device
def own_tile(packing: Packing, counter: tl.tensor, ROWS: tl.constexpr) -> Packed:
    """Worked out anew for each stage: kept, its addresses, masks and columns would spill."""
    tile = packed_groups(packing, tl.program_id(0), hidden_zero(counter), ROWS)
    return Packed(tile.tokens, tile.size, tile.index, tile.entry, as_columns(tl.arange(0, ROWS)))


@kernel
def block_forward(
    X: Strided,
    qkv_layer: Linear,
    out_layer: Linear,
    Y: Strided,
    wanted: Projected,
    lse: Strided,
    out: Strided,
    how: Transform,
    masks: PackedMasks,
    packing: Packing,
    shape: HeadShape,
    scale: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    held: Angles = ()
    # Training's stores, a bias and dropout each need the registers that the angles would take.
    if shape.SMALL and lse is None and masks.bias is None and masks.drop is None:
        held = hold_angles(how, own_tile(packing, heads, ROWS).tokens, shape, True)
    for number in tl.range(0, out_layer.INPUTS // shape.DIM, disable_licm=True, num_stages=1):
        head = opaque(tl.cast(number, tl.int32))  # or each tensor would get a running pointer
        tokens = own_tile(packing, head, ROWS).tokens
        if shape.SMALL:
            q, k, v = project_together(X, qkv_layer, tokens, head, shape, PRECISION, STEP)
            if lse is not None:  # training stores q, k and v
                tokens = own_tile(packing, head, ROWS).tokens
            q, k = shared_epilogue(q, k, v, wanted, held, how, tokens, head, shape)
        else:
            q, k, v = project_apart(X, qkv_layer, wanted, how, tokens, head, shape, PRECISION, STEP)
        tile = own_tile(packing, head, ROWS)
        attend_packed(q, k, v, out, lse, tile, head, masks, shape, scale, PRECISION)

    tl.debug_barrier()  # each thread goes on to read rows that others stored
    tokens = own_tile(packing, heads, ROWS).tokens
    target = address(Y, tokens, 0)[:, None]
    for first in tl.range(0, out_layer.OUTPUTS, COLUMNS):
        feature = (first + tl.arange(0, COLUMNS))[None, :]
        y = project(out, tokens, out_layer, feature, PRECISION, STEP)
        mask = tokens.valid[:, None] & (feature < out_layer.OUTPUTS)
        tl.store(target + feature, rounded(y, Y.data.dtype.element_ty), mask=mask)


def forward(
    x: Tensor,
    qkv_layer: tuple[Tensor, Tensor | None],
    out_layer: tuple[Tensor, Tensor | None],
    y: Tensor,
    saved: tuple[Tensor, Tensor, Tensor, Tensor] | None,
    out: Tensor,
    spec: Spec,
    tile: Tile,
) -> None:
    """Fill `y` and the contiguous `out`; for training also `saved`: raw q and k, v and lse."""
    raw_q, raw_k, v, lse = map(optional, saved or (None,) * 4)
    launch(
        block_forward,
        tile,
        short.tile_count(x.shape[0], spec.groups, tile),
        strided(x[:, :, None]),
        operands.linear_layer(*qkv_layer),
        operands.linear_layer(*out_layer),
        strided(y[:, :, None]),
        Projected(raw_q, raw_k, v),
        lse,
        strided(out),
        *short.shared_arguments(out, spec),
    )
