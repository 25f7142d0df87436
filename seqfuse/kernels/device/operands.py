"""Tensors and tables as kernel arguments: a pointer with its strides, in one named tuple.

Upper-case fields are compile-time constants. A field or operand that is None compiles to nothing.
Triton 3.6 needs a nested tuple to hold no None, and to be followed by a constant or a None.
Nor can it ask of a tuple that holds a None whether it `is None`.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.runtime.tiles import head_parts, is_small_head
from seqfuse.layout import dropout
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.sparse.walk import Lists, Side, tables_of
from seqfuse.layout.spec import Spec

constant: Any = functools.cache(tl.constexpr)

BIAS_VECTOR = 16  # elements; a bias is compiled for this alignment, or for none


class HeadShape(NamedTuple):
    DIM: Any
    PARTS: Any  # (first column, end) of each tile
    SMALL: Any  # see `is_small_head`


@functools.cache
def head_shape(head_dim: int) -> HeadShape:
    widths = head_parts(head_dim)
    starts = (0, *widths[:-1])
    parts = tuple((constant(s), constant(s + w)) for s, w in zip(starts, widths, strict=True))
    return HeadShape(constant(head_dim), parts, constant(int(is_small_head(head_dim))))


class Strided(NamedTuple):
    """A tensor `[B, tokens, heads, ...]` whose last axis, if any, is dense."""

    data: Any
    sample_stride: Any
    token_stride: Any
    head_stride: Any
    # The strides count in units of this many elements. So the compiler knows how rows are aligned,
    # and does not read them two bytes at a time.
    ALIGN: Any
    HUGE: Any  # whether an offset may pass 2³¹, as in a packed QKV of 621,379 tokens of 1152


def strided(tensor: Tensor) -> Strided:
    """`tensor` as a kernel's argument. An axis of size 1 is broadcast."""
    return Strided(tensor, *_addressing(tensor.shape, tensor.stride()))


def as_one_head(tensor: Tensor) -> Strided:
    """`[B, tokens, C]` or `[tokens, C]` as a kernel's argument, with C as its only head."""
    *leading, tokens, width = tensor.shape
    strides = 0, *tensor.stride()
    shape = math.prod(leading), tokens, 1, width
    return Strided(tensor, *_addressing(shape, (*strides[-3:-1], 0)))


