"""What a strategy must do. Tensors are this rank's, with the grid flattened."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm import executor
from seqfuse.comm.group import by_name
from seqfuse.comm.plans.plan import Plan, SavedSizes
from seqfuse.comm.schedules import AllToAllSchedule, schedule, stream_of
from seqfuse.core.dtypes import wide
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, BlockActivations, Cotangents
from seqfuse.ops.call import Call
from seqfuse.ops.options import LEARNED, Options
from seqfuse.ops.projections import QKV, Weights, as_matrix, one_piece


class SavedBuffers(NamedTuple):
    """What forward leaves for backward, flat, in a layout that only the strategy knows."""

    activations: Tensor
    statistics: Tensor  # in at least float32

    @classmethod
    def new(cls, like: Tensor, sizes: SavedSizes) -> "SavedBuffers":
        statistics = like.new_empty(sum(sizes.statistics), dtype=wide(like.dtype))
        return cls(like.new_empty(sum(sizes.activations)), statistics)


NOTHING_SAVED: Any = SavedBuffers(None, None)  # type: ignore[arg-type]


class WeightGradients(NamedTuple):
    """Functions that take a projection's input and its output's gradient, both as rows.

    A strategy calls each once.

    It does so on the caller's stream. The weight's gradient follows without any exchange.
    """

    qkv: Callable[[Tensor, Tensor], None]
    out: Callable[[Tensor, Tensor], None]


class Strategy(ABC):
    """Runs one call, forward or backward, for `attention` or for a whole layer (`block`)."""

    def __init__(self, call: Call, spec: Spec) -> None:
        self.call, self.backend, self.spec = call, call.backend, spec
        layout = call.shapes.head_layout
        self.head = layout.heads, layout.head_dim

    @abstractmethod
    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]: ...

    @abstractmethod
    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        """Fill `grads`. `local` is forward's inputs and result, if nothing may have moved."""

    @abstractmethod
    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, SavedBuffers]: ...

    @abstractmethod
    def block_backward(
        self,
        x: Tensor,
        weights: Weights,
        buffers: SavedBuffers,
        dy: Tensor,
        dx: Tensor | None,
        sums: SpecGrads,
        weight_gradients: WeightGradients,
    ) -> None:
        """Fill `dx`, if it is wanted. It and `dy` are contiguous."""

    def _attend_backward_from(
        self,
        dy: Tensor,
        weights: Weights,
        saved: BlockActivations,
        dqkv: Tensor,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        """Fill `dqkv` from the layer's cotangent, for tokens whose whole groups are here."""
        dout = torch.empty_like(saved.out)
        self.backend.project(as_matrix(dy), weights.out.transposed(), one_piece(dout))
        inputs, grads = weights.qkv.split(saved.qkv), weights.qkv.split(dqkv)
        result = Attended(saved.out, saved.lse)
        self.backend.attend_backward(inputs, result, Cotangents(dout), grads, spec, sums)

    def _project_back(self, dqkv: Tensor, weights: Weights, dx: Tensor | None) -> None:
        if dx is not None:
            weights.qkv.input_gradient(self.backend.project, dqkv, dx)


class Exchanging(Strategy):
    """A strategy that sends tokens out in chunks, attends, and sends the results back."""

    def __init__(self, call: Call, spec: Spec, plan: Plan) -> None:
        super().__init__(call, spec)
        assert call.options.group is not None
        self.group = by_name(call.options.group)
        self.rank = self.group.rank()
        self.saved_sizes = plan.saved_sizes(self.rank, call.options.save)

    def _run(self, chunked: AllToAllSchedule) -> None:
        steps = schedule(chunked, overlap=self.call.options.chunks != 1)
        executor.run(steps, executor.runtime_for(self.group, self.call.device))

    @contextlib.contextmanager
    def _sums_by_chunk(self, sums: SpecGrads, chunks: int) -> Iterator[list[SpecGrads]]:
        """Yields the sums that each chunk adds to: one set per stream, since both run at once."""
        if chunks == 1:
            yield [sums]
            return
        streams = sums, SpecGrads.zeros(self.spec, bias=sums.bias is not None)
        yield [streams[stream_of(chunk, chunks)] for chunk in range(chunks)]
        sums.add_(streams[1])

    def _cotangents(self, given: Cotangents) -> list[Tensor]:
        """The cotangents that travel.

        That of the log-sum-exp does even if this rank has none, since another rank may have one.
        """
        if not self.call.options.return_lse:
            return [given.out]
        unused = given.out.new_zeros((), dtype=wide(given.out.dtype)).expand(given.out.shape[:3])
        return [given.out, (unused if given.lse is None else given.lse)[..., None]]


def option_gradients(sums: SpecGrads, options: Options) -> list[Tensor | None]:
    """The gradient of each learned option: its sum, in the dtype of its tensor."""
    pairs = ((getattr(sums, name), getattr(options, name)) for name in LEARNED)
    return [None if total is None or t is None else total.to(t.dtype) for total, t in pairs]
