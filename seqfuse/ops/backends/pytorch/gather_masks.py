"""The masks of a `Gather`, whose tensors are `[tiles, samples · heads, tokens, D]`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.dropout import keep_mask
from seqfuse.layout.sparse.walk import Bounds
from seqfuse.layout.spec import Spec, SpecGrads, part
from seqfuse.ops.backends.pytorch.blockwise import Block


class Numbers(NamedTuple):
    """Those of a block of scores. They are int32, and broadcast against it."""

    sample: Tensor
    head: Tensor
    query: Tensor
    key: Tensor


@dataclass(frozen=True)
class GatherMasks:
    spec: Spec
    heads: int
    queries: Tensor  # numbers [tiles, M], with 0 for none
    keys: Tensor  # [tiles, samples · heads or 1, K], the same
    absent: Tensor | None  # like `keys`: no key, or one beyond its sample's length
    bounds: Bounds | None
    in_order: bool  # whether a query sees only the keys up to its number

    def apply(self, scores: Tensor, block: Block) -> Tensor:
        at, bias, relative = self._numbers(block), self.spec.bias, self.spec.relative
        if bias is not None and bias.dtype == torch.bool:
            scores.masked_fill_(~bias[_index(bias, at)], -torch.inf)
        elif bias is not None:
            scores.add_(bias[_index(bias, at)])
        if relative is not None:
            entries, on_grid = self._relative(at)
            scores.add_(relative.table.flatten(1)[at.head, entries].where(on_grid, 0))
        if self.absent is not None:
            scores.masked_fill_(self._columns(self.absent, block), -torch.inf)
        if self.bounds is not None:  # the test of `axis.codes`
            (low, high), keys = self.bounds.queries[:, at.query], self.bounds.keys[:, at.key]
            guards = (keys[1] - low).bitwise_and_(high - keys[0]).bitwise_and_(self.bounds.guard)
            scores.masked_fill_(guards != self.bounds.guard, -torch.inf)
        if self.in_order:
            scores.masked_fill_(at.key > at.query, -torch.inf)
        return scores

    def kept(self, block: Block) -> Tensor | None:
        if (dropout := self.spec.dropout) is None:
            return None
        sample, head, query, key = self._numbers(block)
        return keep_mask(dropout.seed, dropout.p, sample, dropout.first_head + head, query, key)

    def add_gradients(self, sums: SpecGrads, ds: Tensor, block: Block) -> None:
        at = self._numbers(block)
        if sums.bias is not None:
            _accumulate(sums.bias, _index(sums.bias, at), ds)
        if sums.relative is not None:
            entries, on_grid = self._relative(at)
            own = ds.new_zeros(sums.relative.shape)  # summed apart, since one long sum would drift
            _accumulate(own.flatten(1), (at.head, entries), ds.where(on_grid, 0))
            sums.relative.add_(own)

    def _numbers(self, block: Block) -> Numbers:
        ends, device = (block.heads.start, block.heads.stop), self.queries.device
        both = torch.arange(*ends, dtype=torch.int32, device=device)[:, None, None]
        query = self.queries[block.batch, None, block.queries, None]
        return Numbers(
            both // self.heads, both % self.heads, query, self._columns(self.keys, block)
        )

    def _columns(self, by_key: Tensor, block: Block) -> Tensor:
        return part(by_key, 1, block.heads)[block.batch, :, None, block.keys]

    def _relative(self, at: Numbers) -> tuple[Tensor, Tensor]:
        """Each pair's entry in a head's table, and whether neither token is a global one."""
        relative = self.spec.relative
        assert relative is not None
        own, other = relative.coordinates[:, at.query], relative.coordinates[:, at.key]
        return relative.entries(own - other), (own[0] | other[0]) >= 0


def _index(bias: Tensor, at: Numbers) -> tuple[Tensor, ...]:
    """The index of a block's entries, without expanding a broadcast axis."""
    pairs = zip(at, bias.shape, strict=True)
    return tuple(number if size > 1 else number.new_zeros((1,) * 4) for number, size in pairs)


def _accumulate(target: Tensor, index: tuple[Tensor, ...], values: Tensor) -> None:
    shape = torch.broadcast_shapes(*(each.shape for each in index))
    target.index_put_(index, values.sum_to_size(shape).to(target.dtype), accumulate=True)
