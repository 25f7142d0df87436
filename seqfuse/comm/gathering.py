"""A differentiable all-gather in two halves, with compute between them in forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.collectives import all_gather, for_each_rank
from seqfuse.comm.executor import Exchange, Pending, Runtime
from seqfuse.comm.group import by_name
from seqfuse.comm.in_step import in_step


class Gathering:
    """Starts to join the ranks' shards along `dim`. Its gradient is a reduce-scatter.

    Under `torch.compile`, which may reuse a buffer that is still being filled, it waits at once.
    """

    def __init__(self, x: Tensor, dim: int, sizes: Sequence[int], group: str) -> None:
        self.dim = dim
        if torch.compiler.is_compiling():
            self.transfer, self.arriving = None, all_gather(x, dim, sizes, group)
            return
        rows = x.movedim(dim, 0)
        copies = for_each_rank(rows, len(sizes))
        self.transfer = _Transfer([rows.shape[0]] * len(sizes), sizes, group)
        self.arriving = _Start.apply(copies, self.transfer)

    def wait(self) -> Tensor:
        """The joined shards."""
        if self.transfer is None:
            return self.arriving
        return _Wait.apply(self.arriving, self.transfer).movedim(0, self.dim)


class _Transfer:
    """An all-to-all of rows, or the one that sends their gradients back."""

    def __init__(self, send: Sequence[int], receive: Sequence[int], group: str) -> None:
        self.send, self.receive, self.group = send, receive, group
        self.running: list[tuple[Pending, Tensor]] = []

    def start(self, x: Tensor, back: bool = False) -> Tensor:
        send, receive = (self.receive, self.send) if back else (self.send, self.receive)
        row = math.prod(x.shape[1:])
        with in_step(self.group):
            out = x.new_empty((sum(receive), *x.shape[1:]))
            counts = [n * row for n in send], [n * row for n in receive]
            exchange = Exchange(x.contiguous().view(-1), out.view(-1), *counts)
            self.running.append((Runtime(by_name(self.group)).start(exchange), out))
        return out.detach()  # autograd's result must not be kept by its own node

    def wait(self) -> Tensor:
        pending, out = self.running.pop()
        with in_step(self.group):
            pending.wait()
        return out


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(x)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.start(grad, back=True)
        return grad, None
