"""The gradient of q in streaming attention: a program keeps queries, and streams the keys.

`streaming_dkdv` does the reverse. That repeats two matmuls of five, but needs no atomics, so
gradients are the same on every run.
"""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    Head,
    accumulate,
    all_dots,
    load_head,
    row_dots,
    scaled,
    store_head,
    widen,
    zero_head,
)
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.masks import added_scores, kept_by_row, row_word
from seqfuse.kernels.device.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Relative,
    Strided,
    optional,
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
    scores_of,
    through_scores,
)
from seqfuse.kernels.device.streaming import (
    ALL_STATS,
    DELTA,
    FACTOR,
    LSE,
    RESCALE,
    QueryStatistics,
    extents,
    load_keys,
    own_queries,
    query_programs,
    shared_arguments,
    stats_of,
    streaming_tile,
)
from seqfuse.kernels.device.tokens import address, find_group
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.layout.spec import LARGE_LSE, Spec

LARGE = tl.constexpr(LARGE_LSE)


@kernel
def streaming_dq(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    dO: Strided,
    dLSE: Strided,
    dQ: Strided,
    stats: tl.tensor,
    length: tl.tensor,
    RESCALED: tl.constexpr,
    SWEEPS: tl.constexpr,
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
    """Fill dQ for one tile of queries, and their `stats`.

    Those are in the order of the row table, so that later kernels read them densely.

    Beside a bias of -1e9 or scores of 1e4, the log-sum-exp has lost digits to rounding. With
    `RESCALED` the weights are summed again, and rescaled. So is delta, free of the output's
    rounding, which would add up in the gradient of a broadcast bias. Large keys magnify that
    rounding in dQ too, so with two `SWEEPS` a tile with large scores first corrects delta alone.
    So does one with a single step of keys, where that is cheap, and dQ may cancel to zero.
    """
    group, head, queries, start, tokens = own_queries(
        tl.program_id(0), q_tables, groups, heads, longest_q, BLOCK_M
    )
    if start >= queries.length:
        return
    sample, query = queries.sample, start + tl.arange(0, BLOCK_M)
    keys = find_group(k_tables, sample, group, longest_k)
    q, do = load_head(Q, tokens, head, shape), load_head(dO, tokens, head, shape)

    row_lse = tl.load(address(lse, tokens, head), mask=tokens.valid, other=0.0)
    row_lse = finite(in_score_units(row_lse, RESCALED))
    zero = tl.full((BLOCK_M,), 0.0, tl.float32)
    dlse = zero
    if dLSE is not None:
        dlse = tl.load(address(dLSE, tokens, head), mask=tokens.valid, other=0.0)
    delta = row_dots(widen(do), widen(load_head(out, tokens, head, shape)), False) - dlse
    number = number_of(q_tables, query, tokens.valid)
    entry = queries.start + number
    at = stats_of(stats, sample, head, heads, length, RESCALED, drop) + (queries.start + query)
    tl.store(at + length * LSE, row_lse, mask=tokens.valid)
    if drop is not None:
        for word in tl.static_range(2):
            bits = row_word(drop, word, sample, head, entry).to(tl.float32, bitcast=True)
            tl.store(at + length * (FACTOR + word), bits, mask=tokens.valid)

    dq: Head = zero_head(shape, BLOCK_M)
    key_head = head // Q_PER_KV
    visits = key_visits(q_tables, k_tables, keys, head, start, True, BLOCK_M, BLOCK_N)
    LISTED: tl.constexpr = q_tables.spans is not None  # for the order of the loops, see `turns`
    for SWEEP in tl.static_range(1, SWEEPS + 1):
        row_sum, excess = zero, zero
        for MASKED in tl.static_range(1 if LISTED else 0, -1 if LISTED else 2, -1 if LISTED else 1):
            begin, end = turns(visits, MASKED)
            if SWEEP < SWEEPS:
                corrects = (tl.max(tl.abs(row_lse)) > LARGE) | (visits.end <= BLOCK_N)
                end = tl.where(corrects, end, begin)
            for turn in tl.range(begin, end, BLOCK_N):
                key = first_key(q_tables, k_tables, visits, turn, MASKED) + tl.arange(0, BLOCK_N)
                k, v, columns = load_keys(K, V, k_tables, keys, key, key_head, shape, MASKED)
                dots, numbers = all_dots(q, k, PRECISION), number_of(k_tables, key, columns.valid)
                added = None
                if bias is not None or relative is not None:
                    added = added_scores(bias, relative, sample, head, number, numbers, 0)
                scores = scores_of(dots, scoring, added, RESCALED) - row_lse[:, None]
                if MASKED:
                    allowed = visible(q_tables, k_tables, query, key, columns)
                    scores = tl.where(allowed, scores, float("-inf"))
                p = exp_of(scores, RESCALED)
                sloped, dp = through_scores(p, dots, scoring), all_dots(do, v, PRECISION)
                if drop is not None:
                    keep = kept_by_row(drop, sample, head, entry, numbers[None, :])
                    dp = tl.where(keep, dp * drop.scale, 0.0)
                dp -= delta[:, None]
                if RESCALED:
                    row_sum, excess = row_sum + tl.sum(p, 1), excess + tl.sum(p * dp, 1)
                if SWEEP == SWEEPS:
                    dq = accumulate(dq, sloped * dp, k, PRECISION)
        if RESCALED:  # with the right delta, a row of p·dp adds up to the log-sum-exp's gradient
            rescale = tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
            delta += (excess - dlse * row_sum) * rescale
    if RESCALED:
        tl.store(at + length * RESCALE, rescale, mask=tokens.valid)
        dq = scaled(dq, rescale[:, None])
    tl.store(at + length * DELTA, delta, mask=tokens.valid)
    store_head(dQ, tokens, head, shape, scaled(dq, scoring.scale))


def launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    result: tuple[Tensor, Tensor],
    cotangents: tuple[Tensor, Tensor | None],
    dq: Tensor,
    spec: Spec,
) -> tuple[Launch, QueryStatistics]:
    """The launch that fills `dq`, and the statistics that it will leave for the other kernels.

    `result` is forward's output and log-sum-exp, and `cotangents` are their gradients.
    """
    q, k, _ = inputs
    samples, length, heads, _ = q.shape
    length = length if spec.walk.sparse is None else extents(spec)[1]
    # Half precision rounds the weights by more than scores of 1e4 cost them.
    exacting = q.dtype == torch.float32 and not spec.partial
    rescaled = exacting or spec.bias is not None or spec.relative is not None
    kinds = ALL_STATS if rescaled or spec.dropout is not None else RESCALE
    stats = result[1].new_empty((samples, heads, kinds.value, length))
    shared = shared_arguments(q, k, spec, backward=True)
    tile = streaming_tile("streaming_dq", q, spec.groups.longest, spec)
    tensors = map(optional, (*inputs, *result, *cotangents, dq))
    arguments = *tensors, stats, length, rescaled, 1 + exacting, *shared
    programs = query_programs(q, spec, tile.rows)
    return Launch(streaming_dq, tile, programs, arguments), QueryStatistics(stats, rescaled, shared)
