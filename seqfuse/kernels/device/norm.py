"""The norm of q and k before their rotation, and its gradient.

Norm and RoPE are computed in float32 and rounded once, at the end. Where `HEADS` is 0, each row of
a tile is a token, and is normalised alone. Otherwise the first `HEADS` rows are the heads of one
token, and are normalised together.
"""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    Head,
    added,
    channels,
    narrow,
    product,
    row_dots,
    row_sums,
    scaled,
)
from seqfuse.kernels.device.language import device, hidden_zero, load_vector
from seqfuse.kernels.device.operands import HeadShape, Transform
from seqfuse.kernels.device.rope import Angles, rotated
from seqfuse.kernels.device.tokens import Tokens
from seqfuse.layout.qk_norm import Affine

# A `Transform` begins with the weight of q's norm and that of k's. Each bias is `BIAS` further on.
Q_SIDE, K_SIDE, BIAS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@device
def load_parameter(values: tl.tensor, shape: HeadShape, AFRESH: tl.constexpr) -> Head:
    """A norm's weight or bias as a head of one row, in float32. It is empty for None.

    With `AFRESH`, a loop does not hold its addresses. The loop cannot be pipelined then.
    """
    loaded: Head = ()
    if values is not None:
        zero = 0
        if AFRESH:
            zero = 8 * hidden_zero(tl.program_id(0))  # still aligned
        loaded = [load_vector(values + (c + zero), c < shape.DIM) for c in channels(shape)]
    return loaded


@device
def load_by_head(values: tl.tensor, head: tl.tensor, shape: HeadShape, HEADS: tl.constexpr) -> Head:
    """`load_parameter` for a norm across heads, with a row for each of `head`."""
    loaded: Head = ()
    if values is not None:
        at, valid = values + head[:, None] * shape.DIM, head[:, None] < HEADS
        loaded = [load_vector(at + c, valid & (c < shape.DIM)) for c in channels(shape)]
    return loaded


@device
def mean_of(sums: tl.tensor, shape: HeadShape, HEADS: tl.constexpr) -> tl.tensor:
    """The mean over all that is normalised together, from the sum of each row: [BLOCK_M]."""
    if HEADS:
        sums = tl.full(sums.shape, 1.0 / HEADS, tl.float32) * tl.sum(sums, 0)
    return sums * (1.0 / shape.DIM)


@device
def centred(
    x: Head, tokens: Tokens, shape: HeadShape, HEADS: tl.constexpr, ACCUMULATORS: tl.constexpr
) -> Head:
    """`x` less its mean. Unused rows and channels stay zero."""
    mean, c = mean_of(row_sums(x, ACCUMULATORS), shape, HEADS)[:, None], channels(shape)
    out: Head = ()
    for i in tl.static_range(len(x)):
        out += (tl.where(tokens.valid[:, None] & (c[i] < shape.DIM), x[i] - mean, 0.0),)
    return out


@device
def standardised(
    x: Head,
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
    HEADS: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> tl.tuple:
    """The norm of `x` without its parameters, and the factor that it took: [BLOCK_M, 1].

    Unused rows are zero, and stay so even if the epsilon is 0.
    """
    if qk_transform.CENTRED:
        x = centred(x, tokens, shape, HEADS, ACCUMULATORS)
    mean_square = mean_of(row_dots(x, x, ACCUMULATORS), shape, HEADS) + qk_transform.eps
    inverse = tl.rsqrt(tl.where(tokens.valid, mean_square, 1.0))[:, None]
    return scaled(x, inverse), inverse


@device
def affine(unit: Head, weight: Head, bias: Head) -> Head:
    x = product(unit, weight)
    if len(bias) > 0:
        x = added(x, bias)
    return x


@device
def transformed(
    x: Head,
    SIDE: tl.constexpr,
    angles: Angles,
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
    dtype: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> Head:
    """The float32 q or k, normalised if that side has a norm, rotated if there are tables.

    `ACCUMULATORS` says that `x` and `angles` are laid out as the results of dots.
    """
    if qk_transform[SIDE] is not None:
        x, _ = standardised(x, qk_transform, tokens, shape, 0, ACCUMULATORS)
        weight = load_parameter(qk_transform[SIDE], shape, ACCUMULATORS)
        x = affine(x, weight, load_parameter(qk_transform[SIDE + BIAS], shape, ACCUMULATORS))
    if qk_transform.rope is not None:
        x = rotated(x, angles, qk_transform, shape, dtype)
    return narrow(x, dtype)


@device
def standardised_back(
    grad: Head,
    unit: Head,
    inverse: tl.tensor,
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
    HEADS: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> Head:
    """The gradient of x, from that of `unit`. `unit` and `inverse` are from `standardised`."""
    along = mean_of(row_dots(grad, unit, ACCUMULATORS), shape, HEADS)[:, None]
    grad = added(grad, scaled(unit, -along))
    if qk_transform.CENTRED:
        grad = centred(grad, tokens, shape, HEADS, ACCUMULATORS)
    return scaled(grad, inverse)


@device
def store_partials(
    partials: tl.tensor, slot: tl.tensor, grad: Head, unit: Head, bias: tl.tensor, shape: HeadShape
) -> None:
    """Store these tokens' share of the gradients of the weight and of the `bias`, if any."""
    at, c = partials + slot.to(tl.int64) * ((1 if bias is None else 2) * shape.DIM), channels(shape)
    for i in tl.static_range(len(grad)):
        tl.store(at + c[i], tl.sum(grad[i] * unit[i], 0)[None, :], mask=c[i] < shape.DIM)
        if bias is not None:
            tl.store(at + shape.DIM + c[i], tl.sum(grad[i], 0)[None, :], mask=c[i] < shape.DIM)


def new_partials(norm: Affine | None, slots: int) -> Tensor | None:
    """Room for partial sums of a norm's gradients: `[slots, the weight and any bias, width]`.

    They need no atomics, so their sum is the same on every run.
    """
    if norm is None:
        return None
    shape = slots, 1 if norm.bias is None else 2, len(norm.weight)
    return norm.weight.new_empty(shape, dtype=torch.float32)


def add_partials(total: Affine | None, partials: Tensor | None) -> None:
    """Add the partial sums that a kernel has left to a norm's gradients."""
    if total is not None and partials is not None:
        for gradient, found in zip(total, partials.sum(0), strict=False):
            if gradient is not None:
                gradient.add_(found)
