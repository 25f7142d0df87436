"""Checks of `MultiheadAttention`'s arguments, with the exception types of torch's module.

Callers catch those types, so AssertionError is raised here on purpose.
"""

import torch
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.core.autocast import autocast
from seqfuse.core.dtypes import DTYPES
from seqfuse.ops import attention_checks

Inputs = tuple[Tensor, Tensor, Tensor]


def parallel(value: SequenceParallel | None) -> None:
    attention_checks.parallel_type(value)
    if value is not None and value.dim != 1:
        raise ValueError(
            "MultiheadAttention knows its sequence axis from batch_first: leave parallel.dim at "
            f"its default of 1, got {value.dim}"
        )


def inputs(module: nn.MultiheadAttention, tensors: Inputs, weight: Tensor) -> None:
    """Check query, key and value.

    `tensors` are as the caller gave them, and `weight` is the query's projection.
    """
    query, key, value = tensors
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_nested:
            raise AssertionError(f"{name} is nested, so query, key and value must all be")
        if tensor.dim() not in (2, 3) or tensor.dim() != query.dim():
            raise AssertionError(
                "query, key and value must all have 3 axes, or all 2 when unbatched, "
                f"got {name} of shape {tuple(tensor.shape)}"
            )
        if tensor.device != weight.device or not _multiplies(tensor, weight):
            raise RuntimeError(
                f"{name} must have the weights' dtype and device, {weight.dtype} on "
                f"{weight.device}, got {tensor.dtype} on {tensor.device}"
            )
    if query.shape[-1] != module.embed_dim:
        raise AssertionError(
            f"query must have embed_dim = {module.embed_dim} channels, got {query.shape[-1]}"
        )
    same_width = module.kdim == module.vdim == module.embed_dim
    if key.shape[:-1] != value.shape[:-1] or (same_width and key.shape[-1] != value.shape[-1]):
        raise AssertionError(
            f"value {tuple(value.shape)} must have the shape of key {tuple(key.shape)}, "
            "apart from kdim and vdim"
        )
    for name, tensor, width in (("key", key, module.kdim), ("value", value, module.vdim)):
        if tensor.shape[-1] != width:
            kind = RuntimeError if same_width else AssertionError
            raise kind(f"{name} must have {name[0]}dim = {width} channels, got {tensor.shape[-1]}")
    axis = 0 if module.batch_first else 1
    if query.dim() == 3 and key.shape[axis] != query.shape[axis]:
        raise RuntimeError(
            f"key must have the {query.shape[axis]} samples of query, got {key.shape[axis]}"
        )


def mask(name: str, value: Tensor | None, axes: tuple[int, ...], query: Tensor) -> None:
    """Check a mask's type, dtype, axes and device. Its shape depends on the other ranks."""
    if value is None:
        return
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor or None, got {type(value).__name__}")
    if value.dtype != torch.bool and value.dtype not in DTYPES:
        raise AssertionError(f"{name} must be boolean or floating-point, got {value.dtype}")
    if value.dim() not in axes:
        raise AssertionError(
            f"{name} must have {' or '.join(map(str, axes))} axes when query has {query.dim()}, "
            f"got shape {tuple(value.shape)}"
        )
    if value.device != query.device:
        raise RuntimeError(f"{name} must be on query's device {query.device}, got {value.device}")


def mask_shapes(
    attn_mask: Tensor | None,
    padding: Tensor | None,
    scores: tuple[int, int, int, int],
    batched: bool,
) -> None:
    """Check the shapes of both masks.

    `scores` is (N, num_heads, L, S), with the lengths of the whole sequences.
    """
    samples, heads, queries, keys = scores
    if attn_mask is not None:
        wanted = (samples * heads, queries, keys)[-attn_mask.dim() :]
        if tuple(attn_mask.shape) != wanted:
            kind = RuntimeError if batched or attn_mask.dim() == 2 else AssertionError
            raise kind(
                f"attn_mask must be [L, S] = {[queries, keys]} or [N·num_heads, L, S] = "
                f"{[samples * heads, queries, keys]}, got {list(attn_mask.shape)}"
            )
    if padding is not None:
        wanted = (samples, keys) if batched else (keys,)
        if tuple(padding.shape) != wanted:
            raise AssertionError(
                f"key_padding_mask must have shape {wanted}, got {tuple(padding.shape)}"
            )


def _multiplies(tensor: Tensor, weight: Tensor) -> bool:
    """Whether the dtypes agree, after autocast if that is on."""
    if tensor.dtype == weight.dtype:
        return True
    return autocast(tensor.new_empty(0)).dtype == autocast(weight.new_empty(0)).dtype
