"""Attention for groups that fit one tile: several groups share it, each masked from the others.

One program does a tile's whole work, norm and RoPE included: forward for a few heads, and backward
for one.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import (
    Head,
    accumulate,
    all_dots,
    as_accumulators,
    load_head,
    scaled,
    store_head,
    widen,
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
from seqfuse.kernels.norm_rope import add_partials, new_partials, norm_gradient, transformed
from seqfuse.kernels.operands import (
    DropoutArguments,
    HeadShape,
    PackedMasks,
    Packing,
    Strided,
    Transform,
    optional,
    strided,
)
from seqfuse.kernels.rope import Angles, angles_of, hold_angles, rotated_back
from seqfuse.kernels.tiles import Tile
from seqfuse.kernels.tokens import Packed, Tokens, address, head_shares, own_heads, packed_groups
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec, SpecGrads


@device
def as_columns(x: tl.tensor) -> tl.tensor:
    """An int32 per token, as [1, ROWS]. Each thread would work out 32 of them for itself."""
    return opaque(x)[None, :]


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
            # Each value is loaded once, and the gather shares it out among the threads.
            scores += tl.gather(load_bias(masks.bias, at, tokens.valid), order, 0)[None, :]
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


@kernel
def short_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    how: Transform,
    masks: PackedMasks,
    packing: Packing,
    shape: HeadShape,
    scale: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    number, first, end = own_heads(heads)
    tile = packed_groups(packing, number, 0, ROWS)
    # On a small tile the angles stay in registers, and the next head loads while this one works.
    ROOMY: tl.constexpr = ROWS <= 64 and shape.SMALL and Q.data.dtype.element_ty != tl.float32
    held: Angles = ()
    if ROOMY:
        held = hold_angles(how, tile.tokens, shape, False)
    PLAIN: tl.constexpr = masks.bias is None and masks.drop is None
    PIPELINED: tl.constexpr = ROOMY and PLAIN and (how.rope is None or len(held) > 0)
    for head in tl.range(first, end, num_stages=2 if PIPELINED else 1, disable_licm=not PIPELINED):
        if not PIPELINED:
            tile = packed_groups(packing, number, hidden_zero(head), ROWS)
        tokens, keys = tile.tokens, as_keys(tile, masks)
        q, k = load_head(Q, tokens, head, shape), load_head(K, keys, head, shape)
        angles = angles_of(held, how, tokens, head, shape, False)
        q = transformed(widen(q), how.q_norm, angles, how, tokens, shape, q[0].dtype, False)
        k = transformed(widen(k), how.k_norm, angles, how, keys, shape, k[0].dtype, False)
        v = load_head(V, keys, head, shape)
        again = packed_groups(packing, number, hidden_zero(head, True), ROWS)
        attend_packed(q, k, v, out, lse, again, head, masks, shape, scale, PRECISION)


@device
def transformed_as_accumulators(
    raw: Head, weight: tl.tensor, angles: Angles, how: Transform, tokens: Tokens, shape: HeadShape
) -> Head:
    """`transformed`, in the layout that the gradients will have, so that one load of the angles
    serves both directions."""
    if how.rope is not None or weight is not None:
        x = as_accumulators(raw, shape)
        raw = transformed(x, weight, angles, how, tokens, shape, raw[0].dtype, True)
    return raw


@device
def store_gradient(
    target: Strided,
    grad: Head,
    raw: Strided,
    weight: tl.tensor,
    partials: tl.tensor,
    eps: tl.tensor,
    used: Tokens,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> None:
    """Carry `grad` back through the norm of the `used` tokens, if there is one, and store it."""
    if weight is not None:
        x, slot = as_accumulators(load_head(raw, used, head, shape), shape), tl.program_id(0)
        weight += 8 * hidden_zero(head)  # or its address would wait in registers since the norm
        grad = norm_gradient(grad, x, weight, partials, slot, eps, used, shape, True)
    store_head(target, tokens, head, shape, grad)


@kernel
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
    packing: Packing,
    shape: HeadShape,
    scale: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The whole softmax is at hand, so neither the output nor the log-sum-exp is read."""
    head, number = tl.program_id(0) % heads, tl.program_id(0) // heads
    # Each stage finds its tokens anew: kept from the last one, their addresses would spill.
    tile = packed_groups(packing, number, 0, ROWS)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    q, k = load_head(Q, tokens, head, shape), load_head(K, keys, head, shape)
    held: Angles = ()
    if ROWS <= 64:  # the scores of a larger tile leave no registers for them
        held = hold_angles(how, tokens, shape, True)
    angles = angles_of(held, how, tokens, head, shape, True)
    q = transformed_as_accumulators(q, how.q_norm, angles, how, tokens, shape)
    k = transformed_as_accumulators(k, how.k_norm, angles, how, keys, shape)

    tile = packed_groups(packing, number, hidden_zero(head), ROWS)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    do, v = load_head(dO, tokens, head, shape), load_head(V, keys, head, shape)
    p, inverse, _ = packed_softmax(q, k, tile, head, masks, scale, PRECISION)
    p *= inverse[:, None]
    zero = zero_head(shape, ROWS)
    dv = accumulate(zero, tl.trans(dropped(p, tile, head, masks.drop)), do, PRECISION)
    store_head(dV, tokens, head, shape, [undropped(part, masks.drop) for part in dv])
    dp = undropped(dropped(all_dots(do, v, PRECISION), tile, head, masks.drop), masks.drop)
    delta = tl.sum(p * dp, 1)
    if dlse is not None:
        delta -= tl.load(address(dlse, tokens, head), mask=tokens.valid, other=0.0)
    ds = rounded(p * (dp - delta[:, None]), q[0].dtype)

    dq = scaled(accumulate(zero, ds, k, PRECISION), scale)
    dk = scaled(accumulate(zero, tl.trans(ds), q, PRECISION), scale)
    if how.rope is not None:
        if hidden_zero(head) == 0:  # a branch, so that both are done before the angles are dropped
            again = packed_groups(packing, number, hidden_zero(head), ROWS)
            turned = angles_of(held, how, again.tokens, head, shape, True)
            dq = rotated_back(dq, turned, how, shape, q[0].dtype)
            dk = rotated_back(dk, turned, how, shape, k[0].dtype)
    tile = packed_groups(packing, number, hidden_zero(head), ROWS)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    store_gradient(dQ, dq, Q, how.q_norm, q_partials, how.eps, tokens, tokens, head, shape)
    store_gradient(dK, dk, K, how.k_norm, k_partials, how.eps, keys, tokens, head, shape)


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
    packing = Packing(*operands.query_tables(groups), samples, groups.count, groups.longest)
    options = operands.transform(spec), operands.packed_masks(spec), packing
    return *options, operands.head_shape(head_dim), spec.scale, heads, precision(q)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spec: Spec, tile: Tile
) -> None:
    programs = tile_count(q.shape[0], spec.groups, tile) * head_shares(q.shape[2])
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
