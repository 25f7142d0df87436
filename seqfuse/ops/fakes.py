"""Shapes of what a forward op keeps for backward, as the compiler needs them.

No plan or table is made here: that would fix the sequence length, and recompile for each.
"""

import math

import torch
from torch import Tensor

from seqfuse.comm.group import rank_and_size
from seqfuse.comm.plan import heads_on_rank
from seqfuse.layout.spec import wide
from seqfuse.ops.call import Shapes
from seqfuse.ops.options import Options


def kept(like: Tensor, shapes: Shapes, options: Options, packed_qkv: bool) -> tuple[Tensor, ...]:
    """`stash`, `stats` and `sizes`. On one device, only a `packed_qkv` made by the op is kept."""
    sizes = like.new_empty(0, dtype=torch.int64)
    sharing = options.heads // shapes.key_heads
    stash: int | torch.SymInt = 0
    stats: int | torch.SymInt = 0
    if options.group is None:
        if packed_qkv:
            stats = shapes.samples * math.prod(shapes.grid) * options.heads
            stash = 3 * stats * shapes.head_dim
    elif options.shard_sizes is not None:
        grid = list(shapes.grid)
        grid[options.dim - 1] = sum(options.shard_sizes)
        heads = heads_on_rank(shapes.key_heads, *rank_and_size(options.group))
        rows = shapes.samples * math.prod(grid) * heads
        stash, stats = rows * (2 * sharing + 2) * shapes.head_dim, rows * sharing
    else:
        sizes = torch.empty((2, rank_and_size(options.group)[1]), dtype=torch.int64, device="cpu")
        if options.save:  # the other ranks decide
            context = torch.library.get_ctx()
            stash, stats = context.new_dynamic_size(), context.new_dynamic_size()
    if not options.save:
        stash = stats = 0
    return like.new_empty(stash), like.new_empty(stats, dtype=wide(like.dtype)), sizes
