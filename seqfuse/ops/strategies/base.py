"""What a strategy must do. Tensors are this rank's, with the grid flattened."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm import executor
from seqfuse.comm.group import by_name
from seqfuse.comm.pipeline import RoundTrip, lane_of, schedule
from seqfuse.layout.spec import Spec, SpecGrads, wide
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    BlockResult,
    Cotangents,
    Weights,
    one_piece,
    split_qkv,
)
from seqfuse.ops.call import Call
from seqfuse.ops.options import Extras


class Kept(NamedTuple):
    """What forward leaves for backward, flat, in a layout that only the strategy knows."""

    stash: Tensor
    stats: Tensor

    @classmethod
    def new(cls, like: Tensor, stash: int = 0, stats: int = 0) -> "Kept":
        return cls(like.new_empty(stash), like.new_empty(stats, dtype=wide(like.dtype)))


class Projections(NamedTuple):
    """Each is called once, on the caller's stream, with a projection's input and its output's
    gradient as rows. The weight's gradient follows from those without any exchange."""

    qkv: Callable[[Tensor, Tensor], None]
    out: Callable[[Tensor, Tensor], None]


class Strategy(ABC):
    def __init__(self, call: Call) -> None:
        self.call, self.backend, self.spec = call, call.backend, call.spec
        self.head = call.options.heads, call.shapes.head_dim

    @abstractmethod
    def attention(self, inputs: QKV) -> tuple[Attended, Kept]: ...

    @abstractmethod
    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        """Fill `grads`. `local` is forward's inputs and result, if nothing may have moved."""

    @abstractmethod
    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Kept]: ...

    @abstractmethod
    def block_backward(
        self,
        x: Tensor,
        weights: Weights,
        kept: Kept,
        dy: Tensor,
        dx: Tensor | None,
        sums: SpecGrads,
        projections: Projections,
    ) -> None:
        """Fill `dx`, if it is wanted. It and `dy` are contiguous."""

    def _attend_backward_from(
        self,
        dy: Tensor,
        weights: Weights,
        saved: BlockResult,
        dqkv: Tensor,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        """From the layer's cotangent to `dqkv`, for tokens whose whole groups are here."""
        assert saved.qkv is not None
        dout = torch.empty_like(saved.out)
        self.backend.project(one_piece(dy)[0], weights.out_weight.T, None, one_piece(dout))
        inputs, result = split_qkv(saved.qkv), Attended(saved.out, saved.lse)
        self.backend.attend_backward(inputs, result, Cotangents(dout), split_qkv(dqkv), spec, sums)

    def _project_back(self, dqkv: Tensor, weights: Weights, dx: Tensor | None) -> None:
        if dx is not None:
            self.backend.project(one_piece(dqkv)[0], weights.qkv_weight.T, None, one_piece(dx))


class Exchanging(Strategy):
    """A strategy that runs a round trip on the executor."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        assert call.options.group is not None
        self.group = by_name(call.options.group)
        self.rank = self.group.rank()

    def _run(self, trip: RoundTrip) -> None:
        steps = schedule(trip, overlap=self.call.options.chunks != 1)
        executor.run(steps, executor.runtime_for(self.group, self.call.device))

    @contextlib.contextmanager
    def _sums_by_chunk(self, sums: SpecGrads, chunks: int) -> Iterator[list[SpecGrads]]:
        """The lanes run at the same time, so each adds to sums of its own."""
        if chunks == 1:
            yield [sums]
            return
        lanes = sums, SpecGrads.zeros(self.spec, bias=sums.bias is not None)
        yield [lanes[lane_of(chunk, chunks)] for chunk in range(chunks)]
        sums.add_(lanes[1])

    def _cotangents(self, given: Cotangents) -> list[Tensor]:
        """Those that travel. The log-sum-exp's does even if it is unused: another rank's may be."""
        if not self.call.options.return_lse:
            return [given.out]
        unused = given.out.new_zeros((), dtype=wide(given.out.dtype)).expand(given.out.shape[:3])
        return [given.out, (unused if given.lse is None else given.lse)[..., None]]


def extras_gradients(sums: SpecGrads, extras: Extras) -> list[Tensor | None]:
    """The sums, each in the dtype of its tensor."""
    pairs = zip((sums.q_norm, sums.k_norm, sums.bias), extras, strict=False)
    return [None if total is None or t is None else total.to(t.dtype) for total, t in pairs]
