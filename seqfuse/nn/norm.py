"""The children that normalise q and k: how they are built, and when the op can do their work."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.core import checks
from seqfuse.core.dtypes import wide
from seqfuse.core.modules import reason_to_call
from seqfuse.core.tensors import Device
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.qk_norm import QKNorm

ACROSS_HEADS = "rms_across_heads"
KINDS = ("rms", "layer", ACROSS_HEADS)


class RMSNorm(nn.Module):
    """`x / sqrt(mean(x²) + eps)` over the last axis in float32, cast back, then times `weight`.

    Example:
        >>> RMSNorm(2)(torch.tensor([3.0, -3.0])).round().tolist()
        [1.0, -1.0]
    """

    def __init__(
        self, dim: int, eps: float = 1e-6, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        eps = checks.constant(self.eps)
        unit = nn.functional.rms_norm(x.to(wide(x.dtype)), x.shape[-1:], eps=eps)
        return unit.to(x.dtype) * self.weight

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"


FUSED = RMSNorm, nn.RMSNorm, nn.LayerNorm, nn.Identity
# diffusers' class computes what ours does. It is known by name, so that nothing is imported.
DIFFUSERS_NORM = "diffusers.models.normalization", "RMSNorm"


def new_norms(
    qk_norm: bool | str, layout: HeadLayout, eps: float, device: Device, dtype: torch.dtype | None
) -> tuple[nn.Module, nn.Module]:
    """The children `q_norm` and `k_norm`, for a module's `qk_norm` argument."""
    if not isinstance(qk_norm, bool) and (not isinstance(qk_norm, str) or qk_norm not in KINDS):
        error = ValueError if isinstance(qk_norm, str) else TypeError
        raise error(f"qk_norm must be True, False or one of {KINDS}, got {qk_norm!r}")
    eps = checks.number("norm_eps", eps, 0)

    def child(all_heads: int) -> nn.Module:
        if qk_norm == "layer":
            return nn.LayerNorm(layout.head_dim, eps, device=device, dtype=dtype)
        width = all_heads if qk_norm == ACROSS_HEADS else layout.head_dim
        return RMSNorm(width, eps, device, dtype) if qk_norm else nn.Identity()

    return child(layout.widths[0]), child(layout.widths[1])


class NormChildren(NamedTuple):
    """The two norms of one stream. Either may have been wrapped, hooked or replaced."""

    q_norm: nn.Module
    k_norm: nn.Module
    across_heads: bool = False  # whether they were built so
    names: tuple[str, str] = ("q_norm", "k_norm")

    def called(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """q and k `[..., heads, D]`, by calling the children."""
        return self._call(self.q_norm, q), self._call(self.k_norm, k)

    def as_argument(self, like: Tensor) -> QKNorm | None:
        """What the children compute, if there is no `reason_to_call_norms`."""
        present = [norm for norm in self[:2] if type(norm) is not nn.Identity]
        if not present:
            return None
        kind, eps = _formula(present[0], like)
        (q_weight, q_bias), (k_weight, k_bias) = (_parameters(norm, like) for norm in self[:2])
        return QKNorm(q_weight, k_weight, kind=kind, q_bias=q_bias, k_bias=k_bias, eps=eps)

    def _call(self, norm: nn.Module, x: Tensor) -> Tensor:
        """A norm of a known class shows by its shape whether it spans the heads."""
        shape, heads, head_dim = _shape(norm), x.shape[-2], x.shape[-1]
        across = self.across_heads if shape is None else shape == (heads * head_dim,)
        if not across or (heads == 1 and not self.across_heads):
            out: Tensor = norm(x)
            return out
        return torch.unflatten(norm(x.flatten(-2)), -1, (heads, head_dim))


def reason_to_call_norms(
    streams: list[NormChildren], layout: HeadLayout, like: Tensor, replicas: bool = False
) -> str | None:
    """Why the norms must be called, or None if the op can read their parameters instead."""
    first: tuple[str, str, float] | None = None
    for norms in streams:
        for name, norm, width in zip(norms.names, norms[:2], layout.widths[:2], strict=True):
            kinds = (type(norm),) if _is_like_ours(norm) else FUSED
            if reason := reason_to_call(norm, kinds, replicas):
                return f"{name} {reason}"
            if type(norm) is nn.Identity:
                continue
            if _shape(norm) != (layout.head_dim,) and _shape(norm) != (width,):
                return f"{name} normalises neither one head nor all"
            kind, eps = _formula(norm, like)
            first = first or (name, kind, eps)
            if kind != first[1] or eps != first[2]:
                return f"{first[0]} and {name} differ in {'eps' if kind == first[1] else 'kind'}"
    return None


def _is_like_ours(norm: nn.Module) -> bool:
    kind = type(norm)
    if (kind.__module__, kind.__name__) != DIFFUSERS_NORM:
        return kind is RMSNorm
    return norm.weight is not None and norm.bias is None


def _shape(norm: nn.Module) -> tuple[int, ...] | None:
    """The trailing axes that a norm takes, if its class is known."""
    if _is_like_ours(norm):
        return tuple(norm.weight.shape)  # type: ignore[arg-type]
    if type(norm) is nn.RMSNorm or type(norm) is nn.LayerNorm:
        return tuple(norm.normalized_shape)
    return None


def _formula(norm: nn.Module, like: Tensor) -> tuple[str, float]:
    """The kind and the epsilon. Torch's RMSNorm defaults to that of the dtype that it sums in."""
    eps = torch.finfo(wide(like.dtype)).eps if norm.eps is None else norm.eps
    return "layer" if type(norm) is nn.LayerNorm else "rms", checks.number("eps", eps, 0)  # type: ignore[arg-type]


def _parameters(norm: nn.Module, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if (shape := _shape(norm)) is None:
        return None, None
    weight: Tensor | None = getattr(norm, "weight", None)
    bias = norm.bias if type(norm) is nn.LayerNorm else None
    return torch.ones(shape, device=like.device) if weight is None else weight, bias
