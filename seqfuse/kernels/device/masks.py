"""Device functions for the biases and for dropout. `layout/dropout.py` defines the mask."""

import triton.language as tl

from seqfuse.kernels.device.language import device, widened
from seqfuse.kernels.device.operands import Bias, DropoutArguments, Relative
from seqfuse.layout import dropout

FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, dropout.MULTIPLIERS)
FIRST_SHIFT, SECOND_SHIFT, THIRD_SHIFT = map(tl.constexpr, dropout.SHIFTS)
UNUSED_BITS = tl.constexpr(32 - dropout.RANDOM_BITS)


@device
def bias_address(
    bias: Bias, sample: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tuple:
    """Pointers into the bias, and which of them lie inside it.

    The indices broadcast against each other, and no axis is expanded.
    """
    offset = (
        tl.cast(sample, tl.int64) * bias.sample_stride + tl.cast(head, tl.int64) * bias.head_stride
    )
    # Written so that the compiler sees the mask change only every ALIGN keys, and loads vectors.
    inside = key < bias.keys // bias.ALIGN * bias.ALIGN
    if bias.PER_QUERY:
        offset += query.to(tl.int64) * bias.query_stride
        inside &= query < bias.queries
    offset = offset // bias.ALIGN * bias.ALIGN
    return bias.data + offset + key.to(tl.int64) * bias.key_stride, inside


@device
def load_bias(bias: Bias, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The bias at `at` as float32. A row that all queries share is kept in the cache."""
    values = tl.load(at, inside, 0, eviction_policy="" if bias.PER_QUERY else "evict_last")
    if values.dtype == tl.uint8:  # -inf by its bits: a select makes ptxas serialise the dots
        values = ((values == 0).to(tl.int32) * -0x800000).to(tl.float32, bitcast=True)
    return widened(values)


@device
def bias_tile(
    bias: Bias, sample: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """What is added to the scores of `query` and `key`, which broadcast against each other."""
    at, inside = bias_address(bias, sample, head, query, key)
    return load_bias(bias, at, inside)


@device
def add_to(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Add to elements of a bias's gradient that no other program touches."""
    values += tl.load(target, mask=mask)
    tl.debug_barrier()  # several warps may load an element that one of them stores
    tl.store(target, values, mask=mask)
    tl.debug_barrier()


@device
def relative_tile(
    relative: Relative,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    QUERIES: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """The relative bias of the numbers `query` and `key`. `QUERIES` is the former's axis.

    With `ONCE` a key's coordinates are loaded once, and a gather shares them out among the threads.
    """
    at, entry = relative.coordinates, 0
    for axis in tl.static_range(len(relative.RADII)):
        own, other = tl.expand_dims(tl.load(at + query), 1 - QUERIES), tl.load(at + key)
        if ONCE:
            other = tl.gather(other, tl.arange(0, key.shape[0]), 0)
        other = tl.expand_dims(other, QUERIES)
        radius = relative.RADII[axis]
        distance = tl.minimum(tl.maximum(own - other, -radius), radius)
        entry = entry * (2 * radius + 1) + (distance + radius)
        at += relative.tokens
    on_grid = (own | other) >= 0
    table = relative.table + tl.cast(head, tl.int64) * relative.ENTRIES
    return tl.load(table + entry, on_grid, 0.0, eviction_policy="evict_last")


@device
def added_scores(
    bias: Bias,
    relative: Relative,
    sample: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """Both biases, of which there is at least one. The arguments are those of `relative_tile`."""
    if bias is not None:
        rows, columns = tl.expand_dims(query, 1 - QUERIES), tl.expand_dims(key, QUERIES)
        added = bias_tile(bias, sample, head, rows, columns)
        if relative is not None:
            added += relative_tile(relative, head, query, key, QUERIES)
    else:
        added = relative_tile(relative, head, query, key, QUERIES)
    return added


@device
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> FIRST_SHIFT)) * FIRST_MULTIPLIER
    x = (x ^ (x >> SECOND_SHIFT)) * SECOND_MULTIPLIER
    return x ^ (x >> THIRD_SHIFT)


@device
def row_word(
    drop: DropoutArguments, WORD: tl.constexpr, sample: tl.tensor, head: tl.tensor, entry: tl.tensor
) -> tl.tensor:
    """One of the two random words of the queries at `entry` of the row table."""
    if drop.RENUMBERED:
        entry = tl.load(drop.entries + entry, entry < drop.count, 0)
    x = mix((tl.load(drop.seed + WORD) + sample).to(tl.uint32))
    x = mix(x + tl.cast(head + drop.first_head, tl.uint32))
    return mix(x + entry.to(tl.uint32))


@device
def kept(drop: DropoutArguments, factor: tl.tensor, offset: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Whether a weight survives, from its row's two words and its key's place in the group."""
    bits = mix(mix((key + (drop.first_key + 1)).to(tl.uint32)) * (factor | 1) + offset)
    return (bits >> UNUSED_BITS).to(tl.int32) >= drop.threshold


@device
def kept_by_row(
    drop: DropoutArguments, sample: tl.tensor, head: tl.tensor, entry: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """`kept` for a tile [queries, keys]. The compiler lifts the words out of a loop over keys."""
    factor, offset = row_word(drop, 0, sample, head, entry), row_word(drop, 1, sample, head, entry)
    return kept(drop, factor[:, None], offset[:, None], key)


@device
def undropped(x: tl.tensor, drop: DropoutArguments) -> tl.tensor:
    """`x` scaled up by the share that dropout took away."""
    if drop is not None:
        x = x * drop.scale
    return x
