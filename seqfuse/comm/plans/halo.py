"""The plan of `halo`: a rank keeps its queries, and is sent only the keys that they see.

Its *inner* queries see only its own keys, and hide the transfer. The *outer* ones attend to a
buffer into which every rank, itself included, has put the keys that they see.
"""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from seqfuse.comm.links import Link
from seqfuse.comm.plans.assignment import sources
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import SavedSizes, ShardSummary, Traffic, Work
from seqfuse.layout.patterns import Sparse, numbers_in_memory
from seqfuse.layout.shards import SHARD, Grid, part_rows
from seqfuse.layout.sparse.axis import Axis
from seqfuse.layout.sparse.rules import BOXES
from seqfuse.layout.spec import GLOBAL_TOKENS


class Halo(NamedTuple):
    """One rank's needs, as masks over the grid's tokens in row-major order."""

    outer: Tensor  # its queries that see a key of another rank
    seen: Tensor  # the keys that those see


@dataclass(frozen=True, eq=False)
class Shards:
    """Who holds which token of the grid, which leaves out the global tokens."""

    axes: list[Axis]
    owners: Tensor  # of each query, in the shape of the grid
    key_owners: Tensor

    @classmethod
    def of(cls, geometry: Geometry) -> "Shards":
        pattern = geometry.pattern
        if not isinstance(pattern, Sparse) or pattern.boxes is None:
            raise ValueError(f"the strategy 'halo' needs a pattern: {', '.join(sorted(BOXES))}")

        def owners(grid: Grid, shape: tuple[int, ...]) -> Tensor:
            by_number = torch.empty(grid.tokens, dtype=torch.int32, device="cpu")
            by_number[numbers_in_memory(grid)] = sources(grid).int()
            return by_number[part_rows(grid.tokens, geometry.replicated)[SHARD]].view(shape)

        shapes = pattern.shapes(geometry.grid, geometry.key_grid)
        return cls(
            pattern.boxes.axes(*shapes), *map(owners, (geometry.grid, geometry.key_grid), shapes)
        )

    def halo(self, rank: int) -> Halo:
        outer = self._reach(self.key_owners != rank, of_keys=True) & (self.owners == rank)
        return Halo(outer.flatten(), self._reach(outer, of_keys=False).flatten())

    def _reach(self, marked: Tensor, of_keys: bool) -> Tensor:
        for dim, axis in enumerate(self.axes):
            marked = axis.reach(marked, dim, of_keys)
        return marked


@dataclass(frozen=True, eq=False)
class HaloPlan:
    features: ClassVar[frozenset[str]] = BOXES | frozenset(
        {"bias", "key_lengths", "relative_bias", "dropout_p", "qk_norm", "rope", "grouped heads"}
        | {"return_lse", "replicated", GLOBAL_TOKENS}
    )
    keeps_heads_together: ClassVar[bool] = False
    sorts_tokens: ClassVar[bool] = False

    geometry: Geometry
    shards: Shards
    counts: Tensor  # [from, to]: keys of one sample. A rank also gives itself the global ones
    overlap: bool

    @classmethod
    def make(cls, geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Self:
        shards, ranks = Shards.of(geometry), range(geometry.ranks)
        owners = shards.key_owners.flatten()
        columns = [owners[shards.halo(rank).seen].bincount(minlength=len(ranks)) for rank in ranks]
        counts = torch.stack(columns, 1)
        counts += torch.diag(counts.any(0) * sum(geometry.replicated))
        return cls(geometry, shards, counts, overlap=chunks != 1)

    @staticmethod
    def candidates(geometry: Geometry) -> list[str]:
        return [] if geometry.pattern.boxes is None else ["halo"]

    @staticmethod
    def predict_saved_sizes(shard: ShardSummary) -> SavedSizes | None:
        return None

    @property
    def name(self) -> str:
        return "halo"

    @property
    def moves(self) -> bool:
        return bool(self.counts.any())

    @property
    def nbytes(self) -> int:
        return self.shards.owners.nbytes + self.shards.key_owners.nbytes + self.counts.nbytes

    def traffic(self) -> Traffic:
        """Each rank's part of the global queries' results goes to every other, in float32."""
        geometry, (heads, key_heads, head_dim) = self.geometry, self.geometry.head_layout
        keys = self.counts * 2 * key_heads * head_dim
        part = sum(geometry.replicated) * heads * (head_dim + 1) * max(1, 4 // geometry.itemsize)
        return Traffic(keys, torch.full_like(keys, part), torch.zeros_like(keys), int(self.moves))

    def work(self) -> Work:
        """Every query is taken to see as many keys."""
        geometry, ends = self.geometry, sum(self.geometry.replicated)
        tokens = torch.tensor(self._tokens[0], dtype=torch.float64, device="cpu")
        share = (tokens - ends) / max(1, math.prod(self.shards.owners.shape))
        attending = share * geometry.pairs().sum() * geometry.flops_per_pair
        return Work(tokens * geometry.flops_per_token + attending, 1 + self.overlap, self.overlap)

    def saved_sizes(self, rank: int, training: bool) -> SavedSizes:
        """q, k, v, the output, the received keys, and this rank's part for the global queries.

        The statistics are the log-sum-exp, that of the part, and the part's weight.
        """
        geometry, (heads, key_heads, head_dim) = self.geometry, self.geometry.head_layout
        rows = geometry.samples * heads * self._tokens[0][rank]
        ends = geometry.samples * heads * sum(geometry.replicated)
        key = geometry.samples * key_heads * head_dim
        own, received = key * self._tokens[1][rank], 2 * key * int(self.counts[:, rank].sum())
        q = rows * head_dim
        return SavedSizes([q, own, own, q, received, ends * head_dim], [rows, ends, ends])

    def buffers(self) -> Tensor:
        """The keys that leave, and the global queries' parts that leave and arrive."""
        traffic = self.traffic()
        return traffic.dispatched.sum(1) + 2 * traffic.combined.sum(1)

    @property
    def key_shares(self) -> list[int]:
        """How many keys each rank attends to for the global queries. The first has the global."""
        ends = sum(self.geometry.replicated)
        return [tokens - ends * (rank > 0) for rank, tokens in enumerate(self._tokens[1])]

    @functools.cached_property
    def _tokens(self) -> list[list[int]]:
        """How many queries, and how many keys, each rank holds, the global ones included."""
        ranks, ends = self.geometry.ranks, sum(self.geometry.replicated)
        sides = self.shards.owners, self.shards.key_owners
        return [(side.flatten().bincount(minlength=ranks) + ends).tolist() for side in sides]
