"""Attention of one team's queries to every team's keys, which arrive one team at a time.

At step s a rank gets k and v, normalised and rotated, from the rank s teams before it. Partial
results merge by their log-sum-exp in float32. In backward, a step's key gradients go straight back
and are summed there, so none is rounded more often in a longer ring.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange, Step
from seqfuse.comm.heads_plan import HeadsPlan
from seqfuse.comm.pipeline import Circuit, Return, circulate
from seqfuse.comm.ring_plan import Meeting, Pieces
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.groups import ascending, equal_groups
from seqfuse.layout.spec import Spec, SpecGrads, part, wide
from seqfuse.ops.backends.base import (
    QKV,
    Attended,
    Backend,
    Cotangents,
    new_attended,
    too_coarse,
    without_row_bias,
)
from seqfuse.ops.strategies.merge import Merge, weight_of


@dataclass(frozen=True, eq=False)
class Tables:
    """Of a team's queries or keys."""

    rows: Tensor  # global, in the order of arrival
    order: Tensor | None  # the arrivals in the order of the team's segments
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
def _tables(pieces: Pieces, team: int, device: torch.device) -> Tables:
    rows = entries = pieces.deal.arriving(team)
    order = None
    if pieces.order is not None:
        keys, permutation = pieces.order[rows].sort()
        entries = keys % max(1, len(pieces.order))
        order = None if ascending(permutation) else lasting(permutation, device)
    return Tables(lasting(rows, device), order, lasting(entries, device))


class Ring:
    """One chunk of heads on one rank. Tensors come and go in the order of their arrival."""

    def __init__(
        self, plan: HeadsPlan, rank: int, backend: Backend, spec: Spec, inputs: QKV
    ) -> None:
        self.plan, self.ring, self.backend, self.inputs = plan, plan.ring, backend, inputs
        self.rank, self.team = rank, rank // plan.team
        sides = plan.ring.queries, plan.ring.keys
        self.queries, self.keys = (_tables(side, self.team, inputs[0].device) for side in sides)
        self.spec = replace(spec, rotary=spec.rotary and spec.rotary.at(self.queries.rows))
        self.transforms = spec.transforms and inputs[0].numel() > 0
        self.steps = range(1, plan.ring.teams)
        # The keys that arrive at each step, and those of our own that leave.
        self.arriving = {s: self.ring.needed(self.team, self._team(-s)) for s in self.steps}
        self.leaving = {s: self.ring.needed(self._team(s), self.team) for s in self.steps}
        self.pairs = self._buffers({0: inputs[1].shape[1]}) | self._buffers(self.arriving)
        self.outward = {
            s: self._exchange(self.pairs[0][: self.leaving[s]], self.pairs[s], s)
            for s in self.steps
        }

    def fill(self) -> None:
        q, k, v = self.inputs
        if self.transforms:
            q, k = self.backend.transform(q, k, self.spec)
        self.q = self.queries.sorted(q)
        for target, values in zip(_k_and_v(self.pairs[0]), (k, v), strict=True):
            target.copy_(self.keys.sorted(values))

    def _meetings(self, step: int) -> list[Meeting]:
        return list(self.ring.meetings(self.team, self._team(-step))) if self.q.numel() else []

    def _operands(self, meeting: Meeting, step: int) -> tuple[QKV, Spec]:
        """A bias and key lengths come without windows, so their numbers are the places."""
        queries, keys, causal = meeting
        ranges, dropout = self.spec.key_ranges, self.spec.dropout
        entries = self.queries.entries[queries.rows]
        spec = Spec(
            groups=equal_groups(queries.groups, queries.size),
            key_groups=equal_groups(keys.groups, keys.size),
            scale=self.spec.scale,
            causal=causal,
            bias=_within(self.spec.bias, meeting),
            key_ranges=ranges and ranges.within(keys.first, keys.size),
            dropout=dropout and replace(dropout, entries=entries, first_key=keys.first),
        )
        return (self.q[:, queries.rows], *_k_and_v(self.pairs[step][keys.rows])), spec

    def _attend(self, inputs: QKV, spec: Spec) -> Attended:
        result = new_attended(inputs[0], inputs[0].shape)
        self.backend.attend(inputs, result, spec)
        return result

    def _team(self, offset: int) -> int:
        return (self.team + offset) % self.ring.teams

    def _buffers(self, tokens: Mapping[int, int]) -> dict[int, Tensor]:
        """For each step, `[tokens, B, 2, heads, D]`. Steps two apart share their memory."""
        k = self.inputs[1]
        shape = max(tokens.values()), k.shape[0], 2, *k.shape[2:]
        buffers = {step % 2: k.new_empty(shape) for step in list(tokens)[:2]}
        return {step: buffers[step % 2][:count] for step, count in tokens.items()}

    def _exchange(self, send: Tensor, receive: Tensor, offset: int) -> Exchange:
        """To the rank with our heads `offset` teams on, and from the one as many teams back."""
        ranks = self.plan.geometry.ranks
        return Exchange.shift(send, receive, self.rank, ranks, offset * self.plan.team)


