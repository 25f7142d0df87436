"""Makes an op refuse the derivatives that it lacks, where PyTorch would give zeros or a riddle.

The checks sit in the dispatcher, so they hold in compiled, traced and exported programs too.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing

from seqfuse.core.torch_internals import in_forward_mode, in_functorch_transform

_library = torch.library.Library("seqfuse", "FRAGMENT")


def transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd or `torch.jit.trace` is watching.

    They must be given the op itself, since they cannot see into an `autograd.Function`.
    """
    return in_functorch_transform() or in_forward_mode() or is_tracing()


def backward_only(op: CustomOpDef, saves: str = "", learned: Sequence[str] = ()) -> None:
    """Refuse forward mode and `torch.func.grad` in an op whose derivative is a registered backward.

    Args:
        saves: the op's flag for keeping what backward needs. It is set whenever backward may
            follow. The caller cannot always know: `vmap` hides `requires_grad`, and a trace made
            under `no_grad` can be run with gradients.
        learned: the arguments whose gradients need that flag; by default, all.
    """
    overload = op._opoverload
    names = [argument.name for argument in overload._schema.arguments]
    flag, places = names.index(saves) if saves else None, [names.index(name) for name in learned]
    record = make_autograd_impl(overload, op)

    def checked(keys: Any, *arguments: Any) -> Any:
        if in_forward_mode() and any(map(_has_tangent, arguments)):
            raise NotImplementedError(f"{_name(op)} has no forward-mode derivative (jvp, jacfwd)")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            if in_functorch_transform():
                raise NotImplementedError(
                    f"torch.func cannot differentiate {_name(op)} (grad, vjp, jacrev): use "
                    "torch.autograd.grad or backward"
                )
            needs = [arguments[place] for place in places] or arguments
            if flag is not None and not arguments[flag] and torch._C._any_requires_grad(*needs):
                arguments = *arguments[:flag], True, *arguments[flag + 1 :]
        return record(keys, *arguments)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # of overriding
        _library.impl(overload, checked, "Autograd", with_keyset=True, allow_override=True)


def no_second_derivative(backward_op: CustomOpDef) -> None:
    """Say why an op that computes gradients cannot be differentiated in its turn."""

    def refuse(ctx: Any, *cotangents: Tensor | None) -> NoReturn:
        raise NotImplementedError(
            f"seqfuse has no second derivative (double backward): {_name(backward_op)} cannot be "
            "differentiated"
        )

    backward_op.register_autograd(refuse)
    backward_only(backward_op)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _name(op: CustomOpDef) -> str:
    return op._opoverload._schema.name
