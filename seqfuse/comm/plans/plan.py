"""What every plan must tell: its traffic, its work, what it saves and what it supports."""

from typing import ClassVar, NamedTuple, Protocol, Self

from torch import Tensor

from seqfuse.comm.links import Link
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.layout.heads import HeadLayout


class Traffic(NamedTuple):
    """Elements per sample in one forward pass, as `[from, to]`. The diagonal does not travel."""

    dispatched: Tensor
    combined: Tensor
    circulated: Tensor  # round a ring
    all_to_alls: int  # how many chunks are dispatched and combined


class Work(NamedTuple):
    """What the ranks compute in one forward pass."""

    flops: Tensor  # float64, of each rank
    chunks: int
    overlap: bool  # whether transfers run beside it
    ring_steps: int = 0  # over all chunks
    merged: float = 0  # elements of partial results that the busiest rank merges


class SavedSizes(NamedTuple):
    """The elements of each tensor that a rank keeps for backward, in the order of their storage."""

    activations: list[int]  # in the input's dtype
    statistics: list[int]  # in at least float32


class ShardSummary(NamedTuple):
    """What the compiler knows of a rank's call without planning it. Counts may be symbolic."""

    head_layout: HeadLayout
    rank: int
    ranks: int
    tokens: int  # of all samples and ranks
    projected: int | None  # this rank's tokens of all samples, if the op projects them


class Plan(Protocol):
    """Which rank computes what. `registry.py` lists the kinds."""

    features: ClassVar[frozenset[str]]  # those of `ops/options.py` that it supports
    keeps_heads_together: ClassVar[bool]  # so that one launch can project and attend
    sorts_tokens: ClassVar[bool]  # so that attention needs no row table

    @classmethod
    def make(cls, geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Self: ...

    @staticmethod
    def candidates(geometry: Geometry) -> list[str]:
        """The strategies of this kind that `auto` should weigh."""

    @staticmethod
    def predict_saved_sizes(shard: ShardSummary) -> SavedSizes | None:
        """`saved_sizes` in training, if they follow from `shard` alone."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def name(self) -> str:
        """The strategy, as `SequenceParallel` spells it."""

    @property
    def moves(self) -> bool:
        """Whether any token is dispatched to another rank."""

    def traffic(self) -> Traffic: ...

    def work(self) -> Work: ...

    def saved_sizes(self, rank: int, training: bool) -> SavedSizes: ...

    def buffers(self) -> Tensor:
        """For each rank, the elements per sample that forward's exchanges read or write.

        Those that lie in the saved tensors are left out.
        """
