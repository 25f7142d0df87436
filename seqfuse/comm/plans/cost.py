"""The cost model: how long a plan's forward pass would take on a link."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.links import Link, Nodes
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import Plan, Traffic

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


def cost(plan: Plan, link: Link, nodes: Nodes | None = None) -> Cost:
    """The modelled forward pass: the slower of compute and transfer, and a chunk of the faster.

    With `nodes`, `link` joins only the ranks of one node.
    """
    geometry, traffic, work = plan.geometry, plan.traffic(), plan.work()
    sent = _travelling(traffic, geometry)
    dispatch, combine, circle = (_exchange(each, link, nodes) for each in sent)
    # A layer dispatches q, k and v in one message, and `attention` in three.
    waits = (1 if geometry.widths else 3) * dispatch.latency + combine.latency
    trip = dispatch.seconds + combine.seconds + traffic.all_to_alls * waits
    compute = (float(work.flops.max()) + MERGE_FLOPS * work.merged) / (link.tflops * 1e12)
    compute += work.ring_steps * STEP_LATENCIES * (link.latency * 1e-6)
    around = circle.seconds + max(0, work.ring_steps - work.chunks) * circle.latency
    seconds = compute + trip + around
    if work.overlap:
        seconds = max(compute, trip + around) + min(compute, trip) / work.chunks
    by_rank = torch.stack(sent).sum((0, 2))
    return Cost(tuple(by_rank.tolist()), tuple(work.flops.tolist()), work.chunks, seconds)


def sent_off_node(plan: Plan, nodes: Nodes) -> list[int]:
    """The bytes that each rank sends to other nodes in one forward pass."""
    sent = torch.stack(_travelling(plan.traffic(), plan.geometry)).sum(0)
    return (sent * nodes.apart(len(sent))).sum(1).tolist()


def _travelling(traffic: Traffic, geometry: Geometry) -> list[Tensor]:
    """The bytes that are dispatched, combined and circulated, each as `[from, to]`."""
    size = geometry.samples * geometry.itemsize
    return [(elements * size).fill_diagonal_(0) for elements in traffic[:3]]


class _Exchange(NamedTuple):
    seconds: float  # for all its bytes
    latency: float  # in seconds, for each of its messages


def _exchange(sent: Tensor, link: Link, nodes: Nodes | None) -> _Exchange:
    """It lasts until the busiest rank has sent, or received, each byte over that pair's link."""
    levels = [(sent, link)]
    if nodes is not None and (far := sent * nodes.apart(len(sent))).any():
        near = sent - far
        levels = [(far, nodes.link), *([(near, link)] if near.any() else [])]
    busy = [
        torch.stack([part.sum(0), part.sum(1)]).double() / (own.bandwidth * 1e9)
        for part, own in levels
    ]
    latency = max(own.latency for _, own in levels)
    return _Exchange(float(torch.stack(busy).sum(0).max()), latency * 1e-6)
