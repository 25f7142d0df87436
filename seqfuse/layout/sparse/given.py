"""The patterns that depend on values: chosen tiles, and packed sequences.

Values on a GPU are never read back. They cannot be checked there, so they are clamped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.core import checks
from seqfuse.core.dtypes import INTEGERS
from seqfuse.layout.sparse.axis import numbers, outer_sum
from seqfuse.layout.sparse.boxes import Shape, checked_grid, freeze
from seqfuse.layout.sparse.tiling import strides_of


@dataclass(frozen=True, eq=False)
class BlockSparse:
    """Each tile of queries attends to the tiles of keys that are listed for it.

    `tile` cuts the grid into N tiles, numbered in row-major order; those at the edges are smaller.
    The lists describe the whole sequence and all heads. They may change on every call.

    Args:
        indices: integers `[B or 1, heads or 1, N, K]`, without repeats in a row.
        tile: a size for each grid axis.
        counts: `[B or 1, heads or 1, N]`: how many of a row's entries count. By default, all.

    Example:
        >>> BlockSparse(torch.tensor([[[[1], [0]]]]), tile=(2,)).mask((3,)).int().tolist()
        [[[[0, 0, 1], [0, 0, 1], [1, 1, 0]]]]
    """

    FIELDS = ("tile",)  # those that are no tensors
    indices: Tensor
    tile: Sequence[int]
    counts: Tensor | None = None

    def __post_init__(self) -> None:
        _freeze_tile(self)
        _check_integers("indices", self.indices, 4, "[B or 1, heads or 1, tiles, K]")
        if self.counts is not None:
            _check_integers("counts", self.counts, 3, "[B or 1, heads or 1, tiles]")

    @classmethod
    def from_mask(cls, mask: Tensor, tile: Sequence[int]) -> "BlockSparse":
        """From a boolean `[B or 1, heads or 1, N, N]`, True where a pair of tiles is kept."""
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"mask must be a boolean tensor, got {got}")
        if mask.dim() != 4 or mask.shape[2] != mask.shape[3]:
            raise ValueError(f"mask must be [B or 1, heads or 1, N, N], got {list(mask.shape)}")
        return cls((~mask).to(torch.uint8).argsort(dim=3, stable=True), tile, mask.sum(3))

    def mask(self, grid: Sequence[int]) -> Tensor:
        """The boolean `[B or 1, heads or 1, L, L]` that it stands for. No backend builds it."""
        shape, device = checked_grid(grid), self.indices.device
        check_tile(self.tile, len(shape))
        counts = tile_counts(shape, tuple(self.tile))
        check_lists(self.indices, self.counts, math.prod(counts))
        strides = strides_of(counts)
        along = [numbers(n) // t * s for n, t, s in zip(shape, self.tile, strides, strict=True)]
        tile_of, tiles = outer_sum(along).flatten().to(device), math.prod(counts)
        listed = self.indices.long().where(counted(self.indices, self.counts), tiles)
        kept = listed.new_zeros((*listed.shape[:3], tiles + 1), dtype=torch.bool)
        return kept.scatter_(3, listed, True)[:, :, tile_of][..., tile_of]


@dataclass(frozen=True)
class TopBlocks:
    """`BlockSparse`, with the tiles chosen inside the op as by Video Sparse Attention's fine stage.

    After norm and RoPE, each tile of queries keeps the tiles of keys whose mean has the largest
    product with its own, for each sample and query head. Ties go to the lower tile. The choice
    takes no gradient.

    Args:
        tile: a size for each grid axis.
        keep: the share of the tiles that is kept, rounded up, and at least one.

    Example:
        >>> import seqfuse
        >>> q = k = v = torch.randn(1, 8, 8, 8, 2, 16)
        >>> seqfuse.attention(q, k, v, pattern=TopBlocks((4, 4, 4), keep=0.25)).shape
        torch.Size([1, 8, 8, 8, 2, 16])
    """

    FIELDS = "tile", "keep"
    tile: Sequence[int]
    keep: float

    def __post_init__(self) -> None:
        _freeze_tile(self)
        object.__setattr__(self, "keep", checks.number("keep", self.keep, 0, 1))

    def kept(self, tiles: int) -> int:
        return min(max(math.ceil(self.keep * tiles - 1e-9), 1), tiles)


@dataclass(frozen=True, eq=False)
class Packed:
    """Consecutive runs of tokens on a 1-D grid, each of which attends within itself.

    It is the one pattern that takes `causal=True`.

    Args:
        lengths: of the runs: a sequence or a 1-D tensor. All samples share them. They may be 0, add
            up to the whole sequence, and may change on every call.

    Example:
        >>> Packed([1, 0, 2]).mask((3,)).int().tolist()
        [[1, 0, 0], [0, 1, 1], [0, 1, 1]]
    """

    FIELDS = ()
    lengths: Tensor | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", _as_integers("lengths", self.lengths))

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens: Tensor | Sequence[int]) -> "Packed":
        """From flash-attn's form: 0, and then where each run ends."""
        offsets = _as_integers("cu_seqlens", cu_seqlens)
        if len(offsets) == 0 or (can_be_read(offsets) and offsets[0] != 0):
            raise ValueError(f"cu_seqlens must begin with 0, got {offsets[:1].tolist()}")
        lengths = offsets.long().diff()
        if can_be_read(lengths) and (lengths < 0).any():
            raise ValueError("cu_seqlens must never fall")
        return cls(lengths)

    def mask(self, grid: Sequence[int]) -> Tensor:
        """The boolean `[L, L]` that the pattern stands for on `grid`. No backend builds it."""
        shape, lengths = checked_grid(grid), torch.as_tensor(self.lengths)
        check_packed_axes(len(shape))
        check_lengths(lengths.cpu(), shape[0])
        run = torch.repeat_interleave(lengths.long())
        return run[:, None] == run


