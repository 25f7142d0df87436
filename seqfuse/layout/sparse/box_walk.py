"""The walk of a pattern of boxes, over any tokens that a rank holds. It depends on no value."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.sparse.axis import Axis, codes, numbers, outer_sum
from seqfuse.layout.sparse.boxes import Boxes, Shape
from seqfuse.layout.sparse.tiling import (
    AxisTiling,
    best_tiling,
    strides_of,
    tile_numbers,
    unravelled,
)
from seqfuse.layout.sparse.walk import (
    BLOCK_COSTS,
    Blocks,
    Bounds,
    Gather,
    Held,
    Lists,
    SparseWalk,
    tables_of,
)

# Gathering a key takes about as long as attending to it with this many queries.
GATHER_QUERIES = 48
GATHER_VOLUMES = (256, 128, 64, 32, 16, 8)
MASKED_COST = 2.0  # since a masked gather cannot take PyTorch's fused kernel


@dataclass(frozen=True, eq=False)
class BoxWalk(SparseWalk):
    rule: Boxes
    shape: Shape
    key_shape: Shape

    def blocks(self) -> Blocks:
        return _listing(self).blocks

    def lists(self, by_key: bool) -> Lists:
        return _listing(self).lists[by_key]

    def bounds(self) -> Bounds:
        return _bounds(self)

    def grid_gathers(self, room: int) -> Iterator[Gather]:
        tables = _gathering(self)
        for kinds in itertools.product(*tables.kinds):
            tiles = math.prod(len(kind.queries) for kind in kinds)
            step = max(1, room // max(1, math.prod(kind.keys.shape[1] for kind in kinds)))
            for start in range(0, tiles, step):
                chosen = torch.arange(start, min(start + step, tiles), device=self.queries.device)
                queries = self._tokens([kind.queries for kind in kinds], chosen, self.queries)
                keys = self._tokens([kind.keys for kind in kinds], chosen, self.keys)
                masked = tables.has_gaps or self.causal or not all(k.uniform for k in kinds)
                yield Gather(queries, keys[None, None], masked)

    def displacements(self, radii: Shape) -> "Displacements":
        """The pairs of blocks, sorted by which entries of a relative bias they read."""
        return _displacements(self, radii)

    def _tokens(self, offsets: Sequence[Tensor], tiles: Tensor, held: Held) -> Tensor:
        """The numbers of some tiles of one kind, from each axis's offsets `[tiles, size]`."""
        found = tiles.new_full((len(tiles), 1), held.ends[0])
        for own, stride in zip(offsets, strides_of([len(each) for each in offsets]), strict=True):
            found = (found[:, :, None] + own[tiles // stride % len(own)][:, None]).flatten(1)
        if _gathering(self).has_gaps:
            found = found.masked_fill(tables_of(held).rows[found] < 0, -1)
        return found


def _covered(walk: BoxWalk) -> tuple[list[Axis], list[tuple[Tensor, Tensor]], bool]:
    """The axes, the coordinates that have a query and a key, and whether all their tokens are."""
    sides, has_gaps = [], False
    for held, shape in ((walk.queries, walk.shape), (walk.keys, walk.key_shape)):
        present = (held.rows()[held.on_grid] >= 0).view(shape)
        along = [
            present.movedim(n, 0).flatten(1).any(1) if len(shape) > 1 else present
            for n in range(len(shape))
        ]
        has_gaps |= int(present.sum()) < math.prod(int(each.sum()) for each in along)
        sides.append(along)
    return walk.rule.axes(walk.shape, walk.key_shape), list(zip(*sides, strict=True)), has_gaps


class _Pairs(NamedTuple):
    """The blocks that hold a token, and the pairs of them that meet."""

    axes: list[Axis]
    tilings: list[AxisTiling]
    queries: Tensor  # numbers [blocks, size]
    keys: Tensor
    own: Tensor  # for each pair, its block of queries
    other: Tensor
    allows_all: Tensor


def _pairs(walk: BoxWalk) -> _Pairs:
    axes, covered, _ = _covered(walk)
    costs = {size: size**2 * cost for size, cost in BLOCK_COSTS.items()}
    tilings = best_tiling(axes, covered, costs, single_keys=False)
    *indices, allows_all = zip(*(tiling.pairs() for tiling in tilings), strict=True)
    hidden, sides, pairs = outer_sum([(~each).char() for each in allows_all]).flatten(), [], []
    for side, (held, shape) in enumerate(((walk.queries, walk.shape), (walk.keys, walk.key_shape))):
        cuts = [(tiling.keys if side else tiling.queries).coordinates for tiling in tilings]
        tokens = tile_numbers(cuts, shape, held.ends[0])
        tokens = tokens.masked_fill(held.rows()[tokens] < 0, -1)
        used, strides = (tokens >= 0).any(1), strides_of([len(cut) for cut in cuts])
        renumbered = (used.cumsum(0) - 1).masked_fill(~used, -1)
        along = [index * stride for index, stride in zip(indices[side], strides, strict=True)]
        sides.append(tokens[used])
        pairs.append(renumbered[outer_sum(along).flatten()])
    kept = (pairs[0] >= 0) & (pairs[1] >= 0)
    own, other = (blocks[kept] for blocks in pairs)
    return _Pairs(axes, tilings, sides[0], sides[1], own, other, hidden[kept] == 0)


class _Listing(NamedTuple):
    blocks: Blocks
    lists: tuple[Lists, Lists]  # by query and by key

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + sum(lists.nbytes for lists in self.lists)


@cached
def _listing(walk: BoxWalk) -> _Listing:
    axes, _, queries, keys, own, other, allows_all = _pairs(walk)
    (of_queries, guard), (of_keys, _) = (
        codes(axes, side, walk.keys.ends) for side in (False, True)
    )
    tested = not allows_all.all()
    blocks = Blocks(
        queries.shape[1],
        walk.queries.in_blocks(queries, of_queries if tested else None),
        walk.keys.in_blocks(keys, of_keys if tested else None),
        guard,
    )
    full = allows_all & (keys >= 0).all(1)[other] & (not walk.causal)

    def lists(by_key: bool) -> Lists:
        pairs = (other, own, full) if by_key else (own, other, full)
        first, second, whole = (each[None, None] for each in pairs)
        found = Lists.of(first, second, whole, len(keys if by_key else queries))
        tables = found.with_global_blocks(blocks, by_key)
        return Lists(*(lasting(table, walk.queries.device) for table in tables))

    return _Listing(blocks, (lists(False), lists(True)))


@cached
def _bounds(walk: BoxWalk) -> Bounds:
    axes = walk.rule.axes(walk.shape, walk.key_shape)
    (queries, guard), (keys, _) = (codes(axes, side, walk.keys.ends) for side in (False, True))
    return Bounds(lasting(queries, walk.queries.device), lasting(keys, walk.keys.device), guard)


class _Kind(NamedTuple):
    """On one axis, tiles that have equally many queries and keys. Coordinates times the stride."""

    queries: Tensor  # [tiles, queries]
    keys: Tensor  # [tiles, keys]
    uniform: bool  # whether each query of a tile sees all those keys


class _Gathering(NamedTuple):
    kinds: list[list[_Kind]]  # of each axis
    has_gaps: bool  # whether a token of the covered coordinates is missing

    @property
    def nbytes(self) -> int:
        return sum(kind.queries.nbytes + kind.keys.nbytes for own in self.kinds for kind in own)


@cached
def _gathering(walk: BoxWalk) -> _Gathering:
    def penalty(tilings: Sequence[AxisTiling]) -> float:
        return 1.0 if all(tiling.uniform().all() for tiling in tilings) else MASKED_COST

    axes, covered, has_gaps = _covered(walk)
    costs = {volume: float(volume + GATHER_QUERIES) for volume in GATHER_VOLUMES}
    tilings = best_tiling(axes, covered, costs, single_keys=True, penalty=penalty)
    strides = zip(strides_of(walk.shape), strides_of(walk.key_shape), strict=True)
    kinds = [
        list(_kinds(t, own, walk.queries.device)) for t, own in zip(tilings, strides, strict=True)
    ]
    return _Gathering(kinds, has_gaps)


def _kinds(tiling: AxisTiling, strides: tuple[int, int], device: torch.device) -> Iterator[_Kind]:
    queries, keys, (prefix, start, count) = tiling.queries.coordinates, tiling.keys, tiling.seen
    facts = torch.stack([(queries >= 0).sum(1), count, tiling.uniform()], 1)
    distinct, kind_of = facts.unique(dim=0, return_inverse=True)
    by_kind = kind_of.argsort(stable=True).split(kind_of.bincount().tolist()) if len(facts) else ()
    for (size, seen, uniform), tiles in zip(distinct.tolist(), by_kind, strict=True):
        nth, first = numbers(seen), prefix[tiles, None]
        index = torch.where(nth < first, nth, nth + start[tiles, None] - first)
        offsets = queries[tiles, :size] * strides[0], keys.coordinates[index, 0] * strides[1]
        yield _Kind(lasting(offsets[0], device), lasting(offsets[1], device), bool(uniform))


class Displacements(NamedTuple):
    """Pairs of blocks in classes. Within a class, the same place reads the same relative bias."""

    pairs: Tensor  # int32 [pairs, 2]: a block of queries and one of keys, class by class
    offsets: Tensor  # int32 [classes + 1]
    between: Tensor  # int32 [axes, classes]: the first query's coordinate less the first key's
    within: Tensor  # int32 [axes, size]: each place's coordinate, less that of the first
    most: int  # pairs in one class

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self[:4])


@cached
def _displacements(walk: BoxWalk, radii: Shape) -> Displacements:
    axes, tilings, queries, keys, own, other, _ = _pairs(walk)
    tile = [tiling.queries.coordinates.shape[1] for tiling in tilings]
    steps = torch.tensor([axis.step for axis in axes], device="cpu")[:, None]
    within = unravelled(numbers(math.prod(tile)), tile) * steps

    def origins(tokens: Tensor) -> Tensor:
        """Each block's first coordinates, `[axes, blocks]`, even if that token is missing."""
        number, place = tokens.max(1)
        return unravelled(number - walk.keys.ends[0], walk.shape) - within[:, place]

    # Beyond this, every pair of the two blocks reads the table's edge.
    far = torch.tensor(radii, device="cpu")[:, None] + within[:, -1:]
    between = (origins(queries)[:, own] - origins(keys)[:, other]).clamp(-far, far)
    strides = torch.tensor(strides_of((2 * far[:, 0] + 1).tolist()), device="cpu")[:, None]
    classes, order = ((between + far) * strides).sum(0).sort(stable=True)
    counts = classes.unique_consecutive(return_counts=True)[1]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    tables = torch.stack([own, other], 1)[order], offsets, between[:, order[offsets[:-1]]], within
    pairs, offsets, between, within = (lasting(table, walk.queries.device) for table in tables)
    return Displacements(pairs, offsets, between, within, max(counts.tolist(), default=0))
