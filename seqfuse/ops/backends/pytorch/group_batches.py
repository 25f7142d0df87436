"""Cuts grouped attention into dense batches of equally long groups, with no padding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from seqfuse.core.torch_internals import storage_users
from seqfuse.layout.spec import Spec, part

COPIED_BYTES = 1 << 15  # a CPU copies this much in less time than it takes to ask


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
        elif tensor.shape == values.shape:
            fill(tensor, values)
        else:
            tensor[self.samples, entries] = values


def fill(tensor: Tensor, values: Tensor) -> None:
    """Copy the fresh `values` into `tensor`, or let it take over their memory.

    PyTorch's fused kernels allocate their own results, so taking over saves a pass over each. It
    never happens to a view of a larger buffer, such as an exchange's.
    """
    alike = (values.is_cuda or values.nbytes > COPIED_BYTES) and tensor.dtype == values.dtype
    if alike and tensor.is_contiguous() and values.is_contiguous():
        own, other = tensor.untyped_storage(), values.untyped_storage()
        # `tensor` and `own` are two users.
        if storage_users(own) == 2 and own.nbytes() == other.nbytes() == tensor.nbytes:
            tensor.set_(other, 0, tensor.shape, tensor.stride())
            return
    tensor.copy_(values)


class GroupBatch(NamedTuple):
    queries: Rows
    keys: Rows


def group_batches(spec: Spec, samples: int, tokens: int) -> Iterator[GroupBatch]:
    """Batches of about `tokens` queries, and of at least one group, that cover every query once."""
    q_table, k_table = spec.groups.rows, spec.key_groups.rows
    if spec.key_ranges is not None and spec.key_ranges.known is not None:
        start, packed = 0, spec.key_ranges.starts is not None
        for sample, length in enumerate(spec.key_ranges.known):
            own = slice(sample, sample + 1)
            queries = Rows(own, 0, 1, spec.groups.longest, q_table)
            yield GroupBatch(
                queries, Rows(slice(0, 1) if packed else own, start, 1, length, k_table)
            )
            start += length if packed else 0
        return
    for run, key_run in zip(spec.groups.runs, spec.key_groups.runs, strict=True):
        groups = max(1, tokens // run.size)
        together = max(1, groups // run.count)
        for sample in range(0, samples, together):
            own = slice(sample, min(sample + together, samples))
            for first in range(0, run.count, groups):
                count = min(groups, run.count - first)
                yield GroupBatch(
                    Rows(own, run.start + first * run.size, count, run.size, q_table),
                    Rows(own, key_run.start + first * key_run.size, count, key_run.size, k_table),
                )
