"""Operands are cast before an op, so before any exchange, and autocast is off inside it."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

NO_CONTEXT = contextlib.nullcontext()


@overload
def autocast(value: Tensor) -> Tensor: ...
@overload
def autocast(value: Literal[None]) -> None: ...
def autocast(value: Tensor | None) -> Tensor | None:
    """Cast as autocast would for a matmul."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        return value
    kind = value.device.type
    if value.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return value
    return value.to(torch.get_autocast_dtype(kind))


def autocast_all(values: Sequence[Any]) -> tuple[Any, ...]:
    """`autocast` of each value."""
    return tuple(autocast(value) for value in values)


def without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    """A block with autocast off for the device of `like`, so that float32 sums stay float32."""
    kind = like.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return NO_CONTEXT