class RingForward(Ring):
    def steps_for(self, result: Attended, excess: Tensor, lane: int) -> list[Step]:
        """They fill `result`, and `excess` as `Merge.finish` does."""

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

        circuit = Circuit(self.fill, first, self.outward, self._work, finish)
        return circulate(circuit, lane, self.plan.overlap)

    def _work(self, step: int) -> None:
        for meeting in self._meetings(step):
            inputs, spec = self._operands(meeting, step)
            self.merge.add(meeting.queries.rows, self._attend(inputs, spec), spec)


class RingBackward(Ring):
    def steps_for(
        self,
        result: Attended,
        excess: Tensor,
        cotangents: Cotangents,
        grads: QKV,
        sums: SpecGrads,
        lane: int,
    ) -> list[Step]:
        """They fill `grads`, and add to `sums`."""
        self.sums = sums
        going, coming = self._buffers(self.arriving), self._buffers(self.leaving)

        def first() -> None:
            given = *result, excess, *cotangents
            self.given = [None if t is None else self.queries.sorted(t) for t in given]
            self.dq, self.dpair = (
                t.new_zeros(t.shape, dtype=wide(t.dtype)) for t in (self.q, self.pairs[0])
            )
            self._work(_halves(self._meetings(0))[0], 0, self.dpair)

        def work(step: int) -> None:
            self._work(self._meetings(step), step, going[step].zero_())

        def collect(step: int) -> None:
            self.dpair[: self.leaving[step]] += coming[step]

        def last() -> None:
            self._work(_halves(self._meetings(0))[1], 0, self.dpair)

        def finish() -> None:
            dq = self.queries.unsorted(self.dq)
            dk, dv = map(self.keys.unsorted, _k_and_v(self.dpair))
            if self.transforms:
                self.backend.transform_backward(*self.inputs[:2], dq, dk, self.spec, sums)
            for grad, total in zip(grads, (dq, dk, dv), strict=True):
                grad.copy_(total)
            del self.q, self.given, self.dq, self.dpair

        homeward = {s: self._exchange(going[s], coming[s], -s) for s in self.steps}
        circuit = Circuit(
            self.fill, first, self.outward, work, finish, Return(homeward, collect, last)
        )
        return circulate(circuit, lane, self.plan.overlap)

    def _work(self, meetings: Sequence[Meeting], step: int, dpair: Tensor) -> None:
        for meeting in meetings:
            inputs, spec = self._operands(meeting, step)
            rows = meeting.queries.rows
            out, lse, excess, dout, dlse = (None if t is None else t[:, rows] for t in self.given)
            assert out is not None and lse is not None and excess is not None and dout is not None
            result, cotangents = Attended(out, lse), Cotangents(dout, dlse)
            sums = SpecGrads(bias=_within(self.sums.bias, meeting))
            # In half precision the other path would round the cotangents, and gain nothing.
            if spec.bias is None and not (out.dtype == lse.dtype and too_coarse(result)):
                spec = replace(spec, partial=True)
            else:
                # The backends then normalise the weights anew, over the keys that they see.
                # So the part is computed again, and gets its own cotangents by the chain rule.
                result = self._attend(inputs, spec)
                weight = weight_of(result.lse, lse, spec) / excess
                pull = (dout * (result.out.to(lse.dtype) - out)).sum(-1)
                cotangents = Cotangents(
                    (dout * weight[..., None]).to(dout.dtype),
                    weight * (pull if dlse is None else pull + dlse),
                )
                if self.spec.bias is not None and self.spec.bias.shape[3] == 1:
                    sums = without_row_bias(sums, lse, None if dlse is None else weight * dlse)
            dq, dk, dv = (t.new_empty(t.shape) for t in inputs)
            self.backend.attend_backward(inputs, result, cotangents, (dq, dk, dv), spec, sums)
            totals = self.dq[:, rows], *_k_and_v(dpair[meeting.keys.rows])
            for total, grad in zip(totals, (dq, dk, dv), strict=True):
                total.add_(grad)


def _k_and_v(pair: Tensor) -> tuple[Tensor, Tensor]:
    k, v = pair.transpose(0, 1).unbind(2)
    return k, v


def _within(bias: Tensor | None, meeting: Meeting) -> Tensor | None:
    if bias is None:
        return None
    return part(part(bias, 2, meeting.queries.places), 3, meeting.keys.places)


def _halves(meetings: Sequence[Meeting]) -> tuple[Sequence[Meeting], Sequence[Meeting]]:
    """Work on a rank's own keys, cut so that it can hide both the first and the last transfer."""
    if len(meetings) == 1:
        queries, keys, causal = meetings[0]
        if queries.groups == 1 and queries.size > 1 and not causal:
            half = queries.size // 2
            late = queries._replace(
                row=queries.row + half, size=queries.size - half, first=queries.first + half
            )
            return [Meeting(queries._replace(size=half), keys, False)], [Meeting(late, keys, False)]
    middle = (len(meetings) + 1) // 2
    return meetings[:middle], meetings[middle:]
