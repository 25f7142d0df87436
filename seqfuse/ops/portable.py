"""Attention in PyTorch's own ops, for traces that must run where seqfuse is not installed.

The drop-in replacements use it under `torch.jit.trace` and `torch.onnx.export`.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit._trace import TracerWarning, is_tracing

from seqfuse.core import checks
from seqfuse.core.torch_internals import is_exporting
from seqfuse.ops import api

# In a trace a size is a tensor, so every check of a shape would warn. torch silences its own too.
warnings.filterwarnings("ignore", category=TracerWarning, module=r"seqfuse\.")


def is_wanted() -> bool:
    """Whether such a trace is being made."""
    exporting = is_exporting()  # asked first, since `torch.onnx` is slow to import
    return is_tracing() or (exporting and torch.onnx.is_in_onnx_export())


def attend(q: Tensor, k: Tensor, v: Tensor, request: api.Request) -> Tensor:
    """`attention` on `[B, L, heads, D]`, for a request without a window, RoPE or key lengths."""
    if request.parallel is not None or not is_wanted():
        return api.attend(q, k, v, request)[0]
    dropout_p = checks.number("dropout_p", request.dropout_p, 0, 1)
    scale = None if request.scale is None else checks.number("scale", request.scale)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if k.shape[1] != q.shape[1]:
        k, v = (tensor.repeat_interleave(int(q.shape[1] // k.shape[1]), 1) for tensor in (k, v))
    mask, causal = request.bias, request.causal
    if mask is not None:
        if mask.dtype != torch.bool and mask.dtype != q.dtype:
            # A large finite entry must not become infinite in a narrower dtype.
            limits = torch.finfo(q.dtype if q.itemsize < mask.itemsize else mask.dtype)
            mask = mask.where(mask.isinf(), mask.clamp(limits.min, limits.max)).to(q.dtype)
        if causal:  # torch takes one or the other
            queries, keys = (torch.arange(t.shape[2], device=t.device) for t in (q, k))
            seen, causal = keys <= queries[:, None], False
            mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale).transpose(
        1, 2
    )
