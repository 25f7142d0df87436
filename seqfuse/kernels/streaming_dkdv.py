"""The gradients of k and v in streaming attention: a program keeps keys, and streams queries."""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    Head,
    accumulate,
    all_dots,
    load_head,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.device.language import blocks, device, kernel
from seqfuse.kernels.device.masks import added_scores, kept, undropped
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
    first_query,
    in_pattern,
    listed_visits,
    number_of,
    place_at,
    walked,
)
from seqfuse.kernels.device.scores import (
    Scoring,
    exp_of,
    scores_of,
    through_scores,
)
from seqfuse.kernels.device.streaming import (
    DELTA,
    FACTOR,
    LSE,
    OFFSET,
    RESCALE,
    QueryStatistics,
    extents,
    locate,
    stats_of,
    streaming_tile,
)
from seqfuse.kernels.device.tokens import Tokens, find_group
from seqfuse.kernels.runtime.launch import Launch, ceil_div, processors
from seqfuse.layout.spec import Spec

# A split of the query range must do enough work to pay for its float32 copy of dK and dV.
QUERIES_PER_SPLIT = 1024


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
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Fill dK and dV for one tile of keys.

    The queries are cut into `splits` ranges; dK and dV have that many heads per key head.
    """
    slots = heads // Q_PER_KV * splits
    sample, group, slot, tile = locate(tl.program_id(0), groups, slots, longest_k, BLOCK_N)
    keys = find_group(k_tables, sample, group, longest_k)
    if tile * BLOCK_N >= keys.length:
        return
    queries = find_group(q_tables, sample, group, longest_q)
    key_head, key = slot // splits, tile * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = walked(k_tables, keys, key, key < keys.length)
    k, v = load_head(K, tokens, key_head, shape), load_head(V, tokens, key_head, shape)

    number = number_of(k_tables, key, tokens.valid)
    if k_tables.spans is None:
        share = blocks(blocks(queries.length, splits), BLOCK_M) * BLOCK_M
        begin = slot % splits * share
        end = tl.minimum(begin + share, queries.length)
        begin = first_query(k_tables, begin, tile * BLOCK_N)

    BIASED: tl.constexpr = bias is not None or relative is not None
    dk: Head = zero_head(shape, BLOCK_N)
    dv: Head = zero_head(shape, BLOCK_N)
    for sharer in tl.range(0, Q_PER_KV):  # the query heads that share this key head
        head = key_head * Q_PER_KV + sharer
        at = stats_of(stats, sample, head, heads, length, RESCALED, drop) + queries.start
        if k_tables.spans is not None:
            visits = listed_visits(k_tables, queries, q_tables.on_grid, head, tile * BLOCK_N)
            begin, end = 0, visits.end
        # An empty range takes one masked step. A way around the loop makes ptxas serialise dots.
        stop = tl.maximum(end, begin + 1)
        tl.assume(stop > begin)
        for turn in tl.range(begin, stop, BLOCK_M):
            query = turn + tl.arange(0, BLOCK_M)
            exists = query < end
            if k_tables.spans is not None:
                query = place_at(k_tables, q_tables.on_grid, visits, turn) + tl.arange(0, BLOCK_M)
            rows: Tokens = walked(q_tables, queries, query, exists)
            q, do = load_head(Q, rows, head, shape), load_head(dO, rows, head, shape)
            # Unused queries load as zeros, and add nothing. Unused keys are never stored.
            row_lse = load_stat(at + query, length * LSE, rows)
            dots = all_dots(k, q, PRECISION)  # [keys, queries]
            added = None
            if BIASED:
                numbers = number_of(q_tables, query, exists)
                added = added_scores(bias, relative, sample, head, numbers, number, 1)
            scores = scores_of(dots, scoring, added, RESCALED) - row_lse
            if BIASED or q_tables.CAUSAL or q_tables.low is not None:
                allowed = tl.full((1, BLOCK_M), 1, tl.int1)
                if BIASED:  # a bias may be large for unused queries too
                    allowed = rows.valid[None, :]
                allowed = in_pattern(allowed, q_tables, k_tables, query, key, exists, 1)
                scores = tl.where(allowed, scores, float("-inf"))
            p = exp_of(scores, RESCALED)
            if RESCALED:
                p *= load_stat(at + query, length * RESCALE, rows)
            weights = p
            if drop is not None:
                factors = load_stat(at + query, length * FACTOR, rows).to(tl.uint32, bitcast=True)
                offsets = load_stat(at + query, length * OFFSET, rows).to(tl.uint32, bitcast=True)
                weights = tl.where(kept(drop, factors, offsets, number[:, None]), p, 0.0)
            p = through_scores(p, dots, scoring)
            dv = accumulate(dv, weights, do, PRECISION)
            dp = all_dots(v, do, PRECISION)
            delta = load_stat(at + query, length * DELTA, rows)
            if drop is not None:
                ds = through_scores(weights, dots, scoring) * dp * drop.scale - p * delta
            else:
                ds = p * (dp - delta)
            dk = accumulate(dk, ds, q, PRECISION)
    store_head(dK, tokens, slot, shape, scaled(dk, scoring.scale))
    store_head(dV, tokens, slot, shape, [undropped(part, drop) for part in dv])


def launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    grads: tuple[Tensor, Tensor],
    stats: QueryStatistics,
    spec: Spec,
) -> tuple[Launch, tuple[Tensor, ...]]:
    """The launch that fills `grads`, which are dK and dV, and an empty tuple.

    If the queries are shared out among programs, it fills partial sums of dK and dV instead. Those
    are then in the tuple, as `[B, keys, key heads, splits, D]`.
    """
    q, k, _ = inputs
    samples, length, heads = len(q), stats.values.shape[3], q.shape[2]
    (groups, queries, keys), sparse = extents(spec), spec.walk.sparse
    tile = streaming_tile("streaming_dkdv", q, keys, spec, heads != k.shape[2])
    programs = samples * groups * k.shape[2] * ceil_div(keys, tile.rows)
    splits = 1 if sparse else _splits(programs, queries, keys, processors(q.device))
    partials: tuple[Tensor, ...] = ()
    if splits > 1:
        shape = *k.shape[:3], splits, k.shape[3]
        partials = tuple(k.new_zeros(shape, dtype=torch.float32) for _ in grads)
    elif spec.key_ranges is not None:  # keys outside every range belong to no program
        for grad in grads:
            grad.zero_()
    targets = [partial.flatten(2, 3) for partial in partials] or grads
    tensors = map(strided, (*inputs, dout, *targets))
    arguments = *tensors, stats.values, length, splits, stats.rescaled, *stats.arguments
    return Launch(streaming_dkdv, tile, programs * splits, arguments), partials


def _splits(programs: int, queries: int, keys: int, processors: int) -> int:
    """Among how many programs the queries of a tile of keys are shared out.

    Cross attention has too few tiles of keys to fill a GPU, so its queries are shared out.
    """
    if programs == 0:
        return 1
    worthwhile = queries // max(QUERIES_PER_SPLIT, 2 * keys)
    return max(1, min(worthwhile, ceil_div(4 * processors, programs)))
