"""The rotary embedding that Open-Sora uses, in the convention of rotary-embedding-torch."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.core.torch_internals import version
from seqfuse.layout.rope import Rope, frequencies

THETA = 10000.0
BF16_ROUNDING = 2.0**-8


class RotaryEmbedding(nn.Module):
    """Turns adjacent pairs of the first `dim` channels. Angles are computed in float32.

    Args:
        cache_if_possible: has no effect on values, and none here: attention caches its tables.

    Example:
        >>> RotaryEmbedding(24).rotate_queries_or_keys(torch.randn(2, 16, 30, 72)).shape
        torch.Size([2, 16, 30, 72])
    """

    def __init__(self, dim: int, *, theta: float = THETA, cache_if_possible: bool = True) -> None:
        super().__init__()
        self.theta = theta
        self.freqs = nn.Parameter(frequencies(dim, theta), requires_grad=False)

    def reset_parameters(self) -> None:
        self.freqs.copy_(frequencies(2 * len(self.freqs), self.theta, self.freqs.device))

    def rotate_queries_or_keys(self, t: Tensor, scale: float | None = None) -> Tensor:
        """Rotate `t[..., positions, channels]`, at positions `0, 1, … / scale`."""
        if t.shape[-1] < 2 * self.freqs.shape[0]:
            raise ValueError(f"t has {t.shape[-1]} channels, and dim is {2 * self.freqs.shape[0]}")
        positions = torch.arange(t.shape[-2], dtype=torch.float32, device=t.device)
        positions = positions if scale is None else positions / scale
        return Rope.from_angles(positions[:, None] * exact_frequencies(self, t.device)).rotate(t)


def embedding_behind(rope: Callable[..., Tensor] | None) -> nn.Module | None:
    """The rotary embedding whose method `rope` is, if fixed tables can stand in for calling it."""
    owner = getattr(rope, "__self__", None)
    if getattr(rope, "__qualname__", "") != "RotaryEmbedding.rotate_queries_or_keys":
        return None
    freqs = getattr(owner, "freqs", None)
    if not isinstance(owner, nn.Module) or not isinstance(freqs, Tensor) or freqs.dim() != 1:
        return None
    usual = {"use_xpos": False, "interpolate_factor": 1, "default_seq_dim": -2}
    if freqs.requires_grad or any(getattr(owner, k, value) != value for k, value in usual.items()):
        return None
    return owner


def exact_frequencies(embedding: Any, device: torch.device) -> Tensor:
    """The embedding's frequencies in float32, without the rounding of a half-precision model.

    Frequencies that are not a rounding of the usual formula are taken as they are.
    """
    stored = embedding.freqs.detach().to(device, torch.float32)
    exact = frequencies(2 * stored.shape[0], getattr(embedding, "theta", THETA), device)
    return torch.where(((stored - exact).abs() <= exact * 1.5 * BF16_ROUNDING).all(), exact, stored)


class Revision:
    """A cache key for a tensor, equal for as long as it is the same and unchanged.

    Comparing two reads no values, so it needs no sync.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._state = id(tensor), tensor.data_ptr(), version(tensor)

    def __hash__(self) -> int:
        return hash(self._state)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Revision):
            return NotImplemented
        return self._state == other._state and self._tensor() is other._tensor()
