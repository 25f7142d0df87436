"""Cuts grouped attention into batches of unpadded sequences, as variable-length kernels take them.

Such kernels align a causal mask to the bottom right, so every causal sequence here is square.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.groups import Groups
from seqfuse.layout.spec import Spec


@dataclass(frozen=True, eq=False)
class Packed:
    """Sequences of tokens, one after another."""

    index: tuple[Tensor, Tensor] | None  # int32: each token's sample and row; None is all, in order
    offsets: Tensor  # int32 [sequences + 1]
    longest: int

    def take(self, tensor: Tensor) -> Tensor:
        """From `[B, L, ...]`, these tokens as `[total, ...]`; a view if possible."""
        return tensor.flatten(0, 1) if self.index is None else tensor[self.index]

    def put(self, tensor: Tensor, values: Tensor) -> None:
        """The reverse of `take`."""
        if self.index is None:
            tensor.copy_(values.unflatten(0, tensor.shape[:2]))
        else:
            tensor[self.index] = values

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in (self.offsets, *(self.index or ())))


@dataclass(frozen=True, eq=False)
class Batch:
    """One call of the kernel. No sequence is empty."""

    queries: Packed
    keys: Packed
    causal: bool
    shares_keys: bool  # with an earlier batch, so their gradients add up


@dataclass(frozen=True, eq=False)
class Plan:
    batches: tuple[Batch, ...]
    covers_queries: bool  # every query has a key
    covers_keys: bool  # every key has a query

    @property
    def nbytes(self) -> int:
        return sum(batch.queries.nbytes + batch.keys.nbytes for batch in self.batches)


def plan(spec: Spec, q: Tensor, k: Tensor, most_sequences: int) -> Plan:
    """The batches of a call. Key lengths on a GPU are read back, which waits for it."""
    lengths = None if spec.key_ranges is None else spec.key_ranges.on_host()
    packed = spec.key_ranges is not None and spec.key_ranges.starts is not None
    sides = (
        _Side(spec.groups, q.shape[0], q.shape[1], q.device),
        _Side(spec.key_groups, k.shape[0], k.shape[1], k.device),
    )
    return _plan(*sides, lengths, packed, spec.walk.causal, most_sequences)


@dataclass(frozen=True)
class _Side:
    """The queries or the keys. Entry e of sample b's row table has the number `b·tokens + e`."""

    groups: Groups
    samples: int
    tokens: int
    device: torch.device

    def sizes(self) -> Tensor:
        sizes = [run.size for run in self.groups.runs for _ in range(run.count)]
        return torch.tensor(sizes, device="cpu").repeat(self.samples)

    def pack(self, starts: Tensor, sizes: Tensor) -> Packed:
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        total, index = int(offsets[-1]), None
        if self.groups.rows is not None or total != self.samples * self.tokens:
            numbers = (starts - offsets[:-1]).repeat_interleave(sizes)
            numbers = numbers + torch.arange(total, device="cpu")
            entries = numbers % self.tokens
            rows = entries if self.groups.rows is None else self.groups.rows.cpu()[entries]
            index = lasting(numbers // self.tokens, self.device), lasting(rows, self.device)
        return Packed(index, lasting(offsets, self.device), int(sizes.max()))


@cached
def _plan(
    queries: _Side,
    keys: _Side,
    lengths: tuple[int, ...] | None,
    packed: bool,
    causal: bool,
    most_sequences: int,
) -> Plan:
    q_sizes = queries.sizes()
    k_sizes = keys.sizes() if lengths is None else torch.tensor(lengths, device="cpu")
    room = k_sizes if packed else keys.sizes()
    q_starts, k_starts = q_sizes.cumsum(0) - q_sizes, room.cumsum(0) - room
    batches = []

    def add(starts: Tensor, sizes: Tensor, key_sizes: Tensor, masked: bool, shared: bool) -> None:
        (filled,) = ((sizes > 0) & (key_sizes > 0)).nonzero(as_tuple=True)
        for first in range(0, len(filled), most_sequences):
            some = filled[first : first + most_sequences]
            sides = (
                queries.pack(starts[some], sizes[some]),
                keys.pack(k_starts[some], key_sizes[some]),
            )
            batches.append(Batch(*sides, masked, shared))

    if causal:  # keys past the last query are never seen, and queries past the last key see all
        k_sizes = torch.minimum(q_sizes, k_sizes)
        add(q_starts, k_sizes, k_sizes, masked=True, shared=False)
        add(q_starts + k_sizes, q_sizes - k_sizes, k_sizes, masked=False, shared=True)
    else:
        add(q_starts, q_sizes, k_sizes, masked=False, shared=False)
    covers_keys = int(k_sizes.sum()) == keys.samples * keys.tokens
    return Plan(tuple(batches), bool(k_sizes.all()), covers_keys)