def can_be_read(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_compiling()


def tile_counts(shape: Shape, tile: Shape) -> list[int]:
    return [-(-length // size) for length, size in zip(shape, tile, strict=True)]


def counted(indices: Tensor, counts: Tensor | None) -> Tensor:
    """Which entries of `indices` count, in a shape that broadcasts against it."""
    place = torch.arange(indices.shape[3], device=indices.device)
    return place >= 0 if counts is None else place < counts.to(indices.device)[..., None]


def check_tile(tile: Sequence[int], axes: int) -> None:
    if len(tile) != axes:
        raise ValueError(f"the pattern's tile must have {axes} entries, one per axis; got {tile}")


def check_packed_axes(axes: int) -> None:
    if axes != 1:
        raise ValueError(f"the pattern Packed needs a 1-D grid, got {axes} axes")


def check_lists(indices: Tensor, counts: Tensor | None, tiles: int) -> None:
    """Check the rows of a `BlockSparse`, and on a CPU their values."""
    for name, value in (("indices", indices), ("counts", counts)):
        if value is not None and value.shape[2] != tiles:
            raise ValueError(
                f"{name} must have a row for each of the {tiles} tiles, got {list(value.shape)}"
            )
    room = indices.shape[3]
    if counts is not None and counts.is_cpu and ((counts < 0) | (counts > room)).any():
        raise ValueError(f"counts must lie between 0 and the {room} entries of a row of indices")
    if indices.is_cpu and (counts is None or counts.is_cpu):
        live = counted(indices, counts)
        if (live & ((indices < 0) | (indices >= tiles))).any():
            raise ValueError(f"indices must number the {tiles} tiles, from 0")
        if (indices.long().where(live, -1 - numbers(room)).sort().values.diff() == 0).any():
            raise ValueError("indices must not name a tile twice in one row")


def check_lengths(lengths: Tensor, tokens: int) -> None:
    """Check the lengths of a `Packed`, if they are on a CPU."""
    if lengths.is_cpu and (((lengths < 0) | (lengths > tokens)).any() or lengths.sum() != tokens):
        raise ValueError(
            f"lengths must be at least 0 and add up to the {tokens} tokens, got {lengths.tolist()}"
        )


def _freeze_tile(pattern: BlockSparse | TopBlocks) -> None:
    if not isinstance(pattern.tile, (list, tuple)):
        raise TypeError(f"tile must be a tuple of ints, one per grid axis, got {pattern.tile!r}")
    freeze(pattern, "tile", least=1)


def _as_integers(name: str, values: Tensor | Sequence[int]) -> Tensor:
    if isinstance(values, (list, tuple)) and all(map(checks.is_int, values)):
        checks.fit_int64(name, values)
        values = torch.tensor(values, dtype=torch.int64, device="cpu")
    return _check_integers(name, values, 1, "1-D")


def _check_integers(name: str, value: object, axes: int, meaning: str) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in INTEGERS:
        got = value.dtype if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} must hold integers, got {got}")
    if value.dim() != axes:
        raise ValueError(f"{name} must be {meaning}, got shape {list(value.shape)}")
    return value
