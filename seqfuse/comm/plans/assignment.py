"""Where each token of the global sequence goes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.shards import Grid, part_rows


@dataclass(frozen=True, eq=False)
class TokenAssignment:
    """A target for each token, such as the rank that will attend with it.

    Rows are those of the grid's memory order: rank 0's tokens, then rank 1's, and so on.
    """

    target: Tensor  # int32 [tokens], on the CPU
    counts: Tensor  # [ranks, targets]: how many tokens each rank has for each target

    @classmethod
    def of(cls, grid: Grid, target: Tensor, targets: int) -> "TokenAssignment":
        ranks = len(grid.shards)
        counts = torch.bincount(sources(grid) * targets + target, minlength=ranks * targets)
        return cls(target.int(), counts.view(ranks, targets))

    @property
    def nbytes(self) -> int:
        return self.target.nbytes + self.counts.nbytes

    def of_shards(self, replicated: tuple[int, int]) -> Tensor:
        """`counts`, without the replicated tokens that the first and the last rank are given."""
        counts, (front, _, back) = self.counts.clone(), part_rows(len(self.target), replicated)
        for rank, rows in ((0, front), (-1, back)):
            counts[rank] -= torch.bincount(self.target[rows], minlength=counts.shape[1])
        return counts

    def by_target(self, rows: slice) -> tuple[Tensor, ...]:
        """For each target, which of the consecutive `rows` go there, counted from the first."""
        targets = self.target[rows]
        counts = torch.bincount(targets, minlength=self.counts.shape[1])
        return targets.argsort(stable=True).split(counts.tolist())

    def leaving(self, rank: int) -> tuple[Tensor, ...]:
        """For each target, the rows of the rank's own shard that go there."""
        start = int(self.counts[:rank].sum())
        return self.by_target(slice(start, start + int(self.counts[rank].sum())))

    def arriving(self, target: int) -> Tensor:
        """The global rows that go to `target`, in the order that an all-to-all delivers them."""
        return (self.target == target).nonzero()[:, 0]


def sources(grid: Grid) -> Tensor:
    """The rank that holds each row."""
    return torch.repeat_interleave(torch.tensor(grid.shard_tokens, device="cpu"))
