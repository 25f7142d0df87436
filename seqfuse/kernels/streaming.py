"""Attention for groups of any length: a program keeps a tile of queries and streams the keys.

q and k arrive normalised and rotated, since a key is read once for every tile of queries.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import (
    Head,
    accumulate,
    all_dots,
    load_head,
    rows_scaled,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.language import blocks, device, hidden_zero, kernel
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.masks import (
    biased,
    exp_of,
    finite,
    in_score_units,
    kept_by_row,
    log_sum_exp,
    undropped,
)
from seqfuse.kernels.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Strided,
    strided,
)
from seqfuse.kernels.tokens import Span, address, find_group, members
from seqfuse.layout.spec import Spec

# What `streaming_dq` leaves for the kernels after it, per query. Often only the first two.
TOP, DELTA, RESCALE, FACTOR, OFFSET, ALL_STATS = map(tl.constexpr, range(6))


@device
def stats_of(
    stats: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    RESCALED: tl.constexpr,
    drop: DropoutArguments,
) -> tl.tensor:
    """Where a head begins in `stats[B, heads, kinds, length]`."""
    KINDS: tl.constexpr = ALL_STATS if RESCALED or drop is not None else RESCALE
    return stats + (sample * heads + head).to(tl.int64) * KINDS * length


@device
def locate(
    program: tl.tensor, groups: tl.tensor, heads: tl.tensor, longest: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """(sample, group, head, tile). Neighbours share a group and a head, and so the L2 cache."""
    tiles = blocks(longest, ROWS)
    unit = program // tiles
    return unit // heads // groups, unit // heads % groups, unit % heads, program % tiles


@device
def own_queries(
    program: tl.tensor,
    tables: GroupTables,
    groups: tl.tensor,
    heads: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """(group, head, the group's span, the place of the first query, the tokens) of a program."""
    sample, group, head, tile = locate(program, groups, heads, longest, ROWS)
    first = (blocks(longest, ROWS) - 1 - tile) * ROWS  # causal: those with most keys start first
    span, place = find_group(tables, sample, group, longest), first + tl.arange(0, ROWS)
    return group, head, span, first, members(tables, span, place, place < span.length)


@device
def key_limits(
    first: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """For queries from `first` on: where the blocks that need no mask end, and where all do."""
    unmasked, end = keys, keys
    if CAUSAL:
        unmasked, end = tl.minimum(keys, first + 1), tl.minimum(keys, first + ROWS)
    return unmasked // STEP * STEP, end


@device
def load_keys(
    K: Strided,
    V: Strided,
    tables: GroupTables,
    span: Span,
    index: tl.tensor,
    head: tl.tensor,
    shape: HeadShape,
    MASKED: tl.constexpr,
) -> tl.tuple:
    valid = tl.full(index.shape, 1, tl.int1)
    if MASKED:
        valid = index < span.length
    tokens = members(tables, span, index, valid)
    return load_head(K, tokens, head, shape), load_head(V, tokens, head, shape)


@device
def visible(query: tl.tensor, key: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    allowed = key[None, :] < keys
    if CAUSAL:
        allowed &= key[None, :] <= query[:, None]
    return allowed


@device
def exact_slope(top: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """What each row's scores are multiplied by: `factor`, unless they are too large for it.

    A fused multiply-add keeps the digits that `top * factor` lost to rounding. From 2²³ on those
    are whole units of the exponent, and the weights would overflow. Scores that large differ by
    rounding noise or decide their row, so they take the power of two below `factor`: it is exact.
    """
    power_of_two = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(top) < 2.0**23 / factor, factor, power_of_two)


@kernel
def streaming_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    bias: Bias,
    drop: DropoutArguments,
    q_tables: GroupTables,
    k_tables: GroupTables,
    shape: HeadShape,
    scale: tl.tensor,
    groups: tl.tensor,
    longest_q: tl.tensor,
    longest_k: tl.tensor,
    heads: tl.tensor,
    SHARING: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    group, head, queries, start, tokens = own_queries(
        tl.program_id(0), q_tables, groups, heads, longest_q, ROWS
    )
    if start >= queries.length:
        return
    sample, query = queries.sample, start + tl.arange(0, ROWS)
    keys = find_group(k_tables, sample, group, longest_k)
    q = load_head(Q, tokens, head, shape)

    acc: Head = zero_head(shape, ROWS)
    top = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    NATURAL: tl.constexpr = bias is not None or q[0].dtype == tl.float32
    factor, key_head = in_score_units(tl.cast(scale, tl.float32), NATURAL), head // SHARING
    unmasked, end = key_limits(start, keys.length, CAUSAL, ROWS, STEP)
    # Unmasked blocks scale after the maximum, in one multiply-add: right for a positive scale.
    limits = (0, tl.where(factor > 0, unmasked, 0), end)
    for MASKED in tl.static_range(2):
        # The masked blocks are one or two, and not worth a pipeline's registers.
        for first in tl.range(
            limits[MASKED], limits[MASKED + 1], STEP, num_stages=1 if MASKED else None
        ):
            key = first + tl.arange(0, STEP)
            k, v = load_keys(K, V, k_tables, keys, key, key_head, shape, MASKED)
            scores = all_dots(q, k, PRECISION)
            if MASKED or NATURAL:
                scores = biased(scores * factor, bias, sample, head, query[:, None], key[None, :])
                if MASKED:
                    allowed = visible(query, key, keys.length, CAUSAL)
                    scores = tl.where(allowed, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                reference = finite(new_top)
                weights = exp_of(scores - reference[:, None], NATURAL)
                decay = exp_of(top - reference, NATURAL)
            else:
                new_top = tl.maximum(top, tl.max(scores, 1))
                slope = exact_slope(new_top, factor)
                weights = tl.exp2(scores * slope[:, None] - (new_top * slope)[:, None])
                decay = tl.exp2((top - new_top) * factor)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            if drop is not None:
                keep = kept_by_row(drop, sample, head, queries.start + query, key[None, :])
                weights = tl.where(keep, weights, 0.0)
            acc = accumulate(rows_scaled(acc, decay, shape), weights, v, PRECISION)
        if not MASKED and not NATURAL:  # that loop kept its maximum unscaled
            top = tl.where(limits[1] > 0, top * factor, top)

    program = tl.program_id(0) + hidden_zero(end)  # found anew: kept, the tokens would spill
    group, head, queries, start, tokens = own_queries(
        program, q_tables, groups, heads, longest_q, ROWS
    )
    total = tl.where(total == 0, 1.0, total)  # no keys: zeros, and a log-sum-exp of -inf
    store_head(out, tokens, head, shape, scaled(acc, undropped(1.0 / total, drop)[:, None]))
    tl.store(address(lse, tokens, head), log_sum_exp(top, total, NATURAL), mask=tokens.valid)


def longest_keys(spec: Spec) -> int:
    ranges = spec.key_ranges
    if ranges is None or ranges.known is None:
        return spec.key_groups.longest
    return max(ranges.known)


def shared_arguments(q: Tensor, k: Tensor, spec: Spec) -> tuple[object, ...]:
    """The arguments from `bias` to `PRECISION` that all streaming kernels end with."""
    groups, heads = spec.groups, q.shape[2]
    masks = operands.streamed_bias(spec), operands.dropout_arguments(spec)
    tables = *masks, operands.query_tables(groups), operands.key_tables(spec)
    counts = groups.count, groups.longest, longest_keys(spec), heads, heads // k.shape[2]
    return *tables, operands.head_shape(q.shape[3]), spec.scale, *counts, spec.causal, precision(q)


def query_programs(q: Tensor, spec: Spec, rows: int) -> int:
    return q.shape[0] * spec.groups.count * q.shape[2] * ceil_div(spec.groups.longest, rows)


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spec: Spec) -> None:
    tile = choose_tile("streaming_forward", q, spec.groups.longest, spec)
    programs, tensors = query_programs(q, spec, tile.rows), map(strided, (q, k, v, out, lse))
    launch(streaming_forward, tile, programs, *tensors, *shared_arguments(q, k, spec))
