"""A matmul and the collective before or after it, cut into pieces so that each hides the other.

Activations are `[outer, rows, features]` and are sharded along `rows`. Weights are `[out, in]`.
All compute runs on the caller's stream.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm import executor
from seqfuse.comm.executor import Compute, Exchange, Start, Step, Wait
from seqfuse.comm.group import by_name
from seqfuse.comm.links import default_chunks, link_for
from seqfuse.ops.projections import side_by_side

# A run of this many rows is worth a matmul of its own. Shorter runs share one, and are copied.
LONG_RUN = 256

Meanwhile = Callable[[], object] | None


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def apply(self, x: Tensor, out: Tensor) -> None:
        """Write the layer's result on `x` to `out`. Either may be a range of a tensor's rows."""
        if out.numel() == 0:
            return
        if x.is_contiguous() and out.is_contiguous():
            self._matmul(x.flatten(0, 1), out.flatten(0, 1))
        elif x.shape[1] >= LONG_RUN:
            for run, target in zip(x, out, strict=True):
                self._matmul(run, target)
        else:
            out.copy_(torch.nn.functional.linear(x.contiguous(), self.weight, self.bias))

    def _matmul(self, x: Tensor, out: Tensor) -> None:
        if self.bias is None:
            torch.mm(x, self.weight.T, out=out)
        else:
            torch.addmm(self.bias, x, self.weight.T, out=out)


class CollectiveMatmul:
    """Runs the schedules on one group.

    Args:
        chunks: the most pieces to cut a collective into. None chooses; 1 awaits it at once.
    """

    def __init__(self, group: str, chunks: int | None) -> None:
        self.group, self.chunks = by_name(group), chunks
        self.rank, self.size = self.group.rank(), self.group.size()

    def gather_matmul(
        self, x: Tensor, layer: Affine, rows: Sequence[int], whole: Tensor | None, y: Tensor
    ) -> None:
        """Fill `y` with the layer's result on all ranks' `x`, and `whole`, if given, with x."""
        shards, shape = side_by_side(rows), (x.shape[0], sum(rows), x.shape[2])
        own, count = shards[self.rank], self._pieces(math.prod(shape) * x.itemsize, max(rows))

        use = partial(_use_shard, layer, whole, y)
        starts: list[Step] = []
        arrivals: list[Step] = []
        for chunk in range(count):
            sent = x[:, _piece(slice(0, rows[self.rank]), chunk, count)]
            places = [_piece(shard, chunk, count) for shard in self._others(shards)]
            outbox = _Parcels(x, [sent.shape[1]] * len(places))
            inbox = _Parcels(x, [place.stop - place.start for place in places])
            exchange = self._among_others(outbox, inbox)
            starts += [_compute("copy", outbox.fill, sent), Start(0, f"gather {chunk}", exchange)]
            arrivals.append(Wait(0, f"gather {chunk}", exchange))
            arrivals += [_compute("matmul", use, *p) for p in zip(inbox.parts, places, strict=True)]
        if self.chunks == 1:  # nothing is hidden, so one large matmul is best
            whole = x.new_empty(shape) if whole is None else whole
            placed = zip((x, *inbox.parts), (own, *places), strict=True)
            copies = [_compute("copy", whole[:, where].copy_, part) for part, where in placed]
            self._run([*starts, *copies, _compute("matmul", layer.apply, whole, y)], x)
        else:
            self._run([*starts, _compute("own matmul", use, x, own), *arrivals], x)

    def matmul_scatter(
        self, x: Tensor, layer: Affine, rows: Sequence[int], y: Tensor, meanwhile: Meanwhile = None
    ) -> None:
        """`y` gets this rank's rows of the sum of the ranks' results, with one bias."""
        shards = side_by_side(rows)
        count = self._pieces(x.shape[0] * x.shape[1] * y.shape[2] * y.itemsize, max(rows))
        partial_sum = layer._replace(bias=None)
        starts: list[Step] = []
        arrivals: list[Step] = []
        for chunk in range(count):
            target = y[:, _piece(slice(0, rows[self.rank]), chunk, count)]
            places = [_piece(shard, chunk, count) for shard in self._others(shards)]
            outbox = _Parcels(y, [place.stop - place.start for place in places])
            inbox = _Parcels(y, [target.shape[1]] * len(places))
            exchange = self._among_others(outbox, inbox)
            for place, part in zip(places, outbox.parts, strict=True):
                starts.append(_compute("matmul", partial_sum.apply, x[:, place], part))
            starts.append(Start(0, f"scatter {chunk}", exchange))
            arrivals.append(Wait(0, f"scatter {chunk}", exchange))
            arrivals.append(_compute("sum", _add_sum, target, inbox))
        own = _compute("own matmul", layer.apply, x[:, shards[self.rank]], y)
        self._run([*starts, own, *_optional(meanwhile), *arrivals], x)

    def matmul_all_reduce(
        self, x: Tensor, layer: Affine, y: Tensor, meanwhile: Meanwhile = None
    ) -> None:
        """`y[1, rows, out]` gets the sum of the ranks' results and one bias, equal to the bit.

        Each chunk of rows is scattered, summed by its owners and gathered again.
        """
        count, partial_sum = self._pieces(y.nbytes, y.shape[1]), layer._replace(bias=None)

        def total(inbox: _Parcels) -> None:
            summed = inbox.stacked().sum(0)
            inbox.fill(summed if layer.bias is None else summed.add_(layer.bias))

        steps: list[Step] = []
        finish: list[Step] = []
        waits: list[Step] = []
        for chunk in range(count):
            place = _piece(slice(0, y.shape[1]), chunk, count)
            shares = [_piece(place, rank, self.size) for rank in range(self.size)]
            counts = [(share.stop - share.start) * y.shape[2] for share in shares]
            inbox = _Parcels(y, [shares[self.rank].stop - shares[self.rank].start] * self.size)
            flat = y[:, place].view(-1)  # the partial sums leave from where the total arrives
            scatter = Exchange(flat, inbox.flat, counts, inbox.counts)
            gather = Exchange(inbox.flat, flat, inbox.counts, counts)
            steps.append(_compute("matmul", partial_sum.apply, x[:, place], y[:, place]))
            steps += [Start(0, f"scatter {chunk}", scatter), *finish]
            finish = [Wait(0, f"scatter {chunk}", scatter), _compute("sum", total, inbox)]
            finish.append(Start(0, f"gather {chunk}", gather))
            waits.append(Wait(0, f"gather {chunk}", gather))
        self._run([*steps, *_optional(meanwhile), *finish, *waits], x)

    def ring_gather_matmul(
        self, x: Tensor, layer: Affine, rows: Sequence[int], whole: Tensor | None, y: Tensor
    ) -> None:
        """`gather_matmul`, with each shard multiplied while it travels on to the next rank."""
        order = [side_by_side(rows)[(self.rank - hop) % self.size] for hop in range(self.size)]
        held = [x.contiguous(), *_Parcels(x, [s.stop - s.start for s in order[1:]]).parts]
        steps: list[Step] = []
        for hop, (shard, where) in enumerate(zip(held, order, strict=True)):
            work = [_compute("matmul", _use_shard, layer, whole, y, shard, where)]
            last = hop == self.size - 1
            steps += work if last else self._passing_on(hop, shard, held[hop + 1], work)
        self._run(steps, x)

    def ring_matmul_scatter(self, x: Tensor, layer: Affine, rows: Sequence[int], y: Tensor) -> None:
        """`matmul_scatter`, with each shard's sum growing as it travels towards its owner."""
        order = [side_by_side(rows)[(self.rank - 1 - hop) % self.size] for hop in range(self.size)]
        lengths = [shard.stop - shard.start for shard in order]
        sums, arrived = [*_Parcels(y, lengths[:-1]).parts, y], _Parcels(y, lengths[1:]).parts
        layers = [layer._replace(bias=None)] * (self.size - 1) + [layer]
        matmuls = [
            _compute("matmul", each.apply, x[:, where], target)
            for each, where, target in zip(layers, order, sums, strict=True)
        ]
        steps = matmuls[:1]
        for hop, inbox in enumerate(arrived):
            steps += self._passing_on(hop, sums[hop], inbox, [matmuls[hop + 1]])
            steps.append(_compute("sum", sums[hop + 1].add_, inbox))
        self._run(steps, x)

    def _passing_on(self, hop: int, sent: Tensor, inbox: Tensor, work: list[Step]) -> list[Step]:
        exchange = Exchange.shift(sent, inbox, self.rank, self.size, 1)
        return [Start(0, f"hop {hop}", exchange), *work, Wait(0, f"hop {hop}", exchange)]

    def _pieces(self, whole_bytes: int, rows: int) -> int:
        sent = whole_bytes * (self.size - 1) // self.size
        return max(1, min(rows, self.chunks or default_chunks(sent, link_for(self.group))))

    def _others(self, shards: list[slice]) -> list[slice]:
        return shards[: self.rank] + shards[self.rank + 1 :]

    def _among_others(self, outbox: "_Parcels", inbox: "_Parcels") -> Exchange:
        send, receive = (
            [*p.counts[: self.rank], 0, *p.counts[self.rank :]] for p in (outbox, inbox)
        )
        return Exchange(outbox.flat, inbox.flat, send, receive)

    def _run(self, steps: list[Step], like: Tensor) -> None:
        if self.chunks == 1:
            steps = [awaited for step in steps for awaited in _awaited_at_once(step)]
        executor.run(steps, executor.runtime_for(self.group, like.device))


