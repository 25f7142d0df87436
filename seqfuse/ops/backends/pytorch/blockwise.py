"""Softmax attention in torch ops, one block of queries at a time, with a written backward.

It does what PyTorch's fused kernels cannot: our dropout mask, a bias and its gradient, and a
gradient on the log-sum-exp. A block has whole rows of scores, so nothing is rescaled or merged,
and backward recomputes the same softmax.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.dropout import keep_mask, keep_scale
from seqfuse.layout.spec import Spec, part
from seqfuse.ops.backends.base import Attended
from seqfuse.ops.backends.pytorch.group_batches import GroupBatch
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


class Blockwise:
    """Attention of one batch. Query heads that share a key head are stacked as more rows."""

    features = frozenset({"causal", "grouped heads", "bias", "dropout_p", "softcap"})

    def __init__(self, inputs: QKV, spec: Spec, batch: GroupBatch) -> None:
        self.q, self.k, self.v = (t.to(wide(t.dtype)).contiguous() for t in inputs)
        self.spec, self.rows = spec, batch.queries
        self.q_per_kv = self.q.shape[1] // self.k.shape[1]

    def forward(self) -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(self.q), self.q.new_empty(self.q.shape[:3])
        for block in self._blocks():
            p, lse[block.of_queries] = self._softmax(self._masked(self._scores(block), block))
            p = self._dropped(p, self._kept(block))
            out[block.of_queries] = self._apart(self._stacked(p) @ self.v[block.of_keys])
        return out, lse

    def backward(
        self, result: Attended | None, dout: Tensor, dlse: Tensor | None, dbias: Tensor | None
    ) -> QKV:
        """dq, dk and dv. If these are only some of the keys, `result` is the one over all."""
        dq, dk, dv = torch.empty_like(self.q), torch.zeros_like(self.k), torch.zeros_like(self.v)
        for block in self._blocks():
            scores = self._scores(block)
            slope = self._slope(scores)
            scores = self._masked(scores, block)
            if result is None:
                p = self._softmax(scores)[0]
            else:
                p = _weights(scores, result.lse[block.of_queries][..., None])
            kept = self._kept(block)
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
            if dbias is not None:
                target = self._window(dbias, block)
                target += ds.sum_to_size(target.shape)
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

    def _masked(self, scores: Tensor, block: Block) -> Tensor:
        """`scores` with the bias added and -inf for hidden keys, in place."""
        if self.spec.bias is not None:
            bias = self._window(self.spec.bias, block)
            if bias.dtype == torch.bool:
                scores.masked_fill_(~bias, -torch.inf)
            else:
                scores.add_(bias)
        if (ranges := self.spec.key_ranges) is not None and ranges.known is None:
            lengths = ranges.lengths[self.rows.samples][block.batch, None, None, None]
            scores.masked_fill_(self._numbers(block.keys) >= lengths, -torch.inf)
        if (hidden := self.spec.walk.hidden(block.queries, block.keys, scores.device)) is not None:
            scores.masked_fill_(hidden, -torch.inf)
        return scores

    def _kept(self, block: Block) -> Tensor | None:
        dropout, rows = self.spec.dropout, self.rows
        if dropout is None:
            return None
        n = self._numbers(block.batch)[:, None, None, None]
        sample = rows.samples.start + n // rows.count
        head = dropout.first_head + self._numbers(block.heads)[:, None, None]
        query = rows.start + n % rows.count * rows.size + self._numbers(block.queries)[:, None]
        query = query if dropout.entries is None else dropout.entries[query]
        key = dropout.first_key + self._numbers(block.keys)
        return keep_mask(dropout.seed, dropout.p, sample, head, query, key)

    def _dropped(self, x: Tensor, kept: Tensor | None) -> Tensor:
        if kept is None or self.spec.dropout is None:
            return x
        return (x * kept).mul_(keep_scale(self.spec.dropout.p))

    def _window(self, bias: Tensor, block: Block) -> Tensor:
        """The block's part of `bias`. It comes without windows, so each group is a sample."""
        bias = part(bias, 0, self.rows.samples)
        for dim, index in enumerate((*block.of_queries, block.keys)):
            bias = part(bias, dim, index)
        return bias

    def _numbers(self, index: slice) -> Tensor:
        return torch.arange(index.start, index.stop, dtype=torch.int32, device=self.q.device)

    def _stacked(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.q_per_kv)).flatten(2, 3)

    def _apart(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.q_per_kv, -1)).flatten(1, 2)


def _weights(scores: Tensor, row_max: Tensor) -> Tensor:
    return scores.sub_(row_max.masked_fill(row_max == -torch.inf, 0)).exp_()
