"""`MultiheadAttention`'s two masks, where True blocks, as the one `bias` of `attention`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.core.dtypes import wide


def as_bias(
    attn_mask: Tensor | None, padding: Tensor | None, samples: int, heads: int, appended: int
) -> Tensor | None:
    """Both masks as one bias that broadcasts to `[N, heads, L, S + appended]`.

    Nothing hides the appended keys.

    Args:
        attn_mask: `[L, S]` or `[N·heads, L, S]`.
        padding: `[N, S]`, or `[S]` for one sample.
    """
    if attn_mask is not None and attn_mask.dim() == 3:
        attn_mask = torch.unflatten(attn_mask, 0, (samples, heads))
    if padding is not None:
        padding = padding[..., None, None, :]
    mask = merged(attn_mask, padding)
    if mask is None:
        return None
    if appended:
        mask = F.pad(mask, (0, appended))
    return ~mask if mask.dtype == torch.bool else mask


def merged(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """One mask that blocks what either blocks. It is boolean only if both are."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool and second.dtype == torch.bool:
        return first | second
    if first.dtype == torch.bool:
        return torch.where(first, -torch.inf, second)
    if second.dtype == torch.bool:
        return torch.where(second, -torch.inf, first)
    return first + second.to(wide(second.dtype))
