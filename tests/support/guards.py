"""Makes Triton's interpreter as unforgiving as a GPU."""

from collections import defaultdict
from unittest import mock

import numpy as np
import torch


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


class Accesses:
    """The loads and stores of one launch."""

    def __init__(self, arguments):
        spans = []
        for t in tensors_in(arguments):
            if t.numel():
                last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
                spans.append((t.data_ptr(), t.data_ptr() + last * t.itemsize))
        spans.sort()
        self.firsts = np.array([first for first, _ in spans], dtype=np.uint64)
        self.lasts = np.maximum.accumulate(np.array([last for _, last in spans], dtype=np.uint64))
        self.stores = defaultdict(list)  # by program

    def check_bounds(self, addresses):
        span = np.searchsorted(self.firsts, addresses, side="right") - 1
        assert ((span >= 0) & (addresses <= self.lasts[span])).all(), "access outside the arguments"

    def check_conflicts(self):
        if self.stores:
            addresses = np.concatenate([np.unique(np.concatenate(s)) for s in self.stores.values()])
            assert len(np.unique(addresses)) == len(addresses), "two programs store one element"


def watch_interpreter():
    """Fail a launch that reaches outside its tensors, or whose programs store one element."""
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, call = builder.create_masked_load, builder.create_masked_store, executor.__call__
    current = []

    def active(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        current[-1].check_bounds(addresses)
        return addresses

    def checked_load(self, pointers, mask, *rest):
        active(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        current[-1].stores[tuple(self.grid_idx)].append(active(pointers, mask))
        return store(self, pointers, value, mask, *rest)

    def checked_call(self, *arguments, **options):
        current.append(Accesses(arguments))
        try:
            call(self, *arguments, **options)
            current[-1].check_conflicts()
        finally:
            current.pop()

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    executor.__call__ = checked_call


def dots_in_order():
    """A GPU sums each element of a dot in the same order, so all kernels see the same scores.

    numpy's order depends on an element's place in the tile, which shows in scores of 10⁴.
    """
    from triton.runtime import interpreter

    def create_dot(self, a, b, acc, *_):
        total, left, right = acc.data, a.data.astype(np.float64), b.data.astype(np.float64)
        for i in range(len(right)):  # one multiply-add at a time
            total = (total + np.outer(left[:, i], right[i])).astype(np.float32)
        return interpreter.TensorHandle(total, acc.dtype.scalar)

    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", create_dot)
