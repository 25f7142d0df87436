"""Plans by name, what each would cost in one forward pass, and the one that `auto` takes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.geometry import Geometry, pairs_before
from seqfuse.comm.group import team_size
from seqfuse.comm.heads_plan import HeadsPlan, heads_on_rank, plan_heads
from seqfuse.comm.links import Link
from seqfuse.comm.windows_plan import WindowsPlan, plan_windows
from seqfuse.layout.cache import cached

Plan = HeadsPlan | WindowsPlan

# Merging one element of a ring's result moves 18 bytes. In that time a GPU does this many FLOPs.
MERGE_FLOPS = 3600
# A step of a ring launches a dozen small kernels, which take about as long as this many exchanges.
STEP_LATENCIES = 2
# The model is no more exact than this, and other traffic shares the link.
TIE = 1.05
# A plan that sends nothing ties sooner: it is only as unbalanced as the rest of the model.
SILENT_TIE = 1.5


class Cost(NamedTuple):
    sent: tuple[int, ...]  # bytes that leave each rank
    flops: tuple[float, ...]  # of each rank
    chunks: int
    seconds: float

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean."""
        return max(self.flops) * len(self.flops) / sum(self.flops) if any(self.flops) else 1.0


@cached
def plan_for(geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Plan:
    name = choose(geometry, chunks, link) if strategy == "auto" else strategy
    return make_plan(geometry, name, chunks, link)


def make_plan(geometry: Geometry, strategy: str, chunks: int | None, link: Link) -> Plan:
    """Not cached, so that a plan that is only weighed does not push out one that runs."""
    if strategy == "windows":
        return plan_windows(geometry, chunks, link)
    return plan_heads(geometry, team_size(strategy, geometry.ranks), chunks, link)


def choose(geometry: Geometry, chunks: int | None, link: Link) -> str:
    """The `cheapest` of the `candidates`."""
    names = candidates(geometry)
    if len(names) == 1:
        return names[0]
    return cheapest({name: cost(make_plan(geometry, name, chunks, link), link) for name in names})


def cheapest(costs: Mapping[str, Cost]) -> str:
    """Of the plans that are about the fastest, the one that sends least."""
    best = min(each.seconds for each in costs.values())
    tied = (n for n, c in costs.items() if c.seconds <= best * (TIE if any(c.sent) else SILENT_TIE))
    return min(tied, key=lambda name: sum(costs[name].sent))


def candidates(geometry: Geometry) -> list[str]:
    """`windows` needs several groups. A ring sends twice as much in backward, and rounds partial
    results, so it is considered only when the heads do not divide."""
    names = ["heads"]
    if geometry.window is not None and len(geometry.members(geometry.grid).sizes) > 1:
        names.insert(0, "windows")
    return names + rings(geometry) if geometry.key_heads % geometry.ranks else names


def rings(geometry: Geometry) -> list[str]:
    """The hybrids in which every rank has a head, and the plain ring."""
    ranks = geometry.ranks
    teams = [team for team in range(min(ranks - 1, geometry.key_heads), 1, -1) if ranks % team == 0]
    return [*(f"heads{team}xring{ranks // team}" for team in teams), "ring"]


def cost(plan: Plan, link: Link) -> Cost:
    """The slower of compute and transfer, and one chunk's worth of the faster."""
    geometry, ranks = plan.geometry, plan.geometry.ranks
    circulating, steps, merging = _zeros(ranks, ranks), 0, 0.0
    if isinstance(plan, WindowsPlan):
        chunks, trips = len(plan.travels), sum(plan.travels)
        there, back = _windows_traffic(plan)
        flops = torch.tensor(plan.flops, dtype=torch.float64, device="cpu")
    else:
        chunks, trips = len(plan.chunks), len(plan.chunks) * plan.moves
        there, back, circulating = _heads_traffic(plan)
        flops, merged = _heads_work(plan)
        if plan.ring.teams > 1:
            steps = chunks * plan.ring.teams
            merging = MERGE_FLOPS * plan.ring.teams * merged / (link.tflops * 1e12)

    size = geometry.samples * geometry.itemsize
    traffic = [(elements * size).fill_diagonal_(0) for elements in (there, back, circulating)]
    outward, homeward, around = (
        int(torch.maximum(t.sum(0), t.sum(1)).max()) / (link.bandwidth * 1e9) for t in traffic
    )
    latency = link.latency * 1e-6
    trip = outward + homeward + trips * (2 if geometry.widths else 4) * latency
    compute = float(flops.max()) / (link.tflops * 1e12) + merging + steps * STEP_LATENCIES * latency
    around += max(0, steps - chunks) * latency
    if isinstance(plan, HeadsPlan) and not plan.overlap:
        seconds = compute + trip + around
    else:
        seconds = max(compute, trip + around) + min(compute, trip) / chunks
    sent = torch.stack(traffic).sum((0, 2))
    return Cost(tuple(sent.tolist()), tuple(flops.tolist()), chunks, seconds)


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64, device="cpu")


def _windows_traffic(plan: WindowsPlan) -> tuple[Tensor, Tensor]:
    """Elements per sample `[from, to]`, on the way out and on the way back."""
    geometry = plan.geometry
    queries, keys = (
        deal.counts.unflatten(1, (-1, geometry.ranks)).sum(1) for deal in (plan.queries, plan.keys)
    )
    if geometry.widths:
        return queries * geometry.widths[0], queries.T * geometry.widths[1]
    queries = queries * geometry.heads * geometry.head_dim
    return queries + 2 * keys * geometry.key_heads * geometry.head_dim, queries.T


def _heads_of_ranks(plan: HeadsPlan) -> Tensor:
    counts = [heads_on_rank(plan.geometry.key_heads, seat, plan.team) for seat in range(plan.team)]
    return torch.tensor(counts * plan.ring.teams, device="cpu")


def _heads_traffic(plan: HeadsPlan) -> tuple[Tensor, Tensor, Tensor]:
    """Elements per sample `[from, to]`: on the way out, on the way back, and round the ring."""
    geometry, ring = plan.geometry, plan.ring
    width = _heads_of_ranks(plan) * geometry.head_dim
    queries, keys = (
        side.deal.counts.repeat_interleave(plan.team, 1) * width
        for side in (ring.queries, ring.keys)
    )
    queries *= geometry.heads // geometry.key_heads
    circulating = 2 * torch.kron(ring.all_needed(), width[: plan.team].diag())
    return queries + 2 * keys, queries.T, circulating


def _heads_work(plan: HeadsPlan) -> tuple[Tensor, float]:
    """Each rank's FLOPs, and the most elements of attention's output on one rank."""
    geometry, ring = plan.geometry, plan.ring
    if ring.teams == 1:
        pairs = geometry.pairs().sum(0, keepdim=True)
    else:
        keys = geometry.members(geometry.key_grid).sizes.unique_consecutive().double()
        rows = [(team, *s) for team, own in enumerate(ring.queries.segments) for s in own]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").view(len(rows), 7)
        team, _, count, size, first, run, _ = table.T
        before, after = (
            pairs_before(end.double(), keys[run], geometry.causal) for end in (first, first + size)
        )
        pairs = keys.new_zeros(ring.teams).index_add_(0, team, count * (after - before))
    share = _heads_of_ranks(plan).double() / geometry.key_heads
    tokens = ring.queries.deal.counts
    flops = tokens.sum(1).double() * geometry.flops_per_token
    flops += pairs.repeat_interleave(plan.team) * share * geometry.flops_per_pair
    most = float((tokens.sum(0).repeat_interleave(plan.team) * share).max())
    return flops, most * geometry.samples * geometry.heads * geometry.head_dim
