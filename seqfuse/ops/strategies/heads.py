"""`heads`, `ring` and their hybrids: trade sequence shards for head shards, attend, trade back.

Heads travel in chunks, so that one chunk's transfer hides behind another's compute. With several
teams, a chunk's attention is a ring. Under GQA a "head" here is a key head with all the query heads
that share it.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from seqfuse.comm.executor import Compute, Step
from seqfuse.comm.heads_plan import Block, HeadsPlan, heads_on_rank
from seqfuse.comm.pipeline import RoundTrip, lane_of
from seqfuse.comm.wire import Wire, route_of
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    Cotangents,
    Weights,
    new_attended,
    one_piece,
    split_qkv,
)
from seqfuse.ops.call import Call
from seqfuse.ops.strategies.base import Exchanging, Kept, Projections
from seqfuse.ops.strategies.ring import RingBackward, RingForward


class Heads(Exchanging):
    def __init__(self, call: Call, plan: HeadsPlan) -> None:
        super().__init__(call)
        shapes, self.plan, self.chunks = call.shapes, plan, plan.chunks
        self.head_dim, self.sharing = shapes.head_dim, call.options.heads // shapes.key_heads
        self.route, self.key_route = (
            route_of(plan, side.deal, self.rank, call.device)
            for side in (plan.ring.queries, plan.ring.keys)
        )
        own = shapes.samples * heads_on_rank(shapes.key_heads, self.route.seat, plan.team)
        # Rows of one head on the head side: of the queries, and of the keys.
        rows = own * self.sharing * sum(self.route.received), own * sum(self.key_route.received)
        queries, keys = (count * self.head_dim for count in rows)
        attended = shapes.samples * sum(self.route.sent) * call.options.heads * self.head_dim
        # The head side of q, k, v and the output; for a layer, also the output's token side.
        self.stash = (
            [3 * queries, queries, attended] if shapes.widths else [queries, keys, keys, queries]
        )
        # The log-sum-exp, and a ring's excess.
        self.stats = [rows[0]] * min(2, plan.ring.teams)

    def attention(self, inputs: QKV) -> tuple[Attended, Kept]:
        result, kept = new_attended(inputs[0], inputs[0].shape), self._new_kept(inputs[0])
        sent, results = self._wires(kept)
        returned = results[: 2 if self.call.options.return_lse else 1]
        self._trip(
            self._copy(Wire.pack, sent, inputs),
            sent,
            partial(self._attend, sent, results),
            returned,
            self._copy(Wire.unpack, returned, (result.out, result.lse[..., None])),
        )
        return result, kept

    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        inputs, results = self._wires(kept)
        shards = self._cotangents(cotangents)
        sent, returned = ([w.twin() for w in wires] for wires in (results[: len(shards)], inputs))
        with self._sums_by_chunk(sums, len(self.chunks)) as own_sums:
            self._trip(
                self._copy(Wire.pack, sent, shards),
                sent,
                partial(self._attend_backward, inputs, results, sent, returned, own_sums),
                returned,
                self._copy(Wire.unpack, returned, grads),
            )

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Kept]:
        y, kept = x.new_empty((*x.shape[:2], weights.out_weight.shape[0])), self._new_kept(x)
        (qkv,), results = self._wires(kept)
        attended = self._attended(x, kept)
        cut = self.chunks[-1].first * self.head_dim  # the columns of all chunks but the last

        def project_out(columns: slice, bias: Tensor | None, add: bool) -> None:
            rows, weight = one_piece(attended)[0, :, columns], weights.out_weight[:, columns]
            self.backend.project(rows, weight, bias, one_piece(y), add)

        self._trip(
            self._project(x, weights.qkv_weight, weights.qkv_bias, qkv),
            [qkv],
            partial(self._attend, [qkv], results),
            results[:1],
            self._copy(Wire.unpack, results[:1], [attended]),
            (lambda: project_out(slice(cut), weights.out_bias, False)) if cut else None,
        )
        project_out(slice(cut, None), None if cut else weights.out_bias, add=cut > 0)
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
        (qkv,), results = self._wires(kept)
        dout, grads = results[0].twin(), qkv.twin()
        dqkv = x.new_empty((*x.shape[:2], 3, *self.head))
        with self._sums_by_chunk(sums, len(self.chunks)) as own_sums:
            self._trip(
                self._project(dy, weights.out_weight.T, None, dout),
                [dout],
                partial(self._attend_backward, [qkv], results, [dout], [grads], own_sums),
                [grads],
                partial(grads.unpack, shard=dqkv),
                lambda: projections.out(one_piece(self._attended(x, kept))[0], one_piece(dy)[0]),
            )
        del dout, grads
        self._project_back(dqkv, weights, dx)
        projections.qkv(x.flatten(0, 1), one_piece(dqkv)[0])

    def _trip(
        self,
        fill: Callable[[int], None],
        sent: Sequence[Wire],
        work: Callable[[int], list[Step]],
        returned: Sequence[Wire],
        drain: Callable[[int], None],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        chunks, moves = range(len(self.chunks)), self.plan.moves
        outward = [[wire.to_heads(chunk) for wire in sent if moves] for chunk in chunks]
        homeward = [[wire.to_tokens(chunk) for wire in returned if moves] for chunk in chunks]
        self._run(RoundTrip(fill, outward, work, homeward, drain, meanwhile))

    def _project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wire: Wire
    ) -> Callable[[int], None]:
        """A step that projects straight into the send buffer: the weight is reordered, by rank."""
        # Token-major: a view for consecutive tokens of one sample, and otherwise a copy.
        rows = {team: x.transpose(0, 1)[own].flatten(0, 1) for team, own in self.route.tokens()}

        def by_rank(features: Tensor, block: Block) -> Tensor:
            features = features.unflatten(0, (wire.slots, -1, self.head_dim))[:, block.heads]
            return features.unflatten(1, (block.ranks, -1)).transpose(0, 1).flatten(0, 3)

        def project(chunk: int) -> None:
            layers = {
                block.heads.start: (
                    by_rank(weight, block),
                    None if bias is None else by_rank(bias, block),
                )
                for block in self.chunks[chunk].blocks
            }
            for team, block, buffer in wire.token_side(chunk):
                target = buffer.flatten(3).flatten(1, 2)
                self.backend.project(rows[team], *layers[block.heads.start], target)

        return project

    def _attend(self, inputs: Sequence[Wire], results: Sequence[Wire], chunk: int) -> list[Step]:
        lane, spec = lane_of(chunk, len(self.chunks)), self.spec.for_heads(self._query_heads(chunk))
        qkv, (result, excess) = self._three(inputs, chunk), self._result(results, chunk)
        if excess is None:
            return [Compute(lane, f"work {chunk}", lambda: self.backend.attend(qkv, result, spec))]
        ring = RingForward(self.plan, self.rank, self.backend, spec, qkv)
        return ring.steps_for(result, excess, lane)

    def _attend_backward(
        self,
        inputs: Sequence[Wire],
        results: Sequence[Wire],
        cotangents: Sequence[Wire],
        grads: Sequence[Wire],
        sums: Sequence[SpecGrads],
        chunk: int,
    ) -> list[Step]:
        lane, heads = lane_of(chunk, len(self.chunks)), self._query_heads(chunk)
        spec, own_sums = self.spec.for_heads(heads), sums[chunk].for_heads(heads)
        qkv, (result, excess) = self._three(inputs, chunk), self._result(results, chunk)
        dlse = cotangents[1].head_side(chunk).flatten(2) if len(cotangents) > 1 else None
        given, dqkv = Cotangents(self._heads(cotangents[0], chunk), dlse), self._three(grads, chunk)
        if excess is None:
            run = partial(self.backend.attend_backward, qkv, result, given, dqkv, spec, own_sums)
            return [Compute(lane, f"work {chunk}", run)]
        ring = RingBackward(self.plan, self.rank, self.backend, spec, qkv)
        return ring.steps_for(result, excess, given, dqkv, own_sums, lane)

    def _new_kept(self, like: Tensor) -> Kept:
        return Kept.new(like, sum(self.stash), sum(self.stats))

    def _wires(self, kept: Kept) -> tuple[list[Wire], list[Wire]]:
        """Over `kept`: the packed QKV or q, k and v; then the output and the statistics."""
        query = self.route, 1, self.sharing * self.head_dim
        key = self.key_route, 1, self.head_dim
        layouts = [(self.route, 3, self.head_dim)] if self.call.shapes.widths else [query, key, key]
        pieces = zip([*layouts, query], kept.stash.split(self.stash), strict=False)
        *inputs, out = (Wire(*layout, storage) for layout, storage in pieces)
        stats = [Wire(self.route, 1, self.sharing, s) for s in kept.stats.split(self.stats)]
        return inputs, [out, *stats]

    def _attended(self, x: Tensor, kept: Kept) -> Tensor:
        """Attention's output for this rank's own tokens."""
        return kept.stash.split(self.stash)[-1].view(*x.shape[:2], *self.head)

    def _copy(
        self,
        direction: Callable[[Wire, int, Tensor], None],
        wires: Sequence[Wire],
        shards: Sequence[Tensor],
    ) -> Callable[[int], None]:
        """A step that packs or unpacks a chunk of each `[B, tokens, heads, width]`."""
        views = [s.unflatten(2, (1, self.call.shapes.key_heads, -1)).flatten(4) for s in shards]

        def copy(chunk: int) -> None:
            for wire, view in zip(wires, views, strict=False):
                direction(wire, chunk, view)

        return copy

    def _query_heads(self, chunk: int) -> slice:
        heads = self.chunks[chunk].heads_of(self.route.seat)
        return slice(heads.start * self.sharing, heads.stop * self.sharing)

    def _heads(self, wire: Wire, chunk: int) -> Tensor:
        """The head side as `[B, tokens, heads, D]`."""
        return wire.head_side(chunk)[:, :, 0].unflatten(3, (-1, self.head_dim)).flatten(2, 3)

    def _three(self, wires: Sequence[Wire], chunk: int) -> QKV:
        if len(wires) == 1:
            return split_qkv(wires[0].head_side(chunk))
        q, k, v = (self._heads(wire, chunk) for wire in wires)
        return q, k, v

    def _result(self, wires: Sequence[Wire], chunk: int) -> tuple[Attended, Tensor | None]:
        """And the excess, in a ring."""
        lse, *excess = (wire.head_side(chunk).flatten(2) for wire in wires[1:])
        return Attended(self._heads(wires[0], chunk), lse), excess[0] if excess else None
