"""Attention for groups that fit one tile: several groups share it, each masked from the others.

One program does a tile's whole work for one head, norm and RoPE included, in either direction.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import (
    Head,
    accumulate,
    all_dots,
    load_head,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.language import device, hidden_zero, kernel, opaque, rounded
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.masks import (
    bias_address,
    exp_of,
    finite,
    in_score_units,
    kept_by_row,
    load_bias,
    log_sum_exp,
    undropped,
)
from seqfuse.kernels.norm_rope import add_partials, new_partials, transform_gradient, transformed
from seqfuse.kernels.operands import (
    DropoutArguments,
    GroupTables,
    HeadShape,
    PackedMasks,
    Strided,
    Transform,
    optional,
    strided,
)
from seqfuse.kernels.tiles import Tile
from seqfuse.kernels.tokens import Packed, Tokens, address, packed_afresh, packed_groups
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec, SpecGrads


@device
def as_columns(x: tl.tensor) -> tl.tensor:
    """A 32-bit value per token, [1, ROWS]. Each thread would work out 32 of them for itself."""
    return opaque(x.to(tl.int32, bitcast=True)).to(x.dtype, bitcast=True)[None, :]


@device
def as_keys(tile: Packed, masks: PackedMasks) -> Tokens:
    """The tile's tokens without those beyond `key_lengths`, where k and v may hold anything."""
    tokens = tile.tokens
    if masks.key_lengths is not None:
        lengths = tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0)
        tokens = Tokens(tokens.sample, tokens.row, tokens.valid & (tile.index < lengths))
    return tokens


@device
def packed_softmax(
    q: Head,
    k: Head,
    tile: Packed,
    head: tl.tensor,
    masks: PackedMasks,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Unnormalised weights [ROWS, ROWS], the inverse of each row's sum, and its log-sum-exp."""
    tokens, seen, order = tile.tokens, tile.size, tl.arange(0, tile.index.shape[0])
    key = tile.columns - (order - tile.index)[:, None]  # a column's place in the row's group
    if masks.CAUSAL:
        seen = tl.minimum(seen, tile.index + 1)
    if masks.key_lengths is not None:
        seen = tl.minimum(seen, tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0))
    allowed = key.to(tl.uint32) < seen.to(tl.uint32)[:, None]  # a negative place is large
    NATURAL: tl.constexpr = masks.bias is not None or q[0].dtype == tl.float32
    scores = all_dots(q, k, PRECISION) * in_score_units(scale, NATURAL)
    if masks.bias is not None:
        if masks.bias.PER_QUERY:
            at, _ = bias_address(masks.bias, tokens.sample[:, None], head, tile.index[:, None], key)
            scores += load_bias(masks.bias, at, allowed)
        else:
            at, _ = bias_address(masks.bias, tokens.sample, head, tile.index, tile.index)
            scores += as_columns(load_bias(masks.bias, at, tokens.valid))
    scores = tl.where(allowed, scores, float("-inf"))
    top = tl.max(scores, 1)
    weights = exp_of(scores - finite(top)[:, None], NATURAL)
    total = tl.maximum(tl.sum(weights, 1), 1.0, propagate_nan=tl.PropagateNan.ALL)  # 0 without keys
    return weights, 1.0 / total, log_sum_exp(top, total, NATURAL)


@device
def dropped(x: tl.tensor, tile: Packed, head: tl.tensor, drop: DropoutArguments) -> tl.tensor:
    if drop is not None:
        keep = kept_by_row(drop, tile.tokens.sample, head, tile.entry, as_columns(tile.index))
        x = tl.where(keep, x, 0.0)
    return x


