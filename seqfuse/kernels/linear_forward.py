"""`x @ weightᵀ + bias`: the projections, and their input gradients."""

import math

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.language import (
    blocks,
    kernel,
    rounded,
    widened,
)
from seqfuse.kernels.device.linear import project
from seqfuse.kernels.device.operands import Linear, Strided
from seqfuse.kernels.device.tokens import Tokens, address
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile, precision


@kernel
def linear_forward(
    X: Strided,
    layer: Linear,
    out: Strided,
    rows: tl.tensor,
    PIECE: tl.constexpr,
    SAMPLES: tl.constexpr,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Project one tile of rows to one tile of features.

    Feature f goes to channel `f % PIECE` of piece `f // PIECE`, the first axis of `out`. With
    `SAMPLES`, that axis counts the samples of `X` instead.
    """
    across = blocks(layer.OUTPUTS, BLOCK_N)  # neighbours share their rows, and so the L2 cache
    tile, sample = tl.program_id(0) // across, 0
    if SAMPLES:
        sample, tile = tile // blocks(rows, BLOCK_M), tile % blocks(rows, BLOCK_M)
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    feature = (tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    tokens = Tokens(sample, row, row < rows)
    y = project(X, tokens, layer, feature, PRECISION, BLOCK_K)

    at = address(out, tokens, 0)[:, None]
    if layer.OUTPUTS == PIECE:
        at += feature
    else:
        at += (feature // PIECE).to(tl.int64) * out.sample_stride * out.ALIGN + feature % PIECE
    mask = tokens.valid[:, None] & (feature < layer.OUTPUTS)
    if ADD:
        y += widened(tl.load(at, mask=mask, other=0.0))
    tl.store(at, rounded(y, out.data.dtype.element_ty), mask=mask)


def launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False
) -> Launch:
    """The launch that projects `x[rows, K]` into `out[pieces, rows, N / pieces]`.

    Or `x[B, rows, K]` into `out[B, rows, N]`. With `add`, the result is added to `out`.
    """
    samples, rows, outputs = math.prod(x.shape[:-2]), x.shape[-2], weight.shape[0]
    # From 2,048 outputs on, a last tile that is half empty costs less than narrow tiles would.
    filled = 256 if outputs >= 2048 and outputs % 128 == 0 else math.gcd(outputs, 256)
    tile = choose_tile("linear_forward", x, filled)
    programs = samples * ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns)
    source, target = operands.as_one_head(operands.dense_rows(x)), operands.as_one_head(out)
    layer = operands.linear_layer(weight, bias)
    arguments = source, layer, target, rows, out.shape[2], x.dim() == 3, add, precision(x)
    return Launch(linear_forward, tile, programs, arguments)
