"""The kernel that a user has chosen with diffusers' `set_attention_backend`, inside our overlap."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from seqfuse.core.records import replaced
from seqfuse.core.torch_internals import constant_when_compiled
from seqfuse.integrations.diffusers.carrier import Carrier
from seqfuse.ops.backends import selection
from seqfuse.ops.request import Request

NATIVE = "native"


def on_kernel(request: Request, name: str, carrier: Carrier) -> Request:
    """`request` on diffusers' backend `name`. If that cannot be, it warns once for each model."""
    if name == NATIVE:
        return request
    if (where := _where_unusable(request, carrier.training)) is not None:
        _warn(name, where, carrier.key)
        return request
    return replaced(request, backend=_registered(name))


def chosen(processor: Any) -> str:
    """The name of the backend that diffusers would use."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    own = getattr(processor, "_attention_backend", None)
    backend = _AttentionBackendRegistry._active_backend if own is None else own
    return getattr(backend, "value", backend)


@contextlib.contextmanager
def as_native(processor: Any) -> Iterator[None]:
    """Within the block the processor calls PyTorch's attention, which is the one we can catch."""
    from diffusers.models.attention_dispatch import attention_backend

    own = getattr(processor, "_attention_backend", None)
    if own is not None:
        processor._attention_backend = None
    try:
        with attention_backend(NATIVE):
            yield
    finally:
        if own is not None:
            processor._attention_backend = own


def _where_unusable(request: Request, training: bool) -> str | None:
    """Not all of diffusers' backends give a log-sum-exp, and some drop what they do not take."""
    if selection.chosen() != "auto":
        return "under seqfuse.use_backend"
    if training:
        return "while gradients are on"
    if request.pattern is not None:
        return "under a pattern"
    if request.bias is not None or request.key_lengths is not None:
        return "with a mask"
    if request.scale is not None or request.causal or request.dropout_p:
        return "with a scale, a causal mask or dropout"
    if request.parallel is not None and "ring" in request.parallel.strategy:
        return "in a ring"
    return None


@constant_when_compiled
def _registered(name: str) -> str:
    ours = f"diffusers {name}"
    if not selection.is_registered(ours):
        selection.register_backend(ours, functools.partial(_kernel, name))
    return ours


def _kernel(name: str, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> Tensor:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    return dispatch_attention_fn(q, k, v, is_causal=causal, scale=scale, backend=name)


_warned: set[tuple[str, str]] = set()


@constant_when_compiled
def _warn(name: str, where: str, model: str) -> bool:
    if (name, model) not in _warned:
        _warned.add((name, model))
        warnings.warn(
            f"diffusers' attention backend {name!r} has no effect on self-attention {where}: "
            "seqfuse's own runs in its place. See set_attention_backend in seqfuse's manual",
            stacklevel=1,
        )
    return True
