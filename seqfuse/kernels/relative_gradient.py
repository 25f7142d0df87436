"""The gradient of a relative bias, without atomics.

Pairs of blocks that lie equally far apart read the same entry of the table at each place. So a
program sums the scores' gradients of such pairs place by place, and only those sums are binned.
"""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.language import kernel, zeros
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
from seqfuse.kernels.device.streaming import QueryStatistics, stats_of, streaming_tile
from seqfuse.kernels.device.tokens import Span
from seqfuse.kernels.runtime.launch import Launch, ceil_div, processors
from seqfuse.layout.sparse.box_walk import BoxWalk
from seqfuse.layout.spec import Spec


@kernel
def relative_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    sums: tl.tensor,
    pairs: tl.tensor,
    offsets: tl.tensor,
    stats: tl.tensor,
    length: tl.tensor,
    samples: tl.tensor,
    shares: tl.tensor,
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
    """Fill one tile of `sums[classes, heads, shares, BLOCK, BLOCK]`."""
    BLOCK: tl.constexpr = q_tables.BLOCK
    ACROSS: tl.constexpr = BLOCK // BLOCK_N
    TILES: tl.constexpr = BLOCK // BLOCK_M * ACROSS
    unit, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    row = tile // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    head, kind = unit // shares % heads, unit // shares // heads
    begin = tl.load(offsets + kind)
    count = tl.load(offsets + kind + 1) - begin
    total = zeros(BLOCK_M, BLOCK_N)
    for visit in tl.range(unit % shares, samples * count, shares):
        sample, pair = tl.cast(visit, tl.int32) // count, pairs + 2 * (begin + visit % count)
        query, key = tl.load(pair) * BLOCK + row, tl.load(pair + 1) * BLOCK + column
        queries, keys = Span(sample, 0, longest_q), Span(sample, 0, longest_k)
        at = stats_of(stats, sample, head, heads, length, True, drop)
        total += score_gradient(
            Q, K, V, dO, at, length, bias, relative, drop, q_tables, k_tables, shape, scoring,
            queries, keys, query, key, head, Q_PER_KV, PRECISION,
        )  # fmt: skip
    tl.store(
        sums + unit.to(tl.int64) * (BLOCK * BLOCK) + row[:, None] * BLOCK + column[None, :], total
    )


def launch(
    inputs: tuple[Tensor, Tensor, Tensor], dout: Tensor, stats: QueryStatistics, spec: Spec
) -> tuple[Launch, Tensor]:
    """The launch, and the sums that it will fill for `add_sums`."""
    q, walk = inputs[0], spec.walk.sparse
    assert isinstance(walk, BoxWalk) and spec.relative is not None
    found, size = walk.displacements(spec.relative.radii), walk.blocks().size
    tile = streaming_tile("relative_gradient", q, 0, spec)
    classes, heads = found.between.shape[1], q.shape[2]
    programs = classes * heads * (size // tile.rows) * (size // tile.columns)
    shares = max(
        1, min(ceil_div(4 * processors(q.device), max(1, programs)), len(q) * found.most // 8)
    )
    sums = q.new_empty((classes, heads, shares, size, size), dtype=torch.float32)
    arguments = (
        *map(strided, (*inputs, dout)),
        *(sums, found.pairs, found.offsets, stats.values, stats.values.shape[3], len(q), shares),
        *stats.arguments,
    )
    return Launch(relative_gradient, tile, programs * shares, arguments), sums


def add_sums(gradient: Tensor, sums: Tensor, spec: Spec) -> None:
    """Add `sums` to the entries of the table's `gradient` that their places read."""
    walk, relative = spec.walk.sparse, spec.relative
    assert isinstance(walk, BoxWalk) and relative is not None
    *_, between, within, _ = walk.displacements(relative.radii)
    apart = within[:, None, :, None] - within[:, None, None, :]
    entries = relative.entries(between[:, :, None, None] + apart).flatten().long()
    binned = sums.new_zeros((gradient[0].numel(), len(gradient)))
    # On a GPU this sorts the entries, so the result is the same on every run.
    binned.index_put_((entries,), sums.sum(2).movedim(1, 3).flatten(0, 2), accumulate=True)
    gradient.add_(binned.T.reshape(gradient.shape))
