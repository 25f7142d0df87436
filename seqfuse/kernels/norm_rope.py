"""RMSNorm of q and k before their rotation: device functions, and a pass of their own for both.

Both are computed in float32 and rounded once, at the end.
"""

import torch
import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import (
    Head,
    added,
    channels,
    load_head,
    narrow,
    product,
    row_dots,
    scaled,
    store_head,
    widen,
)
from seqfuse.kernels.language import device, hidden_zero, kernel, load_vector
from seqfuse.kernels.launch import ceil_div, choose_tile, launch
from seqfuse.kernels.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.rope import Angles, angles_of, hold_angles, rotated, rotated_back
from seqfuse.kernels.tokens import Tokens, consecutive, head_shares, own_heads
from seqfuse.layout.spec import Spec, SpecGrads


@device
def norm_weight(weight: tl.tensor, shape: HeadShape, AFRESH: tl.constexpr) -> Head:
    """With `AFRESH`, a loop does not hold the weight's addresses. It cannot be pipelined then."""
    zero = 0
    if AFRESH:
        zero = 8 * hidden_zero(tl.program_id(0))  # still aligned
    return [load_vector(weight + (c + zero), c < shape.DIM) for c in channels(shape)]


@device
def inverse_rms(
    x: Head, eps: tl.tensor, tokens: Tokens, shape: HeadShape, ACCUMULATORS: tl.constexpr
) -> tl.tensor:
    """[ROWS, 1]. Unused rows are all zero, and stay so even when `eps` is 0."""
    mean_square = row_dots(x, x, ACCUMULATORS) * (1.0 / shape.DIM) + eps
    return tl.rsqrt(tl.where(tokens.valid, mean_square, 1.0))[:, None]


@device
def transformed(
    x: Head,
    weight: tl.tensor,
    angles: Angles,
    how: Transform,
    tokens: Tokens,
    shape: HeadShape,
    dtype: tl.constexpr,
    ACCUMULATORS: tl.constexpr,
) -> Head:
    """The float32 `x`, normalised if there is a `weight`, rotated if there are tables, as `dtype`.

    `ACCUMULATORS` says that `x` and `angles` are laid out as the results of dots.
    """
    if weight is not None:
        x = scaled(x, inverse_rms(x, how.eps, tokens, shape, ACCUMULATORS))
        x = product(x, norm_weight(weight, shape, ACCUMULATORS))
    if how.rope is not None:
        x = rotated(x, angles, how, shape, dtype)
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


@kernel
def norm_rope_forward(
    raw: Strided,
    out: Strided,
    weight: tl.tensor,
    how: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    tile, first, end = own_heads(heads)
    tokens = consecutive(tile, samples, length, ROWS)
    held = hold_angles(how, tokens, shape, False)
    for head in tl.range(first, end):
        x = widen(load_head(raw, tokens, head, shape))
        angles = angles_of(held, how, tokens, head, shape, False)
        x = transformed(x, weight, angles, how, tokens, shape, raw.data.dtype.element_ty, False)
        store_head(out, tokens, head, shape, x)


@kernel
def norm_rope_backward(
    raw: Strided,
    grad: Strided,
    partials: tl.tensor,
    weight: tl.tensor,
    how: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    tile, first, end = own_heads(heads)
    tokens = consecutive(tile, samples, length, ROWS)
    held = hold_angles(how, tokens, shape, False)
    for head in tl.range(first, end):
        x = widen(load_head(raw, tokens, head, shape))
        dx = widen(load_head(grad, tokens, head, shape))
        if how.rope is not None:
            angles = angles_of(held, how, tokens, head, shape, False)
            dx = rotated_back(dx, angles, how, shape, raw.data.dtype.element_ty)
        if weight is not None:
            slot = tile * heads + head
            dx = norm_gradient(dx, x, weight, partials, slot, how.eps, tokens, shape, False)
        tl.debug_barrier()  # every thread has read what is overwritten here
        store_head(grad, tokens, head, shape, dx)


def forward(q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """q and k as attention sees them. One that nothing changes is returned as it is."""
    how, results = operands.transform(spec), []
    for raw, weight in ((q, how.q_norm), (k, how.k_norm)):
        out = raw
        if weight is not None or how.rope is not None:
            out = raw.new_empty(raw.shape)
            tile = choose_tile("norm_rope_forward", raw)
            programs = ceil_div(raw.shape[0] * raw.shape[1], tile.rows) * head_shares(raw.shape[2])
            shared = (weight, how, operands.head_shape(raw.shape[3]), *raw.shape[:3])
            launch(norm_rope_forward, tile, programs, strided(raw), strided(out), *shared)
        results.append(out)
    return results[0], results[1]


def backward(q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads) -> None:
    """Turn `dq` and `dk`, in place, into the gradients of the raw `q` and `k`."""
    how = operands.transform(spec)
    for raw, grad, weight, total in (
        (q, dq, how.q_norm, sums.q_norm),
        (k, dk, how.k_norm, sums.k_norm),
    ):
        if weight is not None or how.rope is not None:
            tile = choose_tile("norm_rope_backward", raw)
            tiles, heads = ceil_div(raw.shape[0] * raw.shape[1], tile.rows), raw.shape[2]
            partials = new_partials(weight, tiles * heads)
            shared = (weight, how, operands.head_shape(raw.shape[3]), *raw.shape[:3])
            tensors = (strided(raw), strided(grad), partials)
            launch(norm_rope_backward, tile, tiles * head_shares(heads), *tensors, *shared)
            add_partials(total, partials)


def new_partials(weight: Tensor | None, slots: int) -> Tensor | None:
    """A norm weight's gradient, by tile and head: no atomics, so the sum is repeatable."""
    if weight is None:
        return None
    return weight.new_empty((slots, weight.shape[0]), dtype=torch.float32)


def add_partials(total: Tensor | None, partials: Tensor | None) -> None:
    if total is not None and partials is not None:
        total.add_(partials.sum(0))
