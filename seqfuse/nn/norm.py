"""The QK norm."""

import torch
from torch import Tensor, nn

from seqfuse.core import checks
from seqfuse.core.dtypes import wide
from seqfuse.core.tensors import Device


class RMSNorm(nn.Module):
    """`x / sqrt(mean(x²) + eps)` over the last axis in float32, cast back, then times `weight`."""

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
