"""Adds attention over some of the keys to a running softmax over all of them, as a ring must."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device import operands
from seqfuse.kernels.device.head import added, load_head, scaled, store_head, widen
from seqfuse.kernels.device.language import kernel
from seqfuse.kernels.device.operands import HeadShape, Strided, optional
from seqfuse.kernels.device.scores import exp_of, finite
from seqfuse.kernels.device.tokens import address, consecutive
from seqfuse.kernels.runtime.launch import Launch, ceil_div, choose_tile


@kernel
def ring_merge(
    weighted: Strided,
    row_max: Strided,
    row_sum: Strided,
    out: Strided,
    lse: Strided,
    factors: Strided,
    shape: HeadShape,
    samples: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    head = tl.program_id(0) % heads
    tokens = consecutive(tl.program_id(0) // heads, samples, length, BLOCK_M)
    max_at, sum_at = address(row_max, tokens, head), address(row_sum, tokens, head)
    old_max, own = tl.load(max_at, tokens.valid), tl.load(address(lse, tokens, head), tokens.valid)
    new_max = tl.maximum(old_max, own)
    decay, weight = exp_of(old_max - finite(new_max), True), exp_of(own - finite(new_max), True)
    if factors is not None:
        weight *= tl.load(address(factors, tokens, head), tokens.valid)
    new_sum = tl.load(sum_at, tokens.valid) * decay + weight

    before = scaled(load_head(weighted, tokens, head, shape), decay[:, None])
    part = scaled(widen(load_head(out, tokens, head, shape)), weight[:, None])
    tl.debug_barrier()  # every thread has read what is overwritten here
    store_head(weighted, tokens, head, shape, added(before, part))
    tl.store(max_at, new_max, tokens.valid)
    tl.store(sum_at, new_sum, tokens.valid)


def launch(
    running: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, factors: Tensor | None
) -> Launch:
    """The launch that does what `Backend.merge` describes."""
    samples, length, heads, head_dim = out.shape
    tile = choose_tile("ring_merge", out)
    tensors = map(optional, (*running, out, lse, factors))
    arguments = *tensors, operands.head_shape(head_dim), samples, length, heads
    return Launch(ring_merge, tile, ceil_div(samples * length, tile.rows) * heads, arguments)
