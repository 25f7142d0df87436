"""Counts matmul FLOPs and exchanges, inside our ops too, where `FlopCounterMode` sees nothing."""

import contextlib
import math
from dataclasses import dataclass, field

import torch

from tests.support.traffic import exchanges

FACTORS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}


@dataclass
class Work:
    flops: int = 0
    attention_backwards: int = 0  # calls of PyTorch's fused kernel
    sent: list = field(default_factory=list)  # each exchange's elements for each rank

    def __add__(self, other):
        return Work(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def totals(self):
        return self.flops, self.attention_backwards, len(self.sent), sum(map(sum, self.sent))


@contextlib.contextmanager
def counted():
    """Yields a `Work`, which is complete once the block ends."""
    work = Work()
    with (
        exchanges(lambda group, counts: work.sent.append(counts)),
        torch.autograd.profiler.profile(record_shapes=True) as profile,
    ):
        yield work
    for event in profile.kineto_results.events():
        name = event.name()
        if name in FACTORS:
            a, b = event.shapes()[FACTORS[name] :][:2]
            work.flops += 2 * math.prod(a) * b[-1]
        work.attention_backwards += "_scaled_dot_product" in name and name.endswith("_backward")
