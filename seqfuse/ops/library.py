"""Registers an attention op with `torch.library`, and gives it its backward.

Forward and backward are one opaque op each, so `torch.compile` sees no graph break and cannot
reorder an exchange and the compute that hides it. An eager call that nothing watches skips the
dispatcher in both directions (see `eager.py`).

Under `mode="reduce-overhead"` Inductor records ops in CUDA graphs, unless they carry a tag. A tag
holds for all calls, so each op has two overloads: `default` is tagged, and `recordable` is not.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import peers_of, raising_together
from seqfuse.comm.in_step import in_step
from seqfuse.comm.ordering import keep_in_order
from seqfuse.core.autocast import without_autocast
from seqfuse.core.derivatives import backward_only, no_second_derivative, transformed
from seqfuse.core.dtypes import wide
from seqfuse.core.torch_internals import below_autograd
from seqfuse.ops import eager, fakes
from seqfuse.ops.backends import selection
from seqfuse.ops.call import Call, Shapes, prepare
from seqfuse.ops.options import (
    LEARNED,
    Options,
    features_of,
    learned_of,
    schema,
    tensors_of,
    with_tensors,
    without_tensors,
)
from seqfuse.ops.shard_sizes import exchanged_sizes, sizes_as_tensor, sizes_from_tensor
from seqfuse.zero_bubble.split_backward import Asked, Gradient, split_backward

Tensors = Sequence[Any]  # each a Tensor or None
_LEARNED_PLACES = [Options._fields.index(name) for name in LEARNED]


class Outputs(NamedTuple):
    """What a forward op returns. One that a call does not need is None, or in the op empty."""

    result: Any
    extra: Any = None  # the log-sum-exp of `attention`, or the context's result of a joint layer
    activations: Any = None  # flat; whatever else the strategy keeps for backward
    statistics: Any = None  # the same in float32
    sizes: Any = None  # the shard sizes, if they were exchanged


class Saved(NamedTuple):
    """What backward gets. Operands and outputs that it does not read are None."""

    cotangents: Tensors  # of `result` and `extra`
    operands: Tensors
    outputs: Outputs
    options: Options
    key_shape: Sequence[int]  # of the second operand
    wanted: Sequence[bool]  # for each operand and learned option
    later: Sequence[bool] = ()  # of those, the ones that may be returned as `Later`

    @property
    def wanted_biases(self) -> tuple[bool, bool]:
        """Whether the gradient of the bias is wanted, and that of the relative bias."""
        options = self.wanted[len(self.operands) :]
        return options[LEARNED.index("bias")], options[LEARNED.index("relative_bias")]


class AttentionOp(ABC):
    """Calling it runs `forward` through the dispatcher, or its fake when tracing.

    Args:
        operands: the schema of each of the op's own tensors.
    """

    def __init__(self, name: str, operands: Sequence[str]) -> None:
        self.operand_names = [operand.split()[1] for operand in operands]
        self._count = len(operands)
        # The places of the op's arguments that get a gradient.
        self._slots = [*range(self._count), *(self._count + place for place in _LEARNED_PLACES)]
        for overload, tags in (("", (torch.Tag.cudagraph_unsafe,)), (".recordable", ())):
            forward_op = torch.library.custom_op(
                f"seqfuse::{name}{overload}",
                self.run_forward,
                mutates_args=(),
                schema=f"({', '.join(operands)}, {schema(defaults=True)}) "
                f"-> {_tensors(len(Outputs._fields))}",
                tags=tags,
            )
            forward_op.register_fake(self._fake_forward)
            remember = partial(self._remember_arguments, recordable=bool(overload))
            forward_op.register_autograd(self._differentiate, setup_context=remember)
            backward_only(forward_op, saves="save")

            backward_op = torch.library.custom_op(
                f"seqfuse::{name}_backward{overload}",
                self.run_backward,
                mutates_args=(),
                schema="(Tensor dresult, Tensor? dextra, Tensor[] kept, bool[] is_kept, "
                f"{schema(defaults=False)}, SymInt[] key_shape, bool[] wanted) "
                f"-> {_tensors(len(self._slots))}",
                tags=tags,
            )
            backward_op.register_fake(self._fake_backward)
            no_second_derivative(backward_op)

        forwards, backwards = (getattr(torch.ops.seqfuse, n) for n in (name, f"{name}_backward"))
        self.forward_op, self.recordable_forward_op = forwards.default, forwards.recordable
        self.backward_op, self.recordable_backward_op = backwards.default, backwards.recordable
        for op in (self.forward_op, self.backward_op):
            keep_in_order(op, lambda arguments: arguments["group"] is not None)

    @abstractmethod
    def shapes(self, operands: Tensors, options: Options) -> Shapes: ...

    @abstractmethod
    def forward(self, call: Call, operands: Tensors, options: Options) -> Outputs:
        """All outputs but `sizes`. Autograd and autocast must be off."""

    @abstractmethod
    def has_extra(self, options: Options) -> bool:
        """Whether `extra` is a result that the caller gets, and so may have a gradient."""

    def only_for_extra(self) -> Sequence[int]:
        """The places of the operands on which `extra` depends, and `result` does not."""
        return ()

    @abstractmethod
    def fake_results(self, operands: Tensors) -> tuple[Tensor, Tensor]:
        """Fresh tensors like `result` and `extra`."""

    @abstractmethod
    def keep(
        self, operands: Tensors, outputs: Outputs, options: Options
    ) -> tuple[Tensors, Tensors]:
        """The operands and outputs that backward reads, and None for the others."""

    @abstractmethod
    def backward_shapes(self, saved: Saved) -> Shapes:
        """What `shapes` gave in forward."""

    @abstractmethod
    def backward(self, call: Call, saved: Saved) -> Tensors:
        """The gradient of each operand and learned option, if it is wanted."""

    @abstractmethod
    def fake_gradients(self, saved: Saved) -> Tensors:
        """For each operand whose gradient is wanted, a fresh tensor like it."""

    def __call__(self, operands: Tensors, options: Options) -> Sequence[Tensor]:
        outputs: Sequence[Tensor]
        is_eager = not torch.compiler.is_compiling()
        if is_eager and transformed():  # the op sets `save` again, on each run that needs it
            outputs = self.forward_op(*operands, *options._replace(save=False))
        elif is_eager and options.save:
            with torch.no_grad():
                computed = Outputs(*self.forward_op(*operands, *options))
            outputs = self.with_backward(None, operands, options, computed)
        elif not is_eager and _recordable(options):
            outputs = self.recordable_forward_op(*operands, *options)
        else:  # the op carries the same backward, for the compiler and for export
            outputs = self.forward_op(*operands, *options)
        return outputs

    def prepare(self, operands: Tensors, options: Options) -> Call:
        """Check that the backend can run, agree with the other ranks, and find the `Call`."""
        like, shapes = operands[0], self.shapes(operands, options)
        peers, sizes = peers_of(options.group, options.shard_sizes), None
        if options.backend != "auto":
            layout = shapes.head_layout
            used = features_of(options, layout.key_heads).of_backend
            with raising_together(peers):
                if error := selection.unsupported_reason(
                    options.backend, like, layout.head_dim, used
                ):
                    raise error
                if options.group is not None and options.needs_lse:
                    selection.require_lse(options.backend, like, layout.head_dim)
        if peers is not None:
            named = dict(zip(self.operand_names, operands, strict=True))
            sizes = exchanged_sizes(peers, named, (shapes.grid, shapes.key_grid), options)
        with in_step(options.group, shared=(ValueError,)):
            return prepare(like, shapes, options, sizes if options.shard_sizes is None else None)

    def with_backward(
        self, call: Call | None, operands: Tensors, options: Options, outputs: Outputs
    ) -> Sequence[Tensor]:
        """`outputs`, which were computed with autograd off, joined to its graph if they need be."""
        if not options.save:
            return outputs
        return _Backward.apply(*operands, *learned_of(options), (self, call, options, outputs))

    def run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        """The forward op's kernel."""
        operands = arguments[: self._count]
        like, options = operands[0], Options(*arguments[self._count :]).with_scale_read()
        with without_autocast(like):
            call = self.prepare(operands, options)
            result, extra, activations, statistics, _ = self.forward(call, operands, options)
        sizes = None if call.sizes is None else sizes_as_tensor(call.sizes)
        dtypes = like.dtype, like.dtype, like.dtype, wide(like.dtype), torch.int64
        # Detached, since autograd forbids changing a view that was made inside an op.
        return tuple(
            like.new_empty(0, dtype=dtype) if output is None else output.contiguous().detach()
            for output, dtype in zip(
                (result, extra, activations, statistics, sizes), dtypes, strict=True
            )
        )

    def run_backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        """The backward op's kernel."""
        saved = self._saved(arguments)
        return _as_results(self._gradients(None, saved), saved)

    def _fake_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        operands, options = arguments[: self._count], Options(*arguments[self._count :])
        kept = fakes.kept(self.forward_op, operands[0], self.shapes(operands, options), options)
        return *self.fake_results(operands), *kept

    def _fake_backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        saved = self._saved(arguments)
        learned = (t if t is None else t.new_empty(t.shape) for t in learned_of(saved.options))
        return _as_results([*self.fake_gradients(saved), *learned], saved)

    def _saved(self, arguments: Sequence[Any]) -> Saved:
        """The backward op's arguments, by name."""
        given, options = iter(arguments[2]), Options(*arguments[4:-2])
        kept = [next(given) if is_kept else None for is_kept in arguments[3]]
        operands, outputs = kept[: self._count], Outputs(*kept[self._count :])
        return Saved(arguments[:2], operands, outputs, options, *arguments[-2:])

    def _gradients(self, call: Call | None, saved: Saved) -> Tensors:
        like = saved.cotangents[0]
        if call is None:
            saved = saved._replace(options=saved.options.with_scale_read())
            shapes, sizes = self.backward_shapes(saved), sizes_from_tensor(saved.outputs.sizes)
            with in_step(saved.options.group, shared=(ValueError,)):
                call = prepare(like, shapes, saved.options, sizes)
        with without_autocast(like):
            return self.backward(call, saved)

    def _remember_arguments(
        self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], recordable: bool
    ) -> None:
        options = Options(*inputs[self._count :])
        self._remember(ctx, None, inputs[: self._count], options, Outputs(*output), recordable)

    def _remember(
        self,
        ctx: Any,
        call: Call | None,
        operands: Tensors,
        options: Options,
        outputs: Outputs,
        recordable: bool = False,
    ) -> None:
        """`call` is given if forward did not pass the dispatcher."""
        result, bare = outputs.result, without_tensors(options) if call is None else call.options
        result_like = result.shape, result.dtype, result.device
        ctx.remembered = call, bare, operands[1].shape, result_like, recordable
        operands, kept = self.keep(operands, outputs, options)
        ctx.save_for_backward(*operands, *kept, *tensors_of(options))
        constant = [outputs.activations, outputs.sizes]
        constant.append(None if self.has_extra(options) else outputs.extra)
        # Where no operand is kept, `statistics` leads a second derivative to its refusal.
        constant.append(None if operands[0] is None else outputs.statistics)
        ctx.mark_non_differentiable(*(output for output in constant if output is not None))
        ctx.set_materialize_grads(False)

    def _differentiate(
        self, ctx: Any, *cotangents: Tensor | None, slots: Sequence[int] | None = None
    ) -> tuple[Tensor | None, ...]:
        """`slots` are the places of the operands and learned options; by default, in the op."""
        call, bare, key_shape, (shape, dtype, device), recordable = ctx.remembered
        given = cotangents[0], cotangents[1] if self.has_extra(bare) else None
        slots, count = slots or self._slots, len(ctx.needs_input_grad)

        def compute(asked: Asked) -> Sequence[Gradient]:
            dresult, dextra = given
            if dresult is None:
                dresult = torch.zeros(shape, dtype=dtype, device=device)
            # Attention's backward runs only once, so it also gives what a later pass may want.
            # The dispatcher drops trailing arguments that have their default.
            later = [slot < count and asked.later[slot] for slot in slots]
            wanted = [slot < count and (asked.now[slot] or asked.later[slot]) for slot in slots]
            tensors, end = ctx.saved_tensors, self._count + len(Outputs._fields)
            operands, outputs = tensors[: self._count], Outputs(*tensors[self._count : end])
            options = with_tensors(bare, tensors[end:])
            saved = Saved((dresult, dextra), operands, outputs, options, key_shape, wanted, later)
            if call is not None and eager.is_plain_backward((dresult, dextra)):
                with below_autograd():
                    grads = self._gradients(call, saved)
            elif any(later):  # an op could not return what is left to do
                grads = self._gradients(call, saved)
            else:
                if call is not None and call.sizes is not None:
                    outputs = outputs._replace(sizes=sizes_as_tensor(call.sizes))
                op = self.recordable_backward_op if recordable else self.backward_op
                # One list, since an op has few arguments. Autograd sees into none with a None.
                kept = [tensor for tensor in (*operands, *outputs) if tensor is not None]
                is_kept = [tensor is not None for tensor in (*operands, *outputs)]
                grads = op(dresult, dextra, kept, is_kept, *options, key_shape, wanted)
            by_place = dict(zip(slots, grads, strict=True))
            for place in self.only_for_extra() if dextra is None else ():
                del by_place[place]  # not zeros, or an optimizer would decay an unused weight
            return [by_place.get(place) for place in range(count)]

        return tuple(split_backward(ctx, given, count, compute, keep_all=True))


