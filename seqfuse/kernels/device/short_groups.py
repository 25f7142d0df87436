"""Attention for groups that fit one tile: several groups share it, each masked from the others."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import (
    Head,
    accumulate,
    all_dots,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.device.language import device, opaque
from seqfuse.kernels.device.masks import (
    bias_address,
    kept_by_row,
    load_bias,
    relative_tile,
    undropped,
)
from seqfuse.kernels.device.operands import (
    HeadShape,
    PackedMasks,
    Packing,
    Strided,
)
from seqfuse.kernels.device.pattern import number_in_tile, visible_in_tile
from seqfuse.kernels.device.scores import (
    Scoring,
    exp_of,
    finite,
    log_sum_exp,
    scores_of,
    scoring_of,
)
from seqfuse.kernels.device.tokens import (
    Packed,
    Tokens,
    address,
)
from seqfuse.kernels.runtime.launch import ceil_div, choose_tile, precision
from seqfuse.kernels.runtime.tiles import Tile
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec


@device
def as_columns(x: tl.tensor) -> tl.tensor:
    """An int32 per token, as [1, BLOCK_M].

    It is moved between threads, each of which would otherwise work out 32 of them.
    """
    return opaque(x)[None, :]


@device
def as_keys(tile: Packed, masks: PackedMasks) -> Tokens:
    """The tile's tokens without those beyond `key_lengths`, where k and v may hold anything."""
    tokens = tile.tokens
    if masks.key_lengths is not None:
        lengths = tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0)
        tokens = Tokens(
            tokens.sample, tokens.row, tokens.valid & (number_in_tile(tile, masks) < lengths)
        )
    return tokens


@device
def packed_softmax(
    dots: tl.tensor,
    tile: Packed,
    head: tl.tensor,
    masks: PackedMasks,
    scoring: Scoring,
    dtype: tl.constexpr,
) -> tl.tuple:
    """Unnormalised weights like `dots`, the inverse of each row's sum, and its log-sum-exp."""
    tokens = tile.tokens
    allowed, key = visible_in_tile(tile, masks)
    number, added = number_in_tile(tile, masks), None
    if masks.numbers is not None:
        key = as_columns(number)
        if masks.key_lengths is not None:
            allowed &= key < tl.load(masks.key_lengths + tokens.sample, tokens.valid, 0)[:, None]
    if masks.bias is not None:
        if masks.bias.PER_QUERY:
            at, _ = bias_address(masks.bias, tokens.sample[:, None], head, number[:, None], key)
            added = load_bias(masks.bias, at, allowed)
        else:
            at, _ = bias_address(masks.bias, tokens.sample, head, number, number)
            # Each value is loaded once, and the gather shares it out among the threads.
            order = tl.arange(0, dots.shape[0])
            added = tl.gather(load_bias(masks.bias, at, tokens.valid), order, 0)[None, :]
    if masks.relative is not None:
        by_distance = relative_tile(masks.relative, head, number, number, 0, True)
        added = by_distance if masks.bias is None else added + by_distance
    BIASED: tl.constexpr = masks.bias is not None or masks.relative is not None
    NATURAL: tl.constexpr = BIASED or dtype == tl.float32
    scores = tl.where(allowed, scores_of(dots, scoring, added, NATURAL), float("-inf"))
    row_max = tl.max(scores, 1)
    weights = exp_of(scores - finite(row_max)[:, None], NATURAL)
    row_sum = tl.maximum(
        tl.sum(weights, 1), 1.0, propagate_nan=tl.PropagateNan.ALL
    )  # 0 without keys
    return weights, 1.0 / row_sum, log_sum_exp(row_max, row_sum, NATURAL)


@device
def dropped(x: tl.tensor, tile: Packed, head: tl.tensor, masks: PackedMasks) -> tl.tensor:
    if masks.drop is not None:
        number = number_in_tile(tile, masks)
        entry = tile.entry if masks.numbers is None else number
        keep = kept_by_row(masks.drop, tile.tokens.sample, head, entry, as_columns(number))
        x = tl.where(keep, x, 0.0)
    return x


@device
def attend_packed(
    q: Head,
    k: Head,
    v: Head,
    out: Strided,
    lse: Strided,
    tile: Packed,
    head: tl.tensor,
    masks: PackedMasks,
    shape: HeadShape,
    scoring: Scoring,
    PRECISION: tl.constexpr,
) -> None:
    """Attend within each group, and store the output and, if wanted, the log-sum-exp."""
    dots = all_dots(q, k, PRECISION)
    weights, inverse, logarithm = packed_softmax(dots, tile, head, masks, scoring, q[0].dtype)
    weights = dropped(weights, tile, head, masks)
    o = accumulate(zero_head(shape, weights.shape[0]), weights, v, PRECISION)
    store_head(out, tile.tokens, head, shape, scaled(o, undropped(inverse, masks.drop)[:, None]))
    if lse is not None:
        tl.store(address(lse, tile.tokens, head), logarithm, mask=tile.tokens.valid)


def fitting_tile(
    name: str, q: Tensor, k: Tensor, spec: Spec, shared_keys: bool = False
) -> Tile | None:
    """The tile on which kernel `name` can do this attention, if there is one."""
    if spec.key_groups is not spec.groups or q.shape != k.shape:
        return None
    if not spec.walk.groups_hold or spec.cached is not None:
        return None
    if spec.key_ranges is not None and spec.key_ranges.starts is not None:
        return None
    tile = choose_tile(name, q, spec.groups.longest, spec, shared_keys)
    return tile if spec.groups.longest <= tile.rows else None


def tile_count(samples: int, groups: Groups, tile: Tile) -> int:
    return ceil_div(samples * groups.count, tile.rows // groups.longest)


def shared_arguments(q: Tensor, spec: Spec) -> tuple[object, ...]:
    """The arguments from `qk_transform` to `PRECISION` that the short-group kernels end with."""
    samples, _, heads, head_dim = q.shape
    groups = spec.groups
    packing = Packing(
        groups.rows, groups.offsets, None, None, samples, groups.count, groups.longest
    )
    options = operands.transform(spec), operands.packed_masks(spec), packing
    return *options, operands.head_shape(head_dim), scoring_of(spec), heads, precision(q)
