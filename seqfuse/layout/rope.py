"""Rotary position embedding as tables: one cosine and one sine per channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from seqfuse.core import checks
from seqfuse.core.tensors import Device

Positions = int | Sequence[float] | Sequence[Sequence[float]] | Tensor  # an int is a length
NUMBERS = (int, float, torch.SymInt, torch.SymFloat, Real, Tensor)


@dataclass(frozen=True, eq=False)
class Rope:
    """Tables that rotate the first R channels of q and k: `x·cos + partner(x)·sin`.

    `partner` turns each pair of channels (a, b) into (-b, a).

    Args:
        cos, sin: broadcastable to `[B, *global grid, heads, R]`, with R even. They are kept in
            float32 and take no gradient. The two channels of a pair may have different angles.
        pairs: `"adjacent"` pairs channel 2i with 2i + 1, `"halves"` pairs i with i + R/2.

    Example:
        >>> Rope.axial((4, 6, 8), dims=(8, 12, 12)).cos.shape
        torch.Size([4, 6, 8, 1, 32])
    """

    cos: Tensor
    sin: Tensor
    pairs: str = "adjacent"

    def __post_init__(self) -> None:
        if self.pairs not in ("adjacent", "halves"):
            raise ValueError(f"pairs must be 'adjacent' or 'halves', got {self.pairs!r}")
        for name, table in (("cos", self.cos), ("sin", self.sin)):
            if not isinstance(table, Tensor) or not table.is_floating_point():
                got = table.dtype if isinstance(table, Tensor) else type(table).__name__
                raise TypeError(f"{name} must be a floating-point tensor, got {got}")
            if table.requires_grad:
                raise ValueError(f"{name} requires grad, but rope tables take none: detach it")
            if table.dim() == 0 or table.shape[-1] == 0 or table.shape[-1] % 2:
                raise ValueError(
                    f"{name} must end in a positive, even number of channels, "
                    f"got shape {tuple(table.shape)}"
                )
        if self.cos.shape != self.sin.shape or self.cos.device != self.sin.device:
            raise ValueError(
                f"cos and sin must have one shape and device, got {tuple(self.cos.shape)} on "
                f"{self.cos.device} and {tuple(self.sin.shape)} on {self.sin.device}"
            )
        object.__setattr__(self, "cos", self.cos.float())
        object.__setattr__(self, "sin", self.sin.float())

    @classmethod
    def from_angles(cls, angles: Tensor | Sequence[Any], pairs: str = "adjacent") -> "Rope":
        """Tables from one angle per pair, broadcastable to `[B, *grid, heads, R/2]`."""
        angles = _real_tensor("angles", angles)
        if angles.dim() == 0 or angles.shape[-1] == 0:
            raise ValueError(
                f"angles must end in an axis of pairs, got shape {tuple(angles.shape)}"
            )
        angles = angles.to(torch.promote_types(angles.dtype, torch.float32))
        angles = torch.stack([angles, angles], -1 if pairs == "adjacent" else -2).flatten(-2)
        return cls(angles.cos(), angles.sin(), pairs)

    @classmethod
    def sequence(
        cls,
        positions: Positions,
        dim: int,
        *,
        theta: float = 10000.0,
        pairs: str = "adjacent",
        device: Device = None,
    ) -> "Rope":
        """1-D rotation of `dim` channels, for a length or for positions `[L]` or `[B, L]`."""
        angles = _angles("positions", positions, dim, theta, device)
        return cls.from_angles(angles[..., None, :], pairs)

    @classmethod
    def axial(
        cls,
        grid: Sequence[Positions],
        dims: Sequence[int],
        *,
        theta: float = 10000.0,
        pairs: str = "adjacent",
        device: Device = None,
    ) -> "Rope":
        """N-D rotation: grid axis i (a length, or its positions) turns the next `dims[i]` channels.

        An axis with 0 channels is broadcast, so a temporal rotation costs T rows, not T·H·W.
        """
        for name, value in (("grid", grid), ("dims", dims)):
            if isinstance(value, (int, float)) or value is None:
                raise TypeError(f"{name} must have one entry for each axis, got {value!r}")
        if len(grid) != len(dims) or not any(dims):
            raise ValueError(
                f"dims must have one entry for each of {len(grid)} axes, not all 0, got {dims}"
            )
        parts = []
        for axis, (positions, dim) in enumerate(zip(grid, dims, strict=True)):
            if dim:
                shape = [-1 if other == axis else 1 for other in range(len(grid))]
                angles = _angles(f"grid[{axis}]", positions, dim, theta, device)
                parts.append(angles.view(*shape, 1, angles.shape[-1]))
        common = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return cls.from_angles(torch.cat([part.expand(*common, -1) for part in parts], -1), pairs)

    def to(self, device: Device) -> "Rope":
        """The same tables on `device`."""
        return Rope(self.cos.to(device), self.sin.to(device), self.pairs)

    @property
    def nbytes(self) -> int:
        return self.cos.nbytes + self.sin.nbytes

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate `x[B, *grid, heads, D]` with differentiable torch ops."""
        width = self.cos.shape[-1]
        front = x[..., :width]
        turned = front * self.cos + partner(front, self.pairs == "halves") * self.sin
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def pair_views(x: Tensor, halves: bool) -> tuple[Tensor, Tensor]:
    """Views of the first and of the second channel of every pair."""
    half = x.shape[-1] // 2
    return (x[..., :half], x[..., half:]) if halves else (x[..., 0::2], x[..., 1::2])


def partner(x: Tensor, halves: bool) -> Tensor:
    """Turn each pair of channels (a, b) into (-b, a)."""
    a, b = pair_views(x, halves)
    return torch.stack([-b, a], -2 if halves else -1).flatten(-2)


def frequencies(dim: int, theta: float, device: Device = None) -> Tensor:
    """`theta ** (-2m / dim)` for each pair m, in float32."""
    for name, value in (("dim", dim), ("theta", theta)):
        if isinstance(value, bool) or not isinstance(value, NUMBERS):
            raise TypeError(f"{name} must be a number, got {value!r}")
    if dim <= 0 or dim % 2:
        raise ValueError(f"dim must be positive and even, got {dim}")
    theta = checks.constant(theta)
    # Below the smallest float32 a frequency is infinite. A tensor is not read: that would stall.
    if not isinstance(theta, Tensor) and not 1e-37 < theta < 1e38:
        raise ValueError(f"theta must be positive, and within the range of float32, got {theta}")
    return 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)


def _angles(name: str, positions: Positions, dim: int, theta: float, device: Device) -> Tensor:
    if isinstance(positions, NUMBERS) and not isinstance(positions, Tensor):
        if isinstance(positions, bool) or not 0 <= positions < 2**31:
            raise ValueError(f"{name} must be a length from 0 to 2**31 - 1, got {positions}")
        positions = torch.arange(positions, device=device)
    places = _real_tensor(name, positions).to(device, torch.float32)
    return places[..., None] * frequencies(dim, theta, places.device)


def _real_tensor(name: str, values: Any) -> Tensor:
    """A tensor as it is, or one made from a list or an array."""
    if not isinstance(values, Tensor):
        try:
            values = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from None
    if values.is_complex():
        raise TypeError(f"{name} must be real, got {values.dtype}; a phase has `.angle()`")
    return values
