"""The `windows` strategy: each group has one owner, which runs the single-device layer on it.

Only tokens that their owner lacks travel: x and y, or for `attention` q, k, v and the output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqfuse.comm.cargo import Cargo, Manifest, manifest_of
from seqfuse.comm.group import rank_and_size
from seqfuse.comm.pipeline import RoundTrip, one_step
from seqfuse.comm.windows_plan import WindowsPlan
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import QKV, Attended, BlockResult, Cotangents, Weights, new_attended
from seqfuse.ops.call import Call
from seqfuse.ops.strategies.base import Exchanging, Kept, Projections


@dataclass(frozen=True, eq=False)
class Holding:
    """The tables of the groups that one rank owns in one chunk."""

    groups: Groups
    key_groups: Groups
    rows: Tensor  # global
    entries: Tensor

    @property
    def nbytes(self) -> int:
        return self.groups.nbytes + self.key_groups.nbytes + 2 * self.rows.nbytes


@cached
def _holding(plan: WindowsPlan, target: int, device: torch.device) -> Holding:
    geometry, rows = plan.geometry, plan.queries.arriving(target)
    groups, entries = geometry.members(geometry.grid).among(rows, device)
    keys = groups
    if plan.keys is not plan.queries:
        keys = geometry.members(geometry.key_grid).among(plan.keys.arriving(target), device)[0]
    return Holding(groups, keys, lasting(rows, device), lasting(entries, device))


def _spec(call: Call, plan: WindowsPlan, chunk: int, rank: int) -> Spec:
    held = _holding(plan, chunk * plan.geometry.ranks + rank, call.device)
    # The owner of the only group holds every token, so the call's own groups describe them.
    tables = call.spec if call.spec.groups.count == held.groups.count == 1 else held
    return call.spec.for_tokens(tables.groups, tables.key_groups, held.rows, held.entries)


def at_home(call: Call, plan: WindowsPlan) -> Call:
    """The call as one on this rank's shard alone, for a plan that moves nothing."""
    assert call.options.group is not None
    return replace(call, spec=_spec(call, plan, 0, rank_and_size(call.options.group)[0]))


