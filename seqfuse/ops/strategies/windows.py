"""The `windows` strategy: each group has one owner, which runs the single-device layer on it.

Only tokens that their owner lacks travel: x and y, or for `attention` q, k, v and the output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.comm.buffers.tokens import TokenBuffers, TokenRoute, token_route
from seqfuse.comm.group import rank_and_size
from seqfuse.comm.plans.windows import WindowsPlan
from seqfuse.comm.schedules import AllToAllSchedule, one_step
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.groups import Groups
from seqfuse.layout.patterns import Walk, numbers_in_memory
from seqfuse.layout.sparse.walk import SparseWalk
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, BlockActivations, Cotangents, new_attended
from seqfuse.ops.call import Call
from seqfuse.ops.projections import QKV, Stream, StreamGrads
from seqfuse.ops.strategies.base import Exchanging, Operands, SavedBuffers, Strategy
from seqfuse.ops.strategies.local import Local
from seqfuse.ops.strategies.replicated import Replicated


@dataclass(frozen=True, eq=False)
class Holding:
    """The tables of the groups that one rank owns in one chunk."""

    groups: Groups
    key_groups: Groups
    rows: Tensor  # global
    entries: Tensor
    sparse: SparseWalk | None

    @property
    def nbytes(self) -> int:
        return self.groups.nbytes + self.key_groups.nbytes + 3 * self.rows.nbytes


@cached
def _holding(plan: WindowsPlan, target: int, device: torch.device) -> Holding:
    geometry, rows = plan.geometry, plan.queries.arriving(target)
    groups, entries = geometry.members(geometry.grid).among(rows, device)
    keys = groups
    if plan.keys is not plan.queries:
        keys = geometry.members(geometry.key_grid).among(plan.keys.arriving(target), device)[0]
    numbers = numbers_in_memory(geometry.grid)[rows]
    sparse = geometry.pattern.among(geometry.grid, geometry.grid, numbers, numbers, device)
    return Holding(groups, keys, lasting(rows, device), lasting(entries, device), sparse)


def _spec(spec: Spec, plan: WindowsPlan, chunk: int, rank: int, device: torch.device) -> Spec:
    """`spec` for the groups that `rank` owns in `chunk`."""
    held = _holding(plan, chunk * plan.geometry.ranks + rank, device)
    # The owner of the only group holds every token, so the call's own groups describe them.
    tables = spec if spec.groups.count == held.groups.count == 1 else held
    walk = Walk(tables.groups, tables.key_groups, spec.walk.causal, held.sparse)
    return spec.for_tokens(walk, held.rows, held.entries)


def windows_or_local(call: Call, spec: Spec, plan: WindowsPlan) -> Strategy:
    """The strategy of `plan`. If it moves nothing, the call runs on this rank's shard in place."""
    assert call.options.group is not None
    may_stay = call.shapes.projections or call.options.may_stay
    if plan.moves or any(call.options.replicated) or not may_stay:
        strategy = Windows(call, spec, plan)
        return Replicated(call, strategy) if any(call.options.replicated) else strategy
    return Local(call, _spec(spec, plan, 0, rank_and_size(call.options.group)[0], call.device))


