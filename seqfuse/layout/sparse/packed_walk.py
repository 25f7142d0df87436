"""The walk of `Packed`. A block visits one range of blocks, so new lengths need no new list."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqfuse.layout.cache import cached
from seqfuse.layout.sparse.axis import CODE_BITS, numbers
from seqfuse.layout.sparse.given import check_lengths
from seqfuse.layout.sparse.walk import Blocks, Bounds, Gather, Held, Lists, Side, SparseWalk

GUARD = 1 << CODE_BITS - 1
LONG_RUN = 1024  # from this mean length on, blocks of 128 waste little at the ends of the runs


@dataclass(frozen=True, eq=False)
class PackedWalk(SparseWalk):
    """`causal` is part of the bounds here, so that later blocks are not visited."""

    up_to_itself: bool
    lengths: Tensor | None = None
    runs: tuple[Tensor, Tensor] | None = None  # from `_runs_of`

    def given(self, indices: Tensor | None, counts: Tensor | None) -> "PackedWalk":
        assert indices is not None
        check_lengths(indices, self._tokens)
        runs = _runs_of(indices, self._tokens, self.queries.device)
        return replace(self, lengths=indices, runs=runs)

    def blocks(self) -> Blocks:
        side, bounds = _side(self.queries, self._size), self.bounds()
        queries, keys = (side._replace(bounds=each[:, side.numbers]) for each in bounds[:2])
        return Blocks(self._size, queries, keys, GUARD)

    def lists(self, by_key: bool) -> Lists:
        (low, high), size, device = self._runs, self._size, self.queries.device
        first = torch.arange(0, self._tokens, size, device=device)
        last = (first + size - 1).clamp(max=self._tokens - 1)
        start, end = low[first], high[last]
        if self.up_to_itself:
            start, end = (first, end) if by_key else (start, last)
        seen_by_all = low[last], (first if self.up_to_itself else high[first]) + 1
        a, d = start // size, end // size + 1
        b = torch.minimum(-(-seen_by_all[0] // size), d).maximum(a)
        c = b if by_key else torch.maximum(seen_by_all[1] // size, b)
        listed = torch.arange(len(first), dtype=torch.int32, device=device)
        lists = Lists(torch.stack([a, b, c, d], 1).int()[None, None], listed)
        side = _side(self.queries, size)
        return lists.with_global_blocks(Blocks(size, side, side), by_key)

    def bounds(self) -> Bounds:
        (low, high), ends = self._runs, self.queries.ends
        own, pad = torch.arange(self._tokens, device=low.device), torch.nn.functional.pad
        queries, keys = (
            torch.stack([pad(first, ends), pad(last, ends, value=self._tokens) | GUARD]).int()
            for first, last in ((low, own if self.up_to_itself else high), (own, own))
        )
        return Bounds(queries, keys, GUARD)

    def grid_gathers(self, room: int) -> Iterator[Gather]:
        assert self.lengths is not None
        front, device = self.queries.ends[0], self.queries.device
        if not self.lengths.is_cpu:  # any query may then see any key
            tokens = torch.arange(front, front + self._tokens, device=device)[None]
            yield Gather(tokens, tokens[None, None], True)
            return
        lengths, starts = self.lengths.tolist(), defaultdict(list)
        for length, start in zip(
            lengths, itertools.accumulate(lengths, initial=front), strict=False
        ):
            starts[length].append(start)
        for length, own in starts.items():
            firsts = torch.tensor(own, device="cpu").to(device, non_blocking=device.type == "cuda")
            for runs in firsts.split(max(1, room // max(1, length))):
                tokens = runs[:, None] + torch.arange(length, device=device)
                yield Gather(tokens, tokens[None, None], False, self.up_to_itself)

    @property
    def _tokens(self) -> int:
        return self.queries.tokens - sum(self.queries.ends)

    @property
    def _size(self) -> int:
        assert self.lengths is not None
        return 128 if self._tokens >= LONG_RUN * len(self.lengths) else 64

    @property
    def _runs(self) -> tuple[Tensor, Tensor]:
        assert self.runs is not None
        return self.runs


def _runs_of(lengths: Tensor, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and the last token of each token's run. Any that are left over are one run."""
    pad = torch.nn.functional.pad
    lengths = lengths.to(device, torch.int64, non_blocking=device.type == "cuda")
    ends = pad(lengths.clamp(0, tokens).cumsum(0).clamp(max=tokens), (0, 1), value=tokens)
    run = torch.searchsorted(ends, torch.arange(tokens, device=device), right=True)
    return pad(ends, (1, 0))[run], ends[run] - 1


@cached
def _side(held: Held, size: int) -> Side:
    tokens = held.ends[0] + numbers(held.tokens - sum(held.ends))
    padded = torch.nn.functional.pad(tokens, (0, -len(tokens) % size), value=-1)
    return held.in_blocks(padded.view(-1, size))
