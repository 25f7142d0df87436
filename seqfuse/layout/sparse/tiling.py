"""Cuts a grid into the tiles on which a pattern of boxes wastes the fewest pairs.

The rule is the same on each axis, so the work is a product of one count for each axis. That makes
it cheap to try every shape of tile.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.sparse.axis import Axis, Intervals, Seen, numbers, outer_sum

ABSENT = -(2**40)  # stays negative in any sum of numbers


class Cut(NamedTuple):
    """The coordinates of one axis that a walk covers, in tiles."""

    coordinates: Tensor  # [tiles, size]; -1 where a tile is not full
    outer: Intervals  # what any of a tile's intervals covers
    inner: Intervals  # what all of them do

    @classmethod
    def of(cls, axis: Axis, own: Intervals, covered: Tensor, size: int, by_cell: bool) -> "Cut":
        """A tile never spans a gap or two lines, and `by_cell` never two cells."""
        order = axis.order(len(covered))
        order = order[covered[order]]
        starts = torch.ones_like(order, dtype=torch.bool)
        starts[1:] = order.diff() != axis.step
        if by_cell and axis.cells is not None:
            starts[1:] |= axis.cells[order].diff() != 0
        within = (numbers(len(order)) - (numbers(len(order)) * starts).cummax(0).values) % size
        coordinates = order.new_full((int((within == 0).sum()), size), -1)
        coordinates[(within == 0).cumsum(0) - 1, within] = order
        low, high = own.at(coordinates.where(coordinates >= 0, coordinates[:, :1]))
        outer, inner = (low.amin(1), high.amax(1)), (low.amax(1), high.amin(1))
        return cls(coordinates, Intervals(*outer), Intervals(*inner))


class AxisTiling(NamedTuple):
    queries: Cut
    keys: Cut
    seen: Seen  # the tiles of keys that each tile of queries meets

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs of tiles that meet, and whether a pair allows all its pairs of coordinates."""
        own, other = self.seen.pairs()
        queries, keys = self.queries.inner.at(own), self.keys.inner.at(other)
        return own, other, (queries.low <= keys.high) & (keys.low <= queries.high)

    def uniform(self) -> Tensor:
        """For each tile of queries, whether they all have one interval."""
        (low, high), inner = self.queries.outer, self.queries.inner
        return (low == inner.low) & (high == inner.high)


def best_tiling(
    axes: Sequence[Axis],
    covered: Sequence[tuple[Tensor, Tensor]],
    costs: dict[int, float],
    single_keys: bool,
    penalty: Callable[[Sequence[AxisTiling]], float] = lambda _: 1.0,
) -> list[AxisTiling]:
    """The tiling with the cheapest pairs of tiles.

    Args:
        covered: for each axis, which coordinates have a query, and which a key.
        costs: of a pair of tiles, by the volume of a tile. Each volume is a power of two.
        single_keys: each key is a tile of its own.
    """

    @functools.cache
    def along(index: int, size: int) -> tuple[int, AxisTiling]:
        axis, (queries, keys), options = axes[index], covered[index], []
        for by_cell in (False, True)[: 1 if axis.cells is None else 2]:
            own = Cut.of(axis, axis.queries, queries, size, by_cell)
            other = Cut.of(axis, axis.keys, keys, 1 if single_keys else size, by_cell)
            seen = axis.seen(own.outer, other.outer)
            options.append((int(seen.total.sum()), AxisTiling(own, other, seen)))
        return min(options, key=lambda option: option[0])

    def cost(shape: tuple[int, ...]) -> float:
        counts, tilings = zip(*map(along, range(len(axes)), shape), strict=True)
        return math.prod(max(1, n) for n in counts) * costs[math.prod(shape)] * penalty(tilings)

    shapes = [shape for volume in costs for shape in _shapes(volume, len(axes))]
    return [along(index, size)[1] for index, size in enumerate(min(shapes, key=cost))]


def _shapes(volume: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Those with the longest last axes first, where neighbours lie together in memory."""
    if axes == 1:
        yield (volume,)
        return
    for bits in range(volume.bit_length()):
        yield from ((1 << bits, *rest) for rest in _shapes(volume >> bits, axes - 1))


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def unravelled(places: Tensor, shape: Sequence[int]) -> Tensor:
    """The coordinates `[axes, places]` of places in the row-major order of a grid."""
    sizes = [max(1, length) for length in shape]
    return torch.stack([places // s % n for s, n in zip(strides_of(sizes), sizes, strict=True)])


def tile_numbers(coordinates: Sequence[Tensor], shape: Sequence[int], first: int) -> Tensor:
    """The tokens of each tile, `[tiles, volume]`, from each axis's `[tiles, size]`. -1 is none.

    `first` is the number of the grid's first token.
    """
    import einops  # only a few calls need it

    along = [
        (each * stride).masked_fill(each < 0, ABSENT).flatten()
        for each, stride in zip(coordinates, strides_of(shape), strict=True)
    ]
    tiles, places = ([f"{kind}{axis}" for axis in range(len(shape))] for kind in "tp")
    cut = " ".join(f"({tile} {place})" for tile, place in zip(tiles, places, strict=True))
    sizes = dict(zip(places, (each.shape[1] for each in coordinates), strict=True))
    pattern = f"{cut} -> ({' '.join(tiles)}) ({' '.join(places)})"
    return einops.rearrange((outer_sum(along) + first).clamp(min=-1), pattern, **sizes)