@device
def attend_packed(
    q: Head,
    k: Head,
    v: Head,
    out: Strided,
    lse: Strided,
    tile: Packed,
    head: tl.tensor,
    masks: PackedMasks,
    shape: HeadShape,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    """Attend within each group, and store the output and, if wanted, the log-sum-exp."""
    weights, inverse, logarithm = packed_softmax(q, k, tile, head, masks, scale, PRECISION)
    weights = dropped(weights, tile, head, masks.drop)
    o = accumulate(zero_head(shape, weights.shape[0]), weights, v, PRECISION)
    store_head(out, tile.tokens, head, shape, scaled(o, undropped(inverse, masks.drop)[:, None]))
    if lse is not None:
        tl.store(address(lse, tile.tokens, head), logarithm, mask=tile.tokens.valid)


@kernel("samples", "groups", "longest", "heads")
def short_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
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
) -> None:
    head = tl.program_id(0) % heads
    tile = packed_groups(tables, tl.program_id(0) // heads, samples, groups, longest, ROWS)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    q = transformed(load_head(Q, tokens, head, shape), how.q_norm, how, tokens, head, shape)
    k = transformed(load_head(K, keys, head, shape), how.k_norm, how, keys, head, shape)
    v = load_head(V, keys, head, shape)
    attend_packed(q, k, v, out, lse, tile, head, masks, shape, scale, PRECISION)


@kernel("samples", "groups", "longest", "heads")
def short_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dlse: Strided,
    dQ: Strided,
    dK: Strided,
    dV: Strided,
    q_partials: tl.tensor,
    k_partials: tl.tensor,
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
) -> None:
    """The whole softmax is at hand, so neither the output nor the log-sum-exp is read."""
    head, number = tl.program_id(0) % heads, tl.program_id(0) // heads
    # Three stages, which share no address and are kept apart by branches: merged, they spill.
    tile = packed_groups(tables, number, samples, groups, longest, ROWS)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    q, k = load_head(Q, tokens, head, shape), load_head(K, keys, head, shape)
    if hidden_zero(head) == 0:
        q = transformed(q, how.q_norm, how, tokens, head, shape)
        k = transformed(k, how.k_norm, how, keys, head, shape)

    tile = packed_afresh(tables, number, samples, groups, longest, head, ROWS)
    tokens, zero = tile.tokens, zero_head(shape, ROWS)
    p, inverse, _ = packed_softmax(q, k, tile, head, masks, scale, PRECISION)
    p *= inverse[:, None]

    do = load_head(dO, tokens, head, shape)
    dv = accumulate(zero, tl.trans(dropped(p, tile, head, masks.drop)), do, PRECISION)
    store_head(dV, tokens, head, shape, [undropped(part, masks.drop) for part in dv])
    dp = all_dots(do, load_head(V, as_keys(tile, masks), head, shape), PRECISION)
    dp = undropped(dropped(dp, tile, head, masks.drop), masks.drop)
    delta = tl.sum(p * dp, 1)
    if dlse is not None:
        delta -= tl.load(address(dlse, tokens, head), mask=tokens.valid, other=0.0)
    ds = rounded(p * (dp - delta[:, None]), q[0].dtype)

    store_head(dQ, tokens, head, shape, scaled(accumulate(zero, ds, k, PRECISION), scale))
    store_head(dK, tokens, head, shape, scaled(accumulate(zero, tl.trans(ds), q, PRECISION), scale))

    tl.debug_barrier()  # dQ and dK come back through the cache, in a layout that suits the tables
    if hidden_zero(head) == 0:
        rows = packed_afresh(tables, number, samples, groups, longest, head, ROWS).tokens
        transform_gradient(dQ, Q, how.q_norm, q_partials, how, rows, head, shape)
        transform_gradient(dK, K, how.k_norm, k_partials, how, rows, head, shape)


def fitting_tile(name: str, q: Tensor, k: Tensor, spec: Spec) -> Tile | None:
    """The tile on which kernel `name` can do this attention, if there is one."""
    if spec.key_groups is not spec.groups or q.shape != k.shape:
        return None
    if spec.key_ranges is not None and spec.key_ranges.starts is not None:
        return None
    tile = choose_tile(name, q, spec.groups.longest, spec)
    return tile if spec.groups.longest <= tile.rows else None


def tile_count(samples: int, groups: Groups, tile: Tile) -> int:
    return ceil_div(samples * groups.count, tile.rows // groups.longest)


def shared_arguments(q: Tensor, spec: Spec) -> tuple[object, ...]:
    """The arguments from `how` to `PRECISION` that all kernels on packed groups end with."""
    samples, _, heads, head_dim = q.shape
    groups = spec.groups
    lengths = None if spec.key_ranges is None else spec.key_ranges.lengths
    masks = PackedMasks(*operands.masks(spec), lengths, operands.constant(int(spec.causal)))
    tables = operands.query_tables(groups), operands.head_shape(head_dim)
    counts = samples, groups.count, groups.longest, heads
    return operands.transform(spec), masks, *tables, spec.scale, *counts, precision(q)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spec: Spec, tile: Tile
) -> None:
    programs = tile_count(q.shape[0], spec.groups, tile) * q.shape[2]
    tensors = map(strided, (q, k, v, out, lse))
    launch(short_forward, tile, programs, *tensors, *shared_arguments(q, spec))


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    grads: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
    sums: SpecGrads,
    tile: Tile,
) -> None:
    q = inputs[0]
    programs = tile_count(q.shape[0], spec.groups, tile) * q.shape[2]
    partials = new_partials(spec.q_norm, programs), new_partials(spec.k_norm, programs)
    tensors = map(optional, (*inputs, dout, dlse, *grads))
    launch(short_backward, tile, programs, *tensors, *partials, *shared_arguments(q, spec))
    add_partials(sums.q_norm, partials[0])
    add_partials(sums.k_norm, partials[1])
