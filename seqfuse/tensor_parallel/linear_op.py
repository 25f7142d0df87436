"""The op behind the tensor-parallel linears: a matmul together with its collective.

Forward and backward are one opaque op each, so `torch.compile` cannot undo the overlap.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm import agreement
from seqfuse.comm.agreement import exchange_sizes, shape_around
from seqfuse.comm.group import WORLD, rank_and_size
from seqfuse.comm.in_step import in_step
from seqfuse.comm.joining import learning
from seqfuse.comm.ordering import keep_in_order
from seqfuse.core.autocast import without_autocast
from seqfuse.core.derivatives import backward_only, no_second_derivative, transformed
from seqfuse.core.records import replaced
from seqfuse.core.torch_internals import is_exporting
from seqfuse.tensor_parallel.collective_matmul import Affine, CollectiveMatmul, Meanwhile
from seqfuse.zero_bubble.layer_gradients import as_rows, bias_gradient, weight_gradient
from seqfuse.zero_bubble.split_backward import Asked, Gradient, Later, split_backward
from seqfuse.zero_bubble.weight_grad_store import WeightGradStore

# What happens around the matmul in forward, and therefore in backward.
ADJOINT = {
    "local": "local",
    "replicated": "all_reduce",
    "all_reduce": "replicated",
    "gather": "scatter",
    "scatter": "gather",
}


class LinearPlan(NamedTuple):
    """How a linear layer communicates. The default is not at all."""

    collective: str = "local"
    group: str = WORLD
    dim: int = 0  # the sequence axis, for "gather" and "scatter"
    sizes: Sequence[int] | None = None  # each rank's length along it
    chunks: int | None = None
    ring: bool = False  # in forward
    verify: bool = False  # that the ranks' inputs have one shape
    keep: bool = True  # the gathered input, for a parameter's gradient

    @property
    def peers(self) -> str | None:
        return None if self.collective == "local" else self.group

    def reversed(self) -> "LinearPlan":
        return LinearPlan(ADJOINT[self.collective], self.group, self.dim, self.sizes, self.chunks)


PLAN_SCHEMA = (
    "str collective, str group, int dim, SymInt[]? sizes, int? chunks, bool ring, bool verify, "
    "bool keep"
)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, plan: LinearPlan, deferred: Tensor | None = None
) -> Tensor:
    """`x·weightᵀ + bias` under `plan`, on checked operands of one dtype.

    Args:
        deferred: the parameter behind `weight`, if its gradient is left to `WeightGradStore`.
    """
    if plan.collective == "local" and deferred is None:
        return torch.nn.functional.linear(x, weight, bias)
    learns = weight.requires_grad and torch.is_grad_enabled()
    plan = replaced(plan, keep=learns or is_exporting())
    apply: Callable[..., tuple[Tensor, ...]] = _Function.apply
    if torch.compiler.is_compiling():
        if deferred is None:  # the op carries the same backward
            return _forward_op(x, weight, bias, *plan)[0]
        # The store is Python state, so this layer runs eagerly.
        apply = torch.compiler.disable(apply)
    elif deferred is None and transformed():  # the op sets `keep` again, on each run that needs it
        return _forward_op(x, weight, bias, *plan._replace(keep=False))[0]
    return apply(x, weight, bias, *plan, [deferred])[0]


def agree(x: Tensor, plan: LinearPlan) -> list[tuple[int, ...]]:
    """Every rank's length along the sequence, and whether it will send x's gradient.

    All raise if their plans differ, or their inputs in anything but a shard's length.
    """
    sharded = plan.dim if plan.collective == "gather" else -1
    call = {"sequence_dim": plan.dim, "the shape of x": shape_around(x.shape, sharded)}
    call |= {"dtype": x.dtype, "chunks": plan.chunks, "ring": plan.ring, "layer": plan.collective}
    if plan.verify:
        call["the length of x (compiled, uneven shards need shard_sizes)"] = x.shape[plan.dim]
    call["shard_sizes"] = plan.sizes and list(plan.sizes)
    return exchange_sizes(plan.group, (x.shape[plan.dim], learning([x])), call)


def _outputs(x: Tensor, features: int, plan: LinearPlan) -> tuple[Tensor, Tensor]:
    """Room for the result, and for the gathered `x` if that is kept."""
    shape = list(x.shape[:-1])
    if plan.sizes is not None:
        own = plan.sizes[rank_and_size(plan.group)[0]]
        shape[plan.dim] = sum(plan.sizes) if plan.collective == "gather" else own
    whole = (*shape, x.shape[-1]) if plan.collective == "gather" and plan.keep else (0,)
    return x.new_empty((*shape, features)), x.new_empty(whole)


def _product(
    x: Tensor, layer: Affine, plan: LinearPlan, meanwhile: Meanwhile = None
) -> tuple[Tensor, Tensor]:
    """`_outputs`, filled. `meanwhile` hides the reduction of a plan that has one."""
    y, whole = _outputs(x, layer.weight.shape[0], plan)
    if plan.sizes is None:
        source, target = as_rows(x)[None], as_rows(y)[None]
        if plan.collective == "all_reduce":
            CollectiveMatmul(plan.group, plan.chunks).matmul_all_reduce(
                source, layer, target, meanwhile
            )
        else:
            layer.apply(source.contiguous(), target)
        return y, whole

    def folded(t: Tensor) -> Tensor:
        return t.reshape(t.shape[: plan.dim].numel(), t.shape[plan.dim : -1].numel(), t.shape[-1])

    ranks, source = CollectiveMatmul(plan.group, plan.chunks), folded(x).contiguous()
    rows = [size * math.prod(x.shape[plan.dim + 1 : -1]) for size in plan.sizes]
    if plan.collective == "gather":
        gather = ranks.ring_gather_matmul if plan.ring else ranks.gather_matmul
        gather(source, layer, rows, folded(whole) if plan.keep else None, folded(y))
    elif plan.ring:
        ranks.ring_matmul_scatter(source, layer, rows, folded(y))
    else:
        ranks.matmul_scatter(source, layer, rows, folded(y), meanwhile)
    return y, whole


def _run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor]:
    plan = LinearPlan(*fields)
    if plan.verify or (agreement.DEBUG and plan.peers is not None):
        agree(x, plan)
    with in_step(plan.peers), without_autocast(x):
        return _product(x, Affine(weight, bias), plan)


def _run_backward(
    dy: Tensor, x: Tensor | None, weight: Tensor, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    """The gradients of x, the weight and the bias, empty unless `wanted`; then the gathered dy."""
    plan, dy = LinearPlan(*fields), dy.contiguous()
    dx, dweight, dbias, whole = (dy.new_empty(0) for _ in range(4))

    def parameters() -> None:
        nonlocal dweight, dbias
        rows = as_rows(whole if plan.collective == "gather" else dy)
        if wanted[1] and x is not None:
            dweight = weight_gradient(as_rows(x), rows)
        if wanted[2]:
            dbias = bias_gradient(rows)

    hides = wanted[0] and plan.collective in ("scatter", "all_reduce")
    with in_step(plan.peers), without_autocast(dy):
        if wanted[0]:
            dx, whole = _product(dy, Affine(weight.T, None), plan, parameters if hides else None)
        elif plan.collective == "gather":
            whole = _product(dy, Affine(weight.T[:0], None), plan)[1]
        if not hides:
            parameters()
    return dx, dweight, dbias, whole


def _fake_backward(
    dy: Tensor, x: Tensor | None, weight: Tensor, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    dx, whole = _outputs(dy, weight.shape[1], LinearPlan(*fields))
    shapes = zip((dx.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    return *(dy.new_empty(shape if want else (0,)) for shape, want in shapes), whole


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, _, *fields = inputs
    ctx.plan, ctx.deferred = LinearPlan(*fields), None
    whole = output[1] if ctx.plan.collective == "gather" else x
    ctx.save_for_backward(whole if ctx.needs_input_grad[1] else None, weight)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.result_shape = output[0].shape


def _backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    plan, deferred = ctx.plan.reversed()._replace(keep=any(ctx.needs_input_grad[1:3])), ctx.deferred

    def store(x: Tensor, dy: Tensor) -> None:
        WeightGradStore.put(x, dy, deferred, weight_gradient)

    def compute(asked: Asked) -> list[Gradient]:
        x, weight = ctx.saved_tensors
        given = weight.new_zeros(ctx.result_shape) if dy is None else dy  # the others wait for it
        wanted = [asked.now[0], asked.now[1] and deferred is None, asked.now[2]]
        *grads, whole = _backward_op(given, x, weight, wanted, *plan)
        found: list[Gradient] = [g if want else None for g, want in zip(grads, wanted, strict=True)]
        given = whole if plan.collective == "gather" else given
        if asked.later[1] or (asked.now[1] and deferred is not None):
            function = weight_gradient if deferred is None else store
            found[1] = Later(function, as_rows(x), as_rows(given))
        if asked.later[2]:
            found[2] = Later(bias_gradient, as_rows(given))
        return found

    return *split_backward(ctx, [dy], 3, compute), *(None,) * (len(ctx.needs_input_grad) - 3)


class _Function(torch.autograd.Function):
    """The linear op's backward, for eager calls.

    The last argument holds the deferred parameter, in a list to keep it from autograd.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = _forward_op(*arguments[:-1])
        _remember(ctx, arguments[:-1], outputs)
        (ctx.deferred,) = arguments[-1]
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *cotangents)


_forward_op = torch.library.custom_op(
    "seqfuse::parallel_linear",
    _run_forward,
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, {PLAN_SCHEMA}) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_forward_op.register_fake(
    lambda x, weight, bias, *plan: _outputs(x, weight.shape[0], LinearPlan(*plan))
)
_forward_op.register_autograd(_backward, setup_context=_remember)
backward_only(_forward_op, saves="keep", learned=["weight"])
_backward_op = torch.library.custom_op(
    "seqfuse::parallel_linear_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor dy, Tensor? x, Tensor weight, bool[] wanted, {PLAN_SCHEMA}) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_backward_op.register_fake(_fake_backward)
for _op in (torch.ops.seqfuse.parallel_linear, torch.ops.seqfuse.parallel_linear_backward):
    keep_in_order(_op.default, lambda arguments: arguments["collective"] != "local")
no_second_derivative(_backward_op)
