"""Attention as the formula, with an explicit mask. It shares no code with the ops.

In float64 it is the truth; in any other dtype it is "plain PyTorch".
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def allowed_pairs(
    grid: Sequence[int], window: Sequence[int], shift: Sequence[int] | None
) -> Tensor:
    """`[L, L]`: whether two tokens share a window."""
    axes = torch.meshgrid(*[torch.arange(n) for n in grid], indexing="ij")
    same = torch.ones(math.prod(grid), math.prod(grid), dtype=torch.bool)
    for c, size, offset in zip(axes, window, shift or [0] * len(grid), strict=True):
        if size != -1:
            number = (c.flatten() + offset) // size
            same &= number[:, None] == number[None, :]
    return same


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    return (wide(x) * (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: QKNorm) -> Tensor:
    """q or k `[..., heads, D]` after its side of `norm`."""
    if weight is None:
        return x
    y = x if len(weight) == x.shape[-1] else x.flatten(-2)
    if norm.kind == "rms":
        return rms_norm(y, weight, norm.eps).reshape(x.shape).to(x.dtype)
    y = layer_norm(wide(y), weight.shape, eps=norm.eps).to(x.dtype) * weight
    return (y if bias is None else y + bias).reshape(x.shape).to(x.dtype)


def rotate(x: Tensor, rope: Rope | None) -> Tensor:
    if rope is None:
        return x
    width = rope.cos.shape[-1]
    c = torch.arange(width, device=x.device)
    first = c % 2 == 0 if rope.pairs == "adjacent" else c < width // 2
    distance = 1 if rope.pairs == "adjacent" else width // 2
    partner = x[..., torch.where(first, c + distance, c - distance)] * torch.where(first, -1, 1)
    return torch.cat(
        [(x[..., :width] * rope.cos + partner * rope.sin).to(x.dtype), x[..., width:]], -1
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Sequence[int] | None = None,
    shift: Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
    rope: Rope | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    qk_norm: QKNorm | None = None,
    dropped: Tensor | None = None,
) -> Any:
    """`seqfuse.attention` by the formula. `dropped[B, heads, Lq, Lk]` multiplies the weights."""
    shape, q_per_kv = q.shape, q.shape[-2] // k.shape[-2]
    if qk_norm is not None:
        q = normalised(q, qk_norm.q_weight, qk_norm.q_bias, qk_norm)
        k = normalised(k, qk_norm.k_weight, qk_norm.k_bias, qk_norm)
    q, k, v = (t.flatten(1, -3).transpose(1, 2) for t in (rotate(q, rope), rotate(k, rope), v))
    k, v = k.repeat_interleave(q_per_kv, 1), v.repeat_interleave(q_per_kv, 1)
    scores = wide(q @ k.mT * (shape[-1] ** -0.5 if scale is None else scale))
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    if window is not None:
        allowed = allowed_pairs(shape[1:-2], window, shift).to(q.device)
    if causal:
        allowed = allowed.tril()
    if key_lengths is not None:
        lengths = torch.as_tensor(key_lengths, device=q.device)[:, None, None, None]
        allowed = allowed & (torch.arange(k.shape[2], device=q.device) < lengths)
    if bias is not None and bias.dtype == torch.bool:
        allowed = allowed & bias
    elif bias is not None:
        allowed, scores = allowed & (bias > -math.inf), scores + bias
    empty = ~allowed.any(-1, keepdim=True)
    scores = scores.masked_fill(~allowed, -math.inf).masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    weights = weights if dropped is None else weights * dropped
    out = (weights.to(v.dtype) @ v).transpose(1, 2).reshape(shape)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf)
    return (out, lse.transpose(1, 2).reshape(shape[:-1])) if return_lse else out


def attention_block(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    num_heads: int,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    num_kv_heads: int | None = None,
    **options: Any,
) -> Tensor:
    """`seqfuse.attention_block` by the formula, for a packed weight and bias."""
    heads = [num_heads, *[num_kv_heads or num_heads] * 2]
    q, k, v = linear(x, qkv_weight, qkv_bias).unflatten(-1, (sum(heads), -1)).split(heads, -2)
    q, k = rms_norm(q, q_norm_weight, norm_eps), rms_norm(k, k_norm_weight, norm_eps)
    return linear(attention(q, k, v, **options).flatten(-2), out_weight, out_bias)
