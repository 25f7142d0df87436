"""Attention for groups of any length: a program keeps a tile of queries and streams the keys.

q and k arrive normalised and rotated, since a key is read once for every tile of queries.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    Head,
    accumulate,
    all_dots,
    load_head,
    rows_scaled,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.device.language import device, hidden_zero, kernel
from seqfuse.kernels.device.masks import added_scores, kept_by_row, undropped
from seqfuse.kernels.device.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Relative,
    Strided,
    strided,
)
from seqfuse.kernels.device.pattern import (
    first_key,
    key_visits,
    number_of,
    turns,
    visible,
)
from seqfuse.kernels.device.scores import (
    Scoring,
    exp_of,
    finite,
    in_score_units,
    log_sum_exp,
    scores_of,
)
from seqfuse.kernels.device.streaming import (
    load_keys,
    own_queries,
    query_programs,
    shared_arguments,
    streaming_tile,
)
from seqfuse.kernels.device.tokens import address, find_group
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.layout.spec import Spec


@device
def exact_slope(row_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """What each row's scores are multiplied by: `factor`, unless they are too large for it.

    A fused multiply-add keeps the digits that `row_max * factor` lost to rounding. From 2²³ on
    those are whole units of the exponent, and the weights would overflow. Scores that large differ
    by rounding noise or decide their row, so they take the power of two below `factor`, which is
    exact.
    """
    power_of_two = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(row_max) < 2.0**23 / factor, factor, power_of_two)


@kernel
def streaming_forward(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    bias: Bias,
    relative: Relative,
    drop: DropoutArguments,
    q_tables: GroupTables,
    k_tables: GroupTables,
    shape: HeadShape,
    scoring: Scoring,
    groups: tl.tensor,
    longest_q: tl.tensor,
    longest_k: tl.tensor,
    heads: tl.tensor,
    Q_PER_KV: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    group, head, queries, start, tokens = own_queries(
        tl.program_id(0), q_tables, groups, heads, longest_q, BLOCK_M
    )
    if start >= queries.length:
        return
    sample, query = queries.sample, start + tl.arange(0, BLOCK_M)
    keys = find_group(k_tables, sample, group, longest_k)
    q = load_head(Q, tokens, head, shape)

    acc: Head = zero_head(shape, BLOCK_M)
    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.full((BLOCK_M,), 0.0, tl.float32)
    BIASED: tl.constexpr = bias is not None or relative is not None
    NATURAL: tl.constexpr = BIASED or q[0].dtype == tl.float32
    # Unmasked blocks may scale after the maximum, in one multiply-add: right for a positive scale.
    LATE_SCALE: tl.constexpr = scoring.LINEAR and not NATURAL
    factor, key_head = in_score_units(tl.cast(scoring.scale, tl.float32), NATURAL), head // Q_PER_KV
    visits = key_visits(q_tables, k_tables, keys, head, start, factor > 0, BLOCK_M, BLOCK_N)
    number = number_of(q_tables, query, tokens.valid)
    LISTED: tl.constexpr = q_tables.spans is not None  # for the order of the loops, see `turns`
    for MASKED in tl.static_range(1 if LISTED else 0, -1 if LISTED else 2, -1 if LISTED else 1):
        begin, end = turns(visits, MASKED)
        if not MASKED and LATE_SCALE and LISTED:
            row_max = tl.where(end > begin, row_max / factor, row_max)
        # Without lists the masked blocks are one or two, and not worth a pipeline's registers.
        for turn in tl.range(begin, end, BLOCK_N, num_stages=1 if MASKED and not LISTED else None):
            key = first_key(q_tables, k_tables, visits, turn, MASKED) + tl.arange(0, BLOCK_N)
            k, v, columns = load_keys(K, V, k_tables, keys, key, key_head, shape, MASKED)
            dots, numbers = all_dots(q, k, PRECISION), number_of(k_tables, key, columns.valid)
            if MASKED or not LATE_SCALE:
                added = None
                if BIASED:
                    added = added_scores(bias, relative, sample, head, number, numbers, 0)
                scores = scores_of(dots, scoring, added, NATURAL)
                if MASKED:
                    allowed = visible(q_tables, k_tables, query, key, columns)
                    scores = tl.where(allowed, scores, float("-inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                reference = finite(new_max)
                weights = exp_of(scores - reference[:, None], NATURAL)
                decay = exp_of(row_max - reference, NATURAL)
            else:
                new_max = tl.maximum(row_max, tl.max(dots, 1))
                slope = exact_slope(new_max, factor)
                weights = tl.exp2(dots * slope[:, None] - (new_max * slope)[:, None])
                decay = tl.exp2((row_max - new_max) * factor)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
            if drop is not None:
                keep = kept_by_row(drop, sample, head, queries.start + number, numbers[None, :])
                weights = tl.where(keep, weights, 0.0)
            acc = accumulate(rows_scaled(acc, decay, shape), weights, v, PRECISION)
        if not MASKED and LATE_SCALE:  # that loop kept its maximum unscaled
            row_max = tl.where(end > begin, row_max * factor, row_max)

    program = tl.program_id(0) + hidden_zero(visits.end)  # found anew: kept, the tokens would spill
    group, head, queries, start, tokens = own_queries(
        program, q_tables, groups, heads, longest_q, BLOCK_M
    )
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # no keys: zeros, and a log-sum-exp of -inf
    store_head(out, tokens, head, shape, scaled(acc, undropped(1.0 / row_sum, drop)[:, None]))
    tl.store(address(lse, tokens, head), log_sum_exp(row_max, row_sum, NATURAL), mask=tokens.valid)


def launch(inputs: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, spec: Spec) -> Launch:
    """The launch that fills `out` and `lse`."""
    q, k, _ = inputs
    tile = streaming_tile("streaming_forward", q, spec.groups.longest, spec)
    arguments = *map(strided, (*inputs, out, lse)), *shared_arguments(q, k, spec, backward=False)
    return Launch(streaming_forward, tile, query_programs(q, spec, tile.rows), arguments)
