"""What a strategy must do. Tensors are this rank's, with the grid flattened."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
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
from seqfuse.ops.options import Options, learned_of
from seqfuse.ops.projections import QKV, Stream, StreamGrads, by_stream


class SavedBuffers(NamedTuple):
    """What forward leaves for backward, flat, in a layout that only the strategy knows."""

    activations: Tensor
    statistics: Tensor  # in at least float32

    @classmethod
    def new(cls, like: Tensor, sizes: SavedSizes) -> "SavedBuffers":
        statistics = like.new_empty(sum(sizes.statistics), dtype=wide(like.dtype))
        return cls(like.new_empty(sum(sizes.activations)), statistics)


NOTHING_SAVED: Any = SavedBuffers(None, None)  # type: ignore[arg-type]


class Operands(NamedTuple):
    """What the op has kept of `attention`'s own tensors for backward; None if nothing."""

    inputs: Sequence[Any]  # q, k and v if no token may have moved; q and k if a norm spans heads
    result: Attended | None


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
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        """Fill `grads`, and add to `sums`."""

    @abstractmethod
    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        """The layer's result for each of `streams`, which come in the order of the sequence."""

    @abstractmethod
    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None: ...

    def _dout(self, dys: Sequence[Tensor], streams: Sequence[Stream], out: Tensor) -> Tensor:
        """The cotangent of attention's result `out`, from those of the layer's results."""
        dout = torch.empty_like(out)
        for stream, dy, own in zip(streams, dys, by_stream(dout.flatten(2), streams), strict=True):
            self.backend.project_tokens(dy, stream.out.transposed(), own)
        return dout

    def _attend_backward_from(
        self,
        dys: Sequence[Tensor],
        streams: Sequence[Stream],
        saved: BlockActivations,
        dqkv: Tensor,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        """Fill `dqkv` from the layer's cotangents, for tokens whose whole groups are here."""
        dout = self._dout(dys, streams, saved.out)
        inputs, grads = streams[0].qkv.split(saved.qkv), streams[0].qkv.split(dqkv)
        result = Attended(saved.out, saved.lse)
        self.backend.attend_backward(inputs, result, Cotangents(dout), grads, spec, sums)


class Exchanging(Strategy):
    """A strategy that exchanges tokens with the other ranks of its group."""

    def __init__(self, call: Call, spec: Spec, plan: Plan) -> None:
        super().__init__(call, spec)
        assert call.options.group is not None
        self.group = by_name(call.options.group)
        self.rank = self.group.rank()
        self.saved_sizes = plan.saved_sizes(self.rank, call.options.save)

    def _run(self, chunked: AllToAllSchedule) -> None:
        self._run_steps(*schedule(chunked, overlap=self.call.options.chunks != 1))

    def _run_steps(self, *steps: executor.Step) -> None:
        executor.run(steps, executor.runtime_for(self.group, self.call.device))

    @contextlib.contextmanager
    def _sums_by_chunk(self, sums: SpecGrads, chunks: int) -> Iterator[list[SpecGrads]]:
        """Yields the sums that each chunk adds to: one set per stream, since both run at once."""
        if chunks == 1:
            yield [sums]
            return
        streams = sums, SpecGrads.zeros(self.spec, sums.bias is not None, sums.relative is not None)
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
    pairs = zip(sums.tensors, learned_of(options), strict=True)
    return [None if total is None or t is None else total.to(t.dtype) for total, t in pairs]
