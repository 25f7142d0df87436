"""Attention along a sparse walk in torch ops: gather a few tiles and their keys, attend, scatter.

q and k are normalised and rotated already. Results are collected token-major, with a last row that
takes whatever belongs to no token.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.sparse.walk import Gather, HeldTables, SparseWalk, tables_of
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.backends.base import Attended, Cotangents, too_coarse
from seqfuse.ops.backends.pytorch import sdpa
from seqfuse.ops.backends.pytorch.blockwise import Blockwise
from seqfuse.ops.backends.pytorch.gather_masks import GatherMasks
from seqfuse.ops.projections import QKV

KEYS_ON_CPU, KEYS_ON_GPU = 1 << 20, 1 << 26  # elements of k in one gather


def forward(inputs: QKV, result: Attended, spec: Spec) -> None:
    out, lse = _collector(result.out), _collector(result.lse).fill_(-torch.inf)
    for batch in _batches(inputs, spec):
        seen = batch.take(inputs)
        kernel = batch.fused_kernel(seen, backward=False)
        found = (kernel and kernel.forward(seen)) or batch.blockwise(seen).forward()
        for collector, values in zip((out, lse), found, strict=True):
            batch.put_queries(collector, values)
    for target, collector in zip(result, (out, lse), strict=True):
        _hand_over(collector, target, tables_of(_walk(spec).queries))


def backward(
    inputs: QKV, result: Attended, cotangents: Cotangents, grads: QKV, spec: Spec, sums: SpecGrads
) -> None:
    dq, (dk, dv) = _collector(grads[0]), (_collector(g, wide(g.dtype)) for g in grads[1:])
    fusable = cotangents.lse is None and not too_coarse(result)
    for batch in _batches(inputs, spec):
        seen, dout = batch.take(inputs), batch.take_cotangent(cotangents.out)
        if kernel := fusable and batch.fused_kernel(seen, backward=True):
            out, lse = map(batch.take_queries, result)
            found = kernel.backward(seen, out, lse.masked_fill(batch.no_query, torch.inf), dout)
        else:
            dlse = None if cotangents.lse is None else batch.take_cotangent(cotangents.lse)
            found = batch.blockwise(seen).backward(None, dout, dlse, sums)
        batch.put_queries(dq, found[0])
        batch.add_keys(dk, found[1])
        batch.add_keys(dv, found[2])
    queries, keys = tables_of(_walk(spec).queries), tables_of(_walk(spec).keys)
    for collector, target, held in zip((dq, dk, dv), grads, (queries, keys, keys), strict=True):
        _hand_over(collector, target, held)


class Batch:
    """One `Gather`. Its tensors are `[tiles, samples · heads, tokens, ...]`."""

    def __init__(self, gather: Gather, q: Tensor, spec: Spec) -> None:
        walk, (self.samples, _, self.heads, _) = _walk(spec), q.shape
        self.gather, self.spec = gather, spec
        keys, lengths = gather.keys.permute(2, 0, 1, 3), spec.key_ranges  # [tiles, B, heads, K]
        self.shared = keys.shape[1:3] == (1, 1)  # whether all samples and heads have the same keys
        absent = keys < 0 if gather.masked else None
        if lengths is not None:
            absent = (keys < 0) | (keys >= lengths.lengths[:, None, None])
        self.keys, self.absent = keys, absent
        self.rows = tables_of(walk.queries).rows[gather.queries]
        self.key_rows = tables_of(walk.keys).rows[keys]
        self.no_query = self.rows[:, None] < 0

    def take(self, inputs: QKV) -> QKV:
        q, k, v = inputs
        return self.take_queries(q), self._take_keys(k), self._take_keys(v)

    def take_queries(self, x: Tensor) -> Tensor:
        return _take(x, self.rows).flatten(1, 2)

    def take_cotangent(self, x: Tensor) -> Tensor:
        taken = self.take_queries(x)
        return taken.masked_fill_(self.no_query if x.dim() == 3 else self.no_query[..., None], 0)

    def put_queries(self, collector: Tensor, values: Tensor) -> None:
        by_token = values.transpose(1, 2).flatten(0, 1).to(collector.dtype)
        rows = self.rows.flatten().long() % len(collector)
        collector.flatten(1, 2).index_copy_(0, rows, by_token)

    def add_keys(self, collector: Tensor, values: Tensor) -> None:
        rows, values = self.key_rows.long() % len(collector), values.to(collector.dtype)
        if self.shared:
            by_token = values.transpose(1, 2).flatten(0, 1)
            collector.flatten(1, 2).index_add_(0, rows.flatten(), by_token)
        else:
            sample, head = self._sample_and_head(collector.shape[2])
            index = (rows * self.samples + sample) * collector.shape[2] + head
            collector.flatten(0, 2).index_add_(0, index.flatten(), values.flatten(0, 2))

    def fused_kernel(self, seen: QKV, backward: bool) -> sdpa.Kernel | None:
        """PyTorch's own kernel, if every pair counts as it is."""
        spec = self.spec
        changes = spec.bias, spec.relative, spec.dropout, spec.softcap, self.absent
        if any(change is not None for change in changes) or seen[1].shape[2] == 1:
            return None
        return sdpa.kernel_for(seen, self.gather.causal, spec.scale, backward)

    def blockwise(self, seen: QKV) -> Blockwise:
        walk, gather = _walk(self.spec), self.gather
        masks = GatherMasks(
            self.spec,
            self.heads,
            gather.queries.clamp(min=0).int(),
            self._by_head(self.keys.clamp(min=0).int()),
            None if self.absent is None else self._by_head(self.absent),
            walk.bounds() if gather.masked else None,
            walk.causal or gather.causal,
        )
        places = replace(self.spec.walk, causal=gather.causal)
        return Blockwise(seen, replace(self.spec, walk=places), masks)

    def _take_keys(self, x: Tensor) -> Tensor:
        if self.shared:
            taken = _take(x, self.key_rows[:, 0, 0])
        else:  # each query head then has keys of its own
            sample, head = self._sample_and_head(x.shape[2])
            taken = x[sample, self.key_rows, head].contiguous()
        if self.absent is not None:  # it may hold anything
            taken.masked_fill_(self.absent[..., None], 0)
        return taken.flatten(1, 2)

    def _sample_and_head(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Indices into k, which broadcast against `keys`."""
        sample, head = (
            torch.arange(n, device=self.rows.device) for n in (self.samples, self.heads)
        )
        return sample[:, None, None], head[:, None] // (self.heads // key_heads)

    def _by_head(self, by_key: Tensor) -> Tensor:
        alike = by_key.shape[1:3] == (1, 1)
        return (by_key if alike else by_key.expand(-1, self.samples, self.heads, -1)).flatten(1, 2)


def _walk(spec: Spec) -> SparseWalk:
    assert spec.walk.sparse is not None
    return spec.walk.sparse


def _batches(inputs: QKV, spec: Spec) -> Iterator[Batch]:
    q = inputs[0]
    room = (KEYS_ON_CPU if q.is_cpu else KEYS_ON_GPU) // q[:, 0].numel()
    for gather in _walk(spec).gathers(max(1, min(room, sdpa.CUDA_GRID_LIMIT))):
        if gather.queries.numel() and gather.keys.numel():
            yield Batch(gather, q, spec)


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """`rows[tiles, tokens]` of `x[B, L, heads, ...]`, as `[tiles, B, heads, tokens, ...]`."""
    taken = x.transpose(0, 1).index_select(0, rows.flatten().clamp(min=0)).contiguous()
    return taken.unflatten(0, rows.shape).movedim(1, 3)


def _collector(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_zeros((like.shape[1] + 1, len(like), *like.shape[2:]), dtype=dtype)


def _hand_over(collector: Tensor, target: Tensor, held: HeldTables) -> None:
    """Fill those rows of `target` that the walk covers."""
    rows = slice(len(collector) - 1) if held.covered is None else held.covered
    target[:, rows] = collector[rows].transpose(0, 1).to(target.dtype)
