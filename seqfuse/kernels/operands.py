"""Tensors and tables as kernel arguments: a pointer with its strides, in one named tuple.

Upper-case fields are compile-time constants. A field or operand that is None compiles to nothing.
Triton 3.6 needs a nested tuple to hold no None, and to be followed by a constant or a None.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.tiles import head_parts
from seqfuse.layout import dropout
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec

constant: Any = functools.cache(tl.constexpr)


class HeadShape(NamedTuple):
    DIM: Any
    PARTS: Any  # (first column, end) of each tile


@functools.cache
def head_shape(head_dim: int) -> HeadShape:
    widths = head_parts(head_dim)
    starts = (0, *widths[:-1])
    parts = tuple((constant(s), constant(s + w)) for s, w in zip(starts, widths, strict=True))
    return HeadShape(constant(head_dim), parts)


class Strided(NamedTuple):
    """A tensor `[B, tokens, heads, ...]` whose last axis, if any, is dense."""

    data: Any
    sample_stride: Any
    token_stride: Any
    head_stride: Any
    # Divides every stride. Triton by itself learns only whether 16 does, and would read heads
    # of 72 two bytes at a time.
    ALIGN: Any


def strided(tensor: Tensor) -> Strided:
    """An axis of size 1 is broadcast."""
    shape, strides = tensor.shape, tensor.stride()
    steps = [0 if shape[axis] == 1 else strides[axis] for axis in range(3)]
    return Strided(tensor, steps[0], steps[1], steps[2], constant(math.gcd(8, *steps)))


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


def linear_layer(weight: Tensor, bias: Tensor | None) -> Linear:
    sizes = map(constant, (*weight.shape, *weight.stride()))
    return Linear(weight, None if bias is None else bias.contiguous(), *sizes)


class GroupTables(NamedTuple):
    """See `Groups` and `KeyRanges`."""

    rows: Any
    offsets: Any
    lengths: Any
    starts: Any


def query_tables(groups: Groups) -> GroupTables:
    return GroupTables(groups.rows, groups.offsets, None, None)


def key_tables(spec: Spec) -> GroupTables:
    groups, ranges = spec.key_groups, spec.key_ranges
    if ranges is None:
        return query_tables(groups)
    return GroupTables(groups.rows, groups.offsets, ranges.lengths, ranges.starts)


class RopeTables(NamedTuple):
    cos: Any
    sin: Any
    WIDTH: Any


class Transform(NamedTuple):
    """What happens to q and k before attention."""

    q_norm: Any
    k_norm: Any
    eps: Any
    rope: Any
    entries: Any  # of the rope tables
    HALVES: Any


def transform(spec: Spec) -> Transform:
    rope = entries = None
    if (rotary := spec.rotary) is not None:
        rope = RopeTables(strided(rotary.cos), strided(rotary.sin), constant(rotary.cos.shape[-1]))
        entries = rotary.entries
    halves = constant(int(rotary is not None and rotary.halves))
    q_norm, k_norm = (None if w is None else w.contiguous() for w in (spec.q_norm, spec.k_norm))
    return Transform(q_norm, k_norm, float(spec.norm_eps), rope, entries, halves)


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


def bias(tensor: Tensor, queries: int, keys: int) -> Bias:
    data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    steps = [0 if n == 1 else step for n, step in zip(data.shape, data.stride(), strict=True)]
    align, per_query = constant(math.gcd(16, keys, *steps[:3])), constant(int(steps[2] != 0))
    return Bias(data, steps[0], steps[1], steps[2], steps[3], queries, keys, align, per_query)


class DropoutArguments(NamedTuple):
    seed: Any
    first_head: Any
    first_key: Any
    threshold: Any
    scale: Any
    entries: Any
    count: Any  # of `entries`
    RENUMBERED: Any  # whether there are any; if not, the seed stands in for them


def masks(spec: Spec) -> tuple[Bias | None, DropoutArguments | None]:
    added = dropping = None
    if spec.bias is not None:  # it comes without windows, so the one group is the sequence
        added = bias(spec.bias, spec.groups.longest, spec.key_groups.longest)
    if (drop := spec.dropout) is not None:
        threshold, scale = dropout.threshold(drop.p), dropout.keep_scale(drop.p)
        entries = drop.seed if drop.entries is None else drop.entries
        table = entries, len(entries), constant(int(drop.entries is not None))
        firsts = drop.first_head, drop.first_key
        dropping = DropoutArguments(drop.seed, *firsts, threshold, scale, *table)
    return added, dropping


class PackedMasks(NamedTuple):
    """All that hides a key from a query of the same short group."""

    bias: Any
    drop: Any
    key_lengths: Any
    CAUSAL: Any
