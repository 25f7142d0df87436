"""The plan of `ring` and its hybrids: keys circulate among several Ulysses groups.

`ring` has groups of one rank, and `heads4xring2` two groups of four.
"""

from typing import ClassVar

import torch
from torch import Tensor

from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.heads import HeadsPlan
from seqfuse.comm.plans.plan import SavedSizes, ShardSummary, Traffic, Work


def rings(geometry: Geometry) -> list[str]:
    """The hybrids in which every rank has a head, and the plain ring."""
    ranks = geometry.ranks
    degrees = [n for n in range(min(ranks - 1, geometry.key_heads), 1, -1) if ranks % n == 0]
    return [*(f"heads{n}xring{ranks // n}" for n in degrees), "ring"]


class RingPlan(HeadsPlan):
    features: ClassVar[frozenset[str]] = frozenset(
        {"window", "causal", "bias", "key_lengths", "dropout_p", "qk_norm", "rope"}
        | {"grouped heads", "return_lse", "replicated"}
    )
    sorts_tokens: ClassVar[bool] = True

    @staticmethod
    def candidates(geometry: Geometry) -> list[str]:
        """The rings, unless the heads divide: a ring sends twice as much in backward."""
        return rings(geometry) if geometry.key_heads % geometry.ranks else []

    @staticmethod
    def predict_saved_sizes(shard: ShardSummary) -> SavedSizes | None:
        return None

    @property
    def name(self) -> str:
        degree = self.ulysses_degree
        return "ring" if degree == 1 else f"heads{degree}xring{self.ring_degree}"

    def traffic(self) -> Traffic:
        width = self._heads_of_ranks()[: self.ulysses_degree] * self.geometry.head_dim
        circulated = 2 * torch.kron(self.ring.all_needed(), width.diag())
        return super().traffic()._replace(circulated=circulated)

    def work(self) -> Work:
        geometry, queries, chunks = self.geometry, self.ring.queries, len(self.chunks)
        keys = geometry.members(geometry.key_grid).sizes.unique_consecutive().double()
        rows = [(owner, *segment) for owner, own in enumerate(queries.segments) for segment in own]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").view(len(rows), 7)
        owner, _, count, size, first, run, _ = table.T
        before, after = (
            geometry.pattern.pairs(end.double(), keys[run]) for end in (first, first + size)
        )
        pairs = keys.new_zeros(self.ring_degree).index_add_(0, owner, count * (after - before))

        tokens = queries.assignment.counts.sum(0).repeat_interleave(self.ulysses_degree)
        most = int((tokens * self._heads_of_ranks()).max()) * geometry.head_layout.q_per_kv
        merged = self.ring_degree * most * geometry.samples * geometry.head_dim
        return Work(self._flops(pairs), chunks, self.overlap, chunks * self.ring_degree, merged)

    def saved_sizes(self, rank: int, training: bool) -> SavedSizes:
        """As under `heads`, and beside each log-sum-exp the excess of `Merge.finish`."""
        activations, statistics = super().saved_sizes(rank, training)
        return SavedSizes(activations, 2 * statistics)

    def buffers(self) -> Tensor:
        """As under `heads`, and k and v: a rank's own, and those of two steps."""
        arriving = self.ring.all_needed().fill_diagonal_(0).amax(0)
        keys = self.ring.keys.assignment.counts.sum(0) + min(2, self.ring_degree - 1) * arriving
        width = 2 * self._heads_of_ranks() * self.geometry.head_dim
        return super().buffers() + keys.repeat_interleave(self.ulysses_degree) * width