class Windows(Exchanging):
    def __init__(self, call: Call, plan: WindowsPlan) -> None:
        super().__init__(call)
        self.chunks = len(plan.travels)
        self.specs = [_spec(call, plan, chunk, self.rank) for chunk in range(self.chunks)]
        self.queries, self.keys = (
            manifest_of(plan, deal, self.rank, call.device) for deal in (plan.queries, plan.keys)
        )

    def attention(self, inputs: QKV) -> tuple[Attended, Kept]:
        result = new_attended(inputs[0], inputs[0].shape)
        kept = self._new_kept(inputs[0])
        *sent, out, lse = self._cargos(kept)

        def work(chunk: int) -> None:
            held = Attended(out.held[chunk], lse.held[chunk][..., 0])
            self.backend.attend(_three(sent, chunk), held, self.specs[chunk])

        returned = [out, lse] if self.call.options.return_lse else [out]
        self._trip(sent, inputs, work, returned, [result.out, result.lse[..., None]])
        return result, kept

    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        *inputs, out, lse = self._cargos(kept)
        shards = self._cotangents(cotangents)
        sent = [cargo.twin() for cargo in (out, lse)[: len(shards)]]
        returned = [cargo.twin() for cargo in inputs]

        def work(chunk: int) -> None:
            dout, *dlse = (cargo.held[chunk] for cargo in sent)
            self.backend.attend_backward(
                _three(inputs, chunk),
                Attended(out.held[chunk], lse.held[chunk][..., 0]),
                Cotangents(dout, dlse[0][..., 0] if dlse else None),
                _three(returned, chunk),
                self.specs[chunk],
                own_sums[chunk],
            )

        with self._sums_by_chunk(sums, self.chunks) as own_sums:
            self._trip(sent, shards, work, returned, grads)

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Kept]:
        y, kept = x.new_empty((*x.shape[:2], weights.out_weight.shape[0])), self._new_kept(x)
        held_x, *saved = self._cargos(kept)
        held_y = self._new_cargo(y, y.shape[2:])

        def work(chunk: int) -> None:
            result = _result(held_y, saved, chunk)
            self.backend.block(held_x.held[chunk], weights, result, self.specs[chunk])

        self._trip([held_x], [x], work, [held_y], [y])
        return y, kept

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
        held_x, *saved = self._cargos(kept)
        held_dy, held_dx, dqkv = self._new_cargo(dy, dy.shape[2:]), held_x.twin(), saved[1].twin()

        def work(chunk: int) -> None:
            result, grad = _result(held_dy, saved, chunk), dqkv.held[chunk]
            spec = self.specs[chunk]
            self._attend_backward_from(result.y, weights, result, grad, spec, own_sums[chunk])
            self._project_back(grad, weights, held_dx.held[chunk])  # its rank may want it

        def weight_gradients() -> None:
            projections.out(saved[0].as_rows(), held_dy.as_rows())
            projections.qkv(held_x.as_rows(), dqkv.as_rows())

        shards = [] if dx is None else [dx]
        with self._sums_by_chunk(sums, self.chunks) as own_sums:
            self._trip([held_dy], [dy], work, [held_dx], shards, weight_gradients)

    def _trip(
        self,
        sent: Sequence[Cargo],
        sources: Sequence[Tensor],
        work: Callable[[int], None],
        returned: Sequence[Cargo],
        targets: Sequence[Tensor],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        def fill(chunk: int) -> None:
            for cargo, shard in zip(sent, sources, strict=True):
                cargo.load(chunk, shard)

        def visit(chunk: int) -> None:
            for cargo in sent:
                cargo.arrive(chunk)
            work(chunk)
            for cargo in returned:
                cargo.depart(chunk)

        def drain(chunk: int) -> None:
            for cargo, shard in zip(returned, targets, strict=False):
                cargo.unload(chunk, shard)

        chunks = range(self.chunks)
        outward = [[e for cargo in sent for e in cargo.to_owners(chunk)] for chunk in chunks]
        homeward = [[e for cargo in returned for e in cargo.to_shards(chunk)] for chunk in chunks]
        steps = one_step(visit, self.chunks)
        self._run(
            RoundTrip(fill, outward, steps, homeward, drain, meanwhile, meanwhile is not None)
        )

    def _layout(self) -> list[tuple[Manifest, tuple[int, ...]]]:
        """The tensors of the stash, with the shape of one token: q, k, v and attention's output,
        or x, that output and in training the packed QKV."""
        shapes, query = self.call.shapes, (self.queries, self.head)
        if shapes.widths is None:
            key = self.keys, (shapes.key_heads, shapes.head_dim)
            return [query, key, key, query]
        packed = [(self.queries, (3, *self.head))] if self.call.options.save else []
        return [(self.queries, shapes.widths[:1]), query, *packed]

    def _sizes(self) -> list[int]:
        return [manifest.held * math.prod(shape) for manifest, shape in self._layout()]

    def _new_kept(self, like: Tensor) -> Kept:
        return Kept.new(like, sum(self._sizes()), self.queries.held * self.head[0])

    def _cargos(self, kept: Kept) -> list[Cargo]:
        """Those of the stash, then the log-sum-exp's."""
        pieces = zip(self._layout(), kept.stash.split(self._sizes()), strict=True)
        cargos = [Cargo(*layout, storage) for layout, storage in pieces]
        return [*cargos, Cargo(self.queries, (self.head[0], 1), kept.stats)]

    def _new_cargo(self, like: Tensor, shape: Sequence[int]) -> Cargo:
        return Cargo(self.queries, shape, like.new_empty(self.queries.held * math.prod(shape)))


def _three(cargos: Sequence[Cargo], chunk: int) -> QKV:
    q, k, v = (cargo.held[chunk] for cargo in cargos)
    return q, k, v


def _result(y: Cargo, saved: Sequence[Cargo], chunk: int) -> BlockResult:
    out, *qkv, lse = (cargo.held[chunk] for cargo in saved)
    return BlockResult(y.held[chunk], qkv[0] if qkv else None, out, lse[..., 0])
