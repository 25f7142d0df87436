"""Where each token of the global sequence goes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.shards import Grid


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

    def leaving(self, rank: int) -> tuple[Tensor, ...]:
        """For each target, the rows of the rank's own shard that go there."""
        start, counts = int(self.counts[:rank].sum()), self.counts[rank].tolist()
        return self.target[start : start + sum(counts)].argsort(stable=True).split(counts)

    def arriving(self, target: int) -> Tensor:
        """The global rows that go to `target`, in the order that an all-to-all delivers them."""
        return (self.target == target).nonzero()[:, 0]


def sources(grid: Grid) -> Tensor:
    """The rank that holds each row."""
    return torch.repeat_interleave(torch.tensor(grid.shard_tokens, device="cpu"))
