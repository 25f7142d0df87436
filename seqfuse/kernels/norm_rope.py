"""RMSNorm and RoPE of q and k: device functions for every kernel, and a pass of their own.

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
from seqfuse.kernels.language import device, dot, kernel, load_vector, rounded, zeros
from seqfuse.kernels.launch import ceil_div, choose_tile, launch
from seqfuse.kernels.operands import HeadShape, Strided, Transform, strided
from seqfuse.kernels.tokens import Tokens, address, consecutive
from seqfuse.layout.spec import Spec, SpecGrads


@device
def norm_weight(weight: tl.tensor, shape: HeadShape) -> Head:
    return [load_vector(weight + c, c < shape.DIM) for c in channels(shape)]


@device
def inverse_rms(x: Head, eps: tl.tensor, tokens: Tokens, shape: HeadShape) -> tl.tensor:
    """[ROWS, 1]. Unused rows are all zero, and stay so even when `eps` is 0."""
    mean_square = row_dots(x, x) * (1.0 / shape.DIM) + eps
    return tl.rsqrt(tl.where(tokens.valid, mean_square, 1.0))[:, None]


@device
def load_angles(how: Transform, tokens: Tokens, head: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """(cos, sin) for one part of a head; channels that do not turn get (1, 0)."""
    entry = tokens.row
    if how.entries is not None:
        entry = tl.load(how.entries + entry, mask=tokens.valid, other=0)
    rows = Tokens(tokens.sample, entry, tokens.valid)
    mask = tokens.valid[:, None] & (channel < how.rope.WIDTH)
    cos = tl.load(address(how.rope.cos, rows, head)[:, None] + channel, mask, 1.0)
    return cos, tl.load(address(how.rope.sin, rows, head)[:, None] + channel, mask, 0.0)


@device
def adjacent_partner(x: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-b, a), x.shape)


@device
def halves_partner(
    x: Head, target: tl.tensor, shape: HeadShape, HALF: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A channel's partner may lie in the other part, so a matrix of 0 and ±1 fetches it."""
    out, c = zeros(x[0].shape[0], target.shape[1]), channels(shape)
    for i in tl.static_range(len(x)):
        source = tl.trans(c[i])
        sign = tl.where((target < HALF) & (source == target + HALF), -1.0, 0.0)
        sign = tl.where((source < HALF) & (target == source + HALF), 1.0, sign)
        out = dot(rounded(x[i], dtype), rounded(sign, dtype), out, "ieee")
    return out


@device
def partner(x: Head, how: Transform, shape: HeadShape, dtype: tl.constexpr) -> Head:
    """Turn each pair (a, b) into (-b, a). Its transpose is its negative."""
    if how.HALVES:
        out = [halves_partner(x, c, shape, how.rope.WIDTH // 2, dtype) for c in channels(shape)]
    else:
        out = [adjacent_partner(part) for part in x]
    return out


@device
def transformed(
    raw: Head, weight: tl.tensor, how: Transform, tokens: Tokens, head: tl.tensor, shape: HeadShape
) -> Head:
    """`raw`, normalised if there is a `weight`, then rotated if there are tables."""
    x = widen(raw)
    if weight is not None:
        x = product(scaled(x, inverse_rms(x, how.eps, tokens, shape)), norm_weight(weight, shape))
    if how.rope is not None:
        other, c = partner(x, how, shape, raw[0].dtype), channels(shape)
        out: Head = ()
        for i in tl.static_range(len(x)):
            cos, sin = load_angles(how, tokens, head, c[i])
            out += (x[i] * cos + other[i] * sin,)
        x = out
    return narrow(x, raw[0].dtype)


@device
def transform_gradient(
    target: Strided,
    raw: Strided,
    weight: tl.tensor,
    partials: tl.tensor,
    how: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> None:
    """Carry the gradient in `target` back through `transformed`, in place.

    This program's share of the weight's gradient goes to its own row of `partials`.
    """
    grad = widen(load_head(target, tokens, head, shape))
    if how.rope is not None:
        straight: Head = ()
        across: Head = ()
        c = channels(shape)
        for i in tl.static_range(len(grad)):
            cos, sin = load_angles(how, tokens, head, c[i])
            straight, across = straight + (grad[i] * cos,), across + (-grad[i] * sin,)
        grad = added(straight, partner(across, how, shape, raw.data.dtype.element_ty))
    if weight is not None:
        x, c = widen(load_head(raw, tokens, head, shape)), channels(shape)
        inverse = inverse_rms(x, how.eps, tokens, shape)
        x = scaled(x, inverse)
        row = partials + tl.program_id(0).to(tl.int64) * shape.DIM
        for i in tl.static_range(len(x)):
            tl.store(row + c[i], tl.sum(grad[i] * x[i], 0)[None, :], mask=c[i] < shape.DIM)
        grad = product(grad, norm_weight(weight, shape))
        along = row_dots(grad, x)[:, None] * (-1.0 / shape.DIM)
        grad = scaled(added(grad, scaled(x, along)), inverse)
    if weight is not None or how.rope is not None:
        tl.debug_barrier()  # every thread has read what is overwritten here
        store_head(target, tokens, head, shape, grad)


@kernel("samples", "length", "heads")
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
    head = tl.program_id(0) % heads
    tokens = consecutive(tl.program_id(0) // heads, samples, length, ROWS)
    x = load_head(raw, tokens, head, shape)
    store_head(out, tokens, head, shape, transformed(x, weight, how, tokens, head, shape))


@kernel("samples", "length", "heads")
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
    head = tl.program_id(0) % heads
    tokens = consecutive(tl.program_id(0) // heads, samples, length, ROWS)
    transform_gradient(grad, raw, weight, partials, how, tokens, head, shape)


def forward(q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """q and k as attention sees them. One that nothing changes is returned as it is."""
    how, results = operands.transform(spec), []
    for raw, weight in ((q, how.q_norm), (k, how.k_norm)):
        out = raw
        if weight is not None or how.rope is not None:
            out = raw.new_empty(raw.shape)
            tile = choose_tile("norm_rope_forward", raw)
            programs = ceil_div(raw.shape[0] * raw.shape[1], tile.rows) * raw.shape[2]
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
            programs = ceil_div(raw.shape[0] * raw.shape[1], tile.rows) * raw.shape[2]
            partials = new_partials(weight, programs)
            shared = (weight, how, operands.head_shape(raw.shape[3]), *raw.shape[:3])
            tensors = (strided(raw), strided(grad), partials)
            launch(norm_rope_backward, tile, programs, *tensors, *shared)
            add_partials(total, partials)


def new_partials(weight: Tensor | None, programs: int) -> Tensor | None:
    """One row per program for a norm weight's gradient: no atomics, so the sum is repeatable."""
    if weight is None:
        return None
    return weight.new_empty((programs, weight.shape[0]), dtype=torch.float32)


def add_partials(total: Tensor | None, partials: Tensor | None) -> None:
    if total is not None and partials is not None:
        total.add_(partials.sum(0))
