"""The patterns in which each query sees a box of keys: the same rule on each axis."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from seqfuse.core import checks
from seqfuse.layout.sparse.axis import Axis, Intervals, numbers, plain_axis

PerAxis = int | Sequence[int]
Shape = tuple[int, ...]


class Boxes(ABC):
    """A rule that allows a pair if it does so on every axis."""

    FIELDS: ClassVar[tuple[str, ...]]  # the constructor's arguments, for the compiler to read

    @abstractmethod
    def axes(self, shape: Shape, key_shape: Shape) -> list[Axis]:
        """The rule on each axis of a grid that it fits."""

    def check(self, axes: int) -> None:
        """Raise unless the rule fits a grid with so many axes."""
        for name in self.FIELDS:
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != axes:
                raise ValueError(
                    f"the pattern's {name} must be one value, or one for each of the {axes} grid "
                    f"axes; got {value}"
                )

    def mask(self, grid: Sequence[int]) -> Tensor:
        """The boolean `[L, L]` that the pattern stands for on `grid`. No backend builds it."""
        shape = checked_grid(grid)
        self.check(len(shape))
        return functools.reduce(torch.kron, (axis.mask() for axis in self.axes(shape, shape)))


@dataclass(frozen=True)
class Neighborhood(Boxes):
    """NATTEN's sliding window, which slides inwards at the edges, so every query sees as many keys.

    Each argument is one value for all axes, or one for each.

    Args:
        size: of the window. It is cut to the axis, and -1 is all of it.
        stride: so many neighbouring queries share a window. At most `size`.
        dilation: a query sees every so many-th key.
        causal: on this axis, a query sees only the keys up to its own.

    Example:
        >>> Neighborhood(3).mask((4,)).int().tolist()
        [[1, 1, 1, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 1]]
    """

    FIELDS = "size", "stride", "dilation", "causal"
    size: PerAxis
    stride: PerAxis = 1
    dilation: PerAxis = 1
    causal: bool | Sequence[bool] = False

    def __post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            freeze(self, name, least=1, may_be_open=name == "size")
        if isinstance(self.causal, list):
            object.__setattr__(self, "causal", tuple(self.causal))
        for flag in _each(self.causal, 1):
            checks.flag("causal", flag)
        count = _common_length(self)
        for size, stride in zip(_each(self.size, count), _each(self.stride, count), strict=True):
            if size != -1 and stride > size:
                raise ValueError(f"stride must be at most size = {self.size}, got {self.stride}")

    def axes(self, shape: Shape, key_shape: Shape) -> list[Axis]:
        fields = self.size, self.stride, self.dilation, self.causal
        return list(map(_neighbours, shape, *(_each(value, len(shape)) for value in fields)))


def _neighbours(length: int, size: int, stride: int, dilation: int, causal: bool) -> Axis:
    dilation = max(1, min(dilation, length))
    line, place = numbers(length) % dilation, numbers(length) // dilation
    longest, tokens = -(-length // dilation), (length - line + dilation - 1) // dilation
    sizes = tokens if size == -1 else tokens.clamp(max=size)
    first = place // stride * stride
    if causal:
        low, high = (torch.minimum(first + stride, tokens) - sizes).clamp(min=0), place
    else:
        low = torch.minimum((first + stride // 2 - sizes // 2).clamp(min=0), tokens - sizes)
        high = low + sizes - 1
    start = line * longest + 1  # the lines lie one after another
    queries, keys = Intervals(start + low, start + high), Intervals(start + place, start + place)
    return Axis(queries, keys, dilation * longest + 1, dilation, first if stride > 1 else None)


@dataclass(frozen=True)
class Sliding(Boxes):
    """flash-attn's `window_size`: a query sees the keys from `left` before it to `right` after it.

    Each is one value for all axes, or one for each, and -1 leaves that side open. The window is cut
    at the edges. On a 1-D grid k may have another length, and the last query then lies on the last
    key, so `Sliding(-1, 0)` is flash-attn's `causal`.

    Example:
        >>> Sliding(1, 0).mask((3,)).int().tolist()
        [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    FIELDS = "left", "right"
    left: PerAxis
    right: PerAxis

    def __post_init__(self) -> None:
        for name in ("left", "right"):
            freeze(self, name, least=0, may_be_open=True)
        _common_length(self)

    def axes(self, shape: Shape, key_shape: Shape) -> list[Axis]:
        sides = (_each(value, len(shape)) for value in (self.left, self.right))
        return list(map(_sliding, shape, key_shape, *sides))


def _sliding(length: int, keys: int, left: int, right: int) -> Axis:
    centre = numbers(length) + keys - length
    left, right = (length + keys if side == -1 else side for side in (left, right))
    return plain_axis(centre - left, centre + right, keys)


@dataclass(frozen=True)
class ChunkCausal(Boxes):
    """Autoregressive video: a token sees its own chunk of frames, and the frames before that.

    Frames lie along the first grid axis. `KVCache` gives the same numbers one chunk at a time.

    Args:
        chunk: frames.
        window: the most frames that a token sees, its own chunk's and the sink's included.
        sink: the first frames, which stay visible when the window has moved on.

    Example:
        >>> ChunkCausal(1, window=2, sink=1).mask((3,)).int().tolist()
        [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """

    FIELDS = "chunk", "window", "sink"
    chunk: int
    window: int | None = None
    sink: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunk", checks.size("chunk", self.chunk, 1))
        window, sink = checked_window(self.window, self.sink, self.chunk)
        object.__setattr__(self, "window", window)
        object.__setattr__(self, "sink", sink)

    def axes(self, shape: Shape, key_shape: Shape) -> list[Axis]:
        frames, cells = shape[0], numbers(shape[0]) // self.chunk
        end = (cells + 1) * self.chunk
        start = 0 * end if self.window is None else end - (self.window - self.sink)
        axis = plain_axis(start, end - 1, frames, cells)
        low, high = axis.keys
        first = axis._replace(keys=Intervals(low, high.masked_fill(low <= self.sink, axis.top)))
        return [first, *(_sliding(length, length, -1, -1) for length in shape[1:])]


@dataclass(frozen=True)
class Tiles(Boxes):
    """The windows of `attention`'s `window` and `shift`. Without a `size` there is one."""

    FIELDS = "size", "shift"
    size: Shape | None = None
    shift: Shape | None = None

    def axes(self, shape: Shape, key_shape: Shape) -> list[Axis]:
        sizes, shifts = self.size or [-1] * len(shape), self.shift or [0] * len(shape)
        return list(map(_tiled, shape, sizes, shifts))


def _tiled(length: int, size: int, shift: int) -> Axis:
    if size == -1:
        return _sliding(length, length, -1, -1)
    start = numbers(length) - (numbers(length) + shift % size) % size
    return plain_axis(start, start + (size - 1), length, start)


def checked_grid(grid: Sequence[int]) -> Shape:
    if not isinstance(grid, (list, tuple)) or not all(map(checks.is_int, grid)):
        raise TypeError(f"grid must be a tuple of ints, got {grid!r}")
    if not grid or any(length < 0 for length in grid):
        raise ValueError(f"grid must have an axis, and no negative length; got {grid}")
    checks.fit_int64("grid", grid)
    return checks.frozen(grid) or ()


def checked_window(window: int | None, sink: int, chunk: int) -> tuple[int | None, int]:
    """`window` and `sink`, if they have room for a chunk of so many frames."""
    sink = checks.size("sink", sink, 0)
    window = None if window is None else checks.size("window", window, 1)
    if window is not None and sink + chunk > window:
        raise ValueError(f"window must hold sink + chunk = {sink} + {chunk} frames, got {window}")
    return window, sink


def freeze(pattern: object, name: str, least: int, may_be_open: bool = False) -> None:
    """Check a field that has one int for all axes or one for each, and make it immutable."""
    given = getattr(pattern, name)
    values = given if isinstance(given, (list, tuple)) else [given]
    if len(values) == 0:
        raise ValueError(f"{name} must have an entry for each grid axis, got none")
    sizes = tuple(checks.size(name, value, least, may_be_open) for value in values)
    object.__setattr__(pattern, name, sizes if isinstance(given, (list, tuple)) else sizes[0])


def _common_length(pattern: Boxes) -> int:
    """How many axes the pattern's tuples describe; 1 if it has none."""
    values = [getattr(pattern, name) for name in pattern.FIELDS]
    count = max([1, *(len(value) for value in values if isinstance(value, tuple))])
    pattern.check(count)
    return count


def _each(value: Any, axes: int) -> Sequence[Any]:
    return value if isinstance(value, tuple) else (value,) * axes
