"""What `python -m bench patterns` times. Each takes q, k and v as `[B, *grid, heads, D]`."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import seqfuse
from bench.contenders import Unavailable
from seqfuse.layout.sparse.boxes import Boxes
from seqfuse.layout.sparse.tiling import strides_of

Attend = Callable[[Tensor, Tensor, Tensor], Any]


def ours(pattern: Any, like: Tensor) -> Attend:
    return functools.partial(seqfuse.attention, pattern=pattern)


def dense(pattern: Any, like: Tensor) -> Attend:
    """PyTorch's kernel on all pairs, which on Hopper is cuDNN's."""
    return _heads_first(torch.nn.functional.scaled_dot_product_attention)


def flex(pattern: Any, like: Tensor) -> Attend:
    """On tokens in row-major order, with the pattern's table for each axis as its mask."""
    if not isinstance(pattern, Boxes):
        raise Unavailable("its mask would have to be made anew in each call")
    grid = tuple(like.shape[1:-2])
    masks = [axis.mask().to(like.device) for axis in pattern.axes(grid, grid)]

    def allowed(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        by_axis = zip(masks, strides_of(grid), grid, strict=True)
        pairs = [mask[query // step % n, key // step % n] for mask, step, n in by_axis]
        return functools.reduce(torch.logical_and, pairs)

    tokens = math.prod(grid)
    create = torch.compile(create_block_mask) if like.is_cuda else create_block_mask
    blocks = create(allowed, None, None, tokens, tokens, like.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return _heads_first(functools.partial(compiled, block_mask=blocks))


def natten(pattern: Any, like: Tensor) -> Attend:
    if not isinstance(pattern, seqfuse.Neighborhood):
        raise Unavailable("it has no such pattern")
    try:
        attend = getattr(importlib.import_module("natten"), f"na{like.dim() - 3}d")
    except ImportError as error:
        raise Unavailable(f"NATTEN does not import: {error}") from error
    options = {"stride": pattern.stride, "dilation": pattern.dilation, "is_causal": pattern.causal}
    return functools.partial(attend, kernel_size=pattern.size, **options)


def _heads_first(attend: Attend) -> Attend:
    def run(*qkv: Tensor) -> Tensor:
        out: Tensor = attend(*(t.flatten(1, -3).transpose(1, 2) for t in qkv))
        return out.transpose(1, 2).reshape(qkv[0].shape)

    return run


CONTENDERS = {"seqfuse": ours, "dense": dense, "flex": flex, "natten": natten}
