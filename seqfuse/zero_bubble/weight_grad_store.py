"""Weight gradients that backward has put off, for a pipeline schedule to run in its bubbles."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from seqfuse.core import checks
from seqfuse.core.autocast import without_autocast
from seqfuse.core.torch_internals import version
from seqfuse.zero_bubble.layer_gradients import as_rows


class _Work(NamedTuple):
    x: Tensor
    dy: Tensor
    weight: Tensor
    func: Callable[..., Tensor | None]
    versions: tuple[int, int]  # of x and dy


class WeightGradStore:
    """One store for the whole process: a pending list, and a queue of batches per model chunk.

    Example:
        >>> weight, x, dy = torch.zeros(3, 2), torch.ones(5, 2), torch.ones(5, 3)
        >>> WeightGradStore.put(x, dy, weight, lambda x, dy: dy.T @ x)
        >>> WeightGradStore.flush()
        >>> WeightGradStore.pop()
        >>> weight.grad[0]
        tensor([5., 5.])
    """

    cache: ClassVar[list[_Work]] = []
    weight_grad_queue: ClassVar[defaultdict[int, deque[list[_Work]]]] = defaultdict(deque)

    @classmethod
    def put(
        cls,
        total_input: Tensor,
        grad_output: Tensor,
        weight: Tensor,
        func: Callable[..., Tensor | None],
    ) -> None:
        """Record one weight's work. `func(x, dy)` returns dyᵀx; `func(x, dy, grad)` adds it."""
        given = {"total_input": total_input, "grad_output": grad_output, "weight": weight}
        for name, value in given.items():
            checks.tensor(name, value)
        if not callable(func):
            raise TypeError(f"func must be callable, got {type(func).__name__}")
        x, dy = as_rows(total_input.detach()), as_rows(grad_output.detach())
        if x.shape[0] != dy.shape[0] or weight.shape != (dy.shape[1], x.shape[1]):
            shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in given.items())
            raise ValueError(f"shapes must be [..., in], [..., out] and [out, in], got {shapes}")
        cls.cache.append(_Work(x, dy, weight, func, (version(x), version(dy))))

    @classmethod
    def flush(cls, chunk: int = 0) -> None:
        """Move the pending list, even an empty one, to the end of `chunk`'s queue as one batch."""
        cls._queue(chunk).append(cls.cache)
        cls.cache = []

    @classmethod
    def pop(cls, chunk: int = 0) -> None:
        """Run the oldest batch of `chunk`, which sets or adds to each `weight.grad`."""
        queue = cls._queue(chunk)
        if not queue:
            raise RuntimeError(f"the queue of chunk {chunk} is empty: call flush({chunk}) first")
        batch = queue[0]
        if any(work.versions != (version(work.x), version(work.dy)) for work in batch):
            raise RuntimeError(
                "a layer's input or its output's gradient was changed in place between backward "
                "and pop, so the weight's gradient would be wrong: `clear` drops the work"
            )
        queue.popleft()
        while batch:  # each layer's activations are freed as soon as it is done
            x, dy, weight, func, _ = batch.pop(0)
            with torch.no_grad(), without_autocast(x):
                if weight.grad is not None:
                    func(x, dy, weight.grad)
                elif (gradient := func(x, dy)) is not None:
                    weight.grad = gradient.to(weight.dtype)

    @classmethod
    def clear(cls) -> None:
        """Drop all recorded work, as after a step that was abandoned."""
        cls.cache = []
        cls.weight_grad_queue.clear()

    @classmethod
    def _queue(cls, chunk: int) -> deque[list[_Work]]:
        if not checks.is_int(chunk):
            raise TypeError(f"chunk must be an int, got {chunk!r}")
        if chunk < 0:
            raise ValueError(f"chunk must be at least 0, got {chunk}")
        return cls.weight_grad_queue[chunk]
