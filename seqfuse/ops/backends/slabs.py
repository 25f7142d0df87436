"""Cuts grouped attention into slabs: dense batches of equally long groups, with no padding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.spec import Spec, part


@dataclass(frozen=True)
class Rows:
    """In each of `samples`, `count` groups of `size` tokens from entry `start` of `table` on."""

    samples: slice
    start: int
    count: int
    size: int
    table: Tensor | None = field(compare=False)

    def take(self, tensor: Tensor) -> Tensor:
        """From `[B, L, ...]`, these groups as `[samples, count, size, ...]`; a view if possible."""
        tensor = part(tensor, 0, self.samples)
        entries = slice(self.start, self.start + self.count * self.size)
        if self.table is None:
            taken = tensor[:, entries]
        else:
            # Along axis 0, since along any other the CPU kernel first copies all of a strided view.
            taken = tensor.transpose(0, 1).index_select(0, self.table[entries]).transpose(0, 1)
        return taken.unflatten(1, (self.count, self.size))

    def put(self, tensor: Tensor, values: Tensor) -> None:
        """The reverse of `take`. `values` must be fresh: `tensor` may take over their memory."""
        values = values.flatten(1, 2).to(tensor.dtype)
        entries = slice(self.start, self.start + self.count * self.size)
        if self.table is not None:
            tensor[self.samples].index_copy_(1, self.table[entries].long(), values)
        elif _can_take_over(tensor, values):
            tensor.set_(values.untyped_storage(), 0, tensor.shape, tensor.stride())
        else:
            tensor[self.samples, entries] = values


def _can_take_over(tensor: Tensor, values: Tensor) -> bool:
    """Whether `tensor` can get the memory of `values` in place of a copy, with nothing to tell.

    PyTorch's fused kernels allocate their own results, so this saves a pass over each of them.
    It never holds for a view of a larger buffer, such as an exchange's.
    """
    if tensor.shape != values.shape or not (tensor.is_contiguous() and values.is_contiguous()):
        return False
    own, other = tensor.untyped_storage(), values.untyped_storage()
    users = torch._C._storage_Use_Count(own._cdata)  # `tensor` and `own` are two
    return users == 2 and own.nbytes() == other.nbytes() == tensor.nbytes


class Slab(NamedTuple):
    queries: Rows
    keys: Rows


def slabs(spec: Spec, samples: int, tokens: int) -> Iterator[Slab]:
    """Slabs of about `tokens` queries, and of at least one group, that cover every query once."""
    q_table, k_table = spec.groups.rows, spec.key_groups.rows
    if spec.key_ranges is not None and spec.key_ranges.known is not None:
        start, packed = 0, spec.key_ranges.starts is not None
        for sample, length in enumerate(spec.key_ranges.known):
            own = slice(sample, sample + 1)
            queries = Rows(own, 0, 1, spec.groups.longest, q_table)
            yield Slab(queries, Rows(slice(0, 1) if packed else own, start, 1, length, k_table))
            start += length if packed else 0
        return
    for run, key_run in zip(spec.groups.runs, spec.key_groups.runs, strict=True):
        groups = max(1, tokens // run.size)
        together = max(1, groups // run.count)
        for sample in range(0, samples, together):
            own = slice(sample, min(sample + together, samples))
            for first in range(0, run.count, groups):
                count = min(groups, run.count - first)
                yield Slab(
                    Rows(own, run.start + first * run.size, count, run.size, q_table),
                    Rows(own, key_run.start + first * key_run.size, count, key_run.size, k_table),
                )
