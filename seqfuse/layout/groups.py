"""Token groups: which rows of a sample attend to each other.

Full, temporal, spatial, windowed and shifted attention differ only in their groups. Tokens never
move: kernels load and store through the row table.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.shards import Grid


@dataclass(frozen=True)
class Run:
    """`count` groups of `size` tokens each, beginning at entry `start` of the row table."""

    start: int
    count: int
    size: int


@dataclass(frozen=True, eq=False)
class Groups:
    """The groups of one sample, longest first. Group g is `rows[offsets[g]:offsets[g + 1]]`.

    Members are in the grid's row-major order, wherever they lie in memory, so a token's entry in
    the table does not depend on how the grid was sharded.
    """

    runs: tuple[Run, ...]
    rows: Tensor | None  # int32 [tokens]; None when entry i is row i
    offsets: Tensor | None  # int32 [count + 1]; None when all groups have one size

    @property
    def count(self) -> int:
        return sum(run.count for run in self.runs)

    @property
    def longest(self) -> int:
        return self.runs[0].size if self.runs else 0

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in (self.rows, self.offsets) if table is not None)


@dataclass(frozen=True, eq=False)
class Members:
    """The groups as seen from each row of memory, on the CPU. A grid without tokens has one."""

    sizes: Tensor  # [groups], longest first
    group: Tensor  # [tokens]
    entry: Tensor  # [tokens], in the row table

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes + self.group.nbytes + self.entry.nbytes

    def among(self, rows: Tensor, device: torch.device) -> tuple[Groups, Tensor]:
        """The groups for memory that holds only `rows`, which must be whole groups.

        Also returns, for each entry of their row table, its entry in the table of all rows.
        """
        entries, table = self.entry[rows].sort()
        sizes = self.group[rows[table]].unique_consecutive(return_counts=True)[1]
        runs = runs_of(sizes)
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        groups = Groups(
            runs,
            None if ascending(table) else lasting(table, device),
            None if len(runs) < 2 else lasting(offsets, device),
        )
        return groups, entries


@cached
def members(
    grid: Grid,
    window: tuple[int, ...] | None,
    shift: tuple[int, ...] | None,
    shape: tuple[int, ...] | None = None,
) -> Members:
    """Cut `grid` into windows: coordinate c is in window `(c + shift) // size`, -1 is the axis.

    `shape` is the grid that the windows lie on, if `grid` holds its tokens flat.
    """
    everything = torch.arange(grid.tokens, device="cpu")
    if grid.tokens == 0:
        return Members(everything.new_zeros(1), everything, everything)
    number = _window_numbers(shape or grid.shape, window, shift)
    sizes, ranking = torch.bincount(number).sort(descending=True, stable=True)
    group = inverse(ranking)[number]
    by_token = group, inverse(group.argsort(stable=True))
    return Members(sizes, *(grid.in_memory_order(values.view(grid.shape)) for values in by_token))


@cached
def token_groups(
    grid: Grid,
    window: tuple[int, ...] | None,
    shift: tuple[int, ...] | None,
    device: torch.device,
    shape: tuple[int, ...] | None = None,
) -> Groups:
    if grid.tokens == 0:
        return Groups((), None, None)
    if window is None and grid.row_major:
        return equal_groups(1, grid.tokens)
    everything = torch.arange(grid.tokens, device="cpu")
    return members(grid, window, shift, shape).among(everything, device)[0]


@cached  # backends key their own tables on the object
def equal_groups(count: int, size: int) -> Groups:
    return Groups((Run(0, count, size),), None, None)


def runs_of(sizes: Tensor) -> tuple[Run, ...]:
    runs, start = [], 0
    distinct, counts = sizes.unique_consecutive(return_counts=True)
    for size, count in zip(distinct.tolist(), counts.tolist(), strict=True):
        runs.append(Run(start, count, size))
        start += count * size
    return tuple(runs)


def ascending(values: Tensor) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def inverse(permutation: Tensor) -> Tensor:
    numbers = torch.arange(len(permutation), device="cpu")
    return torch.empty_like(numbers).index_copy_(0, permutation, numbers)


def _window_numbers(
    shape: tuple[int, ...], window: tuple[int, ...] | None, shift: tuple[int, ...] | None
) -> Tensor:
    """For each token in row-major order, the number of its window. No window is empty."""
    number = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, length in enumerate(shape):
        along = torch.zeros(length, dtype=torch.int64, device="cpu")
        if window is not None and window[axis] != -1:
            front = shift[axis] % window[axis] if shift else 0
            along = (torch.arange(length, device="cpu") + front) // window[axis]
        number = number[..., None] * (int(along[-1]) + 1) + along
    return number.flatten()
