"""Device functions on one head of a tile of tokens.

A head is a tuple of one or two tiles, `[BLOCK_M, 64]` and `[BLOCK_M, 16]` for 72 channels, with
zeros beyond its size. No kernel needs to know how many.
"""

from typing import TypeAlias

import triton.language as tl

from seqfuse.kernels.device.language import as_accumulator, device, dot, rounded, widened, zeros
from seqfuse.kernels.device.operands import HeadShape, Strided
from seqfuse.kernels.device.tokens import Tokens, address

Head: TypeAlias = tl.tuple


@device
def channels(shape: HeadShape) -> Head:
    """The channel numbers of each part: [1, width]."""
    return [tl.arange(part[0], part[1])[None, :] for part in shape.PARTS]


@device
def zero_head(shape: HeadShape, BLOCK_M: tl.constexpr) -> Head:
    return [zeros(BLOCK_M, part[1] - part[0]) for part in shape.PARTS]


@device
def load_head(t: Strided, tokens: Tokens, head: tl.tensor, shape: HeadShape) -> Head:
    at, valid = address(t, tokens, head)[:, None], tokens.valid[:, None]
    return [tl.load(at + c, mask=valid & (c < shape.DIM), other=0.0) for c in channels(shape)]


@device
def store_head(t: Strided, tokens: Tokens, head: tl.tensor, shape: HeadShape, x: Head) -> None:
    at, c = address(t, tokens, head)[:, None], channels(shape)
    for i in tl.static_range(len(x)):
        mask = tokens.valid[:, None] & (c[i] < shape.DIM)
        tl.store(at + c[i], rounded(x[i], t.data.dtype.element_ty), mask=mask)


@device
def widen(x: Head) -> Head:
    return [widened(part) for part in x]


@device
def narrow(x: Head, dtype: tl.constexpr) -> Head:
    return [rounded(part, dtype) for part in x]


@device
def scaled(x: Head, factor: tl.tensor) -> Head:
    return [part * factor for part in x]


@device
def rows_scaled(x: Head, factors: tl.tensor, shape: HeadShape) -> Head:
    """Each row of `x` times its factor. The zeros beyond the head's size are not multiplied."""
    out: Head = ()
    c = channels(shape)
    for i in tl.static_range(len(x)):
        out += (x[i] * tl.where(c[i] < shape.DIM, factors[:, None], 1.0),)
    return out


@device
def product(a: Head, b: Head) -> Head:
    out: Head = ()
    for i in tl.static_range(len(a)):
        out += (a[i] * b[i],)
    return out


@device
def added(a: Head, b: Head) -> Head:
    out: Head = ()
    for i in tl.static_range(len(a)):
        out += (a[i] + b[i],)
    return out


@device
def as_accumulators(x: Head, shape: HeadShape) -> Head:
    out: Head = ()
    c = channels(shape)
    for i in tl.static_range(len(x)):
        out += (as_accumulator(x[i], c[i] < shape.DIM),)
    return out


@device
def row_sums(x: Head, ACCUMULATORS: tl.constexpr) -> tl.tensor:
    """The sum of each row: [BLOCK_M].

    `ACCUMULATORS` says that the parts are laid out as results of dots, where a row of either part
    lies on the same threads. Parts that were loaded have a layout each.
    """
    total = tl.sum(x[0], 1)
    if len(x) == 2:
        total += tl.sum(x[1], 1)
        # The identity, but Triton's choice of layouts does not pass through it. Otherwise the wide
        # part, and all that it is multiplied with, would be moved to the layout of the narrow one.
        if not ACCUMULATORS:
            total = tl.gather(total, tl.arange(0, total.shape[0]), 0)
    return total


@device
def row_dots(a: Head, b: Head, ACCUMULATORS: tl.constexpr) -> tl.tensor:
    """The dot product of each row of `a` with the same row of `b`: [BLOCK_M]."""
    return row_sums(product(a, b), ACCUMULATORS)


@device
def all_dots(a: Head, b: Head, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ bᵀ`: [rows of a, rows of b]."""
    total = dot(a[0], tl.trans(b[0]), None, PRECISION)
    if len(a) == 2:
        total = dot(a[1], tl.trans(b[1]), total, PRECISION)
    return total


@device
def accumulate(acc: Head, weights: tl.tensor, x: Head, PRECISION: tl.constexpr) -> Head:
    """`acc + weights @ x`, with the weights rounded to the dtype of `x`."""
    weights = rounded(weights, x[0].dtype)
    out: Head = ()
    for i in tl.static_range(len(x)):
        out += (dot(weights, x[i], acc[i], PRECISION),)
    return out
