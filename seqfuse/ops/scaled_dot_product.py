"""`torch.nn.functional.scaled_dot_product_attention`, mapped onto `attention`.

Bad shapes and dtypes raise RuntimeError here, as they do there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.core import checks
from seqfuse.core.autocast import autocast
from seqfuse.core.dtypes import DTYPES
from seqfuse.core.torch_internals import is_tracing
from seqfuse.ops import api, portable

Attend = Callable[[Tensor, Tensor, Tensor, api.Request], Tensor]  # all are `[B, L, heads, D]`


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ keyᵀ · scale + attn_mask) @ value`, with torch's arguments.

    Args:
        query, key, value: `[..., L, E]`, `[..., S, E]` and `[..., S, Ev]`. The leading axes
            broadcast, and the last of them counts as the heads.
        attn_mask: broadcastable to `[..., L, S]`. Boolean (True is attend), or added to the scores.
        is_causal: query i sees keys 0 to i. It applies on top of `attn_mask`.
        scale: `E ** -0.5` by default.
        enable_gqa: the heads of `key` and of `value` may each be a divisor of those of `query`.

    Returns:
        `[..., L, Ev]`, contiguous if `query` is. A query with no key gives zeros.

    Example:
        >>> q, kv = torch.randn(2, 8, 5, 16), torch.randn(2, 2, 7, 16)
        >>> scaled_dot_product_attention(q, kv, kv, enable_gqa=True).shape
        torch.Size([2, 8, 5, 16])
    """
    return mapped(
        portable.attend, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )


def mapped(
    attend: Attend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`scaled_dot_product_attention` as one call of `attend`."""
    checks.flag("is_causal", is_causal)
    checks.flag("enable_gqa", enable_gqa)
    if attn_mask is None and not isinstance(scale, Tensor) and _need_no_mapping(query, key, value):
        request = api.Request(causal=is_causal, scale=scale, dropout_p=dropout_p, any_strides=True)
        inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out = attend(*inputs, request).transpose(1, 2)
        return out.contiguous() if query.is_contiguous() else out

    q, k, v = autocast(query), autocast(key), autocast(value)
    _check_operands(q, k, v)
    leading, key_heads = _leading_axes(q, k, v, enable_gqa)
    *batch, heads = leading or [1]
    (queries, width), (keys, outputs) = q.shape[-2:], v.shape[-2:]

    bias = None
    # Known by name, since importing that class loads Dynamo.
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask, is_causal = _from_causal_bias(attn_mask, is_causal, q, k)
    if attn_mask is not None:
        _check_mask(attn_mask, [*leading, queries, keys], query)
        bias = _as_bias(attn_mask, batch)

    # The op has one head size. Zero channels change no score, and give outputs that we cut off.
    head_dim = max(width, outputs, 1)
    if isinstance(scale, Tensor) and scale.dim() == 0 and not scale.requires_grad:  # as torch does
        scale = float(scale)
    if scale is None and head_dim != width:
        scale = 1 / math.sqrt(max(width, 1))
    tensors = [
        _by_token(tensor, batch, count, head_dim)
        for tensor, count in ((q, heads), (k, key_heads), (v, key_heads))
    ]
    if heads == 0:  # the op takes an empty batch, but needs a head
        tensors = [t.reshape(0, t.shape[1], 1, head_dim) for t in tensors]
        bias = None if bias is None else bias[:0].sum(1, keepdim=True).to(bias.dtype)
    request = api.Request(
        causal=is_causal, scale=scale, bias=bias, dropout_p=dropout_p, any_strides=True
    )
    out = attend(tensors[0], tensors[1], tensors[2], request).transpose(1, 2)
    if head_dim != outputs:
        out = out[..., :outputs]
    out = out.reshape(*leading, queries, outputs)
    return out.contiguous() if query.is_contiguous() else out


def _need_no_mapping(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether these are the usual `[B, heads, L, E]` of an eager call, which broadcast nothing."""
    if torch.compiler.is_compiling() or is_tracing():
        return False
    if not (type(q) is type(k) is type(v) is Tensor) or q.is_nested or k.is_nested or v.is_nested:
        return False
    shape, keys = q.shape, k.shape
    if not len(shape) == len(keys) == 4 or keys != v.shape:
        return False
    if (keys[0], keys[1], keys[3]) != (shape[0], shape[1], shape[3]):
        return False
    alike = q.dtype is k.dtype is v.dtype and q.device == k.device == v.device
    return alike and q.dtype in DTYPES and shape[1] > 0 and shape[3] > 0


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if isinstance(tensor, Tensor) and tensor.dtype not in DTYPES:
            raise RuntimeError(f"{name} must have a dtype of {DTYPES}, got {tensor.dtype}")
        checks.tensor(name, tensor)
        if tensor.dtype != q.dtype or tensor.device != q.device:
            raise RuntimeError(
                f"{name} must have the dtype and device of query, {q.dtype} on {q.device}, "
                f"got {tensor.dtype} on {tensor.device}"
            )
        if tensor.dim() < 2:
            raise RuntimeError(f"{name} must be [..., length, E], got shape {tuple(tensor.shape)}")
    if k.shape[-1] != q.shape[-1]:
        raise RuntimeError(f"key must have the {q.shape[-1]} channels of query, got {k.shape[-1]}")
    if v.shape[-2] != k.shape[-2]:
        raise RuntimeError(f"value must have the {k.shape[-2]} rows of key, got {v.shape[-2]}")


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, gqa: bool) -> tuple[list[int], int]:
    """The result's axes before `[L, Ev]`, and how many heads the op's k and v need."""
    axes = max(q.dim(), k.dim(), v.dim()) - 2
    shapes = [[1] * (axes + 2 - t.dim()) + list(t.shape[:-2]) for t in (q, k, v)]
    if axes == 0:
        return [], 1
    key_heads, value_heads = shapes[1][-1], shapes[2][-1]
    if gqa:
        heads = shapes[0][-1]
        if any(n != heads and (n == 0 or heads % n) for n in (key_heads, value_heads)):
            raise RuntimeError(
                f"the heads of key and value, {key_heads} and {value_heads}, must divide the "
                f"{heads} heads of query"
            )
        shapes[1][-1] = shapes[2][-1] = heads
    leading = []
    for sizes in zip(*shapes, strict=True):
        # The query's own size comes first: a trace made with one sample then serves any number.
        result = sizes[0]
        for size in sizes[1:]:
            result = size if _surely(result == 1) and not _surely(size == 1) else result
        if not all(_broadcasts(size, result) for size in sizes):
            raise RuntimeError(
                f"the leading axes of query {tuple(q.shape)}, key {tuple(k.shape)} and value "
                f"{tuple(v.shape)} must broadcast; fewer key heads need enable_gqa=True"
            )
        leading.append(result)
    shared = key_heads == value_heads and leading[-1] > 0
    return leading, key_heads if shared else leading[-1]


