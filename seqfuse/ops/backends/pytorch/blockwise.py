"""Softmax attention in torch ops, one block of queries at a time, with a written backward.

It does what PyTorch's fused kernels cannot: our dropout mask, a bias and its gradient, and a
gradient on the log-sum-exp. A block has whole rows of scores, so nothing is rescaled or merged,
and backward recomputes the same softmax.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.dropout import keep_scale
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended
from seqfuse.ops.projections import QKV

QUERIES = 128
SCORES_ON_CPU, SCORES_ON_GPU = 1 << 19, 1 << 25  # elements per block


@dataclass(frozen=True)
class Block:
    """Indices into tensors `[N, heads, L, D]`."""

    batch: slice
    heads: slice
    key_heads: slice
    queries: slice
    keys: slice

    @property
    def of_queries(self) -> tuple[slice, ...]:
        return self.batch, self.heads, self.queries

    @property
    def of_keys(self) -> tuple[slice, ...]:
        return self.batch, self.key_heads, self.keys


class Masks(Protocol):
    """What a batch's scores `[n, heads, queries, keys]` owe to which tokens they belong to."""

    def apply(self, scores: Tensor, block: Block) -> Tensor:
        """`scores` with the biases added and -inf for hidden keys, in place."""

    def kept(self, block: Block) -> Tensor | None:
        """The weights that dropout keeps, if there is any."""

    def add_gradients(self, sums: SpecGrads, ds: Tensor, block: Block) -> None:
        """Add the scores' gradient to those of the biases that are wanted."""


class Blockwise:
    """Attention of one batch. Query heads that share a key head are stacked as more rows."""

    features = frozenset({"causal", "grouped heads", "bias", "dropout_p", "softcap"})

    def __init__(self, inputs: QKV, spec: Spec, masks: Masks) -> None:
        self.q, self.k, self.v = (t.to(wide(t.dtype)).contiguous() for t in inputs)
        self.spec, self.masks = spec, masks
        self.q_per_kv = self.q.shape[1] // self.k.shape[1]

    def forward(self) -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(self.q), self.q.new_empty(self.q.shape[:3])
        for block in self._blocks():
            p, lse[block.of_queries] = self._softmax(self.masks.apply(self._scores(block), block))
            p = self._dropped(p, self.masks.kept(block))
            out[block.of_queries] = self._apart(self._stacked(p) @ self.v[block.of_keys])
        return out, lse

    def backward(
        self, result: Attended | None, dout: Tensor, dlse: Tensor | None, sums: SpecGrads
    ) -> QKV:
        """dq, dk and dv. If these are only some of the keys, `result` is the one over all."""
        dq, dk, dv = torch.empty_like(self.q), torch.zeros_like(self.k), torch.zeros_like(self.v)
        for block in self._blocks():
            scores = self._scores(block)
            slope = self._slope(scores)
            scores = self.masks.apply(scores, block)
            if result is None:
                p = self._softmax(scores)[0]
            else:
                p = _weights(scores, result.lse[block.of_queries][..., None])
            kept = self.masks.kept(block)
            do = self._stacked(dout[block.of_queries].to(p.dtype))
            dv[block.of_keys] += self._stacked(self._dropped(p, kept)).mT @ do
            dp = self._dropped(self._apart(do @ self.v[block.of_keys].mT), kept)
            delta = (p * dp).sum(-1)
            if result is not None:  # a row with all its weight here needs no rounded output
                over_all = (self._apart(do) * result.out[block.of_queries]).sum(-1)
                delta = delta.where(p.sum(-1) == 1, over_all)
            if dlse is not None:
                delta -= dlse[block.of_queries]
            ds = dp.sub_(delta[..., None]).mul_(p)
            self.masks.add_gradients(sums, ds, block)
            ds = self._stacked(ds if slope is None else ds.mul_(slope))
            dq[block.of_queries] = self._apart(ds @ self.k[block.of_keys])
            dk[block.of_keys] += ds.mT @ self._stacked(self.q[block.of_queries])
        return dq.mul_(self.spec.scale), dk.mul_(self.spec.scale), dv

    def _blocks(self) -> Iterator[Block]:
        batch, key_heads, keys, _ = self.k.shape
        length = self.q.shape[2]
        budget = SCORES_ON_CPU if self.q.device.type == "cpu" else SCORES_ON_GPU
        rows = min(length, QUERIES if self.q.device.type == "cpu" else 8 * QUERIES)
        units = max(1, budget // (rows * keys * self.q_per_kv))
        heads, together = min(units, key_heads), max(1, units // key_heads)
        starts = range(0, batch, together), range(0, key_heads, heads), range(0, length, rows)
        for n, h, first in itertools.product(*starts):
            last_head, end = min(h + heads, key_heads), min(first + rows, length)
            yield Block(
                slice(n, min(n + together, batch)),
                slice(h * self.q_per_kv, last_head * self.q_per_kv),
                slice(h, last_head),
                slice(first, end),
                self.spec.walk.keys_for(slice(first, end), keys),
            )

    def _softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The weights `[n, heads, queries, keys]` and the log-sum-exp. A row with no key is 0."""
        row_max = scores.amax(-1, keepdim=True)
        p = _weights(scores, row_max)
        row_sum = p.sum(-1, keepdim=True)  # at least 1, unless the row has no key
        return p.div_(row_sum.clamp(min=1)), (row_max + row_sum.log())[..., 0]

    def _scores(self, block: Block) -> Tensor:
        """`[n, heads, queries, keys]`, before the bias and the masks."""
        q = self._stacked(self.q[block.of_queries])
        scores = self._apart(q @ self.k[block.of_keys].mT).mul_(self.spec.scale)
        cap = self.spec.softcap
        return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)

    def _slope(self, scores: Tensor) -> Tensor | None:
        """The derivative of `_scores` by the scaled dot products; None if it is 1."""
        cap = self.spec.softcap
        return None if cap is None else 1 - (scores / cap).square_()

    def _dropped(self, x: Tensor, kept: Tensor | None) -> Tensor:
        if kept is None or self.spec.dropout is None:
            return x
        return (x * kept).mul_(keep_scale(self.spec.dropout.p))

    def _stacked(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.q_per_kv)).flatten(2, 3)

    def _apart(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.q_per_kv, -1)).flatten(1, 2)


def _weights(scores: Tensor, row_max: Tensor) -> Tensor:
    return scores.sub_(row_max.masked_fill(row_max == -torch.inf, 0)).exp_()
