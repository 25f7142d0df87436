"""Registers an attention op with `torch.library`, under an `autograd.Function`.

Forward and backward are one opaque op each, so `torch.compile` sees no graph break and cannot
reorder an exchange and the compute that hides it.

Under `mode="reduce-overhead"` Inductor records ops in CUDA graphs, unless they carry a tag. A tag
holds for all calls, so each op has two overloads: `default` is tagged, and `recordable` is not.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.ordering import keep_in_order
from seqfuse.derivatives import backward_only, no_second_derivative, transformed
from seqfuse.ops.autocast import without_autocast
from seqfuse.ops.options import EXTRAS_SCHEMA, OPTIONS_SCHEMA, Extras, Options
from seqfuse.ops.split_backward import Asked, Gradient, split_backward

Tensors = Sequence[Any]  # each a Tensor or None
LEARNED_EXTRAS = 3


class Outputs(NamedTuple):
    """What a forward op returns. Tensors that a call does not need are empty."""

    result: Tensor
    second: Tensor  # `attention`: the log-sum-exp. `attention_block`: empty
    stash: Tensor  # flat; whatever else the strategy keeps for backward
    stats: Tensor  # the same in float32
    sizes: Tensor  # the shard sizes, if they were exchanged


class Saved(NamedTuple):
    """What a backward op gets. Operands and outputs that it does not read are None."""

    cotangents: Tensors  # of `result` and `second`
    operands: Tensors
    outputs: Outputs
    extras: Extras
    options: Options
    key_shape: Sequence[int]  # of the second operand
    wanted: Sequence[bool]  # for each operand and learned extra
    later: Sequence[bool] = ()  # of those, the ones that may be returned as `Later`


Forward = Callable[[Tensors, Extras, Options], Outputs]
Backward = Callable[[Saved], Tensors]


class AttentionOp:
    """Calling it runs `forward`, or `fake` when tracing, and records `backward`.

    Args:
        operands: the schema of the op's own tensors.
        keep: from the operands and outputs, those that backward reads, and None for the others.
        gradient_like: for each operand, a fresh tensor like its gradient.
    """

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        forward: Forward,
        fake: Forward,
        keep: Callable[[Tensors, Outputs, Options], tuple[Tensors, Tensors]],
        backward: Backward,
        gradient_like: Backward,
    ) -> None:
        self._count, self._keep, self._eager_backward = len(operands), keep, backward
        self._outputs = len(Outputs._fields)
        shared = f"{EXTRAS_SCHEMA}, {OPTIONS_SCHEMA}"

        def run_forward(*arguments: Any) -> tuple[Tensor, ...]:
            with without_autocast(arguments[0]):
                # Detached, since autograd forbids changing a view that was made inside an op.
                inputs, extras, options = self._unflatten(arguments)
                return tuple(t.detach() for t in forward(inputs, extras, options.with_scale_read()))

        def run_backward(*arguments: Any) -> tuple[Tensor, ...]:
            with without_autocast(arguments[0]):
                return self._gradients(_with_scale_read(backward), arguments)

        self.run_forward, self.run_backward = run_forward, run_backward
        names = ["dsecond", *(operand.split()[1] for operand in operands), *Outputs._fields]
        saved = ", ".join(f"Tensor? {name}" for name in names)
        required = re.sub(r"=\w+", "", shared)  # defaults serve programs exported without them
        for overload, tags in (("", (torch.Tag.cudagraph_unsafe,)), (".recordable", ())):
            forward_op = torch.library.custom_op(
                f"seqfuse::{name}{overload}",
                run_forward,
                mutates_args=(),
                schema=f"({', '.join(operands)}, {shared}) -> {_tensors(self._outputs)}",
                tags=tags,
            )
            forward_op.register_fake(lambda *arguments: tuple(fake(*self._unflatten(arguments))))
            remember = partial(self._remember, recordable=bool(overload))
            forward_op.register_autograd(self._backward, setup_context=remember)
            backward_only(forward_op, saves="save")
            backward_op = torch.library.custom_op(
                f"seqfuse::{name}_backward{overload}",
                run_backward,
                mutates_args=(),
                schema=f"(Tensor dresult, {saved}, {required}, SymInt[] key_shape, bool[] wanted) "
                f"-> {_tensors(self._count + LEARNED_EXTRAS)}",
                tags=tags,
            )
            backward_op.register_fake(
                lambda *arguments: self._gradients(_with_extras(gradient_like), arguments)
            )
            no_second_derivative(backward_op)
        forwards, backwards = (getattr(torch.ops.seqfuse, n) for n in (name, f"{name}_backward"))
        self.forward_op, self.recordable_forward_op = forwards.default, forwards.recordable
        self.backward_op, self.recordable_backward_op = backwards.default, backwards.recordable
        for op in (self.forward_op, self.backward_op):
            keep_in_order(op, lambda arguments: arguments["group"] is not None)

    def __call__(self, operands: Tensors, extras: Extras, options: Options) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...]
        eager = not torch.compiler.is_compiling()
        if eager and transformed():  # the op sets `save` again, on each run that needs it
            outputs = self.forward_op(*operands, *extras, *options._replace(save=False))
        elif options.save and eager:
            outputs = _Function.apply(*operands, *extras, *options, self)
        elif not eager and _recordable(extras, options):
            outputs = self.recordable_forward_op(*operands, *extras, *options)
        else:  # the op carries the same backward, for the compiler and for export
            outputs = self.forward_op(*operands, *extras, *options)
        return outputs

    def _unflatten(self, arguments: Sequence[Any]) -> tuple[Tensors, Extras, Options]:
        end = self._count + len(Extras._fields)
        extras = Extras(*arguments[self._count : end])
        return arguments[: self._count], extras, Options(*arguments[end:])

    def _remember(
        self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], recordable: bool = False
    ) -> None:
        ctx.recordable = recordable
        operands, extras, ctx.options = self._unflatten(inputs)
        ctx.key_shape = operands[1].shape
        operands, outputs = self._keep(operands, Outputs(*output), ctx.options)
        ctx.save_for_backward(*operands, *outputs, *extras)
        made = Outputs(*output)
        constant = [made.stash, made.sizes, *[made.second] * (not ctx.options.return_lse)]
        # Where no operand is kept, `stats` leads a second derivative to its refusal, not to zero.
        ctx.mark_non_differentiable(*constant, *[made.stats] * (operands[0] is not None))
        ctx.set_materialize_grads(False)
        ctx.result_like = output[0].shape, output[0].dtype, output[0].device

    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = cotangents[0], cotangents[1] if ctx.options.return_lse else None

        def compute(asked: Asked) -> Sequence[Gradient]:
            dresult, dsecond = given
            if dresult is None:
                shape, dtype, device = ctx.result_like
                dresult = torch.zeros(shape, dtype=dtype, device=device)
            # Attention's backward runs only once, so it also gives what a later pass may want.
            wanted = [now or later for now, later in zip(*asked, strict=True)]
            arguments = dresult, dsecond, *ctx.saved_tensors, *ctx.options, ctx.key_shape, wanted
            if not any(asked.later):
                op = self.recordable_backward_op if ctx.recordable else self.backward_op
                return op(*arguments)
            with without_autocast(dresult):  # an op could not return what is left to do
                return self._eager_backward(self._saved(arguments)._replace(later=asked.later))

        count = self._count + LEARNED_EXTRAS
        grads = split_backward(ctx, given, count, compute, keep_all=True)
        return *grads, *(None,) * (len(ctx.needs_input_grad) - count)

    def _saved(self, arguments: Sequence[Any]) -> Saved:
        start = 2 + self._count
        end = start + self._outputs
        operands, extras, options = self._unflatten((*arguments[2:start], *arguments[end:-2]))
        outputs = Outputs(*arguments[start:end])
        return Saved(arguments[:2], operands, outputs, extras, options, *arguments[-2:])

    def _gradients(self, backward: Backward, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        """An op cannot return None, so a gradient that is not wanted is an empty tensor."""
        saved = self._saved(arguments)
        return tuple(
            grad.detach() if want else arguments[0].new_empty(0)
            for grad, want in zip(backward(saved), saved.wanted, strict=True)
        )


class _Function(torch.autograd.Function):
    """The last argument is the `AttentionOp`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, ctx.op = arguments
        outputs: tuple[Tensor, ...] = ctx.op.forward_op(*inputs)
        ctx.op._remember(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op: AttentionOp = ctx.op
        return op._backward(ctx, *cotangents)


def _recordable(extras: Extras, options: Options) -> bool:
    """Whether replaying the call's launches repeats it, whatever values its tensors have by then.

    Not if it talks to other ranks, or if the host reads a varying scale or the key lengths: it
    does for those on the CPU, and `flash` does for all.
    """
    lengths = extras.key_lengths
    reads_lengths = lengths is not None and (lengths.is_cpu or options.backend == "flash")
    return options.group is None and not reads_lengths and options.varying_scale is None


def _with_scale_read(backward: Backward) -> Backward:
    return lambda saved: backward(saved._replace(options=saved.options.with_scale_read()))


def _with_extras(gradient_like: Backward) -> Backward:
    def fake(saved: Saved) -> Tensors:
        learned = saved.extras[:LEARNED_EXTRAS]
        return *gradient_like(saved), *(t if t is None else t.new_empty(t.shape) for t in learned)

    return fake


def _tensors(count: int) -> str:
    return "(" + ", ".join(["Tensor"] * count) + ")"
