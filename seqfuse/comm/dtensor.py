"""Takes DTensor arguments apart: the local shard is attended, and the result is wrapped alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.group import SequenceParallel, same_ranks
from seqfuse.core.tensors import is_dtensor
from seqfuse.layout.shards import chunk_sizes


def distribute_like(whole: Tensor, like: Any) -> Tensor:
    """`whole`, which every rank holds, with the placements of `like` if that is a DTensor."""
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


class DTensorLayout(NamedTuple):
    """How a DTensor lies on its mesh. Axis 0 is the batch, and the grid's axes follow."""

    like: Any  # the DTensor
    dims: tuple[int | None, ...]  # the tensor's dim for each axis
    axes: tuple[int | None, ...]  # the axis that each dim of the mesh shards; None replicates

    @staticmethod
    def of(name: str, x: Any, dims: Sequence[int | None]) -> "DTensorLayout":
        axes: list[int | None] = []
        for placement in x.placements:
            if placement.is_replicate():
                axes.append(None)
            elif type(placement).__name__ == "Shard" and placement.dim % x.dim() in dims:
                axes.append(list(dims).index(placement.dim % x.dim()))
            else:
                raise ValueError(
                    f"{name} may be sharded on its batch and on one grid axis, got placements "
                    f"{x.placements}: redistribute it"
                )
        if len([axis for axis in axes if axis]) > 1:
            raise ValueError(
                f"one dim of the mesh may shard the grid of {name}, got placements {x.placements}"
            )
        return DTensorLayout(x, tuple(dims), tuple(axes))

    def sharding(
        self, parallel: SequenceParallel | None
    ) -> tuple[SequenceParallel | None, tuple[int, ...] | None]:
        """The call's `SequenceParallel` and shard sizes, both None if no grid axis is sharded.

        A given `parallel` must fit the placements.
        """
        mesh, placements = self.like.device_mesh, self.like.placements
        for mesh_dim, axis in enumerate(self.axes):
            if axis:
                own = SequenceParallel(mesh.get_group(mesh_dim), axis)
                given = own if parallel is None else parallel
                if given.dim != axis or not same_ranks(given.group_name, own.group_name):
                    raise ValueError(
                        f"parallel must have dim={axis} and the ranks of mesh dim {mesh_dim}, to "
                        f"fit the placements {placements}; got {parallel}"
                    )
                return given, chunk_sizes(self.like.shape[self.dims[axis]], mesh.size(mesh_dim))
        if parallel is not None:
            raise ValueError(f"parallel needs a shard of the grid, got placements {placements}")
        return None, None

    def local(self, name: str, x: Any) -> Tensor:
        """The shard of a tensor that must lie as this one does."""
        mesh, placements = self.like.device_mesh, self.like.placements
        if not is_dtensor(x) or (x.device_mesh, x.placements) != (mesh, placements):
            got = x.placements if is_dtensor(x) else "no DTensor"
            raise ValueError(f"{name} must have the mesh and placements {placements}, got {got}")
        return x.to_local()

    def whole(self, name: str, x: Any, batched: bool = False) -> Any:
        """The local tensor of an operand that no rank has only some tokens of, such as a weight.

        As a DTensor, it gets a gradient that DTensor knows to sum over the shards. If it is
        `batched`, its samples lie as the input's do.
        """
        if not is_dtensor(x):
            return x
        from torch.distributed.tensor import Partial, Replicate, Shard

        wanted = tuple(Shard(0) if batched and axis == 0 else Replicate() for axis in self.axes)
        if (x.device_mesh, x.placements) != (self.like.device_mesh, wanted):
            raise ValueError(
                f"{name} must be a plain tensor, or have the placements {wanted} on the input's "
                f"mesh; got {x.placements}"
            )
        pairs = zip(wanted, self.axes, strict=True)
        summed = [p if axis is None or p.is_shard() else Partial() for p, axis in pairs]
        return x.to_local(grad_placements=summed)

    def wrap(self, local: Tensor, dims: Sequence[int | None] | None = None) -> Tensor:
        """A result as a DTensor. `dims` are its own dim for each axis, if they differ."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        shape, strides = list(local.shape), [1]
        placements: list[Any] = []
        for axis in self.axes:
            dim = None if axis is None else (dims or self.dims)[axis]
            placements.append(Replicate() if dim is None else Shard(dim))
            if axis is not None and dim is not None:
                shape[dim] = self.like.shape[self.dims[axis]]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        mesh, stride = self.like.device_mesh, tuple(strides)
        return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
