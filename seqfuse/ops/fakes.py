"""Shapes of what a forward op keeps for backward, as the compiler needs them.

No plan or table is made here: that would fix the sequence length, and recompile for each.
"""

import math
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.group import rank_and_size
from seqfuse.comm.heads_plan import heads_on_rank
from seqfuse.layout.spec import wide
from seqfuse.ops.call import Shapes
from seqfuse.ops.options import Options


def kept(like: Tensor, shapes: Shapes, options: Options) -> tuple[Tensor, ...]:
    """`stash`, `stats` and `sizes`."""
    sizes = like.new_empty(0, dtype=torch.int64)
    if options.group is not None and options.shard_sizes is None:
        sizes = torch.empty((2, rank_and_size(options.group)[1]), dtype=torch.int64, device="cpu")
    stash, stats = _lengths(like, shapes, options) if options.save else (0, 0)
    return like.new_empty(stash), like.new_empty(stats, dtype=wide(like.dtype)), sizes


def _lengths(like: Tensor, shapes: Shapes, options: Options) -> tuple[int, int]:
    own = shapes.samples * math.prod(shapes.grid) * options.heads if shapes.projections else 0
    if options.group is None:
        return 4 * own * shapes.head_dim, own
    rank, ranks = rank_and_size(options.group)
    undisputed = options.window is None and shapes.key_heads % ranks == 0
    heads = options.strategy == "heads" or (options.strategy == "auto" and undisputed)
    if not heads or options.shard_sizes is None or options.front or options.back:
        return _unknown_length(like), _unknown_length(like)
    grid = list(shapes.grid)
    grid[options.dim - 1] = sum(options.shard_sizes)
    rows = shapes.samples * math.prod(grid) * heads_on_rank(shapes.key_heads, rank, ranks)
    sharing = options.heads // shapes.key_heads
    return (rows * (2 * sharing + 2) + own) * shapes.head_dim, rows * sharing


def _unknown_length(like: Tensor) -> int:
    """A length that the plan or the other ranks decide.

    The public `new_dynamic_size` breaks the graph unless it is compiled with `fullgraph`, lest the
    program branch on the length. Nothing but our backward op reads this one.
    """
    mode: Any = getattr(like, "fake_mode", None)
    if mode is None or mode.shape_env is None:  # a meta tensor, which nothing compiles
        return 0
    allocate: Any = torch._library.fake_impl.allocate_size
    return allocate(mode.shape_env)
