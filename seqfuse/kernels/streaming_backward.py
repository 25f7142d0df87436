"""Backward of streaming attention: one kernel owns queries, then another owns keys.

That repeats two matmuls of five, but needs no atomics, so gradients are the same on every run.
"""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels import bias_gradient
from seqfuse.kernels.head import (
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
from seqfuse.kernels.language import blocks, device, kernel
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, processors
from seqfuse.kernels.masks import (
    biased,
    exp_of,
    finite,
    in_score_units,
    kept,
    kept_by_row,
    row_word,
    undropped,
)
from seqfuse.kernels.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Strided,
    optional,
    strided,
)
from seqfuse.kernels.streaming import (
    ALL_STATS,
    DELTA,
    FACTOR,
    OFFSET,
    RESCALE,
    TOP,
    key_limits,
    load_keys,
    locate,
    longest_keys,
    own_queries,
    query_programs,
    shared_arguments,
    stats_of,
    visible,
)
from seqfuse.kernels.tokens import Tokens, address, find_group, members
from seqfuse.layout.spec import LARGE_LSE, Spec

# A split of the query range must do enough work to pay for its float32 copy of dK and dV.
QUERIES_PER_SPLIT = 1024
LARGE = tl.constexpr(LARGE_LSE)


@kernel
def streaming_dq(
    Q: Strided,
    K: Strided,
    V: Strided,
    out: Strided,
    lse: Strided,
    dO: Strided,
    dlse: Strided,
    dQ: Strided,
    stats: tl.tensor,
    length: tl.tensor,
    RESCALED: tl.constexpr,
    SWEEPS: tl.constexpr,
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
    """Also fills `stats`, in the order of the row table, so that later kernels read it densely.

    Beside a bias of -1e9 or scores of 1e4, the log-sum-exp has lost digits to rounding. With
    `RESCALED` the weights are summed again, and rescaled. So is delta, free of the output's
    rounding, which would add up in the gradient of a broadcast bias. Large keys magnify that
    rounding in dQ too, so with two `SWEEPS` a tile with large scores first corrects delta alone.
    """
    group, head, queries, start, tokens = own_queries(
        tl.program_id(0), q_tables, groups, heads, longest_q, ROWS
    )
    if start >= queries.length:
        return
    sample, query = queries.sample, start + tl.arange(0, ROWS)
    keys = find_group(k_tables, sample, group, longest_k)
    q, do = load_head(Q, tokens, head, shape), load_head(dO, tokens, head, shape)

    top = tl.load(address(lse, tokens, head), mask=tokens.valid, other=0.0)
    top = finite(in_score_units(top, RESCALED))
    zero = tl.full((ROWS,), 0.0, tl.float32)
    pull = zero
    if dlse is not None:
        pull = tl.load(address(dlse, tokens, head), mask=tokens.valid, other=0.0)
    delta = row_dots(widen(do), widen(load_head(out, tokens, head, shape)), False) - pull
    entry = queries.start + query
    at = stats_of(stats, sample, head, heads, length, RESCALED, drop) + entry
    tl.store(at + length * TOP, top, mask=tokens.valid)
    if drop is not None:
        for word in tl.static_range(2):
            bits = row_word(drop, word, sample, head, entry).to(tl.float32, bitcast=True)
            tl.store(at + length * (FACTOR + word), bits, mask=tokens.valid)

    dq: Head = zero_head(shape, ROWS)
    factor, key_head = in_score_units(scale, RESCALED), head // SHARING
    unmasked, end = key_limits(start, keys.length, CAUSAL, ROWS, STEP)
    for SWEEP in tl.static_range(1, SWEEPS + 1):
        total, excess, limits = zero, zero, (0, unmasked, end)
        if SWEEP < SWEEPS:
            needed = tl.max(tl.abs(top)) > LARGE
            limits = (0, tl.where(needed, unmasked, 0), tl.where(needed, end, 0))
        for MASKED in tl.static_range(2):
            for first in tl.range(limits[MASKED], limits[MASKED + 1], STEP):
                key = first + tl.arange(0, STEP)
                k, v = load_keys(K, V, k_tables, keys, key, key_head, shape, MASKED)
                scores = all_dots(q, k, PRECISION) * factor
                scores = biased(scores, bias, sample, head, query[:, None], key[None, :])
                scores -= top[:, None]
                if MASKED:
                    allowed = visible(query, key, keys.length, CAUSAL)
                    scores = tl.where(allowed, scores, float("-inf"))
                p, dp = exp_of(scores, RESCALED), all_dots(do, v, PRECISION)
                if drop is not None:
                    keep = kept_by_row(drop, sample, head, entry, key[None, :])
                    dp = tl.where(keep, dp * drop.scale, 0.0)
                ds = p * (dp - delta[:, None])
                if RESCALED:
                    total, excess = total + tl.sum(p, 1), excess + tl.sum(ds, 1)
                if SWEEP == SWEEPS:
                    dq = accumulate(dq, ds, k, PRECISION)
        if RESCALED:  # with the right delta, a row of ds adds up to the log-sum-exp's gradient
            rescale = tl.where(total == 0, 0.0, 1.0 / total)
            delta += (excess - pull * total) * rescale
    if RESCALED:
        tl.store(at + length * RESCALE, rescale, mask=tokens.valid)
        dq = scaled(dq, rescale[:, None])
    tl.store(at + length * DELTA, delta, mask=tokens.valid)
    store_head(dQ, tokens, head, shape, scaled(dq, scale))


@device
def load_stat(at: tl.tensor, offset: tl.tensor, queries: Tokens) -> tl.tensor:
    return tl.load(at + offset, mask=queries.valid, other=0.0)[None, :]


@kernel
def streaming_dkdv(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dK: Strided,
    dV: Strided,
    stats: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    RESCALED: tl.constexpr,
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
    """The queries are cut into `splits` ranges; dK and dV have that many heads per key head."""
    slots = heads // SHARING * splits
    sample, group, slot, tile = locate(tl.program_id(0), groups, slots, longest_k, ROWS)
    keys = find_group(k_tables, sample, group, longest_k)
    if tile * ROWS >= keys.length:
        return
    queries = find_group(q_tables, sample, group, longest_q)
    key_head, key = slot // splits, tile * ROWS + tl.arange(0, ROWS)
    tokens = members(k_tables, keys, key, key < keys.length)
    k, v = load_head(K, tokens, key_head, shape), load_head(V, tokens, key_head, shape)

    share = blocks(blocks(queries.length, splits), STEP) * STEP
    begin = slot % splits * share
    end = tl.minimum(begin + share, queries.length)
    if CAUSAL:
        begin = tl.maximum(begin, tile * ROWS)
    # An empty range takes one masked step. A way around the loop makes ptxas serialise the dots.
    stop = tl.maximum(end, begin + 1)
    tl.assume(stop > begin)

    dk: Head = zero_head(shape, ROWS)
    dv: Head = zero_head(shape, ROWS)
    factor = in_score_units(scale, RESCALED)
    for sharer in tl.range(0, SHARING):  # the query heads that share this key head
        head = key_head * SHARING + sharer
        at = stats_of(stats, sample, head, heads, length, RESCALED, drop) + queries.start
        for first in tl.range(begin, stop, STEP):
            query = first + tl.arange(0, STEP)
            rows: Tokens = members(q_tables, queries, query, query < end)
            q, do = load_head(Q, rows, head, shape), load_head(dO, rows, head, shape)
            # Unused queries load as zeros, and add nothing. Unused keys are never stored.
            top = load_stat(at + query, length * TOP, rows)
            scores = all_dots(k, q, PRECISION) * factor  # [keys, queries]
            scores = biased(scores, bias, sample, head, query[None, :], key[:, None]) - top
            if CAUSAL:
                scores = tl.where(key[:, None] <= query[None, :], scores, float("-inf"))
            if bias is not None:  # it may be large for unused queries too
                scores = tl.where(rows.valid[None, :], scores, float("-inf"))
            p = exp_of(scores, RESCALED)
            if RESCALED:
                p *= load_stat(at + query, length * RESCALE, rows)
            weights = p
            if drop is not None:
                factors = load_stat(at + query, length * FACTOR, rows).to(tl.uint32, bitcast=True)
                offsets = load_stat(at + query, length * OFFSET, rows).to(tl.uint32, bitcast=True)
                weights = tl.where(kept(drop, factors, offsets, key[:, None]), p, 0.0)
            dv = accumulate(dv, weights, do, PRECISION)
            dp = all_dots(v, do, PRECISION)
            delta = load_stat(at + query, length * DELTA, rows)
            if drop is not None:
                ds = weights * dp * drop.scale - p * delta
            else:
                ds = p * (dp - delta)
            dk = accumulate(dk, ds, q, PRECISION)
    store_head(dK, tokens, slot, shape, scaled(dk, scale))
    store_head(dV, tokens, slot, shape, [undropped(part, drop) for part in dv])


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
    dbias: Tensor | None,
) -> None:
    (q, k, v), (dq, dk, dv) = inputs, grads
    samples, length, heads, _ = q.shape
    # Half precision rounds the weights by more than scores of 1e4 cost them.
    exacting = q.dtype == torch.float32 and not spec.partial
    rescaled = exacting or spec.bias is not None
    kinds = ALL_STATS if rescaled or spec.dropout is not None else RESCALE
    stats = lse.new_empty((samples, heads, kinds.value, length))
    shared = shared_arguments(q, k, spec)

    tile = choose_tile("streaming_dq", q, spec.groups.longest, spec)
    tensors = map(optional, (q, k, v, out, lse, dout, dlse, dq))
    of_dq = stats, length, rescaled, 1 + exacting
    launch(streaming_dq, tile, query_programs(q, spec, tile.rows), *tensors, *of_dq, *shared)

    if dbias is not None:
        bias_gradient.backward(inputs, dout, stats, spec, dbias, shared)

    keys = longest_keys(spec)
    tile = choose_tile("streaming_dkdv", q, keys, spec, heads != k.shape[2])
    programs = samples * spec.groups.count * k.shape[2] * ceil_div(keys, tile.rows)
    splits = _splits(programs, spec.groups.longest, keys, processors(q.device))
    targets = [dk, dv]
    if splits > 1:
        shape = (*k.shape[:2], k.shape[2] * splits, k.shape[3])
        targets = [k.new_zeros(shape, dtype=torch.float32) for _ in targets]
    elif spec.key_ranges is not None:  # keys outside every range belong to no program
        dk.zero_()
        dv.zero_()
    tensors = map(strided, (q, k, v, dout, *targets))
    of_dkdv = stats, length, splits, rescaled
    launch(streaming_dkdv, tile, programs * splits, *tensors, *of_dkdv, *shared)
    if splits > 1:
        for grad, partial in zip((dk, dv), targets, strict=True):
            grad.copy_(partial.unflatten(2, (-1, splits)).sum(3))


def _splits(programs: int, queries: int, keys: int, processors: int) -> int:
    """Cross attention has too few tiles of keys to fill a GPU, so its queries are shared out."""
    if programs == 0:
        return 1
    worthwhile = queries // max(QUERIES_PER_SPLIT, 2 * keys)
    return max(1, min(worthwhile, ceil_div(4 * processors, programs)))
