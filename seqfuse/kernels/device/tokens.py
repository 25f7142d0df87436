"""Device functions that find a tile's tokens and their addresses."""

from typing import Any, NamedTuple

import triton.language as tl

from seqfuse.kernels.device.language import blocks, device, hidden_zero
from seqfuse.kernels.device.operands import GroupTables, Packing, Strided

# Kernels that are bound by memory give a program this many heads of its tokens, which share one
# load of the addresses and the rope tables. More would leave too few programs for a large GPU.
HEADS_PER_PROGRAM = tl.constexpr(4)
# The same for norm and RoPE alone. Their tiles have few tokens, and the tables would weigh more.
HEADS_PER_PASS = tl.constexpr(16)


class Tokens(NamedTuple):
    """The tokens of one tile."""

    sample: Any  # a scalar, or [BLOCK_M]
    row: Any  # [BLOCK_M]
    valid: Any  # [BLOCK_M]


class Span(NamedTuple):
    """One group: entries `start` to `start + length` of the row table."""

    sample: Any
    start: Any
    length: Any


class Packed(NamedTuple):
    """Several short groups in one tile."""

    tokens: Any
    size: Any  # [BLOCK_M], of each token's group; 0 for an unused row
    index: Any  # [BLOCK_M], each token's place in its group
    entry: Any  # [BLOCK_M], and in the row table
    columns: Any  # [1, BLOCK_M], the numbers from 0


@device
def offset_of(t: Strided, tokens: Tokens, head: tl.tensor) -> tl.tensor:
    """How many elements into `t` each token's head begins: [BLOCK_M], in int64 if need be."""
    INDEX: tl.constexpr = tl.int64 if t.HUGE else tl.int32
    units = (
        tl.cast(tokens.sample, INDEX) * t.sample_stride
        + tokens.row.to(INDEX) * t.token_stride
        + tl.cast(head, INDEX) * t.head_stride
    )
    return units * t.ALIGN


@device
def address(t: Strided, tokens: Tokens, head: tl.tensor) -> tl.tensor:
    """Where each token's head begins: [BLOCK_M]."""
    return t.data + offset_of(t, tokens, head)


def head_shares(heads: int, most: tl.constexpr = HEADS_PER_PROGRAM) -> int:
    """How many programs share out the heads of one tile."""
    return -(-heads // most.value)


@device
def own_heads(heads: tl.tensor) -> tl.tuple:
    """This program's tile, its first head, and the end of its heads."""
    shares = blocks(heads, HEADS_PER_PROGRAM)
    first = tl.program_id(0) % shares * HEADS_PER_PROGRAM
    return tl.program_id(0) // shares, first, tl.minimum(first + HEADS_PER_PROGRAM, heads)


@device
def even_heads(heads: tl.tensor) -> tl.tuple:
    """`own_heads` for `HEADS_PER_PASS`, with equal shares: 24 heads are 12 and 12."""
    shares = blocks(heads, HEADS_PER_PASS)
    share = tl.program_id(0) % shares
    return tl.program_id(0) // shares, share * heads // shares, (share + 1) * heads // shares


@device
def heads_of_token(index: tl.tensor, length: tl.tensor, valid: tl.tensor) -> Tokens:
    """Token `index` of all samples, once for each row of a tile whose rows are heads."""
    sample = index // length
    return Tokens(sample, tl.full(valid.shape, 0, tl.int32) + (index - sample * length), valid)


@device
def find_group(
    tables: GroupTables | Packing, sample: tl.tensor, group: tl.tensor, longest: tl.tensor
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
def members(
    tables: GroupTables | Packing, span: Span, index: tl.tensor, valid: tl.tensor
) -> Tokens:
    """The tokens at positions `index` of a group."""
    row = span.start + index
    if tables.rows is not None:
        row = tl.load(tables.rows + row, mask=valid, other=0)
    return Tokens(span.sample, row, valid)


@device
def consecutive(
    tile: tl.tensor, samples: tl.tensor, length: tl.tensor, BLOCK_M: tl.constexpr
) -> Tokens:
    """Tile number `tile` of all tokens, running on from one sample into the next."""
    index = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    sample = index // length
    return Tokens(sample, index - sample * length, sample < samples)


@device
def small_quotient(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`x // divisor` for both up to 1,024, in two instructions for each element instead of ten."""
    return x * ((1 << 20) // divisor + 1) >> 20


@device
def packed_groups(
    packing: Packing, tile: tl.tensor, zero: tl.tensor, BLOCK_M: tl.constexpr
) -> Packed:
    """Tile number `tile` of all samples' groups, each group in a slot of `longest` rows.

    With a `hidden_zero` for `zero`, it is worked out here and not held in registers from before.
    """
    groups, longest = packing.groups, packing.longest
    slots, order = BLOCK_M // longest, tl.arange(0, BLOCK_M) + zero
    slot = small_quotient(order, longest)
    index = order - slot * longest
    first_sample = tile * slots // groups
    group = tile * slots - first_sample * groups + slot  # counted on into the next samples
    later = tl.where(
        groups > BLOCK_M, (group >= groups).to(tl.int32), small_quotient(group, groups)
    )
    sample = first_sample + later
    span = find_group(packing, sample, group - later * groups, longest)
    valid = (slot < slots) & (sample < packing.samples) & (index < span.length)
    size = tl.where(valid, span.length, 0)
    return Packed(
        members(packing, span, index, valid),
        size,
        index,
        span.start + index,
        tl.arange(0, BLOCK_M)[None, :],
    )


@device
def afresh(tokens: Tokens, counter: tl.tensor) -> Tokens:
    """The same tokens, but their addresses are worked out again instead of held in registers."""
    return Tokens(tokens.sample, tokens.row + hidden_zero(counter), tokens.valid)
