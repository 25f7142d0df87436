"""The masks of a batch of groups, where a token is numbered by its place in its group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.dropout import keep_mask
from seqfuse.layout.spec import Spec, SpecGrads, part
from seqfuse.ops.backends.pytorch.blockwise import Block
from seqfuse.ops.backends.pytorch.group_batches import Rows


@dataclass(frozen=True)
class GroupMasks:
    spec: Spec
    rows: Rows  # the queries
    device: torch.device

    def apply(self, scores: Tensor, block: Block) -> Tensor:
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

    def kept(self, block: Block) -> Tensor | None:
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

    def add_gradients(self, sums: SpecGrads, ds: Tensor, block: Block) -> None:
        if sums.bias is not None:
            target = self._window(sums.bias, block)
            target += ds.sum_to_size(target.shape)

    def _window(self, bias: Tensor, block: Block) -> Tensor:
        """The block's part of `bias`. It comes without windows, so each group is a sample."""
        bias = part(bias, 0, self.rows.samples)
        for dim, index in enumerate((*block.of_queries, block.keys)):
            bias = part(bias, dim, index)
        return bias

    def _numbers(self, index: slice) -> Tensor:
        return torch.arange(index.start, index.stop, dtype=torch.int32, device=self.device)
