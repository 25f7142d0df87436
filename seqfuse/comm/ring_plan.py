"""Which team of a ring holds which tokens, and which of them meet.

Every group is cut into pieces of consecutive places. A team holds one piece of each group, or
under a causal mask an early and a late one (zigzag), which gives all teams the same work.
Very short windows are dealt out whole instead.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.deal import Deal, sources
from seqfuse.comm.geometry import Geometry
from seqfuse.layout.groups import runs_of
from seqfuse.layout.shards import Grid

# In a shorter window, the rounding of its few partial results would show in the gradients.
SHORTEST_CUT = 16
# The piece of a group that is not cut. It comes after all others, and never travels.
WHOLE = 1 << 30


class Segment(NamedTuple):
    """`size` places from `first` on, of each of `groups` equal groups, from a team's `row` on."""

    row: int
    groups: int
    size: int
    first: int
    run: int
    piece: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.groups * self.size)

    @property
    def places(self) -> slice:
        return slice(self.first, self.first + self.size)


class Meeting(NamedTuple):
    """One call of attention. A causal one begins on the diagonal."""

    queries: Segment
    keys: Segment
    causal: bool


@dataclass(frozen=True, eq=False)
class Pieces:
    """The queries or the keys."""

    deal: Deal  # to teams
    segments: tuple[tuple[Segment, ...], ...]  # of each team, none of them empty
    order: Tensor | None  # [tokens]: sorts a team's rows into its segments; None if they are

    @property
    def nbytes(self) -> int:
        return self.deal.nbytes + (0 if self.order is None else self.order.nbytes)


@dataclass(frozen=True, eq=False)
class RingPlan:
    queries: Pieces
    keys: Pieces
    causal: bool

    @property
    def teams(self) -> int:
        return len(self.queries.segments)

    def meetings(self, team: int, other: int) -> Iterator[Meeting]:
        """Of the queries of `team` with the keys of `other`."""
        for queries, keys in itertools.product(
            self.queries.segments[team], self.keys.segments[other]
        ):
            if queries.run != keys.run or (keys.piece == WHOLE and other != team):
                continue
            if keys.piece <= queries.piece or not self.causal:
                yield Meeting(queries, keys, self.causal and keys.piece == queries.piece)

    def needed(self, team: int, other: int) -> int:
        """How many of the first keys of `other` travel to `team`."""
        last = self._last_piece(team)
        return max((k.rows.stop for k in self.keys.segments[other] if k.piece <= last), default=0)

    def all_needed(self) -> Tensor:
        """`needed` of every pair, as `[other, team]`."""
        last = torch.tensor([self._last_piece(team) for team in range(self.teams)], device="cpu")
        table = last.new_zeros(self.teams, self.teams)
        for row, segments in zip(table, self.keys.segments, strict=True):
            for piece, end in {keys.piece: keys.rows.stop for keys in segments}.items():
                row.masked_fill_(last >= piece, end)  # pieces ascend
        return table

    def _last_piece(self, team: int) -> int:
        """Of the keys that the queries of `team` see."""
        own = [queries.piece for queries in self.queries.segments[team] if queries.piece != WHOLE]
        return -1 if not own else own[-1] if self.causal else WHOLE - 1


def plan_ring(geometry: Geometry, teams: int) -> RingPlan:
    grids = dict.fromkeys([geometry.grid, geometry.key_grid])
    in_order = not geometry.numbered or all(grid.row_major for grid in grids)
    if teams == 1 or (geometry.window is None and not geometry.causal and in_order):
        sides = [_as_sharded(grid, teams) for grid in grids]
    else:
        sides = [_cut(geometry, grid, teams) for grid in grids]
    return RingPlan(sides[0], sides[-1], geometry.causal)


def _as_sharded(grid: Grid, teams: int) -> Pieces:
    """A team's piece is what its ranks hold, so no token leaves its team."""
    deal = Deal.of(grid, sources(grid) // (len(grid.shards) // teams), teams)
    sizes = deal.counts.sum(0).tolist()
    segments = tuple(
        (Segment(0, 1, size, end - size, 0, team),) if size else ()
        for team, (size, end) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True))
    )
    return Pieces(deal, segments, None)


def _cut(geometry: Geometry, grid: Grid, teams: int) -> Pieces:
    members, pieces = geometry.members(grid), 2 * teams if geometry.causal else teams
    # Causal keys are cut where the queries are. Those beyond the last query join the last piece.
    spans = (geometry.members(geometry.grid) if geometry.causal else members).sizes.clamp(min=1)
    place = members.entry - (members.sizes.cumsum(0) - members.sizes)[members.group]
    piece = (((place + 1) * pieces - 1) // spans[members.group]).clamp(max=pieces - 1)
    whole = (members.sizes < SHORTEST_CUT)[members.group] & (geometry.window is not None)
    team_of = torch.where(whole, members.group % teams, torch.minimum(piece, 2 * teams - 1 - piece))
    deal = Deal.of(grid, team_of, teams)

    runs = runs_of(members.sizes)
    lengths = [run.size for run in runs] if len(runs) > 1 else [int(spans[0])]
    starts = list(itertools.accumulate((run.count for run in runs), initial=0))
    cut = sum(run.size >= SHORTEST_CUT or geometry.window is None for run in runs)

    def segments(team: int) -> Iterator[Segment]:
        row = 0
        for own in (team, pieces - 1 - team)[: pieces // teams]:
            for number, (run, span) in enumerate(zip(runs[:cut], lengths, strict=False)):
                first = span * own // pieces
                end = run.size if own == pieces - 1 else min(run.size, span * (own + 1) // pieces)
                if end > first:
                    yield Segment(row, run.count, end - first, first, number, own)
                    row += run.count * (end - first)
        for number in range(cut, len(runs)):
            start, size = starts[number], runs[number].size
            count = len(range(start + (team - start) % teams, starts[number + 1], teams))
            if count * size:
                yield Segment(row, count, size, 0, number, WHOLE)
                row += count * size

    order = piece.masked_fill(whole, WHOLE) * grid.tokens + members.entry
    return Pieces(deal, tuple(tuple(segments(team)) for team in range(teams)), order)
