"""Device functions that find a tile's tokens and their addresses."""

from typing import Any, NamedTuple

import triton.language as tl

from seqfuse.kernels.language import device, hidden_zero
from seqfuse.kernels.operands import GroupTables, Strided


class Tokens(NamedTuple):
    """The tokens of one tile."""

    sample: Any  # a scalar, or [ROWS]
    row: Any  # [ROWS]
    valid: Any  # [ROWS]


class Span(NamedTuple):
    """One group: entries `start` to `start + length` of the row table."""

    sample: Any
    start: Any
    length: Any


class Packed(NamedTuple):
    """Several short groups in one tile."""

    tokens: Any
    size: Any  # [ROWS], of each token's group; 0 for an unused row
    index: Any  # [ROWS], each token's place in its group
    entry: Any  # [ROWS], and in the row table
    columns: Any  # [1, ROWS], the numbers from 0


@device
def address(t: Strided, tokens: Tokens, head: tl.tensor) -> tl.tensor:
    """Where each token's head begins: [ROWS]. In int64, as a packed QKV soon passes 2³¹."""
    offset = (
        tl.cast(tokens.sample, tl.int64) * t.sample_stride
        + tl.cast(head, tl.int64) * t.head_stride
        + tokens.row.to(tl.int64) * t.token_stride
    )
    return t.data + tl.multiple_of(offset, t.ALIGN)


@device
def find_group(
    tables: GroupTables, sample: tl.tensor, group: tl.tensor, longest: tl.tensor
) -> Span:
    start, length = group * longest, longest
    if tables.offsets is not None:
        start = tl.load(tables.offsets + group)
        length = tl.load(tables.offsets + group + 1) - start
    if tables.lengths is not None:
        length = tl.load(tables.lengths + sample)
    if tables.starts is not None:
        start = tl.load(tables.starts + sample)
    return Span(sample, start, length)


@device
def members(tables: GroupTables, span: Span, index: tl.tensor, valid: tl.tensor) -> Tokens:
    """The tokens at positions `index` of a group."""
    row = span.start + index
    if tables.rows is not None:
        row = tl.load(tables.rows + row, mask=valid, other=0)
    return Tokens(span.sample, row, valid)


@device
def consecutive(
    tile: tl.tensor, samples: tl.tensor, length: tl.tensor, ROWS: tl.constexpr
) -> Tokens:
    """Tile number `tile` of all tokens, running on from one sample into the next."""
    index = tile * ROWS + tl.arange(0, ROWS)
    sample = index // length
    return Tokens(sample, index - sample * length, sample < samples)


@device
def packed_groups(
    tables: GroupTables,
    tile: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
) -> Packed:
    """Tile number `tile` of all samples' groups, each group in a slot of `longest` rows."""
    slots = ROWS // longest
    slot = tl.arange(0, ROWS) // longest
    index = tl.arange(0, ROWS) - slot * longest
    number = tile * slots + slot
    sample = number // groups
    span = find_group(tables, sample, number - sample * groups, longest)
    valid = (slot < slots) & (sample < samples) & (index < span.length)
    size = tl.where(valid, span.length, 0)
    return Packed(
        members(tables, span, index, valid),
        size,
        index,
        span.start + index,
        tl.arange(0, ROWS)[None, :],
    )


@device
def afresh(tokens: Tokens, counter: tl.tensor) -> Tokens:
    """The same tokens, but their addresses are worked out again instead of held in registers."""
    return Tokens(tokens.sample, tokens.row + hidden_zero(counter), tokens.valid)


@device
def packed_afresh(
    tables: GroupTables,
    tile: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    longest: tl.tensor,
    counter: tl.tensor,
    ROWS: tl.constexpr,
) -> Packed:
    """`packed_groups`, worked out again instead of held in registers."""
    zero = hidden_zero(counter)
    return packed_groups(tables, tile + zero, samples, groups, longest + zero, ROWS)
