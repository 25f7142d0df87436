"""What a kernel asks of the pattern: which blocks to visit, and which pairs in them are allowed.

Queries and keys are numbered by their place within their group. `tokens.py` finds their rows.
"""

import triton.language as tl

from seqfuse.kernels.device.language import device
from seqfuse.kernels.device.operands import GroupTables, PackedMasks
from seqfuse.kernels.device.tokens import Packed


@device
def key_limits(
    pattern: GroupTables,
    first: tl.tensor,
    keys: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """For queries from `first` on: where the key blocks that need no mask end, and where all do."""
    unmasked, end = keys, keys
    if pattern.CAUSAL:
        unmasked, end = tl.minimum(keys, first + 1), tl.minimum(keys, first + BLOCK_M)
    return unmasked // BLOCK_N * BLOCK_N, end


@device
def first_query(pattern: GroupTables, begin: tl.tensor, first_key: tl.tensor) -> tl.tensor:
    """The first query from `begin` on that sees one of the keys from `first_key` on."""
    if pattern.CAUSAL:
        begin = tl.maximum(begin, first_key)
    return begin


@device
def visible(pattern: GroupTables, query: tl.tensor, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """[queries, keys]: whether a key is one of the group's `keys`, and the query sees it."""
    allowed = key[None, :] < keys
    if pattern.CAUSAL:
        allowed &= key[None, :] <= query[:, None]
    return allowed


@device
def masked_by_key(
    pattern: GroupTables, scores: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """`scores[keys, queries]`, with -inf where the pattern hides the key from the query."""
    if pattern.CAUSAL:
        scores = tl.where(key[:, None] <= query[None, :], scores, float("-inf"))
    return scores


@device
def visible_in_tile(tile: Packed, masks: PackedMasks) -> tl.tuple:
    """For short groups that share a tile: which pairs are allowed, and each key's place.

    Both are [queries, keys]. A place is counted from the start of the query's group.
    """
    tokens, seen, order = tile.tokens, tile.size, tl.arange(0, tile.index.shape[0])
    key = tile.columns - (order - tile.index)[:, None]
    if masks.CAUSAL:
        seen = tl.minimum(seen, tile.index + 1)
    if masks.key_lengths is not None:
        seen = tl.minimum(seen, tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0))
    return key.to(tl.uint32) < seen.to(tl.uint32)[:, None], key  # a negative place is large
