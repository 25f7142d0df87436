"""A call with a `KVCache`, on one device or under `heads`.

The frames that a call sees are saved after the strategy's own activations, since the cache may have
moved on by the time of backward.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from seqfuse.comm.group import rank_and_size
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.cached_keys import CachedKeys
from seqfuse.layout.groups import inverse
from seqfuse.layout.patterns import numbers_in_memory
from seqfuse.layout.shards import Grid
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents
from seqfuse.ops.call import Call
from seqfuse.ops.kv_cache import KVCache
from seqfuse.ops.projections import QKV, Stream, StreamGrads, side_by_side
from seqfuse.ops.strategies.base import Operands, SavedBuffers, Strategy
from seqfuse.ops.strategies.local import Local

T = TypeVar("T")


class Cached(Strategy):
    """Runs the strategy that `inner` makes of a spec with cached keys. Backward has no `cache`."""

    def __init__(
        self, call: Call, spec: Spec, inner: Callable[[Spec], Strategy], cache: KVCache | None
    ) -> None:
        super().__init__(call, spec)
        self.inner, self.cache, layout = inner, cache, call.shapes.head_layout
        self.rank, chunks = 0, [slice(0, layout.key_heads)]
        if call.options.group is not None and isinstance(call.plan, HeadsPlan):
            self.rank = rank_and_size(call.options.group)[0]
            chunks = [chunk.heads_of(self.rank) for chunk in call.plan.chunks]
        places = side_by_side([heads.stop - heads.start for heads in chunks])
        pairs = zip(chunks, places, strict=True)
        self.own_heads = {h.start * layout.q_per_kv: own for h, own in pairs if h.stop > h.start}
        self.grid, self.heads = tuple(call.options.grid or call.grid.shape), places[-1].stop
        self.layout = {
            "a batch of": call.shapes.samples,
            "the shape": self.grid[1:],
            "the heads": tuple(layout),
            "the dtype": call.layer.dtype,
            "the device": call.device,
            "the group and chunks": (call.options.group, len(chunks)),
        }
        self.past = [] if cache is None else cache._begin(self.grid[0], self.layout)

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        return self._forward(inputs[0], lambda strategy: strategy.attention(inputs))

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        strategy, own = self._as_in_forward(buffers)
        strategy.attention_backward(kept, own, cotangents, grads, sums)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        return self._forward(streams[0].x, lambda strategy: strategy.block(streams))

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        strategy, own = self._as_in_forward(buffers)
        strategy.block_backward(streams, own, grads, sums)

    def _forward(
        self, like: Tensor, run: Callable[[Strategy], tuple[T, SavedBuffers]]
    ) -> tuple[T, SavedBuffers]:
        assert self.cache is not None
        frames = self.grid[0], math.prod(self.grid[1:])
        fresh = like.new_empty((2, len(like), *frames, self.heads, self.head[1]))
        result, (own, statistics) = run(self._with(self.past, fresh.flatten(2, 3)))
        self.cache._end(fresh, self.layout)
        if self.call.options.save:
            past = [frames.movedim(2, 0).flatten() for frames in self.past]
            own = torch.cat([like.new_empty(0) if own is None else own, *past])
        return result, SavedBuffers(own, statistics)

    def _as_in_forward(self, buffers: SavedBuffers) -> tuple[Strategy, SavedBuffers]:
        shapes, plan = self.call.shapes, self.call.plan
        if plan is not None:
            sizes = plan.saved_sizes(self.rank, True)
        else:
            tokens = shapes.samples * self.call.grid.tokens * shapes.projections
            sizes = Local.saved_sizes(shapes.head_layout, tokens)
        own, past = buffers.activations.tensor_split([sum(sizes.activations)])
        token = 2, shapes.samples, self.heads, self.head[1]
        frames = past.view(len(past) // max(1, math.prod(token)), *token).movedim(0, 2)
        return self._with([frames], None), SavedBuffers(own, buffers.statistics)

    def _with(self, past: Sequence[Tensor], fresh: Tensor | None) -> Strategy:
        order = None if self.call.grid.row_major else _in_order(self.call.grid, self.call.device)
        return self.inner(replace(self.spec, cached=CachedKeys(past, fresh, order, self.own_heads)))


@cached
def _in_order(grid: Grid, device: torch.device) -> Tensor:
    return lasting(inverse(numbers_in_memory(grid)), device)
