"""Attention on q, k and v that every rank holds whole: each computes a share, and all gather."""

import itertools

import torch
from torch import Tensor

from seqfuse.comm.gathering import Gathering
from seqfuse.comm.group import SequenceParallel, rank_and_size
from seqfuse.comm.plans.head_chunks import even_parts
from seqfuse.core.autocast import autocast
from seqfuse.core.records import replaced
from seqfuse.layout.sparse.boxes import Sliding
from seqfuse.ops import api
from seqfuse.ops.seed import draw_seed

STRATEGIES = ("auto", "heads")
CHUNKS = 4  # of which only the last one's result travels with nothing to hide it
QUERIES, HEADS = 1, 2  # axes of q
UNFUSED = "the model calls scaled_dot_product_attention"

Share = tuple[Tensor, Tensor, Tensor, api.Request]


def attend_in_shares(
    parallel: SequenceParallel, q: Tensor, k: Tensor, v: Tensor, request: api.Request
) -> Tensor:
    """Full or causal attention on `[B, L, heads, D]`, with the whole result on every rank.

    Backward sums the ranks' cotangents, and gives each rank the gradient of its own share.
    """
    rank, ranks = rank_and_size(parallel.group_name)
    axis = HEADS if _by_heads(parallel, ranks, q, k, request.causal) else QUERIES
    units, per_unit = (k.shape[2], q.shape[2] // k.shape[2]) if axis == HEADS else (q.shape[1], 1)
    # No rank may be idle in a later chunk: a checkpoint would stop its recomputation early.
    chunks = max(1, min(parallel.chunks or CHUNKS, units // ranks))
    parts = [ranks * rounds for rounds in even_parts(units // ranks, chunks)]
    counts = [even_parts(part, ranks) for part in (parts[0] + units % ranks, *parts[1:])]
    sizes = [count for chunk in counts for count in chunk]
    cut = _head_shares if axis == HEADS else _query_shares
    shares = cut(q, k, v, replaced(request, unfused=UNFUSED, seed_offset=rank), sizes)
    arriving = [
        Gathering(_attend(*share), axis, [n * per_unit for n in chunk], parallel.group_name)
        for share, chunk in zip(shares[rank::ranks], counts, strict=True)
    ]
    return torch.cat([chunk.wait() for chunk in arriving], axis).contiguous()


def _by_heads(parallel: SequenceParallel, ranks: int, q: Tensor, k: Tensor, causal: bool) -> bool:
    """Heads are equal work even under a causal mask, but one for each rank makes only one chunk."""
    if parallel.strategy_name == "heads" or (causal and k.shape[1] < q.shape[1]):
        return True
    return k.shape[2] % ranks == 0 and (causal or k.shape[2] > ranks)


def _head_shares(
    q: Tensor, k: Tensor, v: Tensor, request: api.Request, sizes: list[int]
) -> list[Share]:
    of_q = [size * (q.shape[2] // k.shape[2]) for size in sizes]
    requests = [replaced(request, bias=bias) for bias in _biases(request.bias, of_q, 1)]
    pieces = q.split(of_q, HEADS), k.split(sizes, HEADS), v.split(sizes, HEADS)
    return list(zip(*pieces, requests, strict=True))


def _query_shares(
    q: Tensor, k: Tensor, v: Tensor, request: api.Request, sizes: list[int]
) -> list[Share]:
    shares = []
    pieces = q.split(sizes, QUERIES), _biases(request.bias, sizes, 2), itertools.accumulate(sizes)
    for queries, bias, end in zip(*pieces, strict=True):
        if request.causal:  # the last of these queries sees the first `end` keys
            bias = None if bias is None else bias[..., :end]
            own = replaced(request, bias=bias, causal=False, pattern=Sliding(-1, 0))
            shares.append((queries, k[:, :end], v[:, :end], own))
        else:
            shares.append((queries, k, v, replaced(request, bias=bias)))
    return shares


def _biases(bias: Tensor | None, sizes: list[int], dim: int) -> list[Tensor | None]:
    if bias is None or bias.shape[dim] == 1:
        return [bias] * len(sizes)
    return list(bias.split(sizes, dim))


def _attend(q: Tensor, k: Tensor, v: Tensor, request: api.Request) -> Tensor:
    if q.shape[HEADS]:
        return api.attend(q, k, v, request)[0]
    # A rank without heads still takes part in backward, and draws what the others draw.
    if request.dropout_p > 0:
        draw_seed(q.device)
    others = [k, v] if request.bias is None else [k, v, request.bias]
    return autocast(q + sum(tensor.sum().to(q.dtype) for tensor in others))