class _Parcels:
    """One flat buffer that holds a `[outer, n, features]` like `like` for each n of `rows`."""

    def __init__(self, like: Tensor, rows: list[int]) -> None:
        outer, _, features = like.shape
        self.counts = [outer * n * features for n in rows]
        self.flat = like.new_empty(sum(self.counts))
        pairs = zip(self.flat.split(self.counts), rows, strict=True)
        self.parts = [part.view(outer, n, features) for part, n in pairs]

    def stacked(self) -> Tensor:
        """The parts, which must have one size, along a new first axis."""
        return self.flat.view(len(self.parts), *self.parts[0].shape)

    def fill(self, part: Tensor) -> None:
        self.stacked().copy_(part)


def _use_shard(layer: Affine, whole: Tensor | None, y: Tensor, shard: Tensor, where: slice) -> None:
    if whole is not None:
        whole[:, where] = shard
    layer.apply(shard, y[:, where])


def _add_sum(target: Tensor, inbox: _Parcels) -> None:
    target.add_(inbox.parts[0] if len(inbox.parts) == 1 else inbox.stacked().sum(0))


def _piece(whole: slice, index: int, count: int) -> slice:
    length = whole.stop - whole.start
    return slice(whole.start + length * index // count, whole.start + length * (index + 1) // count)


def _compute(name: str, function: Callable[..., object], *arguments: object) -> Step:
    return Compute(0, name, partial(function, *arguments))


def _optional(meanwhile: Meanwhile) -> list[Step]:
    return [] if meanwhile is None else [Compute(0, "meanwhile", meanwhile)]


def _awaited_at_once(step: Step) -> list[Step]:
    if isinstance(step, Start):
        return [step, Wait(0, step.name, step.exchange)]
    return [] if isinstance(step, Wait) else [step]
