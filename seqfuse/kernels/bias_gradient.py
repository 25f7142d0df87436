"""The gradient of an additive bias, summed over the axes along which it is broadcast.

A program owns one tile of the bias and visits every tile of scores that it was added to. That
repeats two matmuls, but needs neither atomics nor a gradient of the full `[B, heads, Lq, Lk]`.
"""

import math

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import blocks, device, kernel, zeros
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
from seqfuse.kernels.device.score_gradient import score_gradient
from seqfuse.kernels.device.scores import Scoring
from seqfuse.kernels.device.streaming import QueryStatistics, extents, stats_of
from seqfuse.kernels.device.tokens import find_group
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile
from seqfuse.layout.spec import Spec


@device
def pick(own: tl.tensor, visit: tl.tensor, count: tl.tensor, SUMMED: tl.constexpr) -> tl.tuple:
    """Take an index below `count` off the visit if the axis is summed, else off the program."""
    if SUMMED:
        index, visit = visit % count, visit // count
    else:
        index, own = own % count, own // count
    return index, own, visit


@device
def place(
    visit: tl.tensor,
    samples: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SUMMED: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """The sample, head, queries and keys of this program's visit number `visit`."""
    own, visit = tl.program_id(0), tl.cast(visit, tl.int32)
    column, own, visit = pick(own, visit, blocks(keys, BLOCK_N), False)
    row, own, visit = pick(own, visit, blocks(queries, BLOCK_M), SUMMED[2])
    head, own, visit = pick(own, visit, heads, SUMMED[1])
    sample, own, visit = pick(own, visit, samples, SUMMED[0])
    return (
        sample,
        head,
        row * BLOCK_M + tl.arange(0, BLOCK_M),
        column * BLOCK_N + tl.arange(0, BLOCK_N),
    )


@kernel
def bias_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dbias: Bias,
    SUMMED: tl.tuple,
    stats: tl.tensor,
    length: tl.tensor,
    samples: tl.tensor,
    visits: tl.tensor,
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
    """Add to one tile of `dbias`. `SUMMED` says for sample, head and query if it is broadcast."""
    total = zeros(BLOCK_M, BLOCK_N)
    for visit in tl.range(0, visits):
        sample, head, query, key = place(
            visit, samples, heads, longest_q, longest_k, SUMMED, BLOCK_M, BLOCK_N
        )
        queries, keys = (
            find_group(q_tables, sample, 0, longest_q),
            find_group(k_tables, sample, 0, longest_k),
        )
        at = stats_of(stats, sample, head, heads, length, True, drop)
        total += score_gradient(
            Q, K, V, dO, at, length, bias, relative, drop, q_tables, k_tables, shape, scoring,
            queries, keys, query, key, head, Q_PER_KV, PRECISION,
        )  # fmt: skip

    sample, head, query, key = place(
        0, samples, heads, longest_q, longest_k, SUMMED, BLOCK_M, BLOCK_N
    )
    if SUMMED[2]:
        total = tl.sum(total, 0)[None, :]
    target, inside = bias_address(dbias, sample, head, query[:, None], key[None, :])
    add_to(target, total, inside)


def launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    stats: QueryStatistics,
    spec: Spec,
    dbias: Tensor,
) -> Launch:
    """The launch that adds to the float32 `dbias`, which must differ by key."""
    q = inputs[0]
    samples, length, heads, _ = q.shape
    tile = choose_tile("bias_gradient", q)
    keys = extents(spec)[2]
    counts = samples, heads, ceil_div(length, tile.rows), ceil_div(keys, tile.columns)
    summed = [size == 1 for size in dbias.shape]
    visits = math.prod(count for count, flag in zip(counts, summed, strict=True) if flag)
    arguments = (
        *map(strided, (*inputs, dout)),
        operands.bias(dbias, *dbias.shape[2:]),
        tuple(operands.constant(int(flag)) for flag in summed),
        *(stats.values, length, samples, visits),
        *stats.arguments,
    )
    return Launch(bias_gradient, tile, math.prod(counts) // max(visits, 1), arguments)
