"""Differentiable collectives that survive `torch.compile`, all on one all-to-all.

It is the only collective that takes uneven and empty pieces on both NCCL and gloo.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqfuse.comm import agreement
from seqfuse.comm.agreement import exchange_sizes, peers_of, raising_together, shape_around
from seqfuse.comm.dtensor import DTensorLayout
from seqfuse.comm.group import Group, SequenceParallel, by_name, name_of, rank_and_size
from seqfuse.comm.in_step import in_step
from seqfuse.comm.joining import guarded, learning
from seqfuse.comm.ordering import keep_in_order
from seqfuse.core.checks import fit_int64
from seqfuse.core.derivatives import backward_only
from seqfuse.core.tensors import is_dtensor
from seqfuse.layout.shards import chunk_sizes


@torch.library.custom_op("seqfuse::all_to_all", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def all_to_all_rows(
    x: Tensor, send: Sequence[int], receive: Sequence[int], group: str, verify: bool
) -> Tensor:
    """Send `send[r]` rows of `x` to rank r, and stack the `receive[r]` rows that come from it.

    `verify` first makes sure that all ranks hold the same shape.
    """
    if verify:
        exchange_sizes(group, (), {"the shape of the shards": x.shape, "dtype": x.dtype})
    elif agreement.DEBUG:
        exchange_sizes(group, (), {"the shape of x": shape_around(x.shape, 0), "dtype": x.dtype})
    with in_step(group):
        out = x.new_empty((sum(receive), *x.shape[1:]))
        row = math.prod(x.shape[1:])
        counts = [n * row for n in receive], [n * row for n in send]
        dist.all_to_all_single(out.view(-1), x.contiguous().view(-1), *counts, by_name(group))
    return out


@all_to_all_rows.register_fake
def _(x: Tensor, send: Sequence[int], receive: Sequence[int], group: str, verify: bool) -> Tensor:
    return x.new_empty((sum(receive), *x.shape[1:]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.send, ctx.receive, ctx.group, _ = inputs


def _send_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return all_to_all_rows(grad, ctx.receive, ctx.send, ctx.group, False), None, None, None, None


all_to_all_rows.register_autograd(_send_back, setup_context=_remember)
keep_in_order(torch.ops.seqfuse.all_to_all.default)
backward_only(all_to_all_rows)


def all_gather(
    x: Tensor, dim: int, sizes: Sequence[int], group: str, verify: bool = False
) -> Tensor:
    """Join the ranks' shards along `dim`. Its gradient is a reduce-scatter."""
    rows = x.movedim(dim, 0)
    copies = for_each_rank(rows, len(sizes))
    whole: Tensor = all_to_all_rows(copies, [rows.shape[0]] * len(sizes), sizes, group, verify)
    return whole.movedim(0, dim).contiguous()


def for_each_rank(rows: Tensor, ranks: int) -> Tensor:
    """`rows` once for each rank, as an all-to-all sends them in an all-gather."""
    return rows.expand(ranks, *rows.shape).flatten(0, 1)


def own_shard(x: Tensor, dim: int, sizes: Sequence[int], group: str) -> Tensor:
    rank = rank_and_size(group)[0]
    shard = x.narrow(dim, sum(sizes[:rank]), sizes[rank])
    return shard.clone(memory_format=torch.contiguous_format)  # a view would keep all of x alive


def reduce_scatter(x: Tensor, dim: int, sizes: Sequence[int], group: str) -> Tensor:
    """This rank's shard along `dim` of the sum over the ranks. Its gradient is a gather."""
    rank, ranks = rank_and_size(group)
    pieces: Tensor = all_to_all_rows(x.movedim(dim, 0), sizes, [sizes[rank]] * ranks, group, False)
    stacked = pieces.view(ranks, sizes[rank], *pieces.shape[1:])
    return stacked.sum(0, dtype=x.dtype).movedim(0, dim).contiguous()


def all_reduce(x: Tensor, group: str) -> Tensor:
    """The sum over the ranks, with the same bits on each: a reduce-scatter, then a gather."""
    sizes = chunk_sizes(x.numel(), rank_and_size(group)[1])
    return all_gather(reduce_scatter(x.flatten(), 0, sizes, group), 0, sizes, group).view(x.shape)


