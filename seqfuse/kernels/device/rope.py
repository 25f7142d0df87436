"""Device functions for rotary position embedding: `x·cos + partner(x)·sin`, in float32."""

from typing import TypeAlias

import triton.language as tl

from seqfuse.kernels.device.head import Head, added, channels
from seqfuse.kernels.device.language import as_accumulator, device, dot, rounded, zeros
from seqfuse.kernels.device.operands import HeadShape, Strided, Transform
from seqfuse.kernels.device.tokens import Tokens, address, heads_of_token

# (cos, sin) for each part of a head. Empty where there are none, or none have been loaded.
Angles: TypeAlias = tl.tuple


@device
def load_table(
    table: Strided,
    rows: Tokens,
    head: tl.tensor,
    channel: tl.tensor,
    other: tl.constexpr,
    WIDTH: tl.constexpr,
    shape: HeadShape,
    ACCUMULATORS: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """One part of cos or sin, with `other` for the channels that do not turn."""
    at, valid = address(table, rows, head)[:, None], rows.valid[:, None]
    if ACCUMULATORS or ONCE:
        # In fours: a tile shaped like q would get q's 8 channels a thread, and so two loads that
        # each use half of every sector.
        FOURS: tl.constexpr = channel.shape[1] // 4
        c = tl.reshape(channel, (1, FOURS, 4))
        c = tl.max_contiguous(tl.multiple_of(c, (1, 1, 4)), (1, 1, 4))
        values = tl.load(at[:, :, None] + c, valid[:, :, None] & (c < WIDTH), other)
        values = tl.reshape(values, (at.shape[0], 4 * FOURS))
        if ACCUMULATORS:
            values = as_accumulator(values, channel < shape.DIM)
    else:
        values = tl.load(at + channel, valid & (channel < WIDTH), other)
    return values


@device
def load_angles(
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    ACCUMULATORS: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> Angles:
    """The angles of one head; with `ACCUMULATORS`, laid out as the results of dots.

    If they are loaded `ONCE` for many heads, fewer sectors are worth a change of layout.
    """
    angles: Angles = ()
    if qk_transform.rope is not None:
        entry, c = tokens.row, channels(shape)
        if qk_transform.entries is not None:
            entry = tl.load(qk_transform.entries + entry, mask=tokens.valid, other=0)
        rows = Tokens(tokens.sample, entry, tokens.valid)
        WIDTH: tl.constexpr = qk_transform.rope.WIDTH
        for i in tl.static_range(len(c)):
            cos = load_table(
                qk_transform.rope.cos, rows, head, c[i], 1.0, WIDTH, shape, ACCUMULATORS, ONCE
            )
            sin = load_table(
                qk_transform.rope.sin, rows, head, c[i], 0.0, WIDTH, shape, ACCUMULATORS, ONCE
            )
            angles += ((cos, sin),)
    return angles


@device
def shared_angles(
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
    ACCUMULATORS: tl.constexpr,
    ONCE: tl.constexpr,
) -> Angles:
    """The angles of `tokens`, to load once and use for many heads. Empty unless all share them."""
    shared: Angles = ()
    if qk_transform.rope is not None:
        if not qk_transform.rope.PER_HEAD:
            shared = load_angles(qk_transform, tokens, 0, shape, ACCUMULATORS, ONCE)
    return shared


@device
def hold_angles(
    qk_transform: Transform, tokens: Tokens, shape: HeadShape, ACCUMULATORS: tl.constexpr
) -> Angles:
    """`shared_angles`, if they fit the registers beside attention.

    In float32 the two tables are larger than a head's q, k and v together.
    """
    held: Angles = ()
    if shape.SMALL:
        held = shared_angles(qk_transform, tokens, shape, ACCUMULATORS, False)
    return held


@device
def angles_of(
    held: Angles,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    ACCUMULATORS: tl.constexpr,
) -> Angles:
    """The angles of `head`: those that are `held`, or else newly loaded."""
    if len(held) == 0:
        angles = load_angles(qk_transform, tokens, head, shape, ACCUMULATORS)
    else:
        angles = held
    return angles


@device
def token_angles(
    qk_transform: Transform,
    index: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    shape: HeadShape,
    HEADS: tl.constexpr,
) -> Angles:
    """The angles of `heads_of_token`. They have one row, if all heads share them."""
    if qk_transform.rope.PER_HEAD:
        angles = load_angles(
            qk_transform, heads_of_token(index, length, head < HEADS), head, shape, False
        )
    else:
        token = heads_of_token(index, length, tl.full((1,), True, tl.int1))
        angles = load_angles(qk_transform, token, 0, shape, False)
    return angles


@device
def adjacent_partner(x: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-b, a), x.shape)


@device
def halves_partner(
    x: Head, target: tl.tensor, shape: HeadShape, HALF: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """`partner` for pairs of halves.

    A channel's partner may lie in the other part, so a matrix of 0 and ±1 fetches it.
    """
    out, c = zeros(x[0].shape[0], target.shape[1]), channels(shape)
    for i in tl.static_range(len(x)):
        source = tl.trans(c[i])
        sign = tl.where((target < HALF) & (source == target + HALF), -1.0, 0.0)
        sign = tl.where((source < HALF) & (target == source + HALF), 1.0, sign)
        out = dot(rounded(x[i], dtype), rounded(sign, dtype), out, "ieee")
    return out


@device
def partner(x: Head, qk_transform: Transform, shape: HeadShape, dtype: tl.constexpr) -> Head:
    """Turn each pair (a, b) into (-b, a). Its transpose is its negative."""
    if qk_transform.HALVES:
        out = [
            halves_partner(x, c, shape, qk_transform.rope.WIDTH // 2, dtype)
            for c in channels(shape)
        ]
    else:
        out = [adjacent_partner(part) for part in x]
    return out


@device
def rotated(
    x: Head, angles: Angles, qk_transform: Transform, shape: HeadShape, dtype: tl.constexpr
) -> Head:
    other = partner(x, qk_transform, shape, dtype)
    out: Head = ()
    for i in tl.static_range(len(x)):
        out += (x[i] * angles[i][0] + other[i] * angles[i][1],)
    return out


@device
def rotated_back(
    grad: Head, angles: Angles, qk_transform: Transform, shape: HeadShape, dtype: tl.constexpr
) -> Head:
    """The transpose of `rotated`. It is not the inverse: the two angles of a pair may differ."""
    straight: Head = ()
    across: Head = ()
    for i in tl.static_range(len(grad)):
        straight += (grad[i] * angles[i][0],)
        across += (-grad[i] * angles[i][1],)
    return added(straight, partner(across, qk_transform, shape, dtype))
