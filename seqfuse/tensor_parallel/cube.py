"""Matmuls and vector ops on tensors that are sharded over three groups at once.

The groups are the axes of a cube of ranks. Each gradient has its tensor's layout, and is the exact
global one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from seqfuse.comm import collectives
from seqfuse.comm.group import existing_group, rank_and_size
from seqfuse.core import checks
from seqfuse.core.autocast import autocast, without_autocast
from seqfuse.zero_bubble.layer_gradients import as_rows
from seqfuse.zero_bubble.split_backward import Asked, Gradient, Later, split_backward

AXES = ("output", "input", "weight")  # rank = weight + depth·input + depth²·output


def cube_mesh(depth: int) -> DeviceMesh:
    """The world as a mesh with the axes `AXES`. Every rank must call it."""
    checks.positive_int("depth", depth)
    existing_group(None)
    if dist.get_world_size() != depth**3:
        raise ValueError(
            f"depth {depth} needs {depth**3} ranks, but the world has {dist.get_world_size()}"
        )
    device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
    return init_device_mesh(device, (depth,) * 3, mesh_dim_names=AXES)


class Cut(NamedTuple):
    """A tensor's axis `dim` lies in equal pieces on the ranks of `group`."""

    dim: int
    group: str

    def gather(self, shard: Tensor) -> Tensor:
        sizes = (shard.shape[self.dim],) * rank_and_size(self.group)[1]
        return collectives.all_gather(shard, self.dim, sizes, self.group)

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        ranks = rank_and_size(self.group)[1]
        sizes = (partial.shape[self.dim] // ranks,) * ranks
        return collectives.reduce_scatter(partial, self.dim, sizes, self.group).detach()

    def whole_shape(self, name: str, shard: Tensor) -> list[int]:
        shape = list(shard.shape)
        shape[collectives.checked_axis(shard, self.dim, name)] *= rank_and_size(self.group)[1]
        return shape


PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "AB": lambda a, b: a @ b,
    "ABT": lambda a, b: a @ b.T,
    "ATB": lambda a, b: as_rows(a).T @ as_rows(b),
}
# For each operand's gradient: the product, and whether the cotangent is its first factor.
GRADIENTS = {
    "AB": (("ABT", True), ("ATB", False)),
    "ABT": (("AB", True), ("ATB", True)),
    "ATB": (("ABT", False), ("AB", False)),
}


def matmul(form: str, a: Tensor, b: Tensor, cuts: tuple[Cut, Cut, Cut]) -> Tensor:
    """Gather `a` and `b`, multiply them as one of `PRODUCTS`, and reduce-scatter the result.

    `cuts` are those of `a`, `b` and the result. Only the shards are kept for backward.
    """
    a, b = autocast(a), autocast(b)
    checks.tensor("A", a)
    checks.tensor("B", b, a)
    left, right = cuts[0].whole_shape("input_dim", a), cuts[1].whole_shape("weight_dim", b)
    if form == "ATB":
        fits, shape = len(left) >= 2 and left[:-1] == right[:-1], [left[-1], right[-1]]
    else:
        inner = 0 if form == "AB" else -1
        fits = len(left) >= 2 and len(right) == 2 and left[-1] == right[inner]
        shape = [*left[:-1], right[-1 - inner]]
    if not fits:
        raise ValueError(
            f"A {tuple(a.shape)} and B {tuple(b.shape)} have the shapes {tuple(left)} and "
            f"{tuple(right)} once gathered, which cannot be multiplied as {form}"
        )
    dim, ranks = cuts[2].dim, rank_and_size(cuts[2].group)[1]
    if not checks.is_int(dim) or not -len(shape) <= dim < len(shape):
        raise ValueError(f"output_dim must be an axis of the product {tuple(shape)}, got {dim!r}")
    if shape[dim] % ranks:
        raise ValueError(
            f"the product {tuple(shape)} must be divisible by {ranks} ranks along output_dim {dim}"
        )
    return _Matmul.apply(a, b, form, cuts)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, form: str, cuts: tuple[Cut, ...]) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.form, ctx.cuts = form, cuts
        with without_autocast(a):
            product = PRODUCTS[form](cuts[0].gather(a), cuts[1].gather(b))
        return cuts[2].reduce_scatter(product)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the 3D matmuls have no second derivative (create_graph)")
        cuts, forms = ctx.cuts, GRADIENTS[ctx.form]

        def gradient_of(index: int) -> Callable[[Tensor, Tensor], Tensor]:
            def gradient(whole: Tensor, shard: Tensor) -> Tensor:
                (form, first), other = forms[index], cuts[1 - index].gather(shard)
                product = PRODUCTS[form](*((whole, other) if first else (other, whole)))
                return cuts[index].reduce_scatter(product)

            return gradient

        def compute(asked: Asked) -> list[Gradient]:
            whole, shards = cuts[2].gather(grad), ctx.saved_tensors
            return [Later(gradient_of(index), whole, shards[1 - index]) for index in (0, 1)]

        return *split_backward(ctx, [grad], 2, compute), None, None


def vector_for(x: Tensor, block: Tensor, across: str, along: str, source: int) -> Tensor:
    """The entries of a vector that belong to the last axis of `x`.

    Rank `source` of the group `across` holds the true `block`, and only there it gets a gradient.
    The blocks of the group `along` make up the result.
    """
    checks.tensor("input_", x)
    checks.tensor("bias", block, x, same_dtype=False)
    ranks = rank_and_size(along)[1]
    if x.dim() == 0 or block.dim() != 1 or block.shape[0] * ranks != x.shape[-1]:
        raise ValueError(
            f"bias must be a vector with 1/{ranks} of the last axis of input_ {tuple(x.shape)}, "
            f"got shape {tuple(block.shape)}"
        )
    return Cut(0, along).gather(_Broadcast.apply(block, across, source))


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Tensor, group: str, source: int) -> Tensor:
        rank, ranks = rank_and_size(group)
        ctx.group, ctx.owner = group, rank == source
        ctx.sizes = [block.shape[0] if other == source else 0 for other in range(ranks)]
        return collectives.all_gather(block[: ctx.sizes[rank]], 0, ctx.sizes, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = collectives.reduce_scatter(grad, 0, ctx.sizes, ctx.group)
        return total if ctx.owner else None, None, None


def sum_over(x: Tensor, dim: int, group: str, keepdim: bool = False) -> Tensor:
    """The sum over an axis that is sharded over `group`. The replicas' cotangents add up."""
    checks.flag("keepdim", keepdim)
    dim = collectives.checked_axis(x, dim)
    return collectives.all_reduce(x.sum(dim, keepdim), group)
