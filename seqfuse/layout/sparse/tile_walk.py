"""The walk of `BlockSparse` and `TopBlocks`. Its lists are made on the device, in each call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.sparse.axis import numbers
from seqfuse.layout.sparse.boxes import Shape
from seqfuse.layout.sparse.given import TopBlocks, check_lists, counted, tile_counts
from seqfuse.layout.sparse.tiling import tile_numbers
from seqfuse.layout.sparse.walk import BLOCK_COSTS, Blocks, Gather, Held, Lists, SparseWalk

POOLED = 1 << 22  # elements of q or k that are gathered at a time, for the tiles' means


@dataclass(frozen=True, eq=False)
class TileWalk(SparseWalk):
    """A block is one tile, padded to a multiple of 16 tokens."""

    shape: Shape
    tile: Shape
    top: TopBlocks | None = None  # what is to choose the lists
    indices: Tensor | None = None  # int64 [B or 1, heads or 1, tiles, K], within the tiles
    counts: Tensor | None = None  # with the same leading axes

    def given(self, indices: Tensor | None, counts: Tensor | None) -> "TileWalk":
        if indices is None:
            return self
        tiles, device = len(self._tiles.numbers), self.queries.device
        check_lists(indices, counts, tiles)
        indices = indices.to(device, torch.int64).clamp(0, max(0, tiles - 1))
        if counts is not None:
            leading = torch.broadcast_shapes(indices.shape[:3], counts.shape)
            indices, counts = indices.expand(*leading, -1), counts.to(device).expand(leading)
        return replace(self, indices=indices, counts=counts)

    @property
    def chooses(self) -> bool:
        return self.top is not None

    def chosen(self, q: Tensor, k: Tensor) -> "TileWalk":
        """Backward calls this again with the same values, and so gets the same tiles."""
        if self.top is None:
            return self
        queries, keys = self._means(q), self._means(k)
        count, q_per_kv = self.top.kept(queries.shape[2]), q.shape[2] // k.shape[2]
        indices = queries.new_empty((*queries.shape[:3], count), dtype=torch.int64)
        for head in range(q.shape[2]):
            products = queries[:, head] @ keys[:, head // q_per_kv].mT
            indices[:, head] = products.argsort(dim=2, descending=True, stable=True)[..., :count]
        return replace(self, top=None, indices=indices)

    def for_heads(self, heads: slice) -> "TileWalk":
        if self.indices is None or self.indices.shape[1] == 1:
            return self
        counts = None if self.counts is None else self.counts[:, heads]
        return replace(self, indices=self.indices[:, heads], counts=counts)

    def blocks(self) -> Blocks:
        return self._tiles.blocks

    def lists(self, by_key: bool) -> Lists:
        assert self.indices is not None
        tiles, keys = self._tiles, self.indices
        count = len(tiles.numbers)
        queries = torch.arange(count, device=keys.device)[:, None].expand(keys.shape)
        own, other = (keys, queries) if by_key else (queries, keys)
        own, full = own.where(counted(keys, self.counts), count), tiles.full[keys]
        lists = Lists.of(own.flatten(2), other.flatten(2), full.flatten(2), count)
        return lists.with_global_blocks(tiles.blocks, by_key)

    def grid_gathers(self, room: int) -> Iterator[Gather]:
        assert self.indices is not None
        tokens, indices, counts = self._tiles.numbers, self.indices, self.counts
        if counts is not None and counts.is_cpu and counts.numel():
            indices = indices[..., : int(counts.max())]
        step = max(1, room // max(1, indices.shape[3] * tokens.shape[1]))
        for start in range(0, len(tokens), step):
            own = slice(start, start + step)
            keys = tokens[indices[:, :, own]]
            if counts is not None:
                keys = keys.where(counted(indices, counts[:, :, own])[..., None], -1)
            yield Gather(tokens[own], keys.flatten(3), counts is not None or self._tiles.ragged)

    @property
    def _tiles(self) -> "_Tiles":
        return _tiles(self.queries, self.shape, self.tile)

    def _means(self, x: Tensor) -> Tensor:
        """Of each tile of `x[B, tokens, heads, D]`: `[B, heads, tiles, D]` in at least float32."""
        tiles, size = len(self._tiles.numbers), self.blocks().size
        rows = self.blocks().queries.rows[: tiles * size].view(tiles, size)
        means = x.new_empty((x.shape[0], x.shape[2], tiles, x.shape[3]), dtype=wide(x.dtype))
        step = max(1, POOLED // (size * x[:, 0].numel()))
        for start in range(0, tiles, step):
            own = rows[start : start + step, :, None, None, None]
            values = x.transpose(0, 1).index_select(0, own.flatten().clamp(min=0))
            values = values.unflatten(0, own.shape[:2]).masked_fill_(own < 0, 0)
            found = values.sum(1, dtype=means.dtype) / (own >= 0).sum(1)
            means[:, :, start : start + step] = found.permute(1, 2, 0, 3)
        return means


class _Tiles(NamedTuple):
    numbers: Tensor  # int32 [tiles, volume], with -1 in the smaller tiles at the edges
    full: Tensor  # for each tile, 1 if it fills its block
    ragged: bool  # whether any is smaller
    blocks: Blocks

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.blocks.queries.nbytes


@cached
def _tiles(held: Held, shape: Shape, tile: Shape) -> _Tiles:
    tile = tuple(max(1, min(size, length)) for size, length in zip(tile, shape, strict=True))
    cuts = [
        numbers(count * size).masked_fill(numbers(count * size) >= length, -1).view(count, size)
        for count, size, length in zip(tile_counts(shape, tile), tile, shape, strict=True)
    ]
    tokens, volume = tile_numbers(cuts, shape, held.ends[0]), math.prod(tile)
    unit = min(BLOCK_COSTS, key=lambda n: (volume + -volume % n) ** 2 * BLOCK_COSTS[n])
    padded = torch.nn.functional.pad(tokens, (0, -volume % unit), value=-1)
    side, full = held.in_blocks(padded), lasting((padded >= 0).all(1), held.device)
    blocks = Blocks(padded.shape[1], side, side)
    return _Tiles(lasting(tokens, held.device), full, bool((tokens < 0).any()), blocks)
