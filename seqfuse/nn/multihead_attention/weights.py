"""Attention that returns its weights, and so builds all of them.

It is plain torch whatever the backend, which lets autograd differentiate it to any order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.dropout import keep_mask, keep_scale
from seqfuse.ops.seed import draw_seed


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout_p: float, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output `[B, Lq, heads, D]`, and the weights `[B, heads, Lq, Lk]` after dropout.

    Args:
        q, k, v: `[B, L, heads, D]`.
        bias: as in `attention`, for these queries only.
        rows: where q is a shard, each query's place in the whole sequence.
    """
    scores = (q * q.shape[-1] ** -0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    weights = scores.softmax(-1) if bias is None else _masked_softmax(scores, bias)
    if dropout_p > 0:
        weights = F.dropout(weights, dropout_p) if rows is None else _drop(weights, dropout_p, rows)
    return (weights @ v.transpose(1, 2)).transpose(1, 2), weights


def causal_mask(rows: Tensor, keys: int) -> Tensor:
    """`[len(rows), keys]`, True where a key comes after the query."""
    return torch.arange(keys, device=rows.device) > rows[:, None]


def _masked_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    """The softmax of `scores` under `bias`. A row with no key left gives zeros, not NaN."""
    if bias.dtype == torch.bool:
        empty = ~bias.any(-1, keepdim=True)
        return scores.masked_fill(~(bias | empty), -torch.inf).softmax(-1).masked_fill(empty, 0)
    empty = (bias == -torch.inf).all(-1, keepdim=True)
    # In float16, a score plus the most negative number would overflow.
    weights = (scores.to(wide(scores.dtype)) + bias.masked_fill(empty, 0)).softmax(-1)
    stays_wide = scores.is_cuda and torch.is_autocast_enabled("cuda")  # as its softmax does
    return weights.to(wide(scores.dtype) if stays_wide else scores.dtype).masked_fill(empty, 0)


def _drop(weights: Tensor, p: float, rows: Tensor) -> Tensor:
    """The weights after dropout, by a mask that depends on each query's global row.

    With `F.dropout`, ranks that share a seed would all drop the same places of their shards.
    """
    samples, heads, _, keys = weights.shape
    sample, head, key = (
        torch.arange(n, dtype=torch.int32, device=weights.device) for n in (samples, heads, keys)
    )
    places = sample[:, None, None, None], head[:, None, None], rows.int()[:, None], key
    return weights * keep_mask(draw_seed(weights.device), p, *places) * keep_scale(p)
