"""The plan of the `windows` strategy: which rank owns each group, and in which chunk.

Groups are lined up along the sharded axis, and the line is cut into one stretch for each rank. So
a rank owns the groups around its shard, and tokens move only where a cut and a shard's end differ.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from seqfuse.comm.links import Link, default_chunks
from seqfuse.comm.plans.assignment import TokenAssignment, sources
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import SavedSizes, ShardSummary, Traffic, Work
from seqfuse.layout.spec import MASKED_WINDOW

# The busiest rank may work this much more than it would under the best cuts, so that fewer tokens
# move.
SLACK = 1.03


@dataclass(frozen=True, eq=False)
class WindowsPlan:
    """The owner and the chunk of every token. An assignment's target is `chunk · ranks + owner`."""

    features: ClassVar[frozenset[str]] = frozenset(
        {"window", "causal", "bias", "key_lengths", "dropout_p", "qk_norm", "rope"}
        | {"grouped heads", "return_lse", "replicated", "a backend that gives no log-sum-exp"}
        | {"relative_bias", MASKED_WINDOW}
    )
    keeps_heads_together: ClassVar[bool] = True
    sorts_tokens: ClassVar[bool] = False

    geometry: Geometry
    queries: TokenAssignment
    keys: TokenAssignment  # `queries` itself, unless the keys have shards of their own
    travels: tuple[bool, ...]  # for each chunk, whether any rank sends a token to another
    flops: tuple[float, ...]  # of each rank

    @classmethod
    def make(cls, geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Self:
        ranks, grids = geometry.ranks, dict.fromkeys([geometry.grid, geometry.key_grid])
        sizes = geometry.members(geometry.grid).sizes
        flops = (
            sizes.double() * geometry.flops_per_token + geometry.pairs() * geometry.flops_per_pair
        )
        work = flops + 1  # a group of no work needs an owner too
        group = torch.cat([geometry.members(grid).group for grid in grids])
        source = torch.cat([sources(grid) for grid in grids])
        first, last = (_by_group(source, group, len(sizes), end) for end in ("amin", "amax"))

        owner = first if torch.equal(first, last) else _owners(geometry, work)
        foreign = (first != owner) | (last != owner)
        if chunks is None:
            moved = torch.bincount(source[source != owner[group]], minlength=ranks).max()
            width = sum(geometry.widths or [geometry.attention_features])
            depth = default_chunks(int(moved) * geometry.samples * width * geometry.itemsize, link)
            overlap = depth > 1 or not foreign.all()
        else:
            depth, overlap = chunks, chunks > 1
        chunk = torch.zeros_like(owner)
        if overlap and foreign.any():
            # Groups that are at home go first and last, and hide the first and the last transfer.
            chunk[foreign] = 1 + _cut_evenly(work[foreign], owner[foreign], depth)
            chunk[~foreign] = (depth + 1) * _cut_evenly(work[~foreign], owner[~foreign], 2)
        used, chunk = chunk.unique(return_inverse=True)

        target = chunk * ranks + owner
        sides = [
            TokenAssignment.of(g, target[geometry.members(g).group], len(used) * ranks)
            for g in grids
        ]
        travels = torch.bincount(chunk[foreign], minlength=len(used)) > 0
        load = flops.new_zeros(ranks).index_add_(0, owner, flops)
        return cls(geometry, sides[0], sides[-1], tuple(travels.tolist()), tuple(load.tolist()))

    @staticmethod
    def candidates(geometry: Geometry) -> list[str]:
        """`windows`, unless there is only one group: one rank would do all the work."""
        if geometry.joint:  # only one stream's x can travel
            return []
        several = geometry.pattern.grouped and len(geometry.members(geometry.grid).sizes) > 1
        return ["windows"] if several else []

    @staticmethod
    def predict_saved_sizes(shard: ShardSummary) -> SavedSizes | None:
        return None

    @property
    def name(self) -> str:
        return "windows"

    @property
    def moves(self) -> bool:
        return any(self.travels)

    @property
    def nbytes(self) -> int:
        return sum(side.nbytes for side in {self.queries, self.keys})

    def traffic(self) -> Traffic:
        geometry, (queries, keys) = self.geometry, self._by_owner()
        if geometry.widths:
            there, back = queries * geometry.widths[0], queries.T * geometry.widths[1]
        else:
            queries = queries * geometry.heads * geometry.head_dim
            there, back = queries + 2 * keys * geometry.key_heads * geometry.head_dim, queries.T
        return Traffic(there, back, torch.zeros_like(there), sum(self.travels))

    def work(self) -> Work:
        flops = torch.tensor(self.flops, dtype=torch.float64, device="cpu")
        return Work(flops, len(self.travels), overlap=True)

    def saved_sizes(self, rank: int, training: bool) -> SavedSizes:
        """What an owner keeps: q, k, v and the output; or x, and in training output and QKV."""
        geometry = self.geometry
        queries, keys = (geometry.samples * side[rank] for side in self._held)
        q = queries * geometry.heads * geometry.head_dim
        k = keys * geometry.key_heads * geometry.head_dim
        activations = [q, k, k, q]
        if geometry.widths:
            activations = [queries * geometry.widths[0], *[q, q + 2 * k] * training]
        return SavedSizes(activations, [queries * geometry.heads])

    def buffers(self) -> Tensor:
        """The messages of the chunks that travel.

        With one sample an owner has none of its own: it works in what it saves, and in its y.
        """
        geometry, (q, k, _) = self.geometry, self.geometry.head_layout.widths
        travels, several = torch.tensor(self.travels, device="cpu"), geometry.samples > 1

        def tokens(side: TokenAssignment) -> Tensor:
            counts = side.counts.unflatten(1, (-1, geometry.ranks))[:, travels].sum(1)
            return counts.sum(1) + counts.sum(0) * several

        if geometry.widths is None:
            return 2 * (q * tokens(self.queries) + k * tokens(self.keys))
        owned = self._by_owner()[0].sum(0) * (self.moves and not several)
        return sum(geometry.widths) * tokens(self.queries) + geometry.widths[1] * owned

    @functools.cached_property
    def _held(self) -> list[list[int]]:
        """How many queries, and how many keys, each rank owns of one sample."""
        return [counts.sum(0).tolist() for counts in self._by_owner()]

    def _by_owner(self) -> list[Tensor]:
        """For the queries and for the keys, how many go `[from, to]`."""
        shape = -1, self.geometry.ranks
        return [side.counts.unflatten(1, shape).sum(1) for side in (self.queries, self.keys)]


def _by_group(values: Tensor, group: Tensor, groups: int, end: str) -> Tensor:
    return values.new_zeros(groups).scatter_reduce_(0, group, values, end, include_self=False)


def _owners(geometry: Geometry, work: Tensor) -> Tensor:
    grid, members = geometry.grid, geometry.members(geometry.grid)
    shape = [n if axis == grid.axis else 1 for axis, n in enumerate(grid.shape)]
    along = grid.in_memory_order(torch.arange(shape[grid.axis], device="cpu").view(shape))
    line = _by_group(along, members.group, len(work), "amin").argsort(stable=True)

    # Where a cut would move nothing, if groups did not cross it: after as many tokens as the
    # shards before it have.
    sizes = members.sizes[line]
    ends = torch.tensor(grid.shard_tokens, device="cpu").cumsum(0)[:-1]
    natural = torch.searchsorted(2 * sizes.cumsum(0) - sizes, 2 * ends, right=True)
    cuts = _cuts([0.0, *work[line].cumsum(0).tolist()], natural.tolist())
    counts = torch.tensor(cuts, device="cpu").diff()
    return torch.empty_like(line).index_copy_(0, line, torch.repeat_interleave(counts))


def _cuts(before: Sequence[float], natural: Sequence[int]) -> list[int]:
    """Cuts as near to the `natural` ones as balance allows. `before[i]` is the work up to i."""
    end = len(before) - 1

    def earliest(most: float) -> list[int]:
        """The earliest that each cut can lie, if every later rank takes work up to `most`."""
        cuts = [end]
        for _ in range(len(natural) + 1):
            cuts.append(bisect.bisect_left(before, before[cuts[-1]] - most))
        return cuts[::-1]

    low, most = 0.0, before[end]
    for _ in range(30):
        middle = (low + most) / 2
        low, most = (low, middle) if earliest(middle)[0] == 0 else (middle, most)
    most *= SLACK
    cuts = [0]
    for wanted, least in zip(natural, itertools.islice(earliest(most), 1, None), strict=False):
        latest = bisect.bisect_right(before, before[cuts[-1]] + most) - 1
        cuts.append(max(cuts[-1], least, min(wanted, latest)))
    return [*cuts, end]


def _cut_evenly(work: Tensor, owner: Tensor, parts: int) -> Tensor:
    """Each group's part, when every owner's groups are cut into `parts` of about equal work."""
    part = torch.zeros_like(owner)
    for own in owner.argsort(stable=True).split(torch.bincount(owner).tolist() or [0]):
        ends = work[own].cumsum(0)  # not `sum`, whose rounding depends on the rank's threads
        count = min(parts, len(own))  # so owners with few groups share the first chunks
        part[own] = ((ends - work[own] / 2) * count / ends[-1:]).long().clamp(max=count - 1)
    return part
