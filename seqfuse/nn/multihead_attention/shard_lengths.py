"""What `MultiheadAttention` must learn from the other ranks: the lengths of their shards."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes, shape_around
from seqfuse.comm.collectives import all_gather, exchange_and_gather
from seqfuse.comm.group import rank_and_size
from seqfuse.comm.ordering import keep_in_order
from seqfuse.core.derivatives import backward_only
from seqfuse.core.torch_internals import allow_flop_estimates
from seqfuse.nn.multihead_attention import input_checks


class Lengths(NamedTuple):
    queries: list[int]  # each rank's length
    keys: list[int]
    all_keys: int  # their sum, which compiled code knows as one size
    alike: bool = True  # whether the same tensors require a gradient on every rank


def agree_in_graph(
    query: Tensor,
    key: Tensor,
    masks: tuple[Tensor | None, Tensor | None],
    heads: int,
    batched: bool,
    options: dict[str, bool | int],
    group: str,
) -> Lengths:
    """`agree`, for compiled code. The attention op compares what an int cannot hold."""
    attn_mask, padding = (None if mask is None else mask.detach() for mask in masks)
    names, values = " ".join(options), [int(value) for value in options.values()]
    tensors = query.detach(), key.detach(), attn_mask, padding
    *lengths, all_keys = _lengths(*tensors, heads, batched, names, values, group).tolist()
    queries, keys = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    for length in lengths:
        _promise(length >= 0)
    mask = padding if attn_mask is None else attn_mask
    if mask is None:
        _promise(all_keys >= 2)  # Inductor's matmul must know whether a size is 1
    else:
        all_keys = mask.shape[-1]
    return Lengths(queries, keys, all_keys)


def agree(
    query: Tensor,
    key: Tensor,
    masks: Sequence[Tensor | None],
    heads: int,
    batched: bool,
    options: Mapping[str, object],
    group: str,
    learns: int = 0,
) -> Lengths:
    """Every rank's lengths.

    Raises on every rank unless all make the same call, with masks for the whole sequence.

    Args:
        query, key: `[N, length, channels]`.
        masks: `attn_mask` and `key_padding_mask`.
        options: whatever else the ranks must agree on.
        learns: from `joining.learning`.
    """
    kind = query.device.type
    call = {**options, "num_heads": heads}
    call["autocast"] = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    for name, x in (("query", query), ("key", key)):
        call[name] = f"{x.dtype} {shape_around(x.shape, 1)}"
    for name, mask in zip(("attn_mask", "key_padding_mask"), masks, strict=True):
        call[name] = None if mask is None else f"{mask.dtype} {list(mask.shape)}"
    queries, keys, learned = exchange_sizes(group, (query.shape[1], key.shape[1], learns), call)
    scores = query.shape[0], heads, sum(queries), sum(keys)
    input_checks.mask_shapes(masks[0], masks[1], scores, batched)
    return Lengths(list(queries), list(keys), sum(keys), len(set(learned)) == 1)


def gather_keys(q: Tensor, k: Tensor, v: Tensor, shards: Lengths, group: str) -> tuple[Tensor, ...]:
    """q as it is, and the whole of k and v, from shards `[N, length, channels]`."""
    both = torch.stack([k, v])
    if not shards.alike:  # an exchange of its own finds the ranks that will not join backward
        return q, *exchange_and_gather(both, 2, group).unbind()
    if not torch.compiler.is_compiling():
        return q, *all_gather(both, 2, shards.keys, group).unbind()
    q, both = _together(q, both)
    rows = torch.arange(shards.all_keys, device=q.device)  # all, but their count is not a sum
    return q, *all_gather(both, 2, shards.keys, group).index_select(2, rows).unbind()


@torch.library.custom_op("seqfuse::together", mutates_args=())
def _together(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The identity, except that each result waits for both inputs, in backward too.

    Inductor orders independent work by its sizes, which differ between ranks. Tied to the queries,
    the exchange of a context's gradient keeps its place among the other layers' exchanges.
    """
    return first.clone(), second.clone()


_together.register_fake(lambda first, second: (first.clone(), second.clone()))
_together.register_autograd(lambda ctx, first, second: _together(first, second))
backward_only(_together)


# An op, so that compiled code exchanges on each call and takes shards of any length.
@torch.library.custom_op(
    "seqfuse::shard_lengths", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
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
    options = dict(zip(names.split(), values, strict=True))
    found = agree(query, key, (attn_mask, padding), heads, batched, options, group)
    lengths = [*found.queries, *found.keys, found.all_keys]
    return torch.tensor(lengths, dtype=torch.int64, device="cpu")


@_lengths.register_fake
def _(*arguments: object) -> Tensor:
    allow_flop_estimates(torch.ops.aten._local_scalar_dense.default)  # which reads each length
    ranks = rank_and_size(str(arguments[-1]))[1]
    return torch.empty(2 * ranks + 1, dtype=torch.int64, device="cpu")


keep_in_order(torch.ops.seqfuse.shard_lengths.default)


def _promise(condition: bool) -> None:
    """Tell the compiler a fact about lengths that it cannot see."""
    torch._check(condition)
