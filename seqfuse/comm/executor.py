"""Runs a list of compute steps and exchanges on two streams.

On a GPU, stream 0 is the caller's, and exchanges run on the process group's own. On a CPU both
streams are the calling thread. Whatever two streams or an exchange share is allocated before `run`
and kept until it returns, so no tensor needs `record_stream`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from seqfuse.core.profiling import profiler_range


@dataclass(frozen=True, eq=False)
class Exchange:
    """An all-to-all between two flat buffers. Counts are elements, one for each rank."""

    send: Tensor
    receive: Tensor
    send_counts: list[int]
    receive_counts: list[int]
    peers: tuple[int, int] | None = None  # the only target and the only source, as group ranks

    @classmethod
    def shift(cls, send: Tensor, receive: Tensor, rank: int, ranks: int, by: int) -> "Exchange":
        """A ring's step: every rank sends to the one `by` ranks on, and hears from one other."""
        target, source = (rank + by) % ranks, (rank - by) % ranks
        sent, received = [0] * ranks, [0] * ranks
        sent[target], received[source] = send.numel(), receive.numel()
        return cls(send.view(-1), receive.view(-1), sent, received, (target, source))

    def reversed(self) -> "Exchange":
        """The all-to-all that brings everything back."""
        return Exchange(self.receive, self.send, self.receive_counts, self.send_counts)


@dataclass(frozen=True)
class Compute:
    stream: int
    name: str
    run: Callable[[], object]


@dataclass(frozen=True)
class Start:
    """A step that starts an exchange, once the stream's work so far is done."""

    stream: int
    name: str
    exchange: Exchange


@dataclass(frozen=True)
class Wait:
    """A step after which the stream goes on only once the exchange is done."""

    stream: int
    name: str
    exchange: Exchange


@dataclass(frozen=True)
class WaitStream:
    """A step that makes a stream wait for the other one's work so far: a fork or a join."""

    stream: int
    name: str


Step = Compute | Start | Wait | WaitStream


class Pending(Protocol):
    def wait(self) -> object: ...


@dataclass(frozen=True)
class _Batch:
    works: Sequence[Pending]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class Runtime:
    """What the executor needs of a device and a process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def on(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def wait_stream(self, stream: int) -> None:
        """Make `stream` wait for the other. On a CPU one thread runs both, so nothing is needed."""

    def start(self, exchange: Exchange) -> Pending:
        """Start `exchange`, and return what can be waited for.

        The group's stream waits for the current one here, and `wait` does the reverse.
        """
        if exchange.peers is not None and self._sends_to_one_peer(exchange.send.device):
            # Empty pieces travel too: NCCL connects on a group's first call, and needs all ranks.
            target, source = exchange.peers
            send = dist.P2POp(dist.isend, exchange.send, group=self.group, group_peer=target)
            receive = dist.P2POp(dist.irecv, exchange.receive, group=self.group, group_peer=source)
            return _Batch(dist.batch_isend_irecv([send, receive]))
        work: Pending = dist.all_to_all_single(
            exchange.receive,
            exchange.send,
            exchange.receive_counts,
            exchange.send_counts,
            self.group,
            async_op=True,
        )
        return work

    def _sends_to_one_peer(self, device: torch.device) -> bool:
        """Whether a ring's step can be one send and one receive on `device`.

        gloo's `send` and `recv` take no GPU tensors, and ignore the group's `set_timeout`.
        """
        return f"{device.type}:gloo" not in dist.get_backend_config(self.group).split(",")


class CudaRuntime(Runtime):
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group)
        caller = torch.cuda.current_stream(device)
        self.streams = (caller, _second_stream(caller))

    def on(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self.streams[stream])

    def wait_stream(self, stream: int) -> None:
        self.streams[stream].wait_stream(self.streams[1 - stream])


@functools.cache
def _second_stream(caller: Any) -> torch.cuda.Stream:
    """The stream that works beside `caller`.

    It is always the same one, since the allocator keeps a pool of memory for each stream.
    """
    return torch.cuda.Stream(caller.device)


def runtime_for(group: dist.ProcessGroup, device: torch.device) -> Runtime:
    return CudaRuntime(group, device) if device.type == "cuda" else Runtime(group)


def run(steps: Sequence[Step], runtime: Runtime) -> None:
    """Issue the steps in order. Every rank must list the same exchanges in the same order."""
    pending: dict[Exchange, Pending] = {}
    for step in steps:
        with runtime.on(step.stream), profiler_range(_label(step)):
            match step:
                case Compute():
                    step.run()
                case Start():
                    pending[step.exchange] = runtime.start(step.exchange)
                case Wait():
                    pending.pop(step.exchange).wait()
                case WaitStream():
                    runtime.wait_stream(step.stream)


def _label(step: Step) -> str:
    verb = "start " if isinstance(step, Start) else "wait for " if isinstance(step, Wait) else ""
    return f"seqfuse: {verb}{step.name}"
