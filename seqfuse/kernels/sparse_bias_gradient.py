"""`bias_gradient` for a sparse walk: only the listed pairs of blocks are visited.

A program owns the bias's columns of one tile of keys, in one of its samples and heads. It goes
through the queries that see them, in every sample and head over which the bias is broadcast.
"""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import kernel, zeros
from seqfuse.kernels.device.masks import add_to, bias_address
from seqfuse.kernels.device.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Relative,
    Strided,
    strided,
)
from seqfuse.kernels.device.pattern import listed_visits, number_of, place_at, walked
from seqfuse.kernels.device.score_gradient import score_gradient
from seqfuse.kernels.device.scores import Scoring
from seqfuse.kernels.device.streaming import QueryStatistics, extents, stats_of, streaming_tile
from seqfuse.kernels.device.tokens import Span
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.layout.spec import Spec


@kernel
def sparse_bias_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dbias: Bias,
    stats: tl.tensor,
    length: tl.tensor,
    summed_samples: tl.tensor,
    summed_heads: tl.tensor,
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
    """Add to `dbias`. `summed_heads` is `heads` if it is broadcast over them, and otherwise 1."""
    tiles, own_heads = longest_k // BLOCK_N, heads // summed_heads
    first, unit = tl.program_id(0) % tiles * BLOCK_N, tl.program_id(0) // tiles
    key, everywhere = first + tl.arange(0, BLOCK_N), tl.full((BLOCK_N,), 1, tl.int1)
    numbers = number_of(k_tables, key, everywhere)[None, :]
    present = (tl.load(k_tables.rows + key) >= 0)[None, :]
    total = zeros(BLOCK_M, BLOCK_N)
    for visit in tl.range(0, summed_samples * summed_heads):
        sample = unit // own_heads + tl.cast(visit, tl.int32) // summed_heads
        head = unit % own_heads + tl.cast(visit, tl.int32) % summed_heads
        queries, keys = Span(sample, 0, longest_q), Span(sample, 0, longest_k)
        visits = listed_visits(k_tables, queries, q_tables.on_grid, head, first)
        at = stats_of(stats, sample, head, heads, length, True, drop)
        for turn in tl.range(0, visits.end, BLOCK_M):
            query = place_at(k_tables, q_tables.on_grid, visits, turn) + tl.arange(0, BLOCK_M)
            ds = score_gradient(
                Q, K, V, dO, at, length, bias, relative, drop, q_tables, k_tables, shape, scoring,
                queries, keys, query, key, head, Q_PER_KV, PRECISION,
            )  # fmt: skip
            if dbias.PER_QUERY:
                rows = walked(q_tables, queries, query, query < longest_q)
                number = number_of(q_tables, query, rows.valid)[:, None]
                target, _ = bias_address(dbias, sample, head, number, numbers)
                add_to(target, ds, rows.valid[:, None] & present)
            else:
                total += ds
    if not dbias.PER_QUERY:
        target, _ = bias_address(dbias, unit // own_heads, unit % own_heads, numbers, numbers)
        add_to(target, tl.sum(total, 0)[None, :], present)


def launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    stats: QueryStatistics,
    spec: Spec,
    dbias: Tensor,
) -> Launch:
    """The launch that adds to the float32 `dbias`, which must differ by key."""
    q = inputs[0]
    tile = streaming_tile("sparse_bias_gradient", q, 0, spec)
    programs = len(dbias) * dbias.shape[1] * extents(spec)[2] // tile.columns
    arguments = (
        *map(strided, (*inputs, dout)),
        operands.bias(dbias, dbias.shape[2], dbias.shape[3], vectors=False),
        *(stats.values, stats.values.shape[3], len(q) // len(dbias), q.shape[2] // dbias.shape[1]),
        *stats.arguments,
    )
    return Launch(sparse_bias_gradient, tile, programs, arguments)
