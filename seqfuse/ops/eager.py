"""Eager calls that nothing watches: they skip the dispatcher, and a repeated one its checks too.

A call's key holds all that the checks and `prepare` read of its arguments. A call that has no key
takes the long way, through the checks and the op, and gives the same result.
"""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from operator import is_not
from typing import Any, get_args

import torch
from torch import Tensor

from seqfuse.comm.group import SequenceParallel, by_name
from seqfuse.core.torch_internals import is_plain_tensor, ops_are_intercepted
from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.ops.kv_cache import KVCache

# `True == 1 == 1.0`, but the checks tell them apart. So a key holds each value's type too.
_SCALARS = frozenset({bool, int, float, str, type(None)})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_PATTERNS = frozenset(get_args(UserPattern))


class _Unusual(Exception):
    """An argument that a key cannot describe."""


def key_of(values: Sequence[Any], request: Any) -> Hashable | None:
    """The key of a call with these `values` and the named tuple `request`, if it has one."""
    if ops_are_intercepted():
        return None
    key: list[Any] = [torch.is_grad_enabled()]
    try:
        key += map(_describe, values)
        defaults = request._field_defaults
        for name in itertools.compress(defaults, map(is_not, request, defaults.values())):
            value = getattr(request, name)
            # Lengths change from call to call, and are checked in each.
            listed = name == "key_lengths" and type(value) in _SEQUENCES
            key += name, None if listed else _describe(value)
    except _Unusual:
        return None
    return tuple(key)


def is_plain_backward(cotangents: Sequence[Tensor | None]) -> bool:
    """Whether backward may skip the dispatcher. Only the op can refuse a second derivative."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or ops_are_intercepted():
        return False
    return all(tensor is None or is_plain_tensor(tensor) for tensor in cotangents)


def _describe(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if isinstance(value, Tensor) and is_plain_tensor(value):
        return value.shape, value.dtype, value.device, value.requires_grad
    if kind in _SEQUENCES:
        return kind, *map(_describe, value)
    if kind is Rope:
        return kind, value.pairs, _describe(value.cos), _describe(value.sin)
    if kind is KVCache:
        return (kind,)
    if kind is QKNorm or kind in _PATTERNS:
        return kind, *map(_describe, vars(value).values())
    if kind is SequenceParallel and torch.distributed.is_initialized():
        name = value.group_name  # a destroyed group's name may pass to another
        return kind, name, weakref.ref(by_name(name)), value.dim, value.strategy, value.chunks
    raise _Unusual
