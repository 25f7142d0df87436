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
from seqfuse.kernels.device.masks import bias_tile, kept, undropped
from seqfuse.kernels.device.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Strided,
    strided,
)
from seqfuse.kernels.device.pattern import first_query, masked_by_key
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
    locate,
    longest_keys,
    stats_of,
)
from seqfuse.kernels.device.tokens import Tokens, find_group, members
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile, processors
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
    tokens = members(k_tables, keys, key, key < keys.length)
    k, v = load_head(K, tokens, key_head, shape), load_head(V, tokens, key_head, shape)

    share = blocks(blocks(queries.length, splits), BLOCK_M) * BLOCK_M
    begin = slot % splits * share
    end = tl.minimum(begin + share, queries.length)
    begin = first_query(k_tables, begin, tile * BLOCK_N)
    # An empty range takes one masked step. A way around the loop makes ptxas serialise the dots.
    stop = tl.maximum(end, begin + 1)
    tl.assume(stop > begin)

    dk: Head = zero_head(shape, BLOCK_N)
    dv: Head = zero_head(shape, BLOCK_N)
    for sharer in tl.range(0, Q_PER_KV):  # the query heads that share this key head
        head = key_head * Q_PER_KV + sharer
        at = stats_of(stats, sample, head, heads, length, RESCALED, drop) + queries.start
        for first in tl.range(begin, stop, BLOCK_M):
            query = first + tl.arange(0, BLOCK_M)
            rows: Tokens = members(q_tables, queries, query, query < end)
            q, do = load_head(Q, rows, head, shape), load_head(dO, rows, head, shape)
            # Unused queries load as zeros, and add nothing. Unused keys are never stored.
            row_lse = load_stat(at + query, length * LSE, rows)
            dots = all_dots(k, q, PRECISION)  # [keys, queries]
            added = None
            if bias is not None:
                added = bias_tile(bias, sample, head, query[None, :], key[:, None])
            scores = scores_of(dots, scoring, added, RESCALED) - row_lse
            scores = masked_by_key(k_tables, scores, query, key)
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
    samples, length, heads, _ = q.shape
    keys = longest_keys(spec)
    tile = choose_tile("streaming_dkdv", q, keys, spec, heads != k.shape[2])
    programs = samples * spec.groups.count * k.shape[2] * ceil_div(keys, tile.rows)
    splits = _splits(programs, spec.groups.longest, keys, processors(q.device))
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
