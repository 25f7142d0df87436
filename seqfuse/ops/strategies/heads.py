"""`heads` (Ulysses): trade sequence shards for head shards, attend, and trade back.

Heads travel in chunks, so that one chunk's transfer hides behind another's compute. Under GQA a
"head" here is a key head with all the query heads that share it.

q and k are normalised and rotated where they arrive, unless a norm needs all heads of a token. That
is done at home, before they leave, and v's projection then hides the first transfer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from seqfuse.comm.buffers.heads import HeadBuffers, head_route
from seqfuse.comm.executor import Compute, Step
from seqfuse.comm.plans.head_chunks import HeadBlock
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.schedules import AllToAllSchedule, stream_of
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents, new_attended
from seqfuse.ops.call import Call
from seqfuse.ops.projections import ALL, QKV, Columns, Linear, Stream, StreamGrads, as_matrix
from seqfuse.ops.strategies.base import Exchanging, Operands, SavedBuffers
from seqfuse.ops.strategies.own_tokens import OwnTokens, Parts

ChunkStep = Callable[[int], None]


class ChunkWork(NamedTuple):
    """Attention over this rank's heads of one chunk. Tensors are views of the exchange buffers."""

    number: int
    stream: int
    spec: Spec
    inputs: QKV
    result: Attended
    statistics: list[Tensor]  # those that the plan saves besides the log-sum-exp


