"""The `heads` strategy: trade sequence shards for head shards, attend, and trade back.

Heads travel in chunks, so that one chunk's transfer hides behind another's compute. Under GQA a
"head" here is a key head with all the query heads that share it.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from seqfuse.comm import executor
from seqfuse.comm.group import by_name
from seqfuse.comm.links import default_chunks, link_for
from seqfuse.comm.pipeline import RoundTrip, lane_of, schedule
from seqfuse.comm.plan import heads_on_rank, plan_heads
from seqfuse.comm.wire import Route, Wire
from seqfuse.layout.spec import SpecGrads, wide
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    Cotangents,
    Weights,
    new_attended,
    new_block_result,
    one_piece,
    split_qkv,
)
from seqfuse.ops.call import Call
from seqfuse.ops.strategies.base import Kept, Strategy


class Heads(Strategy):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        options, shapes = call.options, call.shapes
        assert options.group is not None
        self.group = by_name(options.group)
        rank, ranks = self.group.rank(), self.group.size()
        self.head_dim, self.sharing = shapes.head_dim, options.heads // shapes.key_heads
        per_rank = 4 * shapes.samples * call.grid.tokens * options.heads * self.head_dim // ranks
        link = link_for(self.group)
        depth = options.chunks or default_chunks(per_rank * call.itemsize, link)
        self.chunks = plan_heads(shapes.key_heads, ranks, depth)
        self.route = Route(self.chunks, rank, shapes.samples, call.grid.shard_tokens)
        self.key_route = Route(self.chunks, rank, shapes.samples, call.key_grid.shard_tokens)
        own = shapes.samples * heads_on_rank(shapes.key_heads, rank, ranks)
        # Rows of one head on the head side: of the queries, and of the keys.
        self.rows = own * self.sharing * call.grid.tokens, own * call.key_grid.tokens

    def attention(self, inputs: QKV) -> tuple[Attended, Kept]:
        result, kept = new_attended(inputs[0], inputs[0].shape), self._new_kept(inputs[0])
        *sent, out, lse = self._wires(kept, packed=False)
        returned = [out, lse] if self.call.options.return_lse else [out]

        def work(chunk: int) -> None:
            self._attend(chunk, self._three(sent, chunk), out, lse)

        shards = result.out, result.lse[..., None]
        self._run(self._copy(Wire.pack, sent, inputs), sent, work, returned,
                  self._copy(Wire.unpack, returned, shards))  # fmt: skip
        return result, kept

    def attention_backward(
        self,
        local: tuple[QKV, Attended] | None,
        kept: Kept,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
    ) -> None:
        *inputs, out, lse = self._wires(kept, packed=False)
        sent, shards = [out.twin()], [cotangents.out]
        if self.call.options.return_lse:  # whether it was used or not: another rank may have
            dlse = cotangents.lse
            sent.append(lse.twin())
            shards.append(
                (kept.stats.new_zeros(grads[0].shape[:3]) if dlse is None else dlse)[..., None]
            )
        returned, lanes = [wire.twin() for wire in inputs], self._lanes(sums)

        def work(chunk: int) -> None:
            saved = self._three(inputs, chunk), out, lse
            self._attend_backward(chunk, *saved, sent, self._three(returned, chunk), lanes)

        self._run(self._copy(Wire.pack, sent, shards), sent, work, returned,
                  self._copy(Wire.unpack, returned, grads))  # fmt: skip
        sums.add_(lanes[1])

    def block(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Kept]:
        result = new_block_result(x, weights, self.call.options.heads, qkv=False)
        kept = self._new_kept(x)
        qkv, out, lse = self._wires(kept, packed=True)
        rows, attended, y = _token_major(x), one_piece(result.out)[0], one_piece(result.y)
        cut = self.chunks[-1].first * self.head_dim  # the columns of all chunks but the last

        def work(chunk: int) -> None:
            self._attend(chunk, split_qkv(qkv.head_side(chunk)), out, lse)

        def project_out(columns: slice, bias: Tensor | None, add: bool) -> None:
            self.backend.project(attended[:, columns], weights.out_weight[:, columns], bias, y, add)

        self._run(
            lambda chunk: self._project(chunk, rows, weights.qkv_weight, weights.qkv_bias, qkv),
            [qkv],
            work,
            [out],
            self._copy(Wire.unpack, [out], [result.out]),
            (lambda: project_out(slice(cut), weights.out_bias, False)) if cut else None,
        )
        project_out(slice(cut, None), None if cut else weights.out_bias, add=cut > 0)
        return result.y, result.out, kept

    def block_backward(
        self,
        attended: Tensor,
        kept: Kept,
        weights: Weights,
        dy: Tensor,
        dqkv: Tensor,
        sums: SpecGrads,
        meanwhile: Callable[[], None],
    ) -> None:
        qkv, out, lse = self._wires(kept, packed=True)
        dout, grads, lanes, rows = out.twin(), qkv.twin(), self._lanes(sums), _token_major(dy)

        def work(chunk: int) -> None:
            saved = split_qkv(qkv.head_side(chunk)), out, lse
            self._attend_backward(chunk, *saved, [dout], split_qkv(grads.head_side(chunk)), lanes)

        self._run(
            lambda chunk: self._project(chunk, rows, weights.out_weight.T, None, dout),
            [dout],
            work,
            [grads],
            lambda chunk: grads.unpack(chunk, dqkv),
            meanwhile,
        )
        sums.add_(lanes[1])

    def _run(
        self,
        fill: Callable[[int], None],
        sent: Sequence[Wire],
        work: Callable[[int], None],
        returned: Sequence[Wire],
        drain: Callable[[int], None],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        chunks = range(len(self.chunks))
        outward = [[wire.to_heads(chunk) for wire in sent] for chunk in chunks]
        homeward = [[wire.to_tokens(chunk) for wire in returned] for chunk in chunks]
        steps = schedule(RoundTrip(fill, outward, work, homeward, drain, meanwhile))
        executor.run(steps, executor.runtime_for(self.group, sent[0].storage.device))

    def _project(
        self, chunk: int, rows: Tensor, weight: Tensor, bias: Tensor | None, wire: Wire
    ) -> None:
        """Project straight into the send buffer: it is the weight that is reordered, by rank."""
        for block, buffer in wire.token_side(chunk):

            def by_rank(
                features: Tensor, ranks: int = block.ranks, heads: slice = block.heads
            ) -> Tensor:
                features = features.unflatten(0, (wire.slots, -1, self.head_dim))[:, heads]
                return features.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 3)

            target = buffer.flatten(3).flatten(1, 2)
            self.backend.project(
                rows, by_rank(weight), None if bias is None else by_rank(bias), target
            )

    def _attend(self, chunk: int, inputs: QKV, out: Wire, lse: Wire) -> None:
        result = Attended(self._heads(out, chunk), lse.head_side(chunk).flatten(2))
        self.backend.attend(inputs, result, self.spec.for_heads(self._query_heads(chunk)))

    def _attend_backward(
        self,
        chunk: int,
        inputs: QKV,
        out: Wire,
        lse: Wire,
        cotangents: Sequence[Wire],
        grads: QKV,
        lanes: Sequence[SpecGrads],
    ) -> None:
        heads = self._query_heads(chunk)
        result = Attended(self._heads(out, chunk), lse.head_side(chunk).flatten(2))
        dlse = cotangents[1].head_side(chunk).flatten(2) if len(cotangents) > 1 else None
        given = Cotangents(self._heads(cotangents[0], chunk), dlse)
        sums = lanes[lane_of(chunk, len(self.chunks))].for_heads(heads)
        self.backend.attend_backward(inputs, result, given, grads, self.spec.for_heads(heads), sums)

    def _new_kept(self, like: Tensor) -> Kept:
        """Room for the head side of q, k, v and the output, and of the log-sum-exp."""
        stats = like.new_empty(self.rows[0], dtype=wide(like.dtype))
        return Kept(like.new_empty(2 * sum(self.rows) * self.head_dim), stats)

    def _wires(self, kept: Kept, packed: bool) -> list[Wire]:
        """Wires over `kept`: the packed QKV or q, k and v, then the output and the log-sum-exp."""
        queries, keys = (rows * self.head_dim for rows in self.rows)
        query, key = (
            (self.route, 1, self.sharing * self.head_dim),
            (self.key_route, 1, self.head_dim),
        )
        layouts = [(self.route, 3, self.head_dim)] if packed else [query, key, key]
        storages = kept.stash.split(
            [3 * queries, queries] if packed else [queries, keys, keys, queries]
        )
        wires = [Wire(*layout, s) for layout, s in zip([*layouts, query], storages, strict=True)]
        return [*wires, Wire(self.route, 1, self.sharing, kept.stats)]

    def _lanes(self, sums: SpecGrads) -> tuple[SpecGrads, SpecGrads]:
        """The lanes run at the same time, so each adds to sums of its own."""
        return sums, SpecGrads.zeros(self.spec, bias=sums.bias is not None)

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
        heads = self.chunks[chunk].heads_of(self.route.rank)
        return slice(heads.start * self.sharing, heads.stop * self.sharing)

    def _heads(self, wire: Wire, chunk: int) -> Tensor:
        """The head side as `[B, tokens, heads, D]`."""
        return wire.head_side(chunk)[:, :, 0].unflatten(3, (-1, self.head_dim)).flatten(2, 3)

    def _three(self, wires: Sequence[Wire], chunk: int) -> QKV:
        q, k, v = (self._heads(wire, chunk) for wire in wires)
        return q, k, v


def _token_major(x: Tensor) -> Tensor:
    """`[B, tokens, C]` as `[tokens·B, C]`: a view for one sample, and otherwise a copy."""
    return x.transpose(0, 1).flatten(0, 1)
