"""Lets an `autograd.Function` be run for some gradients first, and for the others afterwards.

A zero-bubble schedule calls a node twice with the same cotangent: in B for its inputs, in W for
its weights. `ctx.needs_input_grad` is fixed at forward time, so a plain Function would do all of
its matmuls and collectives both times. Here the first pass leaves what the second one needs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.core.autocast import without_autocast
from seqfuse.core.torch_internals import graph_is_kept, version, will_run


class Later:
    """A gradient that is `function(*tensors)`, to be computed by the pass that asks for it."""

    def __init__(self, function: Callable[..., Tensor | None], *tensors: Tensor) -> None:
        self.function = function
        self.tensors = [t.detach() for t in tensors]  # a saved output would keep its node alive

    def __call__(self) -> Tensor | None:
        with without_autocast(self.tensors[0]):
            return self.function(*self.tensors)


Gradient = Tensor | Later | None


class Asked(NamedTuple):
    """For each input of the Function, when its gradient is wanted."""

    now: list[bool]
    later: list[bool]  # perhaps: this pass skips it, but keeps the graph


class _LeftOver:
    """Gradients that a pass did not hand over, and the cotangents that they belong to."""

    def __init__(
        self, cotangents: Sequence[Tensor | None], gradients: list[Gradient], owed: list[bool]
    ) -> None:
        self.cotangents, self.gradients, self.owed = cotangents, gradients, owed
        self._versions = _versions(cotangents), [_versions([g]) for g in gradients]

    def serves(self, cotangents: Sequence[Tensor | None], now: list[bool]) -> bool:
        """Whether this holds what a pass over `cotangents` wants `now`.

        It is decided by identity, never by value, so that every rank decides alike.
        """
        wanted = [i for i, want in enumerate(now) if want]
        return (
            all(a is b for a, b in zip(cotangents, self.cotangents, strict=True))
            and any(self.owed[i] for i in wanted)
            and all(self.gradients[i] is not None for i in wanted)
            and self._versions[0] == _versions(cotangents)
            and all(self._versions[1][i] == _versions([self.gradients[i]]) for i in wanted)
        )


def _versions(held: Sequence[Gradient]) -> list[int]:
    tensors = [t for g in held for t in (g.tensors if isinstance(g, Later) else [g])]
    return [version(t) for t in tensors if t is not None]


def split_backward(
    ctx: Any,
    cotangents: Sequence[Tensor | None],
    count: int,
    compute: Callable[[Asked], Sequence[Gradient]],
    keep_all: bool = False,
) -> list[Tensor | None]:
    """The gradients of the first `count` inputs that the running pass asks for; else None.

    Args:
        compute: gives each gradient that is asked for now, and any that is asked for later. It
            is not called if an earlier pass over the same cotangents left enough.
        keep_all: also keep the gradients that are handed over. PyTorch's W asks for them again
            where a parameter is used further down too.
    """
    needed = list(ctx.needs_input_grad[:count])
    eager = not torch.compiler.is_compiling()
    now = _asked_now(ctx, needed) if eager else needed
    may_return = now != needed and graph_is_kept() and not torch.is_grad_enabled()
    later = [may_return and need and not want for need, want in zip(needed, now, strict=True)]

    left: _LeftOver | None = vars(ctx).pop("left_over", None) if eager else None
    if left is not None and left.serves(cotangents, now):
        gradients = left.gradients
    else:
        gradients = list(compute(Asked(now, later)))
    owed = [wait and g is not None for wait, g in zip(later, gradients, strict=True)]
    if any(owed):
        kept = [g if keep_all or owe else None for g, owe in zip(gradients, owed, strict=True)]
        ctx.left_over = _LeftOver(cotangents, kept, owed)
    return [
        (gradient() if isinstance(gradient, Later) else gradient) if want else None
        for gradient, want in zip(gradients, now, strict=True)
    ]


def _asked_now(ctx: Any, needed: list[bool]) -> list[bool]:
    nodes = (node for node, _ in ctx.next_functions if node is not None)  # one per needed input
    return [need and will_run(next(nodes)) for need in needed]
