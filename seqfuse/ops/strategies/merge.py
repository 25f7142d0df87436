"""Attention over all keys, from attention over parts of them, in at least float32."""

import torch
from torch import Tensor

from seqfuse.layout.spec import Spec, wide
from seqfuse.ops.backends.base import Attended

LARGEST_LOGARITHM = 16  # of a part's number of keys


class Merge:
    """A running softmax over the parts' log-sum-exps. `like` is `[B, queries, heads, D]`."""

    def __init__(self, like: Tensor) -> None:
        self.sum = like.new_zeros(like.shape, dtype=wide(like.dtype))
        self.total = self.sum.new_zeros(like.shape[:3])
        self.top = torch.full_like(self.total, -torch.inf)

    def add(self, rows: slice, part: Attended, spec: Spec) -> None:
        top = torch.maximum(self.top[:, rows], part.lse)
        decay, weight = _relative(self.top[:, rows], top), weight_of(part.lse, top, spec)
        self.sum[:, rows].mul_(decay[..., None]).addcmul_(part.out, weight[..., None])
        self.total[:, rows].mul_(decay).add_(weight)
        self.top[:, rows] = top

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the log-sum-exp, and the parts' summed weights relative to that.

        The last is 1, unless a large bias has left the log-sum-exp no digits for it.
        """
        total = self.total.clamp(min=1)  # 0 for a query without keys
        lse = self.top + total.log()
        excess = (total * _relative(self.top, lse)).masked_fill_(self.total == 0, 1)
        return self.sum.div_(total[..., None]), lse, excess


def weight_of(lse: Tensor, reference: Tensor, spec: Spec) -> Tensor:
    """A part's weight, relative to `reference`.

    In a row that a bias masks with -1e9, all scores round to one value, and so does their
    log-sum-exp. There a part weighs as much as it has keys, as on one device.
    """
    weight = _relative(lse, reference)
    if spec.bias is None:
        return weight
    keys = torch.full((1, 1), spec.key_groups.longest, device=lse.device)
    if spec.key_ranges is not None:
        keys = spec.key_ranges.lengths[:, None]
    if spec.causal:
        keys = keys.minimum(torch.arange(1, lse.shape[1] + 1, device=lse.device))
    return weight * torch.where(lse + LARGEST_LOGARITHM == lse, keys[..., None], 1)


def _relative(lse: Tensor, reference: Tensor) -> Tensor:
    return (lse - reference.masked_fill(reference == -torch.inf, 0)).exp_()
