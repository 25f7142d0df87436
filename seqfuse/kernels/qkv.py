"""The QKV projection, one head at a time, with norm and RoPE in its epilogue."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import Head, channels, narrow, store_head, zero_head
from seqfuse.kernels.language import device, dot, kernel, zeros
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.linear import add_bias, load_inputs, load_weights
from seqfuse.kernels.norm_rope import transformed
from seqfuse.kernels.operands import HeadShape, Linear, Strided, Transform, optional, strided
from seqfuse.kernels.tokens import Tokens, address, consecutive
from seqfuse.layout.spec import Spec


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
    acc: Head = zero_head(shape, at.shape[0])
    c = channels(shape)
    for first in tl.range(0, layer.INPUTS, STEP):
        x = load_inputs(at, valid, first, layer, STEP)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, base + c[i], c[i] < shape.DIM, first, STEP)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts
    out: Head = ()
    for i in tl.static_range(len(acc)):
        out += (add_bias(acc[i], layer, base + c[i], c[i] < shape.DIM),)
    return narrow(out, layer.weight.dtype.element_ty)


@device
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@device
def as_part(x: tl.tensor) -> tl.tensor:
    """Widen 8 columns with zeros to the 16 that a dot needs."""
    if x.shape[1] == 8:
        pair = tl.join(x, tl.full(x.shape, 0.0, tl.float32))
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

    acc: Head = [zeros(at.shape[0], feature.shape[1]) for feature in features]
    for first in tl.range(0, layer.INPUTS, STEP):
        x = load_inputs(at, valid, first, layer, STEP)
        parts: Head = ()
        for i in tl.static_range(len(acc)):
            w = load_weights(layer, features[i], exists[i], first, STEP)
            parts += (dot(x, w, acc[i], PRECISION),)
        acc = parts

    main_q, main_k = halves(add_bias(acc[0], layer, features[0], exists[0]))
    q: Head = (main_q,)
    k: Head = (main_k,)
    v: Head = (add_bias(acc[1], layer, features[1], exists[1]),)
    if len(shape.PARTS) == 2:
        tails_qk, tails_v = halves(add_bias(acc[2], layer, features[2], exists[2]))
        tail_q, tail_k = halves(tails_qk)
        q, k, v = q + (as_part(tail_q),), k + (as_part(tail_k),), v + (as_part(halves(tails_v)[0]),)
    dtype: tl.constexpr = layer.weight.dtype.element_ty
    return narrow(q, dtype), narrow(k, dtype), narrow(v, dtype)


@device
def project_qkv(
    X: Strided,
    layer: Linear,
    raw_q: Strided,
    raw_k: Strided,
    V: Strided,
    how: Transform,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """One head's q, k and v, ready for attention. Stores those of the raw ones that are wanted."""
    WIDTH: tl.constexpr = layer.OUTPUTS // 3
    at, base = address(X, tokens, 0), tl.cast(head, tl.int32) * shape.DIM
    if shape.DIM <= 80:
        q, k, v = project_together(at, tokens.valid, layer, base, shape, PRECISION, STEP)
    else:  # three accumulators of this size do not fit the registers
        q = project_head(at, tokens.valid, layer, base, shape, PRECISION, STEP)
        k = project_head(at, tokens.valid, layer, base + WIDTH, shape, PRECISION, STEP)
        v = project_head(at, tokens.valid, layer, base + 2 * WIDTH, shape, PRECISION, STEP)
    if V is not None:
        store_head(V, tokens, head, shape, v)
    if raw_q is not None:
        store_head(raw_q, tokens, head, shape, q)
        store_head(raw_k, tokens, head, shape, k)
    q = transformed(q, how.q_norm, how, tokens, head, shape)
    return q, transformed(k, how.k_norm, how, tokens, head, shape), v


@kernel("samples", "length", "heads")
def qkv_forward(
    X: Strided,
    layer: Linear,
    raw_q: Strided,
    raw_k: Strided,
    V: Strided,
    Q: Strided,
    K: Strided,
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
    q, k, _ = project_qkv(X, layer, raw_q, raw_k, V, how, tokens, head, shape, PRECISION, STEP)
    store_head(Q, tokens, head, shape, q)
    store_head(K, tokens, head, shape, k)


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
        *map(optional, (*(raw or (None, None)), v, q, k)),
        operands.transform(spec),
        operands.head_shape(head_dim),
        *(samples, length, heads, precision(x)),
    )
