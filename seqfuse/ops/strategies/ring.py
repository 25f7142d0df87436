"""`ring` and its hybrids: as `heads`, but each chunk's keys circulate among Ulysses groups."""

from seqfuse.comm.executor import Step
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops.backends.base import Cotangents
from seqfuse.ops.projections import QKV
from seqfuse.ops.strategies.heads import ChunkWork, Heads
from seqfuse.ops.strategies.ring_pass import RingBackward, RingForward


class Ring(Heads):
    """With groups of one rank the first exchange moves nothing, unless it must balance a mask."""

    def _attend(self, work: ChunkWork) -> list[Step]:
        ring = RingForward(self.plan, self.rank, self.backend, work.spec, work.inputs)
        (excess,) = work.statistics
        return ring.steps_for(work.result, excess, work.stream)

    def _attend_backward(
        self, work: ChunkWork, cotangents: Cotangents, grads: QKV, sums: SpecGrads
    ) -> list[Step]:
        ring = RingBackward(self.plan, self.rank, self.backend, work.spec, work.inputs)
        (excess,) = work.statistics
        return ring.steps_for(work.result, excess, cotangents, grads, sums, work.stream)