class _Backward(torch.autograd.Function):
    """Takes the tensors that may get a gradient, then the arguments of `with_backward`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        ctx.op, call, options, outputs = arguments[-1]
        ctx.op._remember(ctx, call, arguments[: ctx.op._count], options, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        op: AttentionOp = ctx.op
        return op._differentiate(ctx, *cotangents, slots=range(len(op._slots)))


def _recordable(options: Options) -> bool:
    """Whether replaying the call's launches repeats it, whatever values its tensors have by then.

    Not if it talks to other ranks, or if the host reads a varying scale or the key lengths: it
    does for those on the CPU, and `flash` does for all. The same goes for a pattern's values and
    a cache. Nothing is known of a registered backend.
    """
    lengths = options.key_lengths
    reads_lengths = lengths is not None and (lengths.is_cpu or options.backend == "flash")
    on_cpu = any(
        t is not None and t.is_cpu for t in (options.indices, options.counts, options.cache)
    )
    on_host = reads_lengths or on_cpu or options.varying_scale is not None
    return options.group is None and not on_host and not selection.is_registered(options.backend)


def _as_results(grads: Tensors, saved: Saved) -> tuple[Tensor, ...]:
    """An op cannot return None, so a gradient that is not wanted is an empty tensor."""
    pairs = zip(grads, saved.wanted, strict=True)
    return tuple(
        grad.detach() if want else saved.cotangents[0].new_empty(0) for grad, want in pairs
    )


def _tensors(count: int) -> str:
    return "(" + ", ".join(["Tensor"] * count) + ")"
