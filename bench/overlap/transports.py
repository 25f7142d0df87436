"""Runs a step with the executor's exchanges watched or taken out, or on one compute stream."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar
from unittest import mock

import torch.distributed as dist

from bench.link import Link
from bench.measure import Step
from seqfuse.comm import executor
from seqfuse.comm.executor import Exchange, Pending, Runtime

T = TypeVar("T")


def without_transfer(step: Step) -> object:
    """Each exchange is a copy within the rank: plausible numbers, since NaN may run slower."""

    def start(_: Runtime, exchange: Exchange) -> Pending:
        shared = min(len(exchange.send), len(exchange.receive))
        exchange.receive[:shared] = exchange.send[:shared]
        exchange.receive[shared:] = 0
        return SimpleNamespace(wait=lambda: None)

    with mock.patch.object(Runtime, "start", start):
        return step()


def on_one_stream(step: Callable[[], T]) -> T:
    """Both streams are the caller's stream, so the GPU drains between chunks and lets NCCL in."""
    with mock.patch.object(executor, "_second_stream", lambda caller: caller):
        return step()


def watched(step: Callable[[], T], link: Link) -> tuple[T, int, Step]:
    """The result of `step`, the bytes that all ranks send in it, and its exchanges as a step.

    The bytes are the loopback's count. NCCL has no counter, so there they are the payloads.
    """
    started: list[tuple[Runtime, Exchange]] = []
    results: list[T] = []
    real = Runtime.start

    def start(runtime: Runtime, exchange: Exchange) -> Pending:
        if not link.loopback:
            started.append((runtime, exchange))
        return real(runtime, exchange)

    def exchanges_alone() -> None:
        for pending in [real(*pair) for pair in started]:
            pending.wait()

    with mock.patch.object(Runtime, "start", start):
        if link.loopback:
            sent = link.bytes_sent(lambda: results.append(step()))
        else:
            results.append(step())
            sent = sum(from_every_rank(sum(payload(*pair) for pair in started)))
    return results[0], sent, exchanges_alone


def payload(runtime: Runtime, exchange: Exchange) -> int:
    """The bytes that leave this rank."""
    kept = exchange.send_counts[runtime.group.rank()]
    return (sum(exchange.send_counts) - kept) * exchange.send.itemsize


def from_every_rank(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