def swap_shards(x: Tensor, scatter_dim: int, gather_dim: int, group: str) -> Tensor:
    """Send equal piece r of `scatter_dim` to rank r, and join the arrivals along `gather_dim`."""
    ranks = rank_and_size(group)[1]
    pieces = x.unflatten(scatter_dim, (ranks, x.shape[scatter_dim] // ranks))
    pieces = pieces.movedim(scatter_dim, 0)
    arrived: Tensor = all_to_all_rows(pieces, [1] * ranks, [1] * ranks, group, False)
    return arrived.movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1).contiguous()


def _own_shard(x: Tensor, dim: int, sizes: Sequence[int], group: str, factor: float) -> Tensor:
    return own_shard(x, dim, sizes, group)


def _remember_shards(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *ctx.layout, ctx.factor = inputs


def _gather_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return all_gather(grad * ctx.factor, *ctx.layout), None, None, None, None


# Keeps this rank's shard. Backward gathers the shards' gradients and scales them by `factor`. It is
# an op: export drops an `autograd.Function`'s backward, and Dynamo fails on its symbolic sizes.
split_forward = torch.library.custom_op("seqfuse::own_shard", _own_shard, mutates_args=())
split_forward.register_fake(_own_shard)
split_forward.register_autograd(_gather_gradient, setup_context=_remember_shards)
backward_only(split_forward)


class GatherForward(torch.autograd.Function):
    """Gathers the shards. Backward keeps this rank's part of its own gradient and scales it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, sizes: tuple[int, ...], group: str, factor: float
    ) -> Tensor:
        ctx.layout, ctx.factor = (dim, sizes, group), factor
        return all_gather(x, dim, sizes, group).detach()  # not a view, so it may be changed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return own_shard(grad, *ctx.layout) * ctx.factor, None, None, None, None


class ReduceForward(torch.autograd.Function):
    """Sums over the ranks. Backward is the identity: the replicated result's loss counts once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        return all_reduce(x, group).detach()  # not a view, so it may be changed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None


class _ReduceBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: str, factor: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.factor = group, factor
        return tuple(t.view_as(t) for t in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = grads[0] if len(grads) == 1 else torch.cat([grad.flatten() for grad in grads])
        flat = flat if ctx.factor == 1 else flat * ctx.factor
        sums = all_reduce(flat, ctx.group).flatten().split([grad.numel() for grad in grads])
        return None, None, *(s.view(g.shape).to(g.dtype) for s, g in zip(sums, grads, strict=True))


def reduce_backward(values: Sequence[Any], group: str, factor: float = 1.0) -> list[Any]:
    """The same values. Backward sums and scales the tensors' gradients, in one all-reduce."""
    results = list(values)
    learned = [i for i, t in enumerate(results) if isinstance(t, Tensor) and t.requires_grad]
    if learned and torch.is_grad_enabled():
        views = _ReduceBackward.apply(group, factor, *(results[i] for i in learned))
        for i, view in zip(learned, views, strict=True):
            results[i] = view
    return results


def split(x: Tensor, dim: int, group: Group = None, sizes: Sequence[int] | None = None) -> Tensor:
    """This rank's shard of `x`, which every rank holds whole.

    Backward gathers the gradient and divides it by the number of ranks. If every rank computes the
    same loss after `gather`, the mean over ranks of any parameter's gradient is then the
    single-device one.

    Args:
        sizes: each rank's length along `dim`. By default they are those of `torch.chunk`, so the
            last shards may be shorter or empty.
    """
    name = name_of(group)
    dim, ranks = checked_axis(x, dim), rank_and_size(name)[1]
    sizes = chunk_sizes(x.shape[dim], ranks) if sizes is None else checked_sizes(sizes, ranks)
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"sizes {sizes} must add up to {x.shape[dim]}, the length of dim {dim}")
    shard: Tensor = split_forward(x, dim, sizes, name, 1 / ranks)
    return shard


def gather(x: Tensor, dim: int, group: Group = None, sizes: Sequence[int] | None = None) -> Tensor:
    """The ranks' shards, joined along `dim`, on every rank.

    Backward sums the ranks' gradients and keeps this rank's part. A DTensor brings its group and
    sizes along, and the result is a plain tensor of this rank's samples.

    Args:
        sizes: each rank's length along `dim`. Without them they are exchanged first; under
            `torch.compile` the shards must then be equal.
    """
    if is_dtensor(x):
        return _gather_dtensor(x, checked_axis(x, dim), group, sizes)
    name = name_of(group)
    rank, ranks = rank_and_size(name)
    peers = peers_of(name, sizes)
    with raising_together(peers):
        dim = checked_axis(x, dim)
        sizes = None if sizes is None else checked_sizes(sizes, ranks)
        if sizes is not None and sizes[rank] != x.shape[dim]:
            raise ValueError(
                f"sizes {sizes} give rank {rank} {sizes[rank]}, but x has {x.shape[dim]}"
            )
    if peers is not None and not torch.compiler.is_compiling():
        return exchange_and_gather(x, dim, name, sizes)
    return all_gather(x, dim, sizes or [x.shape[dim]] * ranks, name, verify=sizes is None)


def exchange_and_gather(
    x: Tensor, dim: int, group: str, given: Sequence[int] | None = None
) -> Tensor:
    """`all_gather` after a size exchange, which also compares the sizes that were `given`."""
    call = {"dim": dim, "the shape of x": shape_around(x.shape, dim), "the dtype of x": x.dtype}
    sizes, joins = exchange_sizes(group, (x.shape[dim], learning([x])), call | {"sizes": given})
    return guarded(all_gather(x, dim, sizes, group), joins)


def _gather_dtensor(x: Tensor, dim: int, group: Group, sizes: Sequence[int] | None) -> Tensor:
    layout = DTensorLayout.of("x", x, (None if dim == 0 else 0, dim))
    parallel, own = layout.sharding(None if group is None else SequenceParallel(group))
    if parallel is None:
        raise ValueError(f"x must be sharded on dim {dim}, got placements {layout.like.placements}")
    if sizes is not None and tuple(sizes) != own:
        raise ValueError(f"sizes must be the DTensor's {own}, got {sizes}")
    return gather(layout.local("x", x), dim, parallel.group, own)


def checked_axis(x: Tensor, dim: int, name: str = "dim") -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"{name} must be an int, got {dim!r}")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"{name} must be an axis of a tensor with {x.dim()} axes, got {dim}")
    return dim % x.dim()


def checked_sizes(sizes: Sequence[int], ranks: int, name: str = "sizes") -> tuple[int, ...]:
    if not isinstance(sizes, (list, tuple)) or not all(
        isinstance(size, (int, torch.SymInt, Integral)) for size in sizes
    ):
        raise TypeError(f"{name} must be a list or tuple of ints, got {sizes!r}")
    if len(sizes) != ranks or any(size < 0 for size in sizes):
        raise ValueError(f"{name} must be {ranks} lengths of at least 0, one per rank, got {sizes}")
    fit_int64(name, sizes)
    return tuple(sizes)
