"""Device functions that multiply a tile of tokens with a linear layer's weight."""

import triton.language as tl

from seqfuse.kernels.device.language import (
    device,
    dot,
    load_vector,
    zeros,
)
from seqfuse.kernels.device.operands import Linear, Strided
from seqfuse.kernels.device.tokens import Tokens, offset_of


@device
def load_inputs(
    X: Strided, tokens: Tokens, first: tl.tensor, layer: Linear, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[BLOCK_M, BLOCK_K] of `X`. The loop holds a row's offset, half as large as a pointer."""
    column = tl.arange(0, BLOCK_K)[None, :]
    mask = tokens.valid[:, None]
    if layer.INPUTS % BLOCK_K != 0:
        mask &= first + column < layer.INPUTS
    return tl.load(
        X.data + first + (offset_of(X, tokens, 0)[:, None] + column), mask=mask, other=0.0
    )


@device
def load_weights(
    layer: Linear, feature: tl.tensor, valid: tl.tensor, first: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[BLOCK_K, features] of the transposed weight. `feature` and `valid` are [1, features]."""
    column = tl.arange(0, BLOCK_K)[:, None]
    if layer.INPUTS % BLOCK_K != 0:
        valid &= first + column < layer.INPUTS
    if layer.OUTPUTS * layer.OUTPUT_STRIDE + layer.INPUTS * layer.INPUT_STRIDE >= 2**31:
        feature, column, first = feature.to(tl.int64), column.to(tl.int64), tl.cast(first, tl.int64)
    offset = feature * layer.OUTPUT_STRIDE + column * layer.INPUT_STRIDE
    return tl.load(layer.weight + first * layer.INPUT_STRIDE + offset, mask=valid, other=0.0)


@device
def initial(
    layer: Linear, feature: tl.tensor, valid: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """An accumulator that starts at the bias, since registers are scarcer after the loop."""
    acc = zeros(BLOCK_M, feature.shape[1])
    if layer.bias is not None:
        acc += load_vector(layer.bias + feature, valid)
    return acc


@device
def project(
    X: Strided,
    tokens: Tokens,
    layer: Linear,
    feature: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Output features `feature` of the tokens, in float32."""
    exists = feature < layer.OUTPUTS
    acc = initial(layer, feature, exists, tokens.row.shape[0])
    for first in tl.range(0, layer.INPUTS, BLOCK_K):
        x = load_inputs(X, tokens, first, layer, BLOCK_K)
        acc = dot(x, load_weights(layer, feature, exists, first, BLOCK_K), acc, PRECISION)
    return acc
