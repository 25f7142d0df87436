"""What a kernel asks of the pattern: which blocks to visit, and which pairs in them are allowed.

A token has a *place* in its group, and `tokens.py` finds its row of memory. Biases and dropout go
by its *number*, which is its place unless the walk is sparse. A sparse walk is one group in blocks,
each of which has a list of the blocks that it visits; see `layout/sparse/walk.py`.
"""

from typing import Any, NamedTuple

import triton.language as tl

from seqfuse.kernels.device.language import device
from seqfuse.kernels.device.operands import GroupTables, PackedMasks
from seqfuse.kernels.device.tokens import Packed, Span, Tokens, members


class Visits(NamedTuple):
    """The tokens of the other side that a tile visits, as positions from 0 to `end`.

    Those from `start` to `stop` need no mask. Without lists, a position is a place.
    """

    start: Any
    stop: Any
    end: Any
    listed: Any  # the positions before those of the global tokens
    origin: Any  # of the list


@device
def listed_visits(
    own: GroupTables, others: Span, on_grid: tl.tensor, head: tl.tensor, first: tl.tensor
) -> Visits:
    """For the tile from place `first` on. `on_grid` is the other side's."""
    at = own.spans + others.sample * own.sample_stride + head * own.head_stride
    at += first // own.BLOCK * 4
    origin = tl.load(at)
    start, stop = (tl.load(at + 1) - origin) * own.BLOCK, (tl.load(at + 2) - origin) * own.BLOCK
    listed = (tl.load(at + 3) - origin) * own.BLOCK
    return Visits(start, stop, listed + others.length - on_grid, listed, origin)


@device
def key_visits(
    q_tables: GroupTables,
    k_tables: GroupTables,
    keys: Span,
    head: tl.tensor,
    first: tl.tensor,
    unmasked: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Visits:
    """For the queries from place `first` on. Unless `unmasked`, all keys count as masked."""
    if q_tables.spans is not None:
        found = listed_visits(q_tables, keys, k_tables.on_grid, head, first)
        stop = found.start
        if k_tables.limits is None:
            stop = tl.where(unmasked, found.stop, stop)
        visits = Visits(found.start, stop, found.end, found.listed, found.origin)
    else:
        stop, end = keys.length, keys.length
        if k_tables.CAUSAL:
            stop, end = tl.minimum(end, first + 1), tl.minimum(end, first + BLOCK_M)
        visits = Visits(0, tl.where(unmasked, stop // BLOCK_N * BLOCK_N, 0), end, 0, 0)
    return visits


@device
def turns(visits: Visits, MASKED: tl.constexpr) -> tl.tuple:
    """The range of the loop over the masked keys, or of that over the others.

    With lists the masked loop comes first. In the other order, ptxas serialises the dots.
    """
    if MASKED:
        ends = visits.stop - visits.start, visits.end
    else:
        ends = visits.start, visits.stop
    return ends


@device
def place_at(
    own: GroupTables, on_grid: tl.tensor, visits: Visits, position: tl.tensor
) -> tl.tensor:
    """The other side's place at a position of `visits`. `on_grid` is the other side's."""
    if own.spans is not None:
        position = tl.cast(position, tl.int32)  # the interpreter counts in Python's ints
        in_list = position < visits.listed
        block = tl.load(own.blocks + visits.origin + position // own.BLOCK, in_list, 0)
        listed = block * own.BLOCK + position % own.BLOCK
        position = tl.multiple_of(tl.where(in_list, listed, position - visits.listed + on_grid), 16)
    return position


@device
def first_key(
    q_tables: GroupTables,
    k_tables: GroupTables,
    visits: Visits,
    turn: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """The place of the first key at a value of `turns`."""
    if q_tables.spans is not None and MASKED:  # those before the unmasked ones, then those after
        turn = tl.where(turn < visits.stop, turn - (visits.stop - visits.start), turn)
    return place_at(q_tables, k_tables.on_grid, visits, turn)


@device
def number_of(tables: GroupTables, place: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if tables.numbers is not None:
        place = tl.load(tables.numbers + place, valid, 0)
    return place


@device
def walked(tables: GroupTables, span: Span, place: tl.tensor, valid: tl.tensor) -> Tokens:
    """The tokens at `place`, without a block's gaps and the keys beyond their sample's length."""
    tokens = members(tables, span, place, valid)
    if tables.numbers is not None:
        present = valid & (tokens.row >= 0)
        if tables.limits is not None:
            present &= number_of(tables, place, valid) < tl.load(tables.limits + span.sample)
        tokens = Tokens(span.sample, tokens.row, present)
    return tokens


@device
def first_query(pattern: GroupTables, begin: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The first query from `begin` on that sees one of the keys from `key` on."""
    if pattern.CAUSAL:
        begin = tl.maximum(begin, key)
    return begin


@device
def across(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A vector as the rows (0) or as the columns (1) of a tile."""
    return tl.expand_dims(x, 1 - AXIS)


@device
def in_pattern(
    allowed: tl.tensor,
    q_tables: GroupTables,
    k_tables: GroupTables,
    query: tl.tensor,
    key: tl.tensor,
    exists: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """`allowed`, where the pattern also lets a query see a key. Both are given by their places.

    `QUERIES` is the axis of the queries in the tile. `exists` says if their places do.
    """
    everywhere = tl.full(key.shape, 1, tl.int1)
    if q_tables.CAUSAL:
        own = across(number_of(q_tables, query, exists), QUERIES)
        allowed &= across(number_of(k_tables, key, everywhere), 1 - QUERIES) <= own
    if q_tables.low is not None:  # the test of `axis.codes`
        low = across(tl.load(q_tables.low + query, exists, 0), QUERIES)
        high = across(tl.load(q_tables.high + query, exists, 0), QUERIES)
        above = across(tl.load(k_tables.high + key), 1 - QUERIES) - low
        below = high - across(tl.load(k_tables.low + key), 1 - QUERIES)
        allowed &= (above & below & q_tables.guard) == q_tables.guard
    return allowed


@device
def visible(
    q_tables: GroupTables, k_tables: GroupTables, query: tl.tensor, key: tl.tensor, keys: Tokens
) -> tl.tensor:
    """[queries, keys]: whether a key is there, and the query sees it. Both are given by place."""
    everywhere = tl.full(query.shape, 1, tl.int1)
    return in_pattern(keys.valid[None, :], q_tables, k_tables, query, key, everywhere, 0)


@device
def number_in_tile(tile: Packed, masks: PackedMasks) -> tl.tensor:
    """The numbers of the tokens of short groups."""
    number = tile.index
    if masks.numbers is not None:
        number = tl.load(masks.numbers + tile.tokens.row, tile.tokens.valid, 0)
    return number


@device
def visible_in_tile(tile: Packed, masks: PackedMasks) -> tl.tuple:
    """For short groups that share a tile: which pairs are allowed, and each key's place.

    Both are [queries, keys]. A place is counted from the start of the query's group.
    """
    tokens, seen, order = tile.tokens, tile.size, tl.arange(0, tile.index.shape[0])
    key = tile.columns - (order - tile.index)[:, None]
    if masks.CAUSAL:
        seen = tl.minimum(seen, tile.index + 1)
    if masks.key_lengths is not None and masks.numbers is None:
        seen = tl.minimum(seen, tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0))
    return key.to(tl.uint32) < seen.to(tl.uint32)[:, None], key  # a negative place is large
