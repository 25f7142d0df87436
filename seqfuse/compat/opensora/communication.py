"""Open-Sora's process-group registry and communication helpers. Shards must be equal."""

import torch.distributed as dist
from torch import Tensor

from seqfuse.comm import collectives
from seqfuse.comm.group import Group, SequenceParallel, name_of, rank_and_size

_parallel: SequenceParallel | None = None


def set_sequence_parallel_group(group: Group) -> None:
    """Set the group that the parallel modules look up on each call. None unsets it."""
    global _parallel
    _parallel = None if group is None else SequenceParallel(group)


def get_sequence_parallel_group() -> Group:
    return None if _parallel is None else _parallel.group


def current_parallel() -> SequenceParallel | None:
    """The registered sequence parallelism, or None if this is the only rank."""
    if _parallel is None and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            "the sequence-parallel group is not set: call set_sequence_parallel_group(group) first"
        )
    return _parallel


def split_forward_gather_backward(
    input_: Tensor, process_group: Group, dim: int, grad_scale: str | float | None = 1.0
) -> Tensor:
    """Keep this rank's part of `dim`. `grad_scale` is "up" (times P), "down" or the default."""
    group = name_of(process_group)
    dim, ranks = collectives.checked_axis(input_, dim), rank_and_size(group)[1]
    sizes = (_equal_part(input_, dim, ranks),) * ranks
    factor = _factor(grad_scale, ranks)
    shard: Tensor = collectives.split_forward(input_, dim, sizes, group, factor)
    return shard


def gather_forward_split_backward(
    input_: Tensor, process_group: Group, dim: int, grad_scale: str | float | None = None
) -> Tensor:
    """Join the ranks' parts along `dim`. Backward keeps this rank's part, and sums nothing."""
    group = name_of(process_group)
    dim, ranks = collectives.checked_axis(input_, dim), rank_and_size(group)[1]
    sizes, factor = (input_.shape[dim],) * ranks, _factor(grad_scale, ranks)
    whole: Tensor = collectives.GatherForward.apply(input_, dim, sizes, group, factor)
    return whole


def all_to_all(
    input_: Tensor, process_group: Group, scatter_dim: int = 2, gather_dim: int = 1
) -> Tensor:
    """Send part r of `scatter_dim` to rank r, and join the arrivals along `gather_dim`."""
    group = name_of(process_group)
    scatter_dim = collectives.checked_axis(input_, scatter_dim, "scatter_dim")
    gather_dim = collectives.checked_axis(input_, gather_dim, "gather_dim")
    _equal_part(input_, scatter_dim, rank_and_size(group)[1])
    return collectives.swap_shards(input_, scatter_dim, gather_dim, group)


def _equal_part(x: Tensor, dim: int, ranks: int) -> int:
    if x.shape[dim] % ranks:
        raise ValueError(
            f"input_ has length {x.shape[dim]} along dim {dim}, which {ranks} ranks do not "
            "divide: use seqfuse.split and seqfuse.gather for uneven shards"
        )
    return x.shape[dim] // ranks


def _factor(grad_scale: str | float | None, ranks: int) -> float:
    if grad_scale == "up":
        return float(ranks)
    if grad_scale == "down":
        return 1 / ranks
    if grad_scale is None or grad_scale == 1:
        return 1.0
    raise ValueError(f"grad_scale must be 'up', 'down', 1.0 or None, got {grad_scale!r}")