@functools.lru_cache(4096)
def _addressing(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
    """The fields of `Strided` after `data`."""
    sample, token, head = (0 if shape[axis] == 1 else strides[axis] for axis in range(3))
    align = math.gcd(8, sample, token, head)
    span = shape[0] * sample + shape[1] * token + shape[2] * head + shape[-1]
    constants = constant(align), constant(int(span >= 2**31))
    return sample // align, token // align, head // align, *constants


def optional(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else strided(tensor)


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its last axis is not dense."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


class Linear(NamedTuple):
    """A layer's weight `[OUTPUTS, INPUTS]` and bias."""

    weight: Any
    bias: Any
    OUTPUTS: Any
    INPUTS: Any
    OUTPUT_STRIDE: Any
    INPUT_STRIDE: Any
    PACKED: Any  # whether its outputs are q, k and v


def linear_layer(weight: Tensor, bias: Tensor | None, packed: bool = False) -> Linear:
    sizes = map(constant, (*weight.shape, *weight.stride(), int(packed)))
    return Linear(weight, None if bias is None else bias.contiguous(), *sizes)


class GroupTables(NamedTuple):
    """The queries or the keys of a `Walk`, for `pattern.py`. See `Groups` and `KeyRanges`.

    A sparse walk is one group, whose row table is that of a `Side`. It has the fields after
    `CAUSAL`: the rest of that side, and the `Lists` of the blocks that its blocks visit.
    """

    rows: Any
    offsets: Any
    lengths: Any
    starts: Any
    CAUSAL: Any
    numbers: Any = None
    low: Any = None
    high: Any = None
    guard: Any = None
    on_grid: Any = None
    limits: Any = None  # the key lengths, which count numbers and not places
    spans: Any = None
    blocks: Any = None
    sample_stride: Any = None
    head_stride: Any = None
    BLOCK: Any = None


def walk_tables(spec: Spec, backward: bool) -> tuple[GroupTables, GroupTables]:
    """Those of the queries and those of the keys. The keys have lists only in `backward`."""
    ranges, sparse = spec.key_ranges, spec.walk.sparse
    lengths, starts = (None, None) if ranges is None else (ranges.lengths, ranges.starts)
    if sparse is None:
        queries, keys, causal = spec.groups, spec.key_groups, constant(int(spec.walk.causal))
        return (
            GroupTables(queries.rows, queries.offsets, None, None, causal),
            GroupTables(keys.rows, keys.offsets, lengths, starts, causal),
        )
    blocks, causal = sparse.blocks(), constant(int(sparse.causal))

    def tables(side: Side, limits: Tensor | None, lists: Lists | None) -> GroupTables:
        bounds = (None, None) if side.bounds is None else side.bounds.unbind()
        own = side.numbers, *bounds, blocks.guard, side.on_grid, limits
        listed = [None] * 4 if lists is None else (*lists, *_steps(lists.spans)[:2])
        fields = side.rows, None, None, None, causal, *own, *listed, constant(blocks.size)
        return GroupTables._make(fields)

    return (
        tables(blocks.queries, None, sparse.lists(by_key=False)),
        tables(blocks.keys, lengths, sparse.lists(by_key=True) if backward else None),
    )


class Packing(NamedTuple):
    """Short groups as `packed_groups` finds them: the tables of `GroupTables`, then the counts."""

    rows: Any
    offsets: Any
    lengths: Any
    starts: Any
    samples: Any
    groups: Any  # in each sample
    longest: Any


class RopeTables(NamedTuple):
    cos: Any
    sin: Any
    WIDTH: Any
    PER_HEAD: Any


class Transform(NamedTuple):
    """What happens to q and k before attention."""

    q_norm: Any
    k_norm: Any
    q_bias: Any
    k_bias: Any
    eps: Any
    rope: Any
    entries: Any  # of the rope tables
    HALVES: Any
    CENTRED: Any  # whether the norms are layer norms


def transform(spec: Spec) -> Transform:
    rope = entries = None
    if (rotary := spec.rotary) is not None:
        heads, width = rotary.cos.shape[2:]
        tables = strided(rotary.cos), strided(rotary.sin)
        rope = RopeTables(*tables, constant(width), constant(int(heads > 1)))
        entries = rotary.entries
    halves = constant(int(rotary is not None and rotary.halves))
    q, k, q_bias, k_bias = (t if t is None else t.contiguous() for t in spec.norms.tensors)
    centred = constant(int(spec.centred))
    return Transform(q, k, q_bias, k_bias, float(spec.norm_eps), rope, entries, halves, centred)


def one_side(norm: Affine | None, spec: Spec) -> tuple[Tensor | None, Tensor | None, Transform]:
    """The weight, the bias and the `Transform` of a kernel that does q alone, or k alone."""
    weight, added = (t if t is None else t.contiguous() for t in norm or (None, None))
    return weight, added, Transform(None, None, None, None, *transform(spec)[4:])


class Bias(NamedTuple):
    """`[B, heads, Lq, Lk]`, broadcast by strides of 0. A boolean one is read as bytes."""

    data: Any
    sample_stride: Any
    head_stride: Any
    query_stride: Any
    key_stride: Any
    queries: Any
    keys: Any
    ALIGN: Any  # divides `keys` and the first three strides
    PER_QUERY: Any


def bias(tensor: Tensor, queries: int, keys: int, vectors: bool = True) -> Bias:
    """`tensor` as a kernel's bias argument.

    Without `vectors` it is read element by element, and no alignment is compiled in.
    """
    data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    steps = _steps(data)
    aligned = vectors and math.gcd(BIAS_VECTOR, keys, *steps[:3]) == BIAS_VECTOR
    key_stride = constant(1) if steps[3] == 1 else steps[3]
    constants = constant(BIAS_VECTOR if aligned else 1), constant(int(steps[2] != 0))
    return Bias(data, steps[0], steps[1], steps[2], key_stride, queries, keys, *constants)


def streamed_bias(spec: Spec) -> Bias | None:
    """The bias for a loop over keys.

    One that all queries share is small, and is padded to whole vectors, so that the loop's loads
    are pipelined at any length.
    """
    if (tensor := spec.bias) is None:
        return None
    if spec.walk.sparse is not None:  # neighbouring places hold any numbers
        return _scattered_bias(tensor, spec)
    keys, steps = spec.key_groups.longest, _steps(tensor)
    if keys % BIAS_VECTOR and steps[2] == 0 and steps[3] != 0:
        distinct = tensor[tuple(slice(None if step else 1) for step in steps)]
        tensor = torch.nn.functional.pad(distinct, (0, -keys % BIAS_VECTOR))
        keys = tensor.shape[3]
    return bias(tensor, spec.groups.longest, keys)


def _scattered_bias(tensor: Tensor, spec: Spec) -> Bias:
    """The bias for tiles that read it element by element."""
    if (sparse := spec.walk.sparse) is None:  # the one group is the sequence
        return bias(tensor, spec.groups.longest, spec.groups.longest, vectors=False)
    return bias(tensor, sparse.queries.tokens, sparse.keys.tokens, vectors=False)


class Relative(NamedTuple):
    """A `RelativeBias`, with its table in float32."""

    table: Any
    coordinates: Any
    tokens: Any
    RADII: Any
    ENTRIES: Any  # of one head


def relative(spec: Spec) -> Relative | None:
    if (own := spec.relative) is None:
        return None
    constants = tuple(map(constant, own.radii)), constant(math.prod(own.table.shape[1:]))
    table = own.table.float().contiguous()
    return Relative(table, own.coordinates, own.coordinates.shape[1], *constants)


def _steps(tensor: Tensor) -> list[int]:
    """The strides, with 0 for an axis of size 1."""
    return [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]


class DropoutArguments(NamedTuple):
    seed: Any
    first_head: Any
    first_key: Any
    threshold: Any
    scale: Any
    entries: Any
    count: Any  # of `entries`
    RENUMBERED: Any  # whether there are any; if not, the seed stands in for them


def dropout_arguments(spec: Spec) -> DropoutArguments | None:
    if (drop := spec.dropout) is None:
        return None
    threshold, scale = dropout.threshold(drop.p), dropout.keep_scale(drop.p)
    entries = drop.seed if drop.entries is None else drop.entries
    table = entries, len(entries), constant(int(drop.entries is not None))
    return DropoutArguments(drop.seed, drop.first_head, drop.first_key, threshold, scale, *table)


class PackedMasks(NamedTuple):
    """All that hides a key from a query of the same short group."""

    bias: Any
    drop: Any
    key_lengths: Any
    relative: Any
    numbers: Any  # of each row of memory, if tokens are not numbered by their place in their group
    CAUSAL: Any


def packed_masks(spec: Spec) -> PackedMasks:
    added = None if spec.bias is None else _scattered_bias(spec.bias, spec)
    lengths = None if spec.key_ranges is None else spec.key_ranges.lengths
    sparse, causal = spec.walk.sparse, constant(int(spec.walk.causal))
    numbers = None if sparse is None else tables_of(sparse.queries).by_row
    return PackedMasks(added, dropout_arguments(spec), lengths, relative(spec), numbers, causal)
