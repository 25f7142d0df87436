"""`heads` (Ulysses): trade sequence shards for head shards, attend, and trade back.

Heads travel in chunks, so that one chunk's transfer hides behind another's compute. Under GQA a
"head" here is a key head with all the query heads that share it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from seqfuse.comm.buffers.heads import HeadBuffers, head_route
from seqfuse.comm.executor import Compute, Step
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.schedules import AllToAllSchedule, stream_of
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents, new_attended
from seqfuse.ops.call import Call
from seqfuse.ops.projections import QKV, Linear, Weights, as_matrix, heads_by_rank, one_piece
from seqfuse.ops.strategies.base import Exchanging, SavedBuffers, WeightGradients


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

    def attention(self, inputs: QKV) -> tuple[Attended, SavedBuffers]:
        result = new_attended(inputs[0], inputs[0].shape)
        saved = SavedBuffers.new(inputs[0], self.saved_sizes)
        sent, results = self._buffers(saved)
        returned = results[: 2 if self.call.options.return_lse else 1]
        self._round_trip(
            self._copy(HeadBuffers.pack, sent, inputs),
            sent,
            lambda chunk: self._attend(self._work(chunk, self._qkv(sent, chunk), results)),
            returned,
            self._copy(HeadBuffers.unpack, returned, (result.out, result.lse[..., None])),
        )
        return result, saved

    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        buffers: SavedBuffers,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        inputs, results = self._buffers(buffers)
        shards = self._cotangents(cotangents)
        sent, returned = ([b.twin() for b in side] for side in (results[: len(shards)], inputs))

        def steps(chunk: int) -> list[Step]:
            work = self._work(chunk, self._qkv(inputs, chunk), results)
            return self._differentiate(work, sent, self._qkv(returned, chunk), own_sums[chunk])

        with self._sums_by_chunk(sums, len(self.chunks)) as own_sums:
            pack = self._copy(HeadBuffers.pack, sent, shards)
            unpack = self._copy(HeadBuffers.unpack, returned, grads)
            self._round_trip(pack, sent, steps, returned, unpack)

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, SavedBuffers]:
        y = x.new_empty((*x.shape[:2], weights.out.weight.shape[0]))
        saved = SavedBuffers.new(x, self.saved_sizes)
        (qkv,), results = self._buffers(saved)
        attended = self._attended(x, saved)
        cut = self.chunks[-1].first * self.head[1]  # the columns of all chunks but the last

        def steps(chunk: int) -> list[Step]:
            return self._attend(self._work(chunk, weights.qkv.split(qkv.head_side(chunk)), results))

        def project_out(columns: slice, bias: Tensor | None, add: bool) -> None:
            layer = Linear(weights.out.weight[:, columns], bias)
            self.backend.project(as_matrix(attended)[:, columns], layer, one_piece(y), add)

        self._round_trip(
            self._project(x, weights.qkv.by_rank, qkv),
            [qkv],
            steps,
            results[:1],
            self._copy(HeadBuffers.unpack, results[:1], [attended]),
            (lambda: project_out(slice(cut), weights.out.bias, False)) if cut else None,
        )
        project_out(slice(cut, None), None if cut else weights.out.bias, add=cut > 0)
        return y, saved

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
        dqkv = x.new_empty((*x.shape[:2], *weights.qkv.token_shape))
        out_gradient = partial(
            weight_gradients.out, as_matrix(self._attended(x, buffers)), as_matrix(dy)
        )
        self._packed_gradient(weights, buffers, dy, dqkv, sums, out_gradient)
        self._project_back(dqkv, weights, dx)
        weight_gradients.qkv(x.flatten(0, 1), as_matrix(dqkv))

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

    def _packed_gradient(
        self,
        weights: Weights,
        saved: SavedBuffers,
        dy: Tensor,
        dqkv: Tensor,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        """Fill `dqkv` from the layer's cotangent. The exchange buffers are freed on return."""
        (qkv,), results = self._buffers(saved)
        dout, grads = results[0].twin(), qkv.twin()

        def steps(chunk: int) -> list[Step]:
            inputs, targets = (weights.qkv.split(b.head_side(chunk)) for b in (qkv, grads))
            work = self._work(chunk, inputs, results)
            return self._differentiate(work, [dout], targets, own_sums[chunk])

        by_rank = partial(heads_by_rank, weights.out.transposed(), (1, *self.head))
        with self._sums_by_chunk(sums, len(self.chunks)) as own_sums:
            pack, unpack = self._project(dy, by_rank, dout), partial(grads.unpack, shard=dqkv)
            self._round_trip(pack, [dout], steps, [grads], unpack, meanwhile)

    def _differentiate(
        self, work: ChunkWork, cotangents: Sequence[HeadBuffers], grads: QKV, sums: SpecGrads
    ) -> list[Step]:
        """`_attend_backward`, given the buffers in which the cotangents arrive."""
        dout, *dlse = cotangents
        given = Cotangents(
            self._heads(dout, work.number), *(b.head_side(work.number).flatten(2) for b in dlse)
        )
        own_sums = sums.for_heads(self._query_heads(work.number))
        return self._attend_backward(work, given, grads, own_sums)

    def _round_trip(
        self,
        pack: Callable[[int], None],
        sent: Sequence[HeadBuffers],
        work: Callable[[int], list[Step]],
        returned: Sequence[HeadBuffers],
        unpack: Callable[[int], None],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        chunks, moves = range(len(self.chunks)), self.plan.moves
        dispatch = [[buffers.dispatch(chunk) for buffers in sent if moves] for chunk in chunks]
        combine = [[buffers.combine(chunk) for buffers in returned if moves] for chunk in chunks]
        self._run(AllToAllSchedule(pack, dispatch, work, combine, unpack, meanwhile))

    def _project(
        self, x: Tensor, by_rank: Callable[[slice, int], Linear], buffers: HeadBuffers
    ) -> Callable[[int], None]:
        """A step that projects straight into the send buffer, with a weight ordered `by_rank`."""
        # Token-major: a view for consecutive tokens of one sample, and otherwise a copy.
        rows = {to: x.transpose(0, 1)[own].flatten(0, 1) for to, own in self.route.tokens()}

        def project(chunk: int) -> None:
            blocks = self.chunks[chunk].blocks
            layers = {block.heads.start: by_rank(block.heads, block.ranks) for block in blocks}
            for to, block, buffer in buffers.token_side(chunk):
                target = buffer.flatten(3).flatten(1, 2)
                self.backend.project(rows[to], layers[block.heads.start], target)

        return project

    def _buffers(self, saved: SavedBuffers) -> tuple[list[HeadBuffers], list[HeadBuffers]]:
        """Over `saved`: the packed QKV, or q, k and v; then the output and the statistics."""
        q_per_kv, head_dim = self.head_layout.q_per_kv, self.head_layout.head_dim
        query, key = (self.route, 1, q_per_kv * head_dim), (self.key_route, 1, head_dim)
        layouts = [(self.route, 3, head_dim)] if self.call.shapes.projections else [query, key, key]
        activations, statistics = map(Tensor.split, saved, self.saved_sizes)
        pieces = zip([*layouts, query], activations, strict=False)
        *inputs, out = (HeadBuffers(*layout, storage) for layout, storage in pieces)
        return inputs, [out, *(HeadBuffers(self.route, 1, q_per_kv, s) for s in statistics)]

    def _attended(self, x: Tensor, saved: SavedBuffers) -> Tensor:
        """Attention's output for this rank's own tokens."""
        return saved.activations.split(self.saved_sizes.activations)[-1].view(
            *x.shape[:2], *self.head
        )

    def _copy(
        self,
        direction: Callable[[HeadBuffers, int, Tensor], None],
        buffers: Sequence[HeadBuffers],
        shards: Sequence[Tensor],
    ) -> Callable[[int], None]:
        """A step that packs or unpacks a chunk of each `[B, tokens, heads, width]`."""
        views = [s.unflatten(2, (1, self.head_layout.key_heads, -1)).flatten(4) for s in shards]

        def copy(chunk: int) -> None:
            for each, view in zip(buffers, views, strict=False):
                direction(each, chunk, view)

        return copy

    def _work(self, chunk: int, inputs: QKV, results: Sequence[HeadBuffers]) -> ChunkWork:
        lse, *others = (buffers.head_side(chunk).flatten(2) for buffers in results[1:])
        spec = self.spec.for_heads(self._query_heads(chunk))
        result = Attended(self._heads(results[0], chunk), lse)
        return ChunkWork(chunk, stream_of(chunk, len(self.chunks)), spec, inputs, result, others)

    def _query_heads(self, chunk: int) -> slice:
        heads, q_per_kv = (
            self.chunks[chunk].heads_of(self.route.ulysses_rank),
            self.head_layout.q_per_kv,
        )
        return slice(heads.start * q_per_kv, heads.stop * q_per_kv)

    def _heads(self, buffers: HeadBuffers, chunk: int) -> Tensor:
        """The head side as `[B, tokens, heads, D]`."""
        return buffers.head_side(chunk)[:, :, 0].unflatten(3, (-1, self.head[1])).flatten(2, 3)

    def _qkv(self, buffers: Sequence[HeadBuffers], chunk: int) -> QKV:
        q, k, v = (self._heads(each, chunk) for each in buffers)
        return q, k, v
