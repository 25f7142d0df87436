"""`x @ weightᵀ + bias`: the projections, and their input gradients."""

import math

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.language import (
    blocks,
    device,
    dot,
    kernel,
    load_vector,
    rounded,
    widened,
    zeros,
)
from seqfuse.kernels.launch import ceil_div, choose_tile, launch, precision
from seqfuse.kernels.operands import Linear, Strided, strided
from seqfuse.kernels.tokens import Tokens, address, offset_of


@device
def load_inputs(
    X: Strided, tokens: Tokens, first: tl.tensor, layer: Linear, STEP: tl.constexpr
) -> tl.tensor:
    """[ROWS, STEP] of `X`. The loop holds a row's offset, which is half as large as a pointer."""
    column = tl.arange(0, STEP)[None, :]
    mask = tokens.valid[:, None]
    if layer.INPUTS % STEP != 0:
        mask &= first + column < layer.INPUTS
    return tl.load(
        X.data + first + (offset_of(X, tokens, 0)[:, None] + column), mask=mask, other=0.0
    )


@device
def load_weights(
    layer: Linear, feature: tl.tensor, valid: tl.tensor, first: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """[STEP, features] of the transposed weight. `feature` and `valid` are [1, features]."""
    column = tl.arange(0, STEP)[:, None]
    if layer.INPUTS % STEP != 0:
        valid &= first + column < layer.INPUTS
    if layer.OUTPUTS * layer.OUTPUT_STRIDE + layer.INPUTS * layer.INPUT_STRIDE >= 2**31:
        feature, column, first = feature.to(tl.int64), column.to(tl.int64), tl.cast(first, tl.int64)
    offset = feature * layer.OUTPUT_STRIDE + column * layer.INPUT_STRIDE
    return tl.load(layer.weight + first * layer.INPUT_STRIDE + offset, mask=valid, other=0.0)


@device
def initial(layer: Linear, feature: tl.tensor, valid: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """An accumulator that starts at the bias, since registers are scarcer after the loop."""
    acc = zeros(ROWS, feature.shape[1])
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
    STEP: tl.constexpr,
) -> tl.tensor:
    """Output features `feature` of the tokens, in float32."""
    exists = feature < layer.OUTPUTS
    acc = initial(layer, feature, exists, tokens.row.shape[0])
    for first in tl.range(0, layer.INPUTS, STEP):
        x = load_inputs(X, tokens, first, layer, STEP)
        acc = dot(x, load_weights(layer, feature, exists, first, STEP), acc, PRECISION)
    return acc


@kernel
def linear_forward(
    X: Strided,
    layer: Linear,
    out: Strided,
    rows: tl.tensor,
    PIECE: tl.constexpr,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Feature f goes to channel `f % PIECE` of piece `f // PIECE`, the first axis of `out`."""
    across = blocks(layer.OUTPUTS, COLUMNS)  # neighbours share their rows, and so the L2 cache
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    feature = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    tokens = Tokens(0, row, row < rows)
    y = project(X, tokens, layer, feature, PRECISION, STEP)

    at = address(out, tokens, 0)[:, None]
    if layer.OUTPUTS == PIECE:
        at += feature
    else:
        at += (feature // PIECE).to(tl.int64) * rows * PIECE + feature % PIECE
    mask = tokens.valid[:, None] & (feature < layer.OUTPUTS)
    if ADD:
        y += widened(tl.load(at, mask=mask, other=0.0))
    tl.store(at, rounded(y, out.data.dtype.element_ty), mask=mask)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False) -> None:
    """Project `x[rows, K]` into the contiguous `out[pieces, rows, N / pieces]`, or add to it."""
    rows, outputs = x.shape[0], weight.shape[0]
    # From 2,048 outputs on, a last tile that is half empty costs less than narrow tiles would.
    filled = 256 if outputs >= 2048 and outputs % 128 == 0 else math.gcd(outputs, 256)
    tile = choose_tile("linear_forward", x, filled)
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns)
    source = strided(operands.dense_rows(x)[None, :, None])
    layer, target = operands.linear_layer(weight, bias), strided(out[:, :, None])
    launch(
        linear_forward, tile, programs, source, layer, target, rows, out.shape[2], add, precision(x)
    )