class Heads(Exchanging):
    def __init__(self, call: Call, spec: Spec, plan: HeadsPlan) -> None:
        super().__init__(call, spec, plan)
        self.plan, self.chunks, self.head_layout = plan, plan.chunks, call.shapes.head_layout
        self.route, self.key_route = (
            head_route(plan, side.assignment, self.rank, call.device)
            for side in (plan.ring.queries, plan.ring.keys)
        )
        self.own, self.at_home = OwnTokens(call, spec), spec.across_heads(self.head[1])
        self.on_arrival = spec.without_transforms() if self.at_home else spec
        if (context := self.on_arrival.context) is not None:
            self.on_arrival = replace(spec, context=context._replace(ends=self.route.ends))

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        result = new_attended(inputs[0], inputs[0].shape)
        saved = SavedBuffers.new(inputs[0], self.saved_sizes)
        sent, results = self._buffers(saved)
        returned = results[: 2 if self.call.options.return_lse else 1]
        parts = self.own.cut([inputs])
        self._round_trip(
            _each(HeadBuffers.pack, sent, self.own.transform(parts) if self.at_home else parts),
            sent,
            lambda chunk: self._attend(self._work(chunk, sent, results)),
            returned,
            _each(
                HeadBuffers.unpack, returned, self.own.cut([(result.out, result.lse[..., None])])
            ),
        )
        return result, saved

    def attention_backward(
        self,
        kept: Operands,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        inputs, results = self._buffers(buffers)
        given, targets = self._cotangents(cotangents), self.own.cut([grads])
        sent, returned = ([b.twin() for b in side] for side in (results[: len(given)], inputs))
        self.own.clear_ends(targets)
        pack = _each(HeadBuffers.pack, sent, self.own.cut([given]))
        unpack = _each(HeadBuffers.unpack, returned, targets)
        self._differentiate(inputs, results, pack, sent, returned, unpack, sums)
        if self.at_home:
            self.own.transform_backward(self.own.cut([kept.inputs[:2]]), targets, sums)

    def block(self, streams: Sequence[Stream]) -> tuple[Sequence[Tensor], SavedBuffers]:
        ys = [stream.new_result() for stream in streams]
        saved = SavedBuffers.new(ys[0], self.saved_sizes)
        sent, results = self._buffers(saved)
        attended = self._attended(streams, saved)
        cut = self.chunks[-1].first * self.head_layout.q_per_kv * self.head[1]

        def project_out(columns: slice, add: bool) -> None:
            """Part by part, so that the replicated tokens get the same bits on every rank."""
            for part, (out, y) in self.own.cut(list(zip(attended, ys, strict=True))).items():
                weight, bias = streams[self.own.stream[part]].out
                layer = Linear(weight[:, columns], None if add else bias)
                self.backend.project_tokens(out.flatten(2)[:, :, columns], layer, y, add)

        self._round_trip(
            self._project_qkv(streams, sent[0]),
            sent,
            lambda chunk: self._attend(self._work(chunk, sent, results)),
            results[:1],
            _each(HeadBuffers.unpack, results[:1], self.own.cut([[out] for out in attended])),
            partial(project_out, slice(cut), False) if cut else None,  # all chunks but the last
        )
        project_out(slice(cut, None), add=cut > 0)
        return ys, saved

    def block_backward(
        self,
        streams: Sequence[Stream],
        buffers: SavedBuffers,
        grads: Sequence[StreamGrads],
        sums: SpecGrads,
    ) -> None:
        dqkvs = [s.x.new_empty((*s.x.shape[:2], s.qkv.features)) for s in streams]
        targets = self.own.cut([s.qkv.split(d) for s, d in zip(streams, dqkvs, strict=True)])
        self.own.clear_ends(targets)
        raw: Parts = {}

        def meanwhile() -> None:
            for grad, attended in zip(grads, self._attended(streams, buffers), strict=True):
                grad.out(as_matrix(attended), as_matrix(grad.dy))
            if self.at_home:  # saving them would keep a third more
                raw.update(self._raw_qk(streams))

        self._qkv_gradient(streams, buffers, [grad.dy for grad in grads], targets, sums, meanwhile)
        self.own.transform_backward(raw, targets, sums)
        raw.clear()
        for stream, grad, dqkv in zip(streams, grads, dqkvs, strict=True):
            self.backend.input_gradient(dqkv, stream.qkv.columns, grad.dx)
            grad.qkv(as_matrix(stream.x), as_matrix(dqkv))

    def _attend(self, work: ChunkWork) -> list[Step]:
        """The steps that fill `work.result`."""
        run = partial(self.backend.attend, work.inputs, work.result, work.spec)
        return [Compute(work.stream, f"work {work.number}", run)]

    def _attend_backward(
        self, work: ChunkWork, cotangents: Cotangents, grads: QKV, sums: SpecGrads
    ) -> list[Step]:
        """The steps that fill `grads`, and add to `sums`."""
        arguments = work.inputs, work.result, cotangents, grads, work.spec, sums
        run = partial(self.backend.attend_backward, *arguments)
        return [Compute(work.stream, f"work {work.number}", run)]

    def _qkv_gradient(
        self,
        streams: Sequence[Stream],
        saved: SavedBuffers,
        dys: Sequence[Tensor],
        targets: Parts,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        """Fill `targets` from the layer's cotangents. The exchange buffers are freed on return."""
        inputs, results = self._buffers(saved)
        dout, dqkv = results[0].twin(), inputs[0].twin()

        def layers(stream: int, block: HeadBlock) -> Columns:
            return [(ALL, streams[stream].out.transposed().of_heads(block.heads, dout.widths[0]))]

        pack = self._project(dys, layers, dout)
        unpack = partial(dqkv.unpack, parts=targets)
        self._differentiate(inputs, results, pack, [dout], [dqkv], unpack, sums, meanwhile)

    def _differentiate(
        self,
        inputs: Sequence[HeadBuffers],
        results: Sequence[HeadBuffers],
        pack: ChunkStep,
        cotangents: Sequence[HeadBuffers],
        grads: Sequence[HeadBuffers],
        unpack: ChunkStep,
        sums: SpecGrads,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """The round trip of backward, in which `cotangents` go out and `grads` come back."""

        def steps(chunk: int) -> list[Step]:
            dout, *dlse = (buffers.head_side(chunk)[0] for buffers in cotangents)
            given = Cotangents(self._by_head(dout), *(each.flatten(2) for each in dlse))
            own_sums = by_chunk[chunk].for_heads(self._query_heads(chunk))
            work = self._work(chunk, inputs, results)
            return self._attend_backward(work, given, self._qkv(grads, chunk), own_sums)

        with self._sums_by_chunk(sums, len(self.chunks)) as by_chunk:
            self._round_trip(pack, cotangents, steps, grads, unpack, meanwhile)

    def _round_trip(
        self,
        pack: ChunkStep,
        sent: Sequence[HeadBuffers],
        work: Callable[[int], list[Step]],
        returned: Sequence[HeadBuffers],
        unpack: ChunkStep,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        chunks = range(len(self.chunks))

        def visit(chunk: int) -> list[Step]:
            step = partial(Compute, stream_of(chunk, len(chunks)))
            return [
                *(step(f"sum {chunk}", partial(b.arrive, chunk)) for b in sent if b.has_copies),
                *work(chunk),
                *(
                    step(f"copy {chunk}", partial(b.depart, chunk))
                    for b in returned
                    if b.has_copies
                ),
            ]

        dispatch = [[e for each in sent for e in each.dispatch(chunk)] for chunk in chunks]
        combine = [[e for each in returned for e in each.combine(chunk)] for chunk in chunks]
        only_v = self.at_home and len(sent[0].widths) > 1
        self._run(
            AllToAllSchedule(pack, dispatch, visit, combine, unpack, meanwhile, packs_first=only_v)
        )

    def _project_qkv(self, streams: Sequence[Stream], buffers: HeadBuffers) -> ChunkStep:
        """A step that fills a chunk of the send buffer with q, k and v."""

        def layers(stream: int, block: HeadBlock) -> Columns:
            return streams[stream].qkv.by_rank(block.heads, block.ranks, only_v=self.at_home)

        project = self._project([stream.x for stream in streams], layers, buffers)
        if not self.at_home:
            return project
        ready = self.own.transform(self._raw_qk(streams))

        def fill(chunk: int) -> None:
            buffers.pack(chunk, ready)
            project(chunk)

        return fill

    def _raw_qk(self, streams: Sequence[Stream]) -> Parts:
        """q and k of this rank's own tokens, with all their heads."""
        found = []
        for x, projection, _ in streams:
            qk = x.new_empty((*x.shape[:2], sum(self.head_layout.widths[:2])))
            self.backend.project_columns(x, projection.qk_columns, qk)
            found.append(qk.unflatten(2, (-1, self.head[1])).split(list(self.head_layout[:2]), 2))
        return self.own.cut(found)

    def _project(
        self,
        xs: Sequence[Tensor],
        layers: Callable[[int, HeadBlock], Columns],
        buffers: HeadBuffers,
    ) -> ChunkStep:
        """A step that projects each stream's x straight into the send buffer."""
        # Token-major: a view for consecutive tokens of one sample, and otherwise a copy.
        rows = {
            (part, ring_rank): x.transpose(0, 1)[own].flatten(0, 1)
            for part, (x,) in self.own.cut([[x] for x in xs]).items()
            for ring_rank, own in enumerate(self.route.legs[part].rows)
            if self.route.legs[part].sent[ring_rank]
        }

        def project(chunk: int) -> None:
            found: dict[tuple[int, int, int], Columns] = {}
            for part, ring_rank, block, buffer in buffers.token_side(chunk):
                key = self.own.stream[part], block.heads.start, block.ranks
                if key not in found:
                    found[key] = layers(key[0], block)
                for columns, layer in found[key]:
                    target = buffer.flatten(1, 2)[:, :, columns]
                    self.backend.project(rows[part, ring_rank], layer, target)

        return project

    def _buffers(self, saved: SavedBuffers) -> tuple[list[HeadBuffers], list[HeadBuffers]]:
        """Over `saved`: the packed QKV, or q, k and v; then the output and the statistics."""
        route, q_per_kv = self.route, self.head_layout.q_per_kv
        query, key = q_per_kv * self.head[1], self.head[1]
        layouts = [(route, [query]), (self.key_route, [key]), (self.key_route, [key])]
        if self.call.shapes.projections:
            layouts = [(route, [query, key, key])]
        activations, statistics = map(Tensor.split, saved, self.saved_sizes)
        pieces = zip(layouts, activations, strict=False)
        return [HeadBuffers(*layout, storage) for layout, storage in pieces], [
            HeadBuffers(route, [query], activations[len(layouts)], shared=True),
            *(HeadBuffers(route, [q_per_kv], storage, shared=True) for storage in statistics),
        ]

    def _attended(self, streams: Sequence[Stream], saved: SavedBuffers) -> list[Tensor]:
        """Attention's output for each stream's own tokens, `[B, tokens, heads, D]`."""
        shapes = [(*stream.x.shape[:2], *self.head) for stream in streams]
        storage = saved.activations.split(self.saved_sizes.activations)[-1]
        return list(map(Tensor.view, storage.split(list(map(math.prod, shapes))), shapes))

    def _work(
        self, chunk: int, inputs: Sequence[HeadBuffers], results: Sequence[HeadBuffers]
    ) -> ChunkWork:
        out, *statistics = (buffers.head_side(chunk)[0] for buffers in results)
        lse, *others = (each.flatten(2) for each in statistics)
        spec = self.on_arrival.for_heads(self._query_heads(chunk))
        stream, qkv = stream_of(chunk, len(self.chunks)), self._qkv(inputs, chunk)
        return ChunkWork(chunk, stream, spec, qkv, Attended(self._by_head(out), lse), others)

    def _query_heads(self, chunk: int) -> slice:
        heads = self.chunks[chunk].heads_of(self.route.ulysses_rank)
        q_per_kv = self.head_layout.q_per_kv
        return slice(heads.start * q_per_kv, heads.stop * q_per_kv)

    def _by_head(self, tensor: Tensor) -> Tensor:
        """`[B, tokens, key heads, width]` as `[B, tokens, heads, D]`."""
        head_dim = self.head[1]
        return tensor.unflatten(3, (tensor.shape[3] // head_dim, head_dim)).flatten(2, 3)

    def _qkv(self, buffers: Sequence[HeadBuffers], chunk: int) -> QKV:
        q, k, v = (self._by_head(tensor) for each in buffers for tensor in each.head_side(chunk))
        return q, k, v


def _each(
    direction: Callable[[HeadBuffers, int, Parts], None],
    buffers: Sequence[HeadBuffers],
    parts: Parts,
) -> ChunkStep:
    """A step that packs or unpacks a chunk of each tensor of `parts`, in buffers of its own."""
    tensors = [{part: own[n : n + 1] for part, own in parts.items()} for n in range(len(buffers))]

    def copy(chunk: int) -> None:
        for each, own in zip(buffers, tensors, strict=True):
            direction(each, chunk, own)

    return copy
