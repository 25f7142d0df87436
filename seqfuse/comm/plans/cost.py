"""The cost model: how long a plan's forward pass would take on a link."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from seqfuse.comm.links import Link
from seqfuse.comm.plans.plan import Plan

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


def cheapest(costs: Mapping[str, Cost]) -> str:
    """Of the plans that are about the fastest, the one that sends least."""
    best = min(each.seconds for each in costs.values())
    tied = (n for n, c in costs.items() if c.seconds <= best * (TIE if any(c.sent) else SILENT_TIE))
    return min(tied, key=lambda name: sum(costs[name].sent))


def cost(plan: Plan, link: Link) -> Cost:
    """The modelled forward pass: the slower of compute and transfer, and a chunk of the faster."""
    geometry, traffic, work = plan.geometry, plan.traffic(), plan.work()
    size = geometry.samples * geometry.itemsize
    sent = [(elements * size).fill_diagonal_(0) for elements in traffic[:3]]
    dispatch, combine, around = (
        int(torch.maximum(t.sum(0), t.sum(1)).max()) / (link.bandwidth * 1e9) for t in sent
    )
    latency = link.latency * 1e-6
    trip = dispatch + combine + traffic.all_to_alls * (2 if geometry.widths else 4) * latency
    compute = (float(work.flops.max()) + MERGE_FLOPS * work.merged) / (link.tflops * 1e12)
    compute += work.ring_steps * STEP_LATENCIES * latency
    around += max(0, work.ring_steps - work.chunks) * latency
    seconds = compute + trip + around
    if work.overlap:
        seconds = max(compute, trip + around) + min(compute, trip) / work.chunks
    by_rank = torch.stack(sent).sum((0, 2))
    return Cost(tuple(by_rank.tolist()), tuple(work.flops.tolist()), work.chunks, seconds)
