"""One pass round a ring: attention of this rank's queries to all keys, which arrive in steps.

At step s a rank gets k and v, normalised and rotated, from s places before it in the ring. Partial
results merge by their log-sum-exp in float32. In backward, a step's key gradients go straight back
and are summed there, so none is rounded more often in a longer ring.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange, Step
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.plans.ring_segments import BlockPair, Pieces
from seqfuse.comm.schedules import Return, RingSchedule, circulate
from seqfuse.core.dtypes import wide
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.groups import ascending, equal_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.spec import Spec, SpecGrads, part
from seqfuse.ops.backends.base import (
    Attended,
    Backend,
    Cotangents,
    too_coarse,
    without_row_bias,
)
from seqfuse.ops.projections import QKV, k_and_v
from seqfuse.ops.strategies.merge import Merge, weight_of


@dataclass(frozen=True, eq=False)
class Tables:
    """The row tables of the queries, or of the keys, that one ring rank holds."""

    rows: Tensor  # global, in the order of arrival
    order: Tensor | None  # the arrivals in the order of the segments
    entries: Tensor  # in that order

    @property
    def nbytes(self) -> int:
        return 3 * self.rows.nbytes

    def sorted(self, arrived: Tensor) -> Tensor:
        return arrived if self.order is None else arrived[:, self.order]

    def unsorted(self, values: Tensor) -> Tensor:
        if self.order is None:
            return values
        return torch.empty_like(values).index_copy_(1, self.order.long(), values)


@cached
def _tables(pieces: Pieces, ring_rank: int, device: torch.device) -> Tables:
    rows = entries = pieces.assignment.arriving(ring_rank)
    order = None
    if pieces.order is not None:
        keys, permutation = pieces.order[rows].sort()
        entries = keys % max(1, len(pieces.order))
        order = None if ascending(permutation) else lasting(permutation, device)
    return Tables(lasting(rows, device), order, lasting(entries, device))


class RingPass:
    """One chunk of heads on one rank. Tensors come and go in the order of their arrival."""

    def __init__(
        self, plan: HeadsPlan, rank: int, backend: Backend, spec: Spec, inputs: QKV
    ) -> None:
        self.plan, self.ring, self.backend, self.inputs = plan, plan.ring, backend, inputs
        self.rank, self.ring_rank = rank, rank // plan.ulysses_degree
        sides = plan.ring.queries, plan.ring.keys
        self.queries, self.keys = (
            _tables(side, self.ring_rank, inputs[0].device) for side in sides
        )
        self.spec = replace(spec, rotary=spec.rotary and spec.rotary.at(self.queries.rows))
        self.steps = range(1, plan.ring_degree)
        # The keys that arrive at each step, and those of our own that leave.
        self.arriving = {s: self.ring.needed(self.ring_rank, self._place(-s)) for s in self.steps}
        self.leaving = {s: self.ring.needed(self._place(s), self.ring_rank) for s in self.steps}
        self.kv = self._buffers({0: inputs[1].shape[1]}) | self._buffers(self.arriving)
        self.dispatch = {
            s: self._exchange(self.kv[0][: self.leaving[s]], self.kv[s], s) for s in self.steps
        }

    def pack(self) -> None:
        q, k, v = self.inputs
        if self.spec.transforms:
            q, k = self.backend.transform(q, k, self.spec)
        self.q = self.queries.sorted(q)
        for target, values in zip(k_and_v(self.kv[0]), (k, v), strict=True):
            target.copy_(self.keys.sorted(values))

    def _block_pairs(self, step: int) -> list[BlockPair]:
        return (
            list(self.ring.block_pairs(self.ring_rank, self._place(-step)))
            if self.q.numel()
            else []
        )

    def _operands(self, block_pair: BlockPair, step: int) -> tuple[QKV, Spec]:
        """q, k and v of one block pair, and its spec.

        A bias and key lengths come without windows, so a token's place is its number.
        """
        queries, keys, causal = block_pair
        ranges, dropout = self.spec.key_ranges, self.spec.dropout
        entries = self.queries.entries[queries.rows]
        groups, key_groups = (equal_groups(side.groups, side.size) for side in (queries, keys))
        spec = replace(
            self.spec.without_transforms(),
            walk=Walk(groups, key_groups, causal),
            bias=_within(self.spec.bias, block_pair),
            key_ranges=ranges and ranges.within(keys.first, keys.size),
            dropout=dropout and replace(dropout, entries=entries, first_key=keys.first),
        )
        return (self.q[:, queries.rows], *k_and_v(self.kv[step][keys.rows])), spec

    def _place(self, offset: int) -> int:
        return (self.ring_rank + offset) % self.ring.degree

    def _buffers(self, tokens: Mapping[int, int]) -> dict[int, Tensor]:
        """For each step, `[tokens, B, 2, heads, D]`. Steps two apart share their memory."""
        k = self.inputs[1]
        shape = max(tokens.values()), k.shape[0], 2, *k.shape[2:]
        buffers = {step % 2: k.new_empty(shape) for step in list(tokens)[:2]}
        return {step: buffers[step % 2][:count] for step, count in tokens.items()}

    def _exchange(self, send: Tensor, receive: Tensor, offset: int) -> Exchange:
        """To the rank with our heads `offset` places on, and from the one as many places back."""
        ranks = self.plan.geometry.ranks
        return Exchange.shift(send, receive, self.rank, ranks, offset * self.plan.ulysses_degree)


class RingForward(RingPass):
    def steps_for(self, result: Attended, excess: Tensor, stream: int) -> list[Step]:
        """The steps that fill `result`, and `excess` as `Merge.finish` does."""

        def first() -> None:
            self.merge = Merge(self.q, self.backend)
            self._work(0)

        def finish() -> None:
            targets = (*result, excess)
            if self.queries.order is None:
                self.merge.finish(result, excess)
            else:
                out, lse, sums = (target.new_empty(target.shape) for target in targets)
                self.merge.finish(Attended(out, lse), sums)
                for target, values in zip(targets, (out, lse, sums), strict=True):
                    target.index_copy_(1, self.queries.order.long(), values)
            del self.q, self.merge

        schedule = RingSchedule(self.pack, first, self.dispatch, self._work, finish)
        return circulate(schedule, stream, self.plan.overlap)

    def _work(self, step: int) -> None:
        for block_pair in self._block_pairs(step):
            inputs, spec = self._operands(block_pair, step)
            self.merge.add(block_pair.queries.rows, self.backend.attended(inputs, spec), spec)


class RingBackward(RingPass):
    def steps_for(
        self,
        result: Attended,
        excess: Tensor,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
        stream: int,
    ) -> list[Step]:
        """The steps that fill `grads`, and add to `sums`."""
        self.sums = sums
        going, coming = self._buffers(self.arriving), self._buffers(self.leaving)

        def first() -> None:
            given = *result, excess, *cotangents
            self.given = [None if t is None else self.queries.sorted(t) for t in given]
            self.dq, self.dkv = (
                t.new_zeros(t.shape, dtype=wide(t.dtype)) for t in (self.q, self.kv[0])
            )
            self._work(_halves(self._block_pairs(0))[0], 0, self.dkv)

        def work(step: int) -> None:
            self._work(self._block_pairs(step), step, going[step].zero_())

        def collect(step: int) -> None:
            self.dkv[: self.leaving[step]] += coming[step]

        def last() -> None:
            self._work(_halves(self._block_pairs(0))[1], 0, self.dkv)

        def finish() -> None:
            dq = self.queries.unsorted(self.dq)
            dk, dv = map(self.keys.unsorted, k_and_v(self.dkv))
            if self.spec.transforms:
                self.backend.transform_backward(*self.inputs[:2], dq, dk, self.spec, sums)
            for grad, total in zip(grads, (dq, dk, dv), strict=True):
                grad.copy_(total)
            del self.q, self.given, self.dq, self.dkv

        combine = {s: self._exchange(going[s], coming[s], -s) for s in self.steps}
        schedule = RingSchedule(
            self.pack, first, self.dispatch, work, finish, Return(combine, collect, last)
        )
        return circulate(schedule, stream, self.plan.overlap)

    def _work(self, block_pairs: Sequence[BlockPair], step: int, dkv: Tensor) -> None:
        for block_pair in block_pairs:
            inputs, spec = self._operands(block_pair, step)
            rows = block_pair.queries.rows
            out, lse, excess, dout, dlse = (None if t is None else t[:, rows] for t in self.given)
            assert out is not None and lse is not None and excess is not None and dout is not None
            result, cotangents = Attended(out, lse), Cotangents(dout, dlse)
            sums = SpecGrads(bias=_within(self.sums.bias, block_pair))
            # In half precision the other path would round the cotangents, and gain nothing.
            if spec.bias is None and not (out.dtype == lse.dtype and too_coarse(result)):
                spec = replace(spec, partial=True)
            else:
                # The backends then normalise the weights anew, over the keys that they see.
                # So the part is computed again, and gets its own cotangents by the chain rule.
                result = self.backend.attended(inputs, spec)
                weight = weight_of(result.lse, lse, spec) / excess
                dweight = (dout * (result.out.to(lse.dtype) - out)).sum(-1)
                cotangents = Cotangents(
                    (dout * weight[..., None]).to(dout.dtype),
                    weight * (dweight if dlse is None else dweight + dlse),
                )
                if self.spec.bias is not None and self.spec.bias.shape[3] == 1:
                    sums = without_row_bias(sums, lse, None if dlse is None else weight * dlse)
            dq, dk, dv = (t.new_empty(t.shape) for t in inputs)
            self.backend.attend_backward(inputs, result, cotangents, (dq, dk, dv), spec, sums)
            totals = self.dq[:, rows], *k_and_v(dkv[block_pair.keys.rows])
            for total, grad in zip(totals, (dq, dk, dv), strict=True):
                total.add_(grad)


def _within(bias: Tensor | None, block_pair: BlockPair) -> Tensor | None:
    if bias is None:
        return None
    return part(part(bias, 2, block_pair.queries.places), 3, block_pair.keys.places)


def _halves(block_pairs: Sequence[BlockPair]) -> tuple[Sequence[BlockPair], Sequence[BlockPair]]:
    """Work on a rank's own keys, cut so that it can hide both the first and the last transfer."""
    if len(block_pairs) == 1:
        queries, keys, causal = block_pairs[0]
        if queries.groups == 1 and queries.size > 1 and not causal:
            half = queries.size // 2
            late = queries._replace(
                row=queries.row + half, size=queries.size - half, first=queries.first + half
            )
            return [BlockPair(queries._replace(size=half), keys, False)], [
                BlockPair(late, keys, False)
            ]
    middle = (len(block_pairs) + 1) // 2
    return block_pairs[:middle], block_pairs[middle:]
