"""The QKV projection, one head at a time, with norm and RoPE in its epilogue."""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import Head, channels, narrow, store_head
from seqfuse.kernels.language import device, dot, kernel, rounded, zeros
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.linear import initial, load_inputs, load_weights
from seqfuse.kernels.norm_rope import transformed
from seqfuse.kernels.operands import HeadShape, Linear, Strided, Transform, optional, strided
from seqfuse.kernels.tokens import Tokens, address, afresh, consecutive
from seqfuse.layout.spec import Spec


class Projected(NamedTuple):
    """Where the projection's results are stored; None where they are not needed."""

    raw_q: Any  # before norm and RoPE, for backward
    raw_k: Any
    v: Any
    q: Any = None
    k: Any = None


@device
def project_head(
    at: tl.tensor,
    valid: tl.tensor,
    layer: Linear,
    base: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> Head:
    """The head that begins at output feature `base`, in the layer's dtype."""
    c = channels(shape)
    acc: Head = [initial(layer, base + n, n < shape.DIM, at.shape[0]) for n in c]
    for first in tl.range(0, layer.INPUTS, STEP):
        x = load_inputs(at, valid, first, layer, STEP)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, base + c[i], c[i] < shape.DIM, first, STEP)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts
    return narrow(acc, layer.weight.dtype.element_ty)


@device
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@device
def as_part(x: tl.tensor) -> tl.tensor:
    """Widen 8 columns with zeros to the 16 that a dot needs."""
    if x.shape[1] == 8:
        pair = tl.join(x, rounded(zeros(x.shape[0], 8), x.dtype))
        x = tl.reshape(tl.permute(pair, (0, 2, 1)), (x.shape[0], 16))
    return x


@device
def project_together(
    at: tl.tensor,
    valid: tl.tensor,
    layer: Linear,
    base: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """q, k and v of a small head in one pass over x, as the dots [q k], [v] and [tails].

    A dot of 16 columns waits for shared memory, so the three tails share one.
    """
    MAIN: tl.constexpr = shape.PARTS[0][1]
    TAIL: tl.constexpr = 8 if shape.DIM <= MAIN + 8 else shape.PARTS[len(shape.PARTS) - 1][1] - MAIN
    WIDTH: tl.constexpr = layer.OUTPUTS // 3
    n = tl.arange(0, 2 * MAIN)[None, :]
    features: Head = (base + n // MAIN * WIDTH + n % MAIN,)
    exists: Head = (n % MAIN < shape.DIM,)
    n = tl.arange(0, MAIN)[None, :]
    features, exists = features + (base + 2 * WIDTH + n,), exists + (n < shape.DIM,)
    if len(shape.PARTS) == 2:
        n = tl.arange(0, 4 * TAIL)[None, :]
        features += (base + n // TAIL * WIDTH + MAIN + n % TAIL,)
        exists += ((n < 3 * TAIL) & (MAIN + n % TAIL < shape.DIM),)

    acc: Head = ()
    for i in tl.static_range(len(features)):
        acc += (initial(layer, features[i], exists[i], at.shape[0]),)
    for first in tl.range(0, layer.INPUTS, STEP):
        x = load_inputs(at, valid, first, layer, STEP)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, features[i], exists[i], first, STEP)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts

    acc = narrow(acc, layer.weight.dtype.element_ty)
    main_q, main_k = halves(acc[0])
    q: Head = (main_q,)
    k: Head = (main_k,)
    v: Head = (acc[1],)
    if len(shape.PARTS) == 2:
        tails_qk, tails_v = halves(acc[2])
        tail_q, tail_k = halves(tails_qk)
        q, k, v = q + (as_part(tail_q),), k + (as_part(tail_k),), v + (as_part(halves(tails_v)[0]),)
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
    how: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> Head:
    keep(raw, tokens, head, shape, x)
    x = transformed(x, weight, how, tokens, head, shape)
    keep(ready, tokens, head, shape, x)
    return x


@device
def project_qkv(
    X: Strided,
    layer: Linear,
    wanted: Projected,
    how: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """One head's q, k and v, ready for attention. Stores what is `wanted`."""
    WIDTH: tl.constexpr = layer.OUTPUTS // 3
    at, base = address(X, tokens, 0), tl.cast(head, tl.int32) * shape.DIM
    if shape.DIM <= 80:
        q, k, v = project_together(at, tokens.valid, layer, base, shape, PRECISION, STEP)
        tokens = afresh(tokens, head)
        keep(wanted.v, tokens, head, shape, v)
        keep(wanted.raw_q, tokens, head, shape, q)
        keep(wanted.raw_k, tokens, head, shape, k)
        # With no store between them, these two share one load of the rope tables.
        q = transformed(q, how.q_norm, how, tokens, head, shape)
        k = transformed(k, how.k_norm, how, tokens, head, shape)
        keep(wanted.q, tokens, head, shape, q)
        keep(wanted.k, tokens, head, shape, k)
    else:  # three accumulators of this size do not fit the registers
        q = project_head(at, tokens.valid, layer, base, shape, PRECISION, STEP)
        q = epilogue(q, wanted.raw_q, wanted.q, how.q_norm, how, afresh(tokens, head), head, shape)
        k = project_head(at, tokens.valid, layer, base + WIDTH, shape, PRECISION, STEP)
        k = epilogue(k, wanted.raw_k, wanted.k, how.k_norm, how, afresh(tokens, head), head, shape)
        v = project_head(at, tokens.valid, layer, base + 2 * WIDTH, shape, PRECISION, STEP)
        keep(wanted.v, afresh(tokens, head), head, shape, v)
    return q, k, v


@kernel("samples", "length", "heads")
def qkv_forward(
    X: Strided,
    layer: Linear,
    wanted: Projected,
    how: Transform,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head = tl.program_id(0) % heads
    tokens = consecutive(tl.program_id(0) // heads, samples, length, ROWS)
    project_qkv(X, layer, wanted, how, tokens, head, shape, PRECISION, STEP)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    raw: tuple[Tensor, Tensor] | None,
    qkv: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
) -> None:
    """Project `x[B, tokens, C]` into `qkv`. `raw` gets q and k as they are before norm and RoPE."""
    q, k, v = qkv
    samples, length, heads, head_dim = q.shape
    tile = choose_tile("qkv_forward", q)
    launch(
        qkv_forward,
        tile,
        ceil_div(samples * length, tile.rows) * heads,
        strided(x[:, :, None]),
        operands.linear_layer(weight, bias),
        Projected(*map(optional, (*(raw or (None, None)), v, q, k))),
        operands.transform(spec),
        operands.head_shape(head_dim),
        *(samples, length, heads, precision(x)),
    )
