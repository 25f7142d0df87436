"""Shapes of what a forward op keeps for backward, as the compiler needs them.

No plan or table is made here: that would fix the sequence length, and recompile for each.
"""

import math

import torch
from torch import Tensor

from seqfuse.comm.group import rank_and_size
from seqfuse.comm.plans.plan import SavedSizes, ShardSummary
from seqfuse.comm.plans.registry import certain_kind
from seqfuse.core.dtypes import wide
from seqfuse.core.torch_internals import allow_flop_estimates, unknown_length
from seqfuse.ops.call import Shapes
from seqfuse.ops.options import Options, features_of
from seqfuse.ops.strategies.local import Local


def kept(op: object, like: Tensor, shapes: Shapes, options: Options) -> tuple[Tensor, ...]:
    """Fresh tensors like the outputs `activations`, `statistics` and `sizes`."""
    sizes = like.new_empty(0, dtype=torch.int64)
    if options.group is not None and options.shard_sizes is None:
        sizes = torch.empty((2, rank_and_size(options.group)[1]), dtype=torch.int64, device="cpu")
    saved = _saved_sizes(op, shapes, options) if options.save else SavedSizes([], [])
    activations, statistics = map(sum, saved) if saved else map(unknown_length, (like, like))
    return like.new_empty(activations), like.new_empty(statistics, dtype=wide(like.dtype)), sizes


def _saved_sizes(op: object, shapes: Shapes, options: Options) -> SavedSizes | None:
    """None if the plan, the other ranks or a cache decide them."""
    layout, own = shapes.head_layout, shapes.samples * math.prod(shapes.grid)
    if options.cache is not None:
        allow_flop_estimates(op)
        return None
    if options.group is None:
        return Local.saved_sizes(layout, own) if shapes.projections else SavedSizes([], [])
    if options.shard_sizes is None or options.front or options.back:
        return None
    rank, ranks = rank_and_size(options.group)
    features = features_of(options, layout.key_heads).of_plan
    local = options.pattern.grouped or options.pattern.boxes is not None
    kind = certain_kind(options.strategy, local, layout.key_heads, ranks, features)
    grid = list(shapes.grid)
    grid[options.dim - 1] = sum(options.shard_sizes)
    tokens, projected = shapes.samples * math.prod(grid), own if shapes.projections else None
    shard = ShardSummary(layout, rank, ranks, tokens, projected)
    return None if kind is None else kind.predict_saved_sizes(shard)
