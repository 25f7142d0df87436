"""Open-Sora's rotary positions, as tables or as calls of a user's function."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.rope import Rope


class Part(NamedTuple):
    """Some channels of a head, which turn with a token's row-major place along `axes`."""

    axes: tuple[int, ...]
    scaled: bool


class Positions(NamedTuple):
    """The rotary position of every token of a grid.

    Coordinate c of an axis counts as `(c + front) % size`: it restarts in each window.
    """

    grid: tuple[int, ...]  # global
    sizes: tuple[int, ...]
    fronts: tuple[int, ...]
    parts: tuple[Part, ...]
    scale: float | None
    head_dim: int

    @property
    def part_width(self) -> int:
        return (self.head_dim + len(self.parts) - 1) // len(self.parts)

    @property
    def tabular(self) -> bool:
        """Whether every part begins with a pair of the whole head, as a table needs."""
        return len(self.parts) == 1 or self.part_width % 2 == 0

    def tables(self, frequencies: Tensor) -> Rope:
        """Tables `[*grid, 1, R]`; axes that turn nothing are broadcast."""
        pairs, last = frequencies.shape[0], self.head_dim - (len(self.parts) - 1) * self.part_width
        if 2 * pairs > last:
            raise ValueError(
                f"rope turns {2 * pairs} channels, but a head of {self.head_dim} in "
                f"{len(self.parts)} part(s) has only {last} in the last"
            )
        angles = [
            self._places(part, frequencies.device)[..., None] * frequencies for part in self.parts
        ]
        still = self.part_width // 2 - pairs
        angles = [torch.nn.functional.pad(a, (0, still)) for a in angles[:-1]] + angles[-1:]
        grid = torch.broadcast_shapes(*(a.shape[:-1] for a in angles))
        return Rope.from_angles(torch.cat([a.expand(*grid, -1) for a in angles], -1)[..., None, :])

    def call(self, rope: Callable[..., Tensor], x: Tensor, offset: int) -> Tensor:
        """Rotate `x[B, *grid, heads, D]`, whose first grid axis begins at `offset`, by `rope`."""
        if x.numel() == 0:
            return x
        pieces = x.split(self.part_width, -1)
        turned = [
            self._call(rope, piece, part, offset)
            for piece, part in zip(pieces, self.parts, strict=False)
        ]
        return torch.cat(turned, -1)

    def _places(self, part: Part, device: torch.device) -> Tensor:
        place = torch.zeros((1,) * len(self.grid), dtype=torch.float32, device=device)
        for axis in part.axes:
            along = torch.arange(self.grid[axis], device=device) + self.fronts[axis]
            shape = [self.grid[axis] if other == axis else 1 for other in range(len(self.grid))]
            place = place * self.sizes[axis] + along.view(shape) % self.sizes[axis]
        return place / self.scale if part.scaled and self.scale is not None else place

    def _call(self, rope: Callable[..., Tensor], x: Tensor, part: Part, offset: int) -> Tensor:
        """Rotate some channels by calling the user's `rope`.

        `rope` counts positions along axis -2, so the windows are laid out there, padded.
        """
        crops = []
        for axis in reversed(part.axes):
            size, length = self.sizes[axis], x.shape[1 + axis]
            front = (self.fronts[axis] + (offset if axis == 0 else 0)) % size
            padding = (0, 0) * (x.dim() - 2 - axis) + (front, -(front + length) % size)
            x = torch.nn.functional.pad(x, padding)
            x = torch.unflatten(x, 1 + axis, (x.shape[1 + axis] // size, size))
            crops.append((1 + axis, front, length))
        inner = [2 + axis + earlier for earlier, axis in enumerate(part.axes)]
        last = list(range(-1 - len(inner), -1))
        x = x.movedim(inner, last)
        places = math.prod(self.sizes[axis] for axis in part.axes)
        rows = x.reshape(-1, x.shape[-2 - len(inner)], places, x.shape[-1])
        rows = (
            rope(rows, scale=self.scale) if part.scaled and self.scale is not None else rope(rows)
        )
        x = rows.reshape(x.shape).movedim(last, inner)
        for dim, front, length in reversed(crops):
            x = x.flatten(dim, dim + 1).narrow(dim, front, length)
        return x


def positions(
    grid: tuple[int, ...],
    window: tuple[int, ...] | None,
    shift: tuple[int, ...] | None,
    three_d: bool,
    scale: float | None,
    head_dim: int,
) -> Positions:
    """The `Positions` that Open-Sora gives the tokens of `grid`.

    With `three_d`, the grid is (h, w, *t) and a head turns with t, then h and w over `scale`.
    """
    whole = (-1,) * len(grid) if window is None else window
    sizes = tuple(max(n, 1) if size == -1 else size for n, size in zip(grid, whole, strict=True))
    axes = tuple(range(len(grid)))
    parts = (
        (Part(axes[2:], False), Part((0,), True), Part((1,), True))
        if three_d
        else (Part(axes, False),)
    )
    return Positions(
        grid, sizes, shift or (0,) * len(grid), parts, scale if three_d else None, head_dim
    )
