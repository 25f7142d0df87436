"""The layers that are measured: real models' shapes, and smaller ones that a CPU can time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import seqfuse

ACROSS = "rms_across_heads"


class WithText(seqfuse.nn.JointAttention):
    """A joint layer that holds its text as a parameter, and so is called with x alone."""

    def __init__(self, workload: "Workload", **options: Any) -> None:
        super().__init__(
            workload.width, workload.heads, context_first=workload.text_first, **options
        )
        shape = workload.batch, workload.text, workload.width
        zeros = torch.zeros(shape, device=options["device"], dtype=options["dtype"])
        self.text = torch.nn.Parameter(zeros)

    def forward(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return super().forward(x, self.text, **options)


AttentionLayer = seqfuse.nn.SelfAttention | WithText


@dataclass(frozen=True)
class Workload:
    """One self-attention layer on `x[batch, *grid, width]`. With `text`, a joint one on flat x."""

    name: str
    batch: int
    grid: tuple[int, ...]
    window: tuple[int, ...] | None
    width: int
    heads: int
    qk_norm: bool | str
    rope: tuple[int, ...] | None  # the channels that each grid axis rotates
    text: int = 0  # tokens
    text_first: bool = True
    model: str | None = None  # the one in diffusers that has this layer

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def shape(self) -> tuple[int, ...]:
        grid = (math.prod(self.grid),) if self.text else self.grid
        return (self.batch, *grid, self.width)

    @property
    def tokens(self) -> int:
        return self.batch * math.prod(self.grid)

    @property
    def extent(self) -> tuple[int, ...]:
        """A whole window's length along each axis."""
        pairs = zip(self.window or self.grid, self.grid, strict=True)
        return tuple(length if size == -1 else min(size, length) for size, length in pairs)

    def layer(self, device: torch.device | str, dtype: torch.dtype) -> AttentionLayer:
        options: Any = {"qk_norm": self.qk_norm, "device": device, "dtype": dtype}
        if self.text:
            return WithText(self, **options)
        return seqfuse.nn.SelfAttention(self.width, self.heads, window=self.window, **options)

    def tables(self, device: torch.device | str) -> seqfuse.Rope | None:
        """The `rope` argument of the layer."""
        if self.rope is None:
            return None
        rope = seqfuse.Rope.axial(self.grid, self.rope, device=device)
        if not self.text:
            return rope
        rows = (0, 0, 0, 0, *((self.text, 0) if self.text_first else (0, self.text)))
        cos, sin = (t.expand(*self.grid, 1, -1).flatten(0, -3) for t in (rope.cos, rope.sin))
        pad = torch.nn.functional.pad  # text is not rotated
        return seqfuse.Rope(pad(cos, rows, value=1), pad(sin, rows))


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
    # Wan 2.2 A14B at 81x480x832, Flux at 1024x1024, and HunyuanVideo at 61x544x960.
    Workload("wan-dense", 1, (21, 30, 52), None, 5120, 40, ACROSS, (44, 42, 42), model="wan"),
    Workload("flux", 1, (1, 64, 64), None, 3072, 24, True, (16, 56, 56), 512, True, "flux"),
    Workload("hunyuan", 1, (16, 34, 60), None, 3072, 24, True, (16, 56, 56), 256, False, "hunyuan"),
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
    replace(FULL_SIZE["flux"], grid=(1, 32, 32), text=128),
    replace(FULL_SIZE["hunyuan"], grid=(3, 17, 20), text=64),
    replace(FULL_SIZE["vit-b"], batch=8),
)


def _tiny(workload: Workload) -> Workload:
    """Windows are short, and a dense video is just long enough for the streaming kernels."""
    grid = tuple(min(length, 3 if workload.window else 6) for length in workload.grid)
    rope = workload.rope and (16, 0, 0)
    return replace(
        workload, batch=1, grid=grid, width=32, heads=2, rope=rope, text=min(workload.text, 5)
    )


# For rehearsing the GPU's commands, where Triton's interpreter must get through the kernels.
TINY_SIZE = _by_name(*map(_tiny, FULL_SIZE.values()))

# The three layers over which the speed-up on a CPU is averaged. They have one size.
CPU_TARGET = _by_name(
    Workload("cpu-short", 400, (16,), None, 1152, 16, True, None),
    Workload("cpu-windowed", 1, (23, 20, 15), (8, 8, -1), 1152, 16, True, None),
    Workload("cpu-dense", 6, (920,), None, 1152, 16, True, None),
)
