"""RMSNorm of q and k before their rotation, and its gradient.

Norm and RoPE are computed in float32 and rounded once, at the end.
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
    scaled,
)
from seqfuse.kernels.device.language import device, hidden_zero, load_vector
from seqfuse.kernels.device.operands import HeadShape, Transform
from seqfuse.kernels.device.rope import Angles, rotated
from seqfuse.kernels.device.tokens import Tokens


@device
def norm_weight(weight: tl.tensor, shape: HeadShape, AFRESH: tl.constexpr) -> Head:
    """A norm's weight as a head, in float32.

    With `AFRESH`, a loop does not hold the weight's addresses. It cannot be pipelined then.
    """
    zero = 0
    if AFRESH:
        zero = 8 * hidden_zero(tl.program_id(0))  # still aligned
    return [load_vector(weight + (c + zero), c < shape.DIM) for c in channels(shape)]


@device
def inverse_rms(
    x: Head, eps: tl.tensor, tokens: Tokens, shape: HeadShape, ACCUMULATORS: tl.constexpr
) -> tl.tensor:
    """1 / RMS of each row: [BLOCK_M, 1]. Unused rows are zero, and stay so even if `eps` is 0."""
    mean_square = row_dots(x, x, ACCUMULATORS) * (1.0 / shape.DIM) + eps
    return tl.rsqrt(tl.where(tokens.valid, mean_square, 1.0))[:, None]


@device
def transformed(
    x: Head,
    weight: tl.tensor,
    angles: Angles,
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
    dtype: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> Head:
    """The float32 `x`, normalised if there is a `weight`, rotated if there are tables, as `dtype`.

    `ACCUMULATORS` says that `x` and `angles` are laid out as the results of dots.
    """
    if weight is not None:
        x = scaled(x, inverse_rms(x, qk_transform.eps, tokens, shape, ACCUMULATORS))
        x = product(x, norm_weight(weight, shape, ACCUMULATORS))
    if qk_transform.rope is not None:
        x = rotated(x, angles, qk_transform, shape, dtype)
    return narrow(x, dtype)


@device
def norm_gradient(
    grad: Head,
    x: Head,
    weight: tl.tensor,
    partials: tl.tensor,
    slot: tl.tensor,
    eps: tl.tensor,
    tokens: Tokens,
    shape: HeadShape,
    ACCUMULATORS: tl.constexpr,
) -> Head:
    """The gradient of `x`, from that of its norm. All three are in float32.

    These tokens' share of the weight's gradient goes to row `slot` of `partials`.
    """
    inverse = inverse_rms(x, eps, tokens, shape, ACCUMULATORS)
    x, c = scaled(x, inverse), channels(shape)
    row = partials + slot.to(tl.int64) * shape.DIM
    for i in tl.static_range(len(x)):
        tl.store(row + c[i], tl.sum(grad[i] * x[i], 0)[None, :], mask=c[i] < shape.DIM)
    grad = product(grad, norm_weight(weight, shape, ACCUMULATORS))
    along = row_dots(grad, x, ACCUMULATORS)[:, None] * (-1.0 / shape.DIM)
    return scaled(added(grad, scaled(x, along)), inverse)


def new_partials(weight: Tensor | None, slots: int) -> Tensor | None:
    """Room for partial sums of a norm weight's gradient, one for each tile and head.

    They need no atomics, so their sum is the same on every run.
    """
    if weight is None:
        return None
    return weight.new_empty((slots, weight.shape[0]), dtype=torch.float32)
