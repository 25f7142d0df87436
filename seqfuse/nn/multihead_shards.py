"""What `MultiheadAttention` must learn from the other ranks: the lengths of their shards."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.collectives import shape_around
from seqfuse.comm.group import rank_and_size
from seqfuse.nn import multihead_checks


class Shards(NamedTuple):
    queries: list[int]  # each rank's length
    keys: list[int]


def exchange(
    query: Tensor,
    key: Tensor,
    masks: tuple[Tensor | None, Tensor | None],
    heads: int,
    batched: bool,
    options: dict[str, bool | int],
    group: str,
) -> Shards:
    """Raises on every rank unless all make the same call, with masks for the whole sequence.

    Args:
        query, key: `[N, length, channels]`.
        masks: `attn_mask` and `key_padding_mask`.
        options: whatever else the ranks must agree on.
    """
    attn_mask, padding = (None if mask is None else mask.detach() for mask in masks)
    names, values = " ".join(options), [int(value) for value in options.values()]
    tensors = query.detach(), key.detach(), attn_mask, padding
    queries, keys = _lengths(*tensors, heads, batched, names, values, group).tolist()
    if torch.compiler.is_compiling():
        for length in (*queries, *keys):
            _promise(length >= 0)
        for mask in masks:
            if mask is not None:
                _promise(sum(keys) == mask.shape[-1])
    return Shards(queries, keys)


# An op, so that compiled code exchanges on each call and takes shards of any length.
@torch.library.custom_op("seqfuse::shard_lengths", mutates_args=())
def _lengths(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None,
    padding: Tensor | None,
    heads: int,
    batched: bool,
    names: str,
    values: list[int],
    group: str,
) -> Tensor:
    call: dict[str, object] = dict(zip(names.split(), values, strict=True))
    kind = query.device.type
    call["num_heads"] = heads
    call["autocast"] = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    for name, x in (("query", query), ("key", key)):
        call[name] = f"{x.dtype} {shape_around(x.shape, 1)}"
    for name, mask in (("attn_mask", attn_mask), ("key_padding_mask", padding)):
        call[name] = None if mask is None else f"{mask.dtype} {list(mask.shape)}"
    queries, keys = exchange_sizes(group, (query.shape[1], key.shape[1]), call)
    scores = query.shape[0], heads, sum(queries), sum(keys)
    multihead_checks.mask_shapes(attn_mask, padding, scores, batched)
    return torch.tensor([queries, keys], dtype=torch.int64, device="cpu")


@_lengths.register_fake
def _(*arguments: object) -> Tensor:
    ranks = rank_and_size(str(arguments[-1]))[1]
    return torch.empty((2, ranks), dtype=torch.int64, device="cpu")


def _promise(condition: bool) -> None:
    """Tell the compiler a fact about lengths that it cannot see."""
    torch._check(condition)
