"""The plan of `heads` (Ulysses): every rank attends to the whole sequence, with some of the heads.

Under GQA a head here is a key head, with all the query heads that share it.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seqfuse.comm.group import ulysses_degree
from seqfuse.comm.links import Link, default_chunks
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.head_chunks import Chunk, assign_heads, even_parts, heads_on_rank
from seqfuse.comm.plans.plan import SavedSizes, ShardSummary, Traffic, Work
from seqfuse.comm.plans.ring_segments import RingSegments, ring_segments
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.spec import SPARSE


@dataclass(frozen=True, eq=False)
class HeadsPlan:
    """The ranks of a Ulysses group get the same tokens, and share out the heads.

    Here all ranks are one such group. `RingPlan` has several.
    """

    features: ClassVar[frozenset[str]] = frozenset(
        {"window", "causal", "bias", "key_lengths", "dropout_p", "qk_norm", "rope"}
        | {"grouped heads", "return_lse", "replicated", "a backend that gives no log-sum-exp"}
        | SPARSE
        | {"cache"}
    )
    keeps_heads_together: ClassVar[bool] = False
    sorts_tokens: ClassVar[bool] = False

    geometry: Geometry
    chunks: tuple[Chunk, ...]
    ring: RingSegments  # which Ulysses group gets each token
    moves: bool
    overlap: bool

    @classmethod
    def make(cls, geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Self:
        degree = ulysses_degree(strategy, geometry.ranks)
        ring = ring_segments(geometry, geometry.ranks // degree)
        counts = ring.queries.assignment.counts, ring.keys.assignment.counts
        moves = degree > 1 or any(each.trace() != each.sum() for each in counts)
        per_token = geometry.samples * geometry.attention_features * geometry.itemsize
        per_rank = per_token * geometry.grid.tokens // geometry.ranks if moves else 0
        heads = assign_heads(geometry.key_heads, degree, chunks or default_chunks(per_rank, link))
        return cls(geometry, heads, ring, moves, overlap=chunks != 1)

    @staticmethod
    def candidates(geometry: Geometry) -> list[str]:
        return ["heads"]

    @staticmethod
    def predict_saved_sizes(shard: ShardSummary) -> SavedSizes | None:
        heads = heads_on_rank(shard.head_layout.key_heads, shard.rank, shard.ranks)
        rows = heads * shard.tokens
        return _saved_sizes(shard.head_layout, rows, rows, shard.projected)

    @property
    def name(self) -> str:
        return "heads"

    @property
    def ulysses_degree(self) -> int:
        """How many consecutive ranks form a Ulysses group."""
        return len(self.chunks[0].counts)

    @property
    def ring_degree(self) -> int:
        """How many Ulysses groups there are."""
        return self.ring.degree

    @property
    def nbytes(self) -> int:
        return sum(side.nbytes for side in {self.ring.queries, self.ring.keys})

    def traffic(self) -> Traffic:
        """Replicated tokens are never dispatched, and their results go to every rank."""
        geometry, ring = self.geometry, self.ring
        width = self._heads_of_ranks() * geometry.head_dim
        counts = [s.assignment.of_shards(geometry.replicated) for s in (ring.queries, ring.keys)]
        ends = (ring.queries.assignment.counts - counts[0]).sum(0, keepdim=True)
        queries, keys, shared = (
            tokens.repeat_interleave(self.ulysses_degree, 1) * width for tokens in (*counts, ends)
        )
        q_per_kv = geometry.head_layout.q_per_kv
        dispatched, combined = q_per_kv * queries + 2 * keys, q_per_kv * (queries + shared).T
        return Traffic(dispatched, combined, torch.zeros_like(keys), len(self.chunks) * self.moves)

    def work(self) -> Work:
        pairs = self.geometry.pairs().sum(0, keepdim=True)
        return Work(self._flops(pairs), len(self.chunks), self.overlap)

    def saved_sizes(self, rank: int, training: bool) -> SavedSizes:
        geometry, (ring_rank, ulysses_rank) = self.geometry, divmod(rank, self.ulysses_degree)
        heads = heads_on_rank(geometry.key_heads, ulysses_rank, self.ulysses_degree)
        queries, keys = (geometry.samples * heads * side[ring_rank] for side in self._received)
        (front, back), last = geometry.replicated, geometry.ranks - 1
        own = geometry.grid.shard_tokens[rank] + front * (rank > 0) + back * (rank < last)
        projected = geometry.samples * own if geometry.widths else None
        return _saved_sizes(geometry.head_layout, queries, keys, projected)

    def buffers(self) -> Tensor:
        """A shard's q, k, v and output; the replicated tokens' output, and each rank's copy."""
        geometry, counts = self.geometry, self.ring.queries.assignment.counts
        queries, keys = (
            side.assignment.of_shards(geometry.replicated)
            for side in (self.ring.queries, self.ring.keys)
        )
        q, k, _ = geometry.head_layout.widths
        shard = 2 * (q * queries.sum(1) + k * keys.sum(1)) * self.moves
        ends = (counts - queries).sum(0).repeat_interleave(self.ulysses_degree)
        own = ends * self._heads_of_ranks() * (q // geometry.key_heads)
        return shard + sum(geometry.replicated) * q + geometry.ranks * own

    @functools.cached_property
    def _received(self) -> list[list[int]]:
        """How many queries, and how many keys, each Ulysses group gets of one sample."""
        sides = self.ring.queries, self.ring.keys
        return [side.assignment.counts.sum(0).tolist() for side in sides]

    def _heads_of_ranks(self) -> Tensor:
        degree = self.ulysses_degree
        counts = even_parts(self.geometry.key_heads, degree)
        return torch.tensor(counts * self.ring_degree, device="cpu")

    def _flops(self, pairs: Tensor) -> Tensor:
        """Each rank's FLOPs, from the pairs of each Ulysses group."""
        geometry = self.geometry
        share = self._heads_of_ranks().double() / geometry.key_heads
        attending = pairs.repeat_interleave(self.ulysses_degree) * share * geometry.flops_per_pair
        return (
            self.ring.queries.assignment.counts.sum(1).double() * geometry.flops_per_token
            + attending
        )


def _saved_sizes(layout: HeadLayout, queries: int, keys: int, projected: int | None) -> SavedSizes:
    """What a rank keeps: its heads of q, k, v and the output, and the log-sum-exp.

    A layer keeps q, k and v packed, and also the output of its own `projected` tokens. `queries`
    and `keys` count the tokens once for each key head.
    """
    rows = queries * layout.q_per_kv
    q, k = rows * layout.head_dim, keys * layout.head_dim
    if projected is None:
        return SavedSizes([q, k, k, q], [rows])
    return SavedSizes([q + 2 * k, q, projected * layout.heads * layout.head_dim], [rows])
