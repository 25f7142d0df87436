"""Parameters that hold one rank's shard, and know it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from seqfuse.comm.collectives import all_gather, all_reduce, own_shard
from seqfuse.comm.group import by_name, rank_and_size
from seqfuse.core.tensors import is_ordinary
from seqfuse.core.torch_internals import has_hooks
from seqfuse.lazy.context import LazyTensor, materialize_tensors


class Sharding(NamedTuple):
    """Rank r of `group` holds `sizes[r]` entries along `dim`."""

    dim: int
    sizes: tuple[int, ...]
    group: str

    def same_as(self, other: "Sharding") -> bool:
        return self[:2] == other[:2] and by_name(self.group) is by_name(other.group)

    def whole_shape(self, shard: Tensor) -> tuple[int, ...]:
        return (*shard.shape[: self.dim], sum(self.sizes), *shard.shape[self.dim + 1 :])

    def shard_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        own = self.sizes[rank_and_size(self.group)[0]]
        return (*whole[: self.dim], own, *whole[self.dim + 1 :])

    def cut(self, whole: Tensor) -> Tensor:
        return own_shard(whole.detach(), *self)

    def join(self, shard: Tensor) -> Tensor:
        """The whole tensor, from every rank's `shard`. All ranks must call it."""
        return all_gather(shard.detach(), *self)


def sharding_of(tensor: object) -> Sharding | None:
    return getattr(tensor, "seqfuse_sharding", None)


def is_distributed_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter that holds only this rank's shard."""
    return sharding_of(tensor) is not None


def mark(parameter: Tensor | None, sharding: Sharding | None) -> None:
    if parameter is not None and sharding is not None:
        vars(parameter)["seqfuse_sharding"] = sharding


def check_parameter(
    name: str, parameter: Tensor, shape: tuple[int, ...], sharding: Sharding | None
) -> None:
    """Raises unless `shard_in_place` can turn it into that shard of a tensor of `shape`."""
    plain = is_ordinary(parameter) or isinstance(parameter, LazyTensor)
    if not (isinstance(parameter, nn.Parameter) and plain and parameter.is_floating_point()):
        raise TypeError(
            f"{name} must be a floating-point torch.nn.Parameter, and not quantised, pruned, "
            f"parametrized or a DTensor; got {type(parameter).__name__}"
        )
    present = sharding_of(parameter)
    whole = tuple(parameter.shape) if present is None else present.whole_shape(parameter)
    if whole != shape:
        raise ValueError(f"{name} must have shape {shape}, got {whole}")
    if present is not None and (sharding is None or not present.same_as(sharding)):
        raise ValueError(
            f"{name} is already sharded in another way: as {present.sizes} along axis "
            f"{present.dim}, over its own group"
        )


def check_linear(name: str, linear: nn.Module, called: bool = False) -> None:
    """Raises unless `linear` only multiplies and adds. Hooks are fine if it will be `called`."""
    if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
        kind = f"{type(linear).__module__}.{type(linear).__name__}"
        raise TypeError(
            f"{name} must be a plain torch.nn.Linear, got {kind}: merge a LoRA adapter, or "
            "dequantise, first"
        )
    if not called and ("forward" in linear.__dict__ or has_hooks(linear)):
        raise TypeError(f"{name} has hooks or a replaced forward, which would be lost: remove them")


def shard_in_place(parameter: Tensor | None, sharding: Sharding | None) -> None:
    """Make a lazy parameter real, and keep only this rank's shard of it and of its gradient."""
    materialize_tensors([parameter])
    if parameter is None or sharding is None or is_distributed_tensor(parameter):
        return
    grad, parameter.grad, shard = parameter.grad, None, sharding.cut(parameter)
    # Only a change of dtype makes autograd forget the old shape while an earlier graph is alive.
    parameter.data = shard.new_empty(0, dtype=torch.complex64)
    parameter.data = shard
    parameter.grad = None if grad is None else sharding.cut(grad)
    mark(parameter, sharding)


def sum_gradient_over(parameter: Tensor, group: str | None) -> None:
    """From now on, sum the gradient of a replicated parameter over `group`, once. None stops."""
    owner, hook = vars(parameter).pop("seqfuse_summed", (None, None))
    if owner == id(parameter):  # a copy has no hooks, even where it has the attributes
        (parameter._backward_hooks or {}).pop(hook, None)
    if group is not None and parameter.requires_grad:
        handle = parameter.register_hook(unserializable_hook(lambda grad: all_reduce(grad, group)))
        vars(parameter)["seqfuse_summed"] = id(parameter), handle.id