def _surely(condition: bool) -> bool:
    """Whether `condition` is known to hold.

    It is not if it depends on data that the compiler cannot see, as the length of `x[keep]` does.
    """
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _broadcasts(size: int, wanted: int) -> bool:
    """Whether `size` is 1 or `wanted`.

    A size that depends on data is taken to match, and the compiled program checks that.
    """
    if _surely(size == 1):
        return True
    if _surely(size != wanted):
        return False
    if torch.compiler.is_compiling():
        torch._check(size == wanted)
    return True


def _by_token(x: Tensor, batch: Sequence[int], heads: int, head_dim: int) -> Tensor:
    """`[..., heads or a divisor, L, E]` as `[B, L, heads, head_dim]`; a view where it can be."""
    if x.shape[-1] != head_dim:
        x = F.pad(x, (0, head_dim - x.shape[-1]))
    if x.dim() > 2 and x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    head = (heads, *x.shape[-2:])
    return x.expand(*batch, *head).reshape(math.prod(batch), *head).transpose(1, 2)


def _check_mask(mask: Tensor, scores: Sequence[int], query: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor or None, got {type(mask).__name__}")
    if mask.dtype not in (torch.bool, *DTYPES) or mask.device != query.device:
        raise RuntimeError(
            f"attn_mask must be boolean or floating-point, on {query.device}, "
            f"got {mask.dtype} on {mask.device}"
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or not all(_broadcasts(size, wanted) for size, wanted in pairs):
        raise RuntimeError(
            f"attn_mask must broadcast to [..., L, S] = {scores}, got {list(mask.shape)}"
        )


def _as_bias(mask: Tensor, batch: Sequence[int]) -> Tensor:
    """`mask` as `[B or 1, heads or 1, L or 1, S or 1]`.

    It is a copy only if it spans some of the batch axes, but not all.
    """
    mask = mask[(None,) * (len(batch) + 3 - mask.dim())]
    if len(batch) == 1:
        return mask
    last = mask.shape[-3:]
    if all(_surely(size == 1) for size in mask.shape[:-3]):
        return mask.reshape(1, *last)
    return mask.expand(*batch, *last).reshape(math.prod(batch), *last)


def _from_causal_bias(
    bias: Any, is_causal: bool, q: Tensor, k: Tensor
) -> tuple[Tensor | None, bool]:
    """`attn_mask` and `is_causal` for a `torch.nn.attention.bias.CausalBias`, which has no data."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias already, so is_causal must be False")
    lengths = q.shape[-2], k.shape[-2]
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise RuntimeError(
            f"attn_mask is a CausalBias for lengths {(bias.seq_len_q, bias.seq_len_kv)}, "
            f"but query and key have {lengths}"
        )
    if bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return None, True
    everything = torch.ones(lengths, dtype=torch.bool, device=q.device)
    return everything.tril(lengths[1] - lengths[0]), False
