"""One rank's tables under `halo`: what it sends, and the walks of its three passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.comm.plans.halo import HaloPlan
from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.patterns import numbers_in_memory
from seqfuse.layout.shards import SHARD
from seqfuse.layout.sparse.walk import SparseWalk


@dataclass(frozen=True, eq=False)
class HaloRoute:
    """A walk is None if it has no query, or no key."""

    rows: Tensor  # of this rank's tokens, in the memory order of the whole sequence
    leaving: Tensor  # its rows of keys, by the rank that they go to
    sent: list[int]
    received: list[int]
    ends: Tensor  # its rows of global tokens
    inner: SparseWalk | None  # from its own queries to its own keys
    outer: SparseWalk | None  # from its own queries to the received keys
    of_ends: SparseWalk | None  # from the global queries alone to its share of the keys

    @property
    def nbytes(self) -> int:
        walks = self.inner, self.outer, self.of_ends
        return self.rows.nbytes + self.leaving.nbytes + sum(w.nbytes for w in walks if w)

    def exchange(self, home: Tensor, away: Tensor, width: int) -> Exchange:
        """Brings `width` elements of each key from `home`, where they lie as `leaving`."""
        sent, received = ([n * width for n in counts] for counts in (self.sent, self.received))
        return Exchange(home.view(-1), away.view(-1), sent, received)


@cached
def halo_route(plan: HaloPlan, rank: int, device: torch.device) -> HaloRoute:
    geometry, pad = plan.geometry, torch.nn.functional.pad
    ends, grids = geometry.replicated, (geometry.grid, geometry.key_grid)
    rows, key_rows = (_rows(grid.own_rows(rank, ends)) for grid in grids)
    in_memory = numbers_in_memory(geometry.key_grid)
    queries, keys = numbers_in_memory(geometry.grid)[rows], in_memory[key_rows]
    is_end = ~pad(torch.ones(len(rows) - sum(ends), dtype=torch.bool, device="cpu"), ends)

    def seen_by(other: int) -> Tensor:
        """By number. Each rank gives only itself the global keys."""
        seen = plan.shards.halo(other).seen
        return pad(seen, ends, value=other == rank and bool(seen.any()))

    sent, received = plan.counts[rank].tolist(), plan.counts[:, rank].tolist()
    leaving = [seen_by(other)[keys].nonzero()[:, 0] for other, count in enumerate(sent) if count]
    own_halo, arriving = seen_by(rank), []
    for source, count in enumerate(received):
        if count:
            theirs = keys if source == rank else in_memory[grids[1].own_rows(source, ends)[SHARD]]
            arriving.append(theirs[own_halo[theirs]])

    def walk(own: Tensor, others: Tensor) -> SparseWalk | None:
        if not ((own >= 0).any() and (others >= 0).any()):
            return None
        return geometry.pattern.among(*grids, own, others, device)

    is_outer, none = pad(plan.shards.halo(rank).outer, ends)[queries], rows[:0]
    shared_keys = keys.masked_fill(is_end, -1) if rank and any(ends) else keys  # counted once
    return HaloRoute(
        lasting(rows, device),
        lasting(torch.cat([none, *leaving]), device),
        sent,
        received,
        lasting(is_end.nonzero()[:, 0], device),
        walk(queries.masked_fill(is_outer | is_end, -1), keys),
        walk(queries.masked_fill(~is_outer, -1), torch.cat([none, *arriving])),
        walk(queries[is_end], shared_keys),
    )


def _rows(parts: Sequence[slice]) -> Tensor:
    return torch.cat([torch.arange(rows.start, rows.stop, device="cpu") for rows in parts])
