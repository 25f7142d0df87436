"""What the streaming kernels share. A program keeps one tile, and streams the other side."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import (
    load_head,
)
from seqfuse.kernels.device.language import blocks, device
from seqfuse.kernels.device.operands import (
    DropoutArguments,
    GroupTables,
    HeadShape,
    Strided,
)
from seqfuse.kernels.device.pattern import walked
from seqfuse.kernels.device.scores import scoring_of
from seqfuse.kernels.device.tokens import Span, find_group, members
from seqfuse.kernels.runtime.launch import ceil_div, choose_tile, precision
from seqfuse.kernels.runtime.tiles import Tile, within_blocks
from seqfuse.layout.spec import Spec

# What `streaming_dq` leaves for the kernels after it, per query. Often only the first two.
LSE, DELTA, RESCALE, FACTOR, OFFSET, ALL_STATS = map(tl.constexpr, range(6))


class QueryStatistics(NamedTuple):
    """What the launch of `streaming_dq` hands to the launches after it."""

    values: Tensor  # float32 [B, heads, kinds, queries], in the order of the row table
    rescaled: bool  # whether the weights were summed again, so that RESCALE is among the kinds
    arguments: tuple[object, ...]  # from `shared_arguments`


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
    program: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    longest: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """The sample, group, head and tile of a program.

    Neighbouring programs share a group and a head, and so the L2 cache.
    """
    tiles = blocks(longest, BLOCK_M)
    unit = program // tiles
    return unit // heads // groups, unit // heads % groups, unit % heads, program % tiles


@device
def own_queries(
    program: tl.tensor,
    tables: GroupTables,
    groups: tl.tensor,
    heads: tl.tensor,
    longest: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A program's group, head and span, the place of its first query, and its tokens."""
    sample, group, head, tile = locate(program, groups, heads, longest, BLOCK_M)
    first = (
        blocks(longest, BLOCK_M) - 1 - tile
    ) * BLOCK_M  # causal: those with most keys start first
    span, place = find_group(tables, sample, group, longest), first + tl.arange(0, BLOCK_M)
    return group, head, span, first, walked(tables, span, place, place < span.length)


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
    """k and v at the places `index`, and their tokens."""
    if MASKED:
        tokens = walked(tables, span, index, index < span.length)
    else:
        tokens = members(tables, span, index, tl.full(index.shape, 1, tl.int1))
    return load_head(K, tokens, head, shape), load_head(V, tokens, head, shape), tokens


def extents(spec: Spec) -> tuple[int, int, int]:
    """A sample's groups, and the most places that one has for queries and for keys."""
    if (sparse := spec.walk.sparse) is not None:
        _, queries, keys, _ = sparse.blocks()
        return 1, len(queries.rows), len(keys.rows)
    known = None if spec.key_ranges is None else spec.key_ranges.known
    return spec.groups.count, spec.groups.longest, max(known) if known else spec.key_groups.longest


def shared_arguments(q: Tensor, k: Tensor, spec: Spec, backward: bool) -> tuple[object, ...]:
    """The arguments from `bias` to `PRECISION` that all streaming kernels end with."""
    masks = operands.streamed_bias(spec), operands.relative(spec), operands.dropout_arguments(spec)
    tables = *masks, *operands.walk_tables(spec, backward)
    counts = *extents(spec), q.shape[2], q.shape[2] // k.shape[2]
    return *tables, operands.head_shape(q.shape[3]), scoring_of(spec), *counts, precision(q)


def streaming_tile(kernel: str, q: Tensor, length: int, spec: Spec, shared: bool = False) -> Tile:
    """`choose_tile`, for a kernel that keeps tiles of groups of up to `length` tokens."""
    if (sparse := spec.walk.sparse) is None:
        return choose_tile(kernel, q, length, spec, shared)
    size, queries, _, _ = sparse.blocks()
    side = min(size & -size, 128)
    burden = {"streaming_dq": spec.bias, "streaming_dkdv": queries.bounds}
    crowded = spec.relative is not None or burden.get(kernel) is not None
    return within_blocks(choose_tile(kernel, q, side, spec, shared), side, crowded)


def query_programs(q: Tensor, spec: Spec, rows: int) -> int:
    groups, longest, _ = extents(spec)
    return q.shape[0] * groups * q.shape[2] * ceil_div(longest, rows)
