"""Attention over all keys, from attention over parts of them, in at least float32."""

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.spec import Spec
from seqfuse.ops.backends.base import Attended, Backend, RunningSoftmax, relative_weight

LARGEST_LOGARITHM = 16  # of a part's number of keys


class Merge:
    """A running softmax over the parts' log-sum-exps. `like` is `[B, queries, heads, D]`."""

    def __init__(self, like: Tensor, backend: Backend) -> None:
        weighted = like.new_zeros(like.shape, dtype=wide(like.dtype))
        row_max = weighted.new_full(like.shape[:3], -torch.inf)
        self.running = RunningSoftmax(weighted, row_max, torch.zeros_like(row_max))
        self.backend = backend

    def add(self, rows: slice, part: Attended, spec: Spec) -> None:
        running = self.running
        if part.lse.shape != running.row_max.shape:
            running = RunningSoftmax(*(tensor[:, rows] for tensor in running))
        self.backend.merge(running, part, _lost_factors(part.lse, spec))

    def finish(self, result: Attended, excess: Tensor) -> None:
        """Fills `result`, and `excess` with the parts' summed weights relative to its log-sum-exp.

        That sum is 1, unless a large bias has left the log-sum-exp no digits for it.
        """
        weighted, row_max, row_sum = self.running
        total = row_sum.clamp(min=1)  # 0 for a query without keys
        torch.div(weighted, total[..., None], out=result.out)
        torch.add(row_max, total.log(), out=result.lse)
        torch.mul(total, relative_weight(row_max, result.lse), out=excess)
        excess.masked_fill_(row_sum == 0, 1)


def weight_of(lse: Tensor, reference: Tensor, spec: Spec) -> Tensor:
    """A part's weight, relative to `reference`."""
    weight, factors = relative_weight(lse, reference), _lost_factors(lse, spec)
    return weight if factors is None else weight * factors


def _lost_factors(lse: Tensor, spec: Spec) -> Tensor | None:
    """What each row of a part weighs beyond its log-sum-exp; None if that is 1 everywhere.

    In a row that a bias masks with -1e9, all scores round to one value, and so does their
    log-sum-exp. There a part weighs as much as it has keys, as on one device.
    """
    if spec.bias is None:
        return None
    keys = torch.full((1, 1), spec.key_groups.longest, device=lse.device)
    if spec.key_ranges is not None:
        keys = spec.key_ranges.lengths[:, None]
    if spec.walk.causal:
        keys = keys.minimum(torch.arange(1, lse.shape[1] + 1, device=lse.device))
    return torch.where(lse + LARGEST_LOGARITHM == lse, keys[..., None], 1).to(lse.dtype)
