"""QKV projection, norm, RoPE, attention and output projection of short groups in one launch.

A program takes a tile of whole groups through every head, then projects the result. Attention's
output passes through memory, where training needs it anyway: an accumulator for the projection
would not fit the registers, and atomics across heads would move more than the layer does.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands, short
from seqfuse.kernels.language import device, kernel, rounded
from seqfuse.kernels.launch import launch
from seqfuse.kernels.linear import project
from seqfuse.kernels.operands import (
    GroupTables,
    HeadShape,
    Linear,
    PackedMasks,
    Strided,
    Transform,
    optional,
    strided,
)
from seqfuse.kernels.qkv import Projected, project_qkv
from seqfuse.kernels.short import as_columns, attend_packed
from seqfuse.kernels.tiles import Tile
from seqfuse.kernels.tokens import Packed, address, packed_afresh
from seqfuse.layout.spec import Spec


@device
def own_tile(
    tables: GroupTables,
    samples: tl.tensor,
    groups: tl.tensor,
    longest: tl.tensor,
    counter: tl.tensor,
    ROWS: tl.constexpr,
) -> Packed:
    """Worked out anew for each stage: kept, its addresses, masks and columns would spill."""
    tile = packed_afresh(tables, tl.program_id(0), samples, groups, longest, counter, ROWS)
    return Packed(tile.tokens, tile.size, tile.index, tile.entry, as_columns(tl.arange(0, ROWS)))


@kernel("samples", "groups", "longest", "heads")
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
    tables: GroupTables,
    shape: HeadShape,
    scale: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    longest: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    for head in tl.range(0, heads, disable_licm=True, num_stages=1):
        tile = own_tile(tables, samples, groups, longest, head, ROWS)
        q, k, v = project_qkv(X, qkv_layer, wanted, how, tile.tokens, head, shape, PRECISION, STEP)
        tile = own_tile(tables, samples, groups, longest, head, ROWS)
        attend_packed(q, k, v, out, lse, tile, head, masks, shape, scale, PRECISION)

    tl.debug_barrier()  # each thread goes on to read rows that others stored
    tokens = own_tile(tables, samples, groups, longest, heads, ROWS).tokens
    source, target = address(out, tokens, 0), address(Y, tokens, 0)[:, None]
    for first in tl.range(0, out_layer.OUTPUTS, COLUMNS):
        feature = (first + tl.arange(0, COLUMNS))[None, :]
        y = project(source, tokens.valid, out_layer, feature, PRECISION, STEP)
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
