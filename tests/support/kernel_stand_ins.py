"""Functions for `register_backend` that hold seqfuse to what its docstring promises them."""

import contextlib
from unittest import mock

import seqfuse
from seqfuse.ops.backends import selection
from tests.support import reference


def with_lse(q, k, v, *, causal, scale):
    assert q.dim() == 4 and q.numel() and k.numel() and isinstance(scale, float)
    assert k.shape == v.shape and k.shape[::2] == q.shape[::2]
    assert q.stride(3) == k.stride(3) == v.stride(3) == 1 and q.dtype == k.dtype == v.dtype
    assert not causal or q.shape == k.shape
    wide = map(reference.wide, (q, k, v))
    out, lse = reference.attention(*wide, causal=causal, scale=scale, return_lse=True)
    return out.to(q.dtype), lse


def without_lse(q, k, v, *, causal, scale):
    return with_lse(q, k, v, causal=causal, scale=scale)[0]


@contextlib.contextmanager
def registered(function):
    """`function` as the backend "own", within the block. Yields the list of its calls."""
    spy = mock.Mock(side_effect=function)
    with mock.patch.dict(selection._registered):
        seqfuse.register_backend("own", spy)
        yield spy.call_args_list
