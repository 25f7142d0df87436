"""The global queries under `halo`, where no rank has all keys.

Each rank attends for them to its own keys. These parts go to every rank, and are merged by their
log-sum-exp. In backward a part is attention of its own, with cotangents from the chain rule.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqfuse.comm.executor import Exchange
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Backend, Cotangents, relative_weight
from seqfuse.ops.projections import QKV
from seqfuse.ops.strategies.merge import LARGEST_LOGARITHM


class GlobalQueries:
    """Without global tokens, every method does nothing.

    Args:
        spec: of this rank's part; None if it has no keys.
        rows: of the global tokens, among this rank's.
        part, weights: are saved for backward. The latter are the part's, in the merged result.
        shares: how many keys each rank's part has.
    """

    def __init__(
        self,
        backend: Backend,
        spec: Spec | None,
        rows: Tensor,
        part: Attended,
        weights: Tensor,
        rank: int,
        shares: Sequence[int],
    ) -> None:
        self.backend, self.spec, self.rows, self.rank = backend, spec, rows, rank
        self.part, self.weights, self.shares = part, weights, shares
        # For each rank, an output with its log-sum-exp as one more channel, or their cotangents.
        shape = len(shares), *weights.shape, part.out.shape[3] + 1
        self.going, self.coming = weights.new_empty(shape), weights.new_empty(shape)
        counts = [self.going[0].numel()] * len(shares)
        exchange = Exchange(self.going.view(-1), self.coming.view(-1), counts, counts)
        self.exchanges = [exchange] if len(rows) else []

    def attend(self, inputs: QKV) -> None:
        """Compute this rank's part, ready for `exchanges`."""
        if not self.exchanges:
            return
        if self.spec is None:
            self.part.clear()
        else:
            self.backend.attend((inputs[0][:, self.rows], *inputs[1:]), self.part, self.spec)
        self.going[..., :-1], self.going[..., -1] = self.part

    def merge(self, result: Attended) -> None:
        """Fill the global rows of `result`, with the same bits on every rank."""
        if not self.exchanges:
            return
        outs, lses = self.coming[..., :-1], self.coming[..., -1]
        row_max = lses.amax(0)
        weights = relative_weight(lses, row_max)
        # Where a large bias has left the log-sum-exp no digits, a part weighs as it has keys.
        for own, lse, keys in zip(weights, lses, self.shares, strict=True):
            own.mul_(torch.where(lse + LARGEST_LOGARITHM == lse, keys, 1))
        total = weights.sum(0).clamp_(min=1)  # 0 for a query without keys
        weights /= total
        self.weights.copy_(weights[self.rank])
        result.out[:, self.rows] = (outs * weights[..., None]).sum(0).to(result.out.dtype)
        result.lse[:, self.rows] = row_max + total.log()

    def offer(self, cotangents: Cotangents) -> None:
        """Make this rank's cotangents of the global rows ready for `exchanges`."""
        if self.exchanges:
            self.going[..., :-1] = cotangents.out[:, self.rows]
            self.going[..., -1] = 0 if cotangents.lse is None else cotangents.lse[:, self.rows]

    def differentiate(self, inputs: QKV, result: Attended, grads: QKV, sums: SpecGrads) -> None:
        """Fill the global rows of dq with this rank's part, and add to dk and dv."""
        if not self.exchanges or self.spec is None:
            return
        summed, (q, k, v) = self.coming.sum(0), inputs
        dout, dlse, weights = summed[..., :-1], summed[..., -1], self.weights
        dweights = (dout * (self.part.out.to(dout.dtype) - result.out[:, self.rows])).sum(-1)
        own = Cotangents((dout * weights[..., None]).to(q.dtype), weights * (dweights + dlse))
        seen = q[:, self.rows], k, v
        dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in seen)
        self.backend.attend_backward(seen, self.part, own, (dq, dk, dv), self.spec, sums)
        grads[0][:, self.rows] = dq
        grads[1].add_(dk)
        grads[2].add_(dv)
