"""Attention for groups that fit one tile: several groups share it, masked by slot.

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
from seqfuse.kernels.language import device, kernel
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.masks import (
    add_to_scores,
    bias_address,
    exp_of,
    finite,
    in_score_units,
    kept_by_row,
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
from seqfuse.kernels.tokens import Packed, address, packed_groups
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec, SpecGrads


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
    tokens, index = tile.tokens, tile.index
    allowed = tile.slot[:, None] == tile.slot[None, :]
    if masks.CAUSAL:
        allowed &= index[:, None] >= index[None, :]
    if masks.key_lengths is not None:
        length = tl.load(masks.key_lengths + tokens.sample, mask=tokens.valid, other=0)
        allowed &= (index < length)[None, :]
    scores = all_dots(q, k, PRECISION) * in_score_units(scale, masks.bias)
    if masks.bias is not None:
        sample, key = tokens.sample[None, :], index[None, :]
        at, inside = bias_address(masks.bias, sample, head, index[:, None], key)
        inside &= tokens.valid[None, :]
        if masks.bias.PER_QUERY:
            inside &= allowed
        scores = add_to_scores(scores, tl.load(at, mask=inside, other=0))
    scores = tl.where(allowed, scores, float("-inf"))
    top = tl.max(scores, 1)
    weights = exp_of(scores - finite(top)[:, None], masks.bias)
    total = tl.maximum(tl.sum(weights, 1), 1.0, propagate_nan=tl.PropagateNan.ALL)  # 0 without keys
    return weights, 1.0 / total, log_sum_exp(top, total, masks.bias)


@device
def dropped(x: tl.tensor, tile: Packed, head: tl.tensor, drop: DropoutArguments) -> tl.tensor:
    if drop is not None:
        keep = kept_by_row(drop, tile.tokens.sample, head, tile.entry, tile.index)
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
    """Attend within each slot, and store the output and, if wanted, the log-sum-exp."""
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
    tokens = tile.tokens
    q = transformed(load_head(Q, tokens, head, shape), how.q_norm, how, tokens, head, shape)
    k = transformed(load_head(K, tokens, head, shape), how.k_norm, how, tokens, head, shape)
    v = load_head(V, tokens, head, shape)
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
    head = tl.program_id(0) % heads
    tile = packed_groups(tables, tl.program_id(0) // heads, samples, groups, longest, ROWS)
    tokens, zero = tile.tokens, zero_head(shape, ROWS)
    q = transformed(load_head(Q, tokens, head, shape), how.q_norm, how, tokens, head, shape)
    k = transformed(load_head(K, tokens, head, shape), how.k_norm, how, tokens, head, shape)
    p, inverse, _ = packed_softmax(q, k, tile, head, masks, scale, PRECISION)
    p *= inverse[:, None]

    do = load_head(dO, tokens, head, shape)
    dv = accumulate(zero, tl.trans(dropped(p, tile, head, masks.drop)), do, PRECISION)
    store_head(dV, tokens, head, shape, [undropped(part, masks.drop) for part in dv])
    dp = all_dots(do, load_head(V, tokens, head, shape), PRECISION)
    dp = undropped(dropped(dp, tile, head, masks.drop), masks.drop)
    delta = tl.sum(p * dp, 1)
    if dlse is not None:
        delta -= tl.load(address(dlse, tokens, head), mask=tokens.valid, other=0.0)
    ds = p * (dp - delta[:, None])

    dq = scaled(accumulate(zero, ds, k, PRECISION), scale)
    dk = scaled(accumulate(zero, tl.trans(ds), q, PRECISION), scale)
    dq = transform_gradient(dq, Q, how.q_norm, q_partials, how, tokens, head, shape)
    store_head(dQ, tokens, head, shape, dq)
    dk = transform_gradient(dk, K, how.k_norm, k_partials, how, tokens, head, shape)
    store_head(dK, tokens, head, shape, dk)


def fitting_tile(name: str, q: Tensor, k: Tensor, spec: Spec) -> Tile | None:
    """The tile on which kernel `name` can do this attention, if there is one."""
    if spec.key_groups is not spec.groups or q.shape != k.shape:
        return None
    if spec.key_ranges is not None and spec.key_ranges.starts is not None:
        return None
    tile = choose_tile(name, q, spec.groups.longest)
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
