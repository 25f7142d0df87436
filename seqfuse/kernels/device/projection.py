"""Device functions that project a tile of tokens to one head's q, k and v, with norm and RoPE."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import Head, channels, narrow, store_head, widen
from seqfuse.kernels.device.language import device, dot, hidden_zero, rounded, zeros
from seqfuse.kernels.device.linear import initial, load_inputs, load_weights
from seqfuse.kernels.device.norm import K_SIDE, Q_SIDE, transformed
from seqfuse.kernels.device.operands import HeadShape, Linear, Strided, Transform, linear_layer
from seqfuse.kernels.device.rope import Angles, angles_of, load_angles
from seqfuse.kernels.device.tokens import Tokens, afresh


class Projected(NamedTuple):
    """Where the projection's results are stored; None where they are not needed."""

    raw_q: Any  # before norm and RoPE, for backward
    raw_k: Any
    v: Any
    q: Any = None
    k: Any = None
    END: Any = None  # for Triton 3.6; see `operands.py`


def qkv_layers(layers: Sequence[tuple[Tensor, Tensor | None]]) -> list[Linear | None]:
    """A kernel's arguments `q_layer`, `k_layer` and `v_layer`.

    A single layer is a packed one for `project_together`, and the other two are then None.
    """
    return [*(linear_layer(*layer, len(layers) == 1) for layer in layers), None, None][:3]


@device
def project_head(
    X: Strided,
    tokens: Tokens,
    layer: Linear,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Head:
    """One head of the layer's output, in the layer's dtype."""
    base, c = head * shape.DIM, channels(shape)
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
    q = transformed(widen(q), Q_SIDE, angles, qk_transform, tokens, shape, q[0].dtype, True)
    k = transformed(widen(k), K_SIDE, angles, qk_transform, tokens, shape, k[0].dtype, True)
    keep(wanted.q, tokens, head, shape, q)
    keep(wanted.k, tokens, head, shape, k)
    return q, k


@device
def project_side(
    X: Strided,
    layer: Linear,
    SIDE: tl.constexpr,
    raw: Strided,
    ready: Strided,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Head:
    """One head of q or of k in a pass of its own, ready for attention.

    It is stored in `raw` before norm and RoPE, and in `ready` after, unless those are None.
    """
    x = project_head(X, tokens, layer, head, shape, PRECISION, BLOCK_K)
    tokens = afresh(tokens, head)
    keep(raw, tokens, head, shape, x)
    angles = load_angles(qk_transform, tokens, head, shape, False)
    x = transformed(widen(x), SIDE, angles, qk_transform, tokens, shape, x[0].dtype, False)
    keep(ready, tokens, head, shape, x)
    return x


@device
def project_keys(
    X: Strided,
    k_layer: Linear,
    v_layer: Linear,
    wanted: Projected,
    qk_transform: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """One head of k and of v in a pass each, ready for attention. Stores what is `wanted`."""
    k = project_side(
        X,
        k_layer,
        K_SIDE,
        wanted.raw_k,
        wanted.k,
        qk_transform,
        tokens,
        head,
        shape,
        PRECISION,
        BLOCK_K,
    )
    v = project_head(X, tokens, v_layer, head, shape, PRECISION, BLOCK_K)
    keep(wanted.v, afresh(tokens, head), head, shape, v)
    return k, v
