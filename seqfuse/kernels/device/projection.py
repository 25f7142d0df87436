"""Device functions that project a tile of tokens to one head's q, k and v, with norm and RoPE."""

from typing import Any, NamedTuple

import triton.language as tl

from seqfuse.kernels.device.head import Head, channels, narrow, store_head, widen
from seqfuse.kernels.device.language import device, dot, hidden_zero, rounded, zeros
from seqfuse.kernels.device.linear import initial, load_inputs, load_weights
from seqfuse.kernels.device.norm import transformed
from seqfuse.kernels.device.operands import HeadShape, Linear, Strided, Transform
from seqfuse.kernels.device.rope import Angles, angles_of, load_angles
from seqfuse.kernels.device.tokens import Tokens, afresh


class Projected(NamedTuple):
    """Where the projection's results are stored; None where they are not needed."""

    raw_q: Any  # before norm and RoPE, for backward
    raw_k: Any
    v: Any
    q: Any = None
    k: Any = None


@device
def project_head(
    X: Strided,
    tokens: Tokens,
    layer: Linear,
    base: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Head:
    """The head that begins at output feature `base`, in the layer's dtype."""
    c = channels(shape)
    acc: Head = [initial(layer, base + n, n < shape.DIM, tokens.row.shape[0]) for n in c]
    for first in tl.range(0, layer.INPUTS, BLOCK_K):
        x = load_inputs(X, tokens, first, layer, BLOCK_K)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, base + c[i], c[i] < shape.DIM, first, BLOCK_K)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts
    return narrow(acc, layer.weight.dtype.element_ty)


@device
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@device
def as_tail(x: tl.tensor, shape: HeadShape) -> tl.tensor:
    """`x` as a head's second part, of 16 columns. Zeros that the compiler knows of cost nothing."""
    if x.shape[1] == 8:
        x = tl.reshape(tl.permute(tl.join(x, x), (0, 2, 1)), (x.shape[0], 16))
    return tl.where(channels(shape)[1] < shape.DIM, x, rounded(zeros(x.shape[0], 16), x.dtype))


@device
def project_together(
    X: Strided,
    layer: Linear,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """q, k and v of a small head in one pass over x.

    The features are lined up as [q k v tails], each quarter as wide as a head's first part. Every
    dot reads x from shared memory anew, and a narrow one waits for that. So there is one dot, or
    without tails the two dots [q k] and [v].
    """
    MAIN: tl.constexpr = shape.PARTS[0][1]
    TAIL: tl.constexpr = MAIN // 4
    base = head * shape.DIM
    columns: Head = ()
    if len(shape.PARTS) == 2:
        columns = (tl.arange(0, 4 * MAIN),)
    else:
        columns = (tl.arange(0, 2 * MAIN), tl.arange(2 * MAIN, 3 * MAIN))
    features: Head = ()
    exists: Head = ()
    acc: Head = ()
    for i in tl.static_range(len(columns)):
        n = columns[i][None, :] + 4 * MAIN * hidden_zero(head)  # or they are held for all heads
        which = tl.where(n < 3 * MAIN, n // MAIN, n % MAIN // TAIL)  # 0 is q, 1 is k and 2 is v
        channel = tl.where(n < 3 * MAIN, n % MAIN, MAIN + n % TAIL)
        features += (base + which * (layer.OUTPUTS // 3) + channel,)
        exists += ((which < 3) & (channel < shape.DIM),)
        acc += (initial(layer, features[i], exists[i], tokens.row.shape[0]),)
    for first in tl.range(0, layer.INPUTS, BLOCK_K):
        x = load_inputs(X, tokens, first, layer, BLOCK_K)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, features[i], exists[i], first, BLOCK_K)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts

    acc = narrow(acc, layer.weight.dtype.element_ty)
    if len(shape.PARTS) == 2:
        main_qk, rest = halves(acc[0])
        main_v, tails = halves(rest)
        tails_qk, tails_v = halves(tails)
        main, tail = halves(main_qk), halves(tails_qk)
        q, k = (main[0], as_tail(tail[0], shape)), (main[1], as_tail(tail[1], shape))
        v = (main_v, as_tail(halves(tails_v)[0], shape))
    else:
        main = halves(acc[0])
        q, k, v = (main[0],), (main[1],), (acc[1],)  # type: ignore[assignment]
    return q, k, v


@device
def keep(target: Strided, tokens: Tokens, head: tl.tensor, shape: HeadShape, x: Head) -> None:
    if target is not None:
        store_head(target, tokens, head, shape, x)


@device
def epilogue(
    x: Head,
    raw: Strided,
    ready: Strided,
    weight: tl.tensor,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> Head:
    keep(raw, tokens, head, shape, x)
    angles = load_angles(qk_transform, tokens, head, shape, False)
    x = transformed(widen(x), weight, angles, qk_transform, tokens, shape, x[0].dtype, False)
    keep(ready, tokens, head, shape, x)
    return x


@device
def shared_epilogue(
    q: Head,
    k: Head,
    v: Head,
    wanted: Projected,
    held: Angles,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> tl.tuple:
    """q and k of `project_together`, ready for attention. Stores what is `wanted`.

    `held` are the angles from `hold_angles`, if any.
    """
    keep(wanted.v, tokens, head, shape, v)
    keep(wanted.raw_q, tokens, head, shape, q)
    keep(wanted.raw_k, tokens, head, shape, k)
    angles = angles_of(held, qk_transform, tokens, head, shape, True)
    q = transformed(
        widen(q), qk_transform.q_norm, angles, qk_transform, tokens, shape, q[0].dtype, True
    )
    k = transformed(
        widen(k), qk_transform.k_norm, angles, qk_transform, tokens, shape, k[0].dtype, True
    )
    keep(wanted.q, tokens, head, shape, q)
    keep(wanted.k, tokens, head, shape, k)
    return q, k


@device
def project_apart(
    X: Strided,
    layer: Linear,
    wanted: Projected,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """q, k and v of a large head in a pass each, ready for attention. Stores what is `wanted`."""
    WIDTH: tl.constexpr = layer.OUTPUTS // 3
    base = head * shape.DIM
    q = project_head(X, tokens, layer, base, shape, PRECISION, BLOCK_K)
    q = epilogue(
        q,
        wanted.raw_q,
        wanted.q,
        qk_transform.q_norm,
        qk_transform,
        afresh(tokens, head),
        head,
        shape,
    )
    k = project_head(X, tokens, layer, base + WIDTH, shape, PRECISION, BLOCK_K)
    k = epilogue(
        k,
        wanted.raw_k,
        wanted.k,
        qk_transform.k_norm,
        qk_transform,
        afresh(tokens, head),
        head,
        shape,
    )
    v = project_head(X, tokens, layer, base + 2 * WIDTH, shape, PRECISION, BLOCK_K)
    keep(wanted.v, afresh(tokens, head), head, shape, v)
    return q, k, v