class Windows(Exchanging):
    def __init__(self, call: Call, spec: Spec, plan: WindowsPlan) -> None:
        super().__init__(call, spec, plan)
        self.chunks = len(plan.travels)
        self.specs = [_spec(spec, plan, c, self.rank, call.device) for c in range(self.chunks)]
        self.queries, self.keys = (
            token_route(plan, side, self.rank, call.device) for side in (plan.queries, plan.keys)
        )

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        result = new_attended(inputs[0], inputs[0].shape)
        buffers = SavedBuffers.new(inputs[0], self.saved_sizes)
        *sent, out, lse = self._buffers(buffers)

        def work(chunk: int) -> None:
            held = Attended(out.held[chunk], lse.held[chunk][..., 0])
            self.backend.attend(_qkv(sent, chunk), held, self.specs[chunk])

        returned = [out, lse] if self.call.options.return_lse else [out]
        self._round_trip(sent, inputs, work, returned, [result.out, result.lse[..., None]])
        return result, buffers

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        *inputs, out, lse = self._buffers(buffers)
        shards = self._cotangents(cotangents)
        sent = [each.twin() for each in (out, lse)[: len(shards)]]
        returned = [each.twin() for each in inputs]

        def work(chunk: int) -> None:
            dout, *dlse = (each.held[chunk] for each in sent)
            self.backend.attend_backward(
                _qkv(inputs, chunk),
                Attended(out.held[chunk], lse.held[chunk][..., 0]),
                Cotangents(dout, dlse[0][..., 0] if dlse else None),
                _qkv(returned, chunk),
                self.specs[chunk],
                own_sums[chunk],
            )

        with self._sums_by_chunk(sums, self.chunks) as own_sums:
            self._round_trip(sent, shards, work, returned, grads)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        (stream,), training = streams, self.call.options.save
        y, buffers = stream.new_result(), SavedBuffers.new(stream.x, self.saved_sizes)
        held_x, *saved = self._buffers(buffers)
        held_y = self._new_buffers(y, y.shape[2:])

        def work(chunk: int) -> None:
            kept = _activations(saved, chunk) if training else None
            held = [stream.on(held_x.held[chunk])]
            self.backend.block(held, [held_y.held[chunk]], kept, self.specs[chunk])

        self._round_trip([held_x], [stream.x], work, [held_y], [y])
        return [y], buffers

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        (stream,), ((dy, dx, qkv_gradient, out_gradient),) = streams, grads
        held_x, *saved = self._buffers(buffers)
        held_dy, held_dx, dqkv = self._new_buffers(dy, dy.shape[2:]), held_x.twin(), saved[1].twin()

        def work(chunk: int) -> None:
            kept, grad, spec = _activations(saved, chunk), dqkv.held[chunk], self.specs[chunk]
            self._attend_backward_from(
                [held_dy.held[chunk]], streams, kept, grad, spec, own_sums[chunk]
            )
            # The rank that holds these tokens may want it, even if this one does not.
            self.backend.input_gradient(grad, stream.qkv.columns, held_dx.held[chunk])

        def meanwhile() -> None:
            out_gradient(saved[0].as_rows(), held_dy.as_rows())
            qkv_gradient(held_x.as_rows(), dqkv.as_rows())

        shards = [] if dx is None else [dx]
        with self._sums_by_chunk(sums, self.chunks) as own_sums:
            self._round_trip([held_dy], [dy], work, [held_dx], shards, meanwhile)

    def _round_trip(
        self,
        sent: Sequence[TokenBuffers],
        sources: Sequence[Tensor],
        work: Callable[[int], None],
        returned: Sequence[TokenBuffers],
        targets: Sequence[Tensor],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        def pack(chunk: int) -> None:
            for each, shard in zip(sent, sources, strict=True):
                each.pack(chunk, shard)

        def visit(chunk: int) -> None:
            for each in sent:
                each.arrive(chunk)
            work(chunk)
            for each in returned:
                each.depart(chunk)

        def unpack(chunk: int) -> None:
            for each, shard in zip(returned, targets, strict=False):
                each.unpack(chunk, shard)

        chunks = range(self.chunks)
        dispatch = [[e for each in sent for e in each.dispatch(chunk)] for chunk in chunks]
        combine = [[e for each in returned for e in each.combine(chunk)] for chunk in chunks]
        steps = one_step(visit, self.chunks)
        self._run(
            AllToAllSchedule(
                pack, dispatch, steps, combine, unpack, meanwhile, meanwhile is not None
            )
        )

    def _buffers(self, saved: SavedBuffers) -> list[TokenBuffers]:
        """Over `saved`, in the order of the plan's `saved_sizes`."""
        shapes, query = self.call.shapes, (self.queries, self.head)
        key = self.keys, shapes.head_layout[1:]
        layouts: list[tuple[TokenRoute, Sequence[int]]] = [query, key, key, query]
        if shapes.widths is not None:
            x, qkv = shapes.widths[:1], [sum(shapes.head_layout.widths)]
            layouts = [(self.queries, x), query, (self.queries, qkv)]
        pieces = zip(layouts, saved.activations.split(self.saved_sizes.activations), strict=False)
        lse = TokenBuffers(self.queries, (self.head[0], 1), saved.statistics)
        return [*(TokenBuffers(*layout, storage) for layout, storage in pieces), lse]

    def _new_buffers(self, like: Tensor, shape: Sequence[int]) -> TokenBuffers:
        return TokenBuffers(
            self.queries, shape, like.new_empty(self.queries.held * math.prod(shape))
        )


def _qkv(buffers: Sequence[TokenBuffers], chunk: int) -> QKV:
    q, k, v = (each.held[chunk] for each in buffers)
    return q, k, v


def _activations(saved: Sequence[TokenBuffers], chunk: int) -> BlockActivations:
    out, qkv, lse = (each.held[chunk] for each in saved)
    return BlockActivations(qkv, out, lse[..., 0])
