"""One axis of a pattern in which each query sees a box of keys.

Each coordinate has an interval, and a query sees a key where their intervals meet. A key's interval
is usually its own place, counted from 1. That of a key which stays visible reaches up to `top`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CODE_BITS = 31


class Intervals(NamedTuple):
    low: Tensor
    high: Tensor

    def at(self, index: Tensor) -> "Intervals":
        return Intervals(self.low[index], self.high[index])


class Seen(NamedTuple):
    """Of some sorted intervals, those that each of some others meets: a prefix, then a range."""

    prefix: Tensor
    start: Tensor
    total: Tensor  # of both together

    def pairs(self) -> tuple[Tensor, Tensor]:
        """Every pair that meets, as the index of one interval and that of the sorted one."""
        own = torch.repeat_interleave(self.total)
        nth = numbers(len(own)) - (self.total.cumsum(0) - self.total)[own]
        return own, torch.where(nth < self.prefix[own], nth, nth + (self.start - self.prefix)[own])


class Axis(NamedTuple):
    """Intervals by coordinate, on the CPU. Along `order` the ends of the queries' never fall."""

    queries: Intervals
    keys: Intervals
    top: int  # beyond every place
    step: int = 1  # between the coordinates of neighbours; more than 1 under dilation
    cells: Tensor | None = None  # equal for queries that see the same keys, if that can be used

    def order(self, length: int) -> Tensor:
        """The coordinates, line by line."""
        return (numbers(length) % self.step).argsort(stable=True)

    def mask(self) -> Tensor:
        """`[queries, keys]`, True where a pair is allowed."""
        (low, high), keys = self.queries, self.keys
        return (low[:, None] <= keys.high) & (keys.low <= high[:, None])

    def seen(self, own: Intervals, others: Intervals) -> Seen:
        """Which of `others`, which lie in `order`, each of `own` meets."""
        lasting = int((others.high == self.top).sum())
        end = torch.searchsorted(others.low, own.high, right=True)
        start = lasting + torch.searchsorted(others.high[lasting:], own.low)
        prefix = end.clamp(max=lasting)
        return Seen(prefix, start, prefix + (end - start).clamp(min=0))

    def pairs(self) -> int:
        return int(
            self.seen(self.queries, self.keys.at(self.order(len(self.keys.low)))).total.sum()
        )

    def reach(self, marked: Tensor, dim: int, of_keys: bool) -> Tensor:
        """Along `dim`: the queries that see a `marked` key, or the keys that marked queries see."""
        own, others = (self.queries, self.keys) if of_keys else (self.keys, self.queries)
        order = self.order(len(others.low))
        prefix, start, count = self.seen(own, others.at(order))
        sums = marked.movedim(dim, -1)[..., order].cumsum(-1, dtype=torch.int32)
        sums = torch.nn.functional.pad(sums, (1, 0))
        found = sums[..., prefix] + sums[..., start + count - prefix] - sums[..., start]
        return (found > 0).movedim(-1, dim)

    @property
    def bits(self) -> int:
        """The width of its field in a code, with a guard bit. 0 if it hides nothing."""
        hides = self.pairs() < len(self.queries.low) * len(self.keys.low)
        return self.top.bit_length() + 1 if hides else 0


def numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def plain_axis(low: Tensor, high: Tensor, keys: int, cells: Tensor | None = None) -> Axis:
    """The axis on which query i sees the keys from `low[i]` to `high[i]`, as far as they exist."""
    places = numbers(keys) + 1
    queries = Intervals(low.clamp(0, keys) + 1, high.clamp(-1, keys - 1) + 1)
    return Axis(queries, Intervals(places, places), keys + 2, cells=cells)


def outer_sum(vectors: list[Tensor]) -> Tensor:
    """A grid with an axis for each of `vectors`, whose entries are their sums."""
    total = vectors[0]
    for vector in vectors[1:]:
        total = total[..., None] + vector
    return total


def codes(axes: list[Axis], of_keys: bool, ends: tuple[int, int]) -> tuple[Tensor, int]:
    """Every token's intervals on all axes in two words, `[2, tokens]`, and their guard bits.

    A pair is allowed if `(key's high - query's low) & (query's high - key's low)` has all guard
    bits: a field borrows its own guard only if it is negative. So one test covers all axes. The
    intervals of the global tokens at the `ends` meet every other.
    """
    low, high, shift, guard, widest = [], [], 0, 0, 0
    for axis in axes:
        own, bits = axis.keys if of_keys else axis.queries, axis.bits
        low.append((own.low << shift) * bool(bits))
        high.append((own.high << shift) * bool(bits))
        if bits:
            guard, widest = guard | 1 << shift + bits - 1, widest | axis.top << shift
        shift += bits
    pad = torch.nn.functional.pad
    words = pad(outer_sum(low).flatten(), ends), pad(outer_sum(high).flatten(), ends, value=widest)
    return torch.stack([words[0], words[1] | guard]), guard
