"""The layers that are measured: real models' shapes, and smaller ones that a CPU can time."""

import math
from dataclasses import dataclass, replace

import torch

import seqfuse


@dataclass(frozen=True)
class Workload:
    """One self-attention layer on `x[batch, *grid, width]`."""

    name: str
    batch: int
    grid: tuple[int, ...]
    window: tuple[int, ...] | None
    width: int
    heads: int
    qk_norm: bool
    rope: tuple[int, ...] | None  # the channels that each grid axis rotates

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, *self.grid, self.width)

    @property
    def tokens(self) -> int:
        return self.batch * math.prod(self.grid)

    @property
    def extent(self) -> tuple[int, ...]:
        """A whole window's length along each axis."""
        pairs = zip(self.window or self.grid, self.grid, strict=True)
        return tuple(length if size == -1 else min(size, length) for size, length in pairs)

    def layer(self, device: torch.device | str, dtype: torch.dtype) -> seqfuse.nn.SelfAttention:
        return seqfuse.nn.SelfAttention(
            self.width,
            self.heads,
            window=self.window,
            qk_norm=self.qk_norm,
            device=device,
            dtype=dtype,
        )

    def tables(self, device: torch.device | str) -> seqfuse.Rope | None:
        """The `rope` argument of the layer."""
        if self.rope is None:
            return None
        return seqfuse.Rope.axial(self.grid, self.rope, device=device)


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _open_sora(
    name: str, grid: tuple[int, ...], window: tuple[int, ...], rope: tuple[int, ...] | None
) -> Workload:
    return Workload(name, 1, grid, window, 1152, 16, True, rope)


# Video grids are [T, H, W], in patches of 16 pixels.
FULL_SIZE = _by_name(
    _open_sora("opensora-360p-spatial", (12, 23, 40), (1, -1, -1), None),
    _open_sora("opensora-720p-spatial", (12, 45, 80), (1, -1, -1), None),
    _open_sora("opensora-360p-windowed", (12, 23, 40), (-1, 8, 8), (24, 24, 24)),
    _open_sora("opensora-720p-windowed", (12, 45, 80), (-1, 8, 8), (24, 24, 24)),
    _open_sora("temporal-16", (16, 45, 80), (-1, 1, 1), (72, 0, 0)),
    Workload("wan-dense", 1, (21, 30, 52), None, 3072, 24, True, (44, 42, 42)),
    Workload("vit-b", 256, (197,), None, 768, 12, False, None),
)

# Fewer tokens, with the same widths and with ragged windows where the full size has them.
CPU_SIZE = _by_name(
    replace(FULL_SIZE["opensora-360p-spatial"], grid=(2, 23, 40)),
    replace(FULL_SIZE["opensora-720p-spatial"], grid=(1, 45, 40)),
    replace(FULL_SIZE["opensora-360p-windowed"], grid=(4, 23, 16)),
    replace(FULL_SIZE["opensora-720p-windowed"], grid=(12, 13, 16)),
    replace(FULL_SIZE["temporal-16"], grid=(16, 10, 10)),
    replace(FULL_SIZE["wan-dense"], grid=(3, 12, 16)),
    replace(FULL_SIZE["vit-b"], batch=8),
)


def _tiny(workload: Workload) -> Workload:
    """Windows are short, and a dense video is just long enough for the streaming kernels."""
    grid = tuple(min(length, 3 if workload.window else 6) for length in workload.grid)
    rope = workload.rope and (16, 0, 0)
    return replace(workload, batch=1, grid=grid, width=32, heads=2, rope=rope)


# For rehearsing the GPU's commands, where Triton's interpreter must get through the kernels.
TINY_SIZE = _by_name(*map(_tiny, FULL_SIZE.values()))

# The three layers over which the speed-up on a CPU is averaged. They have one size.
CPU_TARGET = _by_name(
    Workload("cpu-short", 400, (16,), None, 1152, 16, True, None),
    Workload("cpu-windowed", 1, (23, 20, 15), (8, 8, -1), 1152, 16, True, None),
    Workload("cpu-dense", 6, (920,), None, 1152, 16, True, None),
)
