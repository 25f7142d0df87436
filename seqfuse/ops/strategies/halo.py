"""`halo`: a rank keeps its queries, and is sent only the keys that they see.

Keys travel normalised and rotated, and are saved, so backward only sends their gradients home.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.buffers.halo import halo_route
from seqfuse.comm.executor import Compute, Exchange, Start, Step, Wait
from seqfuse.comm.plans.halo import HaloPlan
from seqfuse.core.dtypes import wide
from seqfuse.layout.sparse.walk import SparseWalk
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents, new_attended
from seqfuse.ops.call import Call
from seqfuse.ops.projections import QKV, Stream, StreamGrads, as_matrix, by_stream, k_and_v
from seqfuse.ops.strategies.base import Exchanging, Operands, SavedBuffers
from seqfuse.ops.strategies.global_queries import GlobalQueries
from seqfuse.ops.strategies.own_tokens import OwnTokens


class Kept(NamedTuple):
    """Views of the saved buffers."""

    inputs: QKV  # before norm and RoPE
    result: Attended
    received: Tensor  # [keys, B, 2, key heads, D]
    ends: GlobalQueries


class Halo(Exchanging):
    def __init__(self, call: Call, spec: Spec, plan: HaloPlan) -> None:
        super().__init__(call, spec, plan)
        self.plan, self.route = plan, halo_route(plan, self.rank, call.device)
        self.at_home = replace(spec, rotary=spec.rotary and spec.rotary.at(self.route.rows))

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        training, q = self.call.options.save, inputs[0]
        saved = SavedBuffers.new(q, self.saved_sizes)
        kept = self._kept(saved)
        result = new_attended(q, q.shape)
        self._forward(kept._replace(inputs=inputs, result=result), lambda: None)
        if training:
            for target, values in zip(
                (*kept.inputs, *kept.result), (*inputs, *result), strict=True
            ):
                target.copy_(values)
        return result, saved

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        self._backward(self._kept(buffers), cotangents, grads, sums, lambda: None)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        ys = [stream.new_result() for stream in streams]
        saved = SavedBuffers.new(ys[0], self.saved_sizes)
        kept, own = self._kept(saved), OwnTokens(self.call, self.spec)

        def project(side: int) -> None:
            targets = by_stream(kept.inputs[side].flatten(2), streams)
            for stream, target in zip(streams, targets, strict=True):
                self.backend.project_tokens(stream.x, stream.qkv.apart[side], target)

        project(1)
        project(2)
        self._forward(kept, lambda: project(0))
        attended = by_stream(kept.result.out.flatten(2), streams)
        # Part by part, so that the global tokens get the same bits on every rank.
        for part, (out, y) in own.cut(list(zip(attended, ys, strict=True))).items():
            self.backend.project_tokens(out, streams[own.stream[part]].out, y)
        return ys, saved

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        kept, projection = self._kept(buffers), streams[0].qkv
        dout = self._dout([grad.dy for grad in grads], streams, kept.result.out)

        def meanwhile() -> None:
            for grad, out in zip(grads, by_stream(kept.result.out, streams), strict=True):
                grad.out(as_matrix(out), as_matrix(grad.dy))

        dqkv = dout.new_empty((*dout.shape[:2], projection.features))
        self._backward(kept, Cotangents(dout), projection.split(dqkv), sums, meanwhile)
        for stream, grad, own in zip(streams, grads, by_stream(dqkv, streams), strict=True):
            self.backend.input_gradient(own, stream.qkv.columns, grad.dx)
            grad.qkv(as_matrix(stream.x), as_matrix(own))

    def _forward(self, kept: Kept, make_queries: Callable[[], None]) -> None:
        """Fill `kept` from its inputs, of which q is there once `make_queries` has run."""
        (raw_q, raw_k, v), route, ready = kept.inputs, self.route, []
        k = self.backend.transform_side(raw_k, 1, self.at_home)
        leaving = torch.stack([t.transpose(0, 1).index_select(0, route.leaving) for t in (k, v)], 2)

        def queries() -> None:
            make_queries()
            ready.append(self.backend.transform_side(raw_q, 0, self.at_home))
            kept.result.clear()
            kept.ends.attend((ready[0], k, v))

        def attend(walk: SparseWalk | None, keys: Sequence[Tensor]) -> None:
            if walk is not None:
                self.backend.attend((ready[0], keys[0], keys[1]), kept.result, self._along(walk))

        halo = self._halo(leaving, kept.received)
        self._run_steps(
            *self._start("halo", halo),
            Compute(0, "queries", queries),
            *self._start("global parts", kept.ends.exchanges),
            Compute(0, "work on inner queries", lambda: attend(route.inner, (k, v))),
            *self._wait("halo", halo),
            Compute(
                0, "work on outer queries", lambda: attend(route.outer, k_and_v(kept.received))
            ),
            *self._wait("global parts", kept.ends.exchanges),
        )
        kept.ends.merge(kept.result)

    def _backward(
        self,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        (raw_q, raw_k, v), route, (dq, dk, dv) = kept.inputs, self.route, grads
        q, k = self.backend.transform(raw_q, raw_k, self.at_home)
        going = torch.empty_like(kept.received)
        coming = going.new_empty((len(route.leaving), *going.shape[1:]))

        def differentiate(
            walk: SparseWalk | None, keys: Sequence[Tensor], targets: Sequence[Tensor]
        ) -> None:
            if walk is None:
                for target in targets:
                    target.zero_()
                return
            inputs, found = (q, keys[0], keys[1]), (dq, targets[0], targets[1])
            self.backend.attend_backward(
                inputs, kept.result, cotangents, found, self._along(walk), sums
            )

        dq.zero_()
        kept.ends.offer(cotangents)
        halo = [exchange.reversed() for exchange in self._halo(coming, going)]
        outer = route.outer, k_and_v(kept.received), k_and_v(going)
        self._run_steps(
            *self._start("global cotangents", kept.ends.exchanges),
            Compute(0, "work on outer queries", lambda: differentiate(*outer)),
            *self._start("halo gradients", halo),
            Compute(
                0, "work on inner queries", lambda: differentiate(route.inner, (k, v), (dk, dv))
            ),
            Compute(0, "meanwhile", meanwhile),
            *self._wait("global cotangents", kept.ends.exchanges),
            *self._wait("halo gradients", halo),
        )
        totals = [grad.to(wide(grad.dtype)) for grad in (dk, dv)]
        kept.ends.differentiate((q, k, v), kept.result, (dq, totals[0], totals[1]), sums)
        # Rank by rank: no row repeats within one's piece, so no two additions race.
        for rows, piece in zip(
            route.leaving.split(route.sent), coming.split(route.sent), strict=True
        ):
            for total, values in zip(totals, k_and_v(piece), strict=True):
                total[:, rows] += values
        self.backend.transform_backward(raw_q, raw_k, dq, totals[0], self.at_home, sums)
        for grad, total in zip((dk, dv), totals, strict=True):
            if total is not grad:
                grad.copy_(total)

    def _kept(self, saved: SavedBuffers) -> Kept:
        shapes, (heads, head_dim) = self.call.shapes, self.head
        q, k, v, out, received, part = saved.activations.split(self.saved_sizes.activations)
        lse, part_lse, weights = saved.statistics.split(self.saved_sizes.statistics)
        key_heads, ends = shapes.head_layout.key_heads, len(self.route.ends)
        queries = shapes.samples, len(self.route.rows), heads, head_dim
        keys = shapes.samples, torch.Size(shapes.key_grid).numel(), key_heads, head_dim
        rows, walk = (shapes.samples, ends, heads), self.route.of_ends
        return Kept(
            (q.view(queries), k.view(keys), v.view(keys)),
            Attended(out.view(queries), lse.view(queries[:3])),
            received.view(sum(self.route.received), shapes.samples, 2, key_heads, head_dim),
            GlobalQueries(
                self.backend,
                None if walk is None else self._along(walk),
                self.route.ends,
                Attended(part.view(*rows, head_dim), part_lse.view(rows)),
                weights.view(rows),
                self.rank,
                self.plan.key_shares,
            ),
        )

    def _along(self, walk: SparseWalk) -> Spec:
        return self.spec.without_transforms().along(walk)

    def _halo(self, home: Tensor, away: Tensor) -> list[Exchange]:
        width = away.shape[1:].numel()
        return [self.route.exchange(home, away, width)] if self.plan.moves else []

    def _start(self, name: str, exchanges: Sequence[Exchange]) -> list[Step]:
        waits = [] if self.plan.overlap else [Wait(0, name, exchange) for exchange in exchanges]
        return [*(Start(0, name, exchange) for exchange in exchanges), *waits]

    def _wait(self, name: str, exchanges: Sequence[Exchange]) -> list[Step]:
        return [Wait(0, name, exchange) for exchange in exchanges if self.plan.overlap]
