"""Two interfaces: a `Core` only attends, and a `Backend` runs a whole layer around attention."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.patterns import Walk
from seqfuse.layout.qk_norm import NO_NORMS, Affine
from seqfuse.layout.sparse.walk import tables_of
from seqfuse.layout.spec import LARGE_LSE, Spec, SpecGrads
from seqfuse.ops.projections import ALL, QKV, Columns, Linear, Stream, as_matrix, by_stream


class Attended(NamedTuple):
    """Attention's two results, or their gradients."""

    out: Tensor  # [B, Lq, heads, D]
    lse: Tensor  # [B, Lq, heads]

    def clear(self) -> None:
        """Fill in what queries without keys get."""
        self.out.zero_()
        self.lse.fill_(-torch.inf)


class Cotangents(NamedTuple):
    out: Tensor
    lse: Tensor | None = None


class RunningSoftmax(NamedTuple):
    """Attention over the parts of the keys that have been merged so far, in at least float32."""

    weighted: Tensor  # [B, Lq, heads, D]: their outputs, each times its weight
    row_max: Tensor  # [B, Lq, heads]: their largest log-sum-exp, which weighs 1
    row_sum: Tensor  # their weights


class BlockActivations(NamedTuple):
    """What a layer keeps for backward: the same on every backend. All are contiguous."""

    qkv: Tensor  # [B, L, Projection.features], before norm and RoPE
    out: Tensor
    lse: Tensor


class Core(Protocol):
    """Attention on q, k and v that are normalised and rotated already, and none of them empty.

    It fills the tensors that it is given, which may have any strides.
    """

    @property
    def features(self) -> frozenset[str]:
        """Those of `ops/options.py` that it supports. It is never asked for any other."""

    def forward(self, inputs: QKV, result: Attended, spec: Spec) -> None: ...

    def backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None: ...


class Backend(ABC):
    """Projections, norm, RoPE and attention.

    Every stage writes into tensors that the caller made, which may be an exchange's buffers.
    """

    features: frozenset[str]  # as for a `Core`

    def project(self, x: Tensor, layer: Linear, out: Tensor, add: bool = False) -> None:
        """Apply `layer` to `x[rows, K]`, into `out[pieces, rows, N / pieces]` with dense rows.

        Or apply it to each sample of `x[B, rows, K]`, into `out[B, rows, N]`. With `add` the result
        is added to `out`, not in pieces and without a bias.
        """
        weight, bias = layer
        pieces, _, width = out.shape
        if x.dim() == 3:
            operands = x, weight.T.expand(pieces, -1, -1)
            if add or bias is not None:
                torch.baddbmm(out if add or bias is None else bias, *operands, out=out)
            else:
                torch.bmm(*operands, out=out)
        elif add:
            out[0].addmm_(x, weight.T)
        elif pieces == 1 and bias is None:
            torch.mm(x, weight.T, out=out[0])
        elif pieces == 1 and bias is not None:
            torch.addmm(bias, x, weight.T, out=out[0])
        else:
            operands = x.expand(pieces, -1, -1), weight.unflatten(0, (pieces, width)).mT
            if bias is None:
                torch.bmm(*operands, out=out)
            else:
                torch.baddbmm(bias.reshape(pieces, 1, width), *operands, out=out)

    def project_tokens(self, x: Tensor, layer: Linear, out: Tensor, add: bool = False) -> None:
        """`project` from `x[B, L, K]` into `out[B, L, N]`, which may be part of a larger tensor."""
        samples, tokens, width = out.shape
        if samples <= 1 or tokens <= 1 or out.stride(0) == tokens * out.stride(1):
            x, out = as_matrix(x), out.view(1, samples * tokens, width)
        self.project(x, layer, out, add)

    def project_columns(self, x: Tensor, layers: Columns, out: Tensor) -> None:
        """Fill `out[B, L, features]` from `x[B, L, K]`."""
        for columns, layer in layers:
            self.project_tokens(x, layer, out if columns is ALL else out[:, :, columns])

    def input_gradient(self, gradient: Tensor, layers: Columns, dx: Tensor | None) -> None:
        """Fill `dx`, if it is wanted, from the gradient of what `project_columns` filled."""
        if dx is not None:
            for number, (columns, layer) in enumerate(layers):
                own = gradient if columns is ALL else gradient[:, :, columns]
                self.project_tokens(own, layer.transposed(), dx, add=number > 0)

    def attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        """Fill `result` by norm, RoPE and attention."""
        if result.out.numel() and inputs[1].numel():
            if not self._fuses(spec, inputs[0].shape[3]):
                inputs, spec = self._made_ready(inputs, spec)
            self._attend(inputs, result, spec)
        else:
            result.clear()

    def attended(self, inputs: QKV, spec: Spec) -> Attended:
        """`attend`, into new tensors. The output's axes may lie in the order of those of q."""
        result = new_attended(inputs[0], inputs[0].shape)
        self.attend(inputs, result, spec)
        return result

    def attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        """Fill `grads`, and add to `sums`."""
        if not (result.out.numel() and inputs[1].numel()):
            for grad in grads:
                grad.zero_()
            return
        sums = without_row_bias(sums, result.lse, cotangents.lse, spec.walk)
        if self._fuses(spec, inputs[0].shape[3]):
            self._attend_backward(inputs, result, cotangents, grads, spec, sums)
            return
        (q, k, _), (dq, dk, dv), (seen, plain) = inputs, grads, self._made_ready(inputs, spec)
        found = (
            grads
            if spec.cached is None
            else (dq, torch.empty_like(seen[1]), torch.empty_like(seen[2]))
        )
        self._attend_backward(seen, result, cotangents, found, plain, replace(sums, norms=NO_NORMS))
        if spec.cached is not None:
            spec.cached.take_own(found[1], dk)
            spec.cached.take_own(found[2], dv)
        self.transform_backward(q, k, dq, dk, spec, sums)

    def block(
        self,
        streams: Sequence[Stream],
        ys: Sequence[Tensor],
        saved: BlockActivations | None,
        spec: Spec,
    ) -> None:
        """Fill the contiguous `ys` with the whole layer on `streams`, and in training `saved`."""
        x, projection, _ = streams[0]
        shape = len(x), sum(stream.x.shape[1] for stream in streams), projection.features
        qkv = x.new_empty(shape) if saved is None else saved.qkv
        for stream, own in zip(streams, by_stream(qkv, streams), strict=True):
            self.project_columns(stream.x, stream.qkv.columns, own)
        self._attend_and_project(projection.split(qkv), streams, ys, saved, spec)

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        """Add `part` to `running`. A row weighs the exponential of its lse, times its factor."""
        row_max = torch.maximum(running.row_max, part.lse)
        decay, weight = (relative_weight(lse, row_max) for lse in (running.row_max, part.lse))
        weight = weight if factors is None else weight * factors
        running.weighted.mul_(decay[..., None]).addcmul_(part.out, weight[..., None])
        running.row_sum.mul_(decay).add_(weight)
        running.row_max.copy_(row_max)

    def transform(self, q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
        """q and k after norm and RoPE alone, in a pass of their own."""
        return self.transform_side(q, 0, spec), self.transform_side(k, 1, spec)

    def transform_side(self, raw: Tensor, side: int, spec: Spec) -> Tensor:
        """`transform` of q (side 0) or of k (side 1)."""
        streams = spec.streams(raw.shape[1])
        if not (raw.numel() and any(own.norms[side] or own.rotary for _, _, own in streams)):
            return raw
        out = raw.new_empty(raw.shape)
        for _, rows, own in streams:
            self._transform(raw[:, rows], out[:, rows], own.norms[side], own)
        return out

    def transform_backward(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads
    ) -> None:
        """Turn `dq` and `dk`, in place, into the gradients of the raw `q` and `k`."""
        for part, rows, own in spec.streams(q.shape[1]):
            sides = zip((q, k), (dq, dk), own.norms, sums.for_part(part).norms, strict=True)
            for raw, grad, norm, total in sides:
                if raw.numel() and (norm or own.rotary):
                    self._transform_backward(raw[:, rows], grad[:, rows], norm, total, own)

    @abstractmethod
    def _transform(self, raw: Tensor, out: Tensor, norm: Affine | None, spec: Spec) -> None:
        """Fill `out` with q or k of one stream, after `norm` and RoPE."""

    @abstractmethod
    def _transform_backward(
        self, raw: Tensor, grad: Tensor, norm: Affine | None, total: Affine | None, spec: Spec
    ) -> None:
        """Carry `grad` back through `_transform`, in place, and add to the norm's `total`."""

    @abstractmethod
    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        """`attend`, given a query, a key, and a spec that the backend `_fuses` or is ready."""

    @abstractmethod
    def _attend_backward(
        self,
        inputs: QKV,
        result: Attended,
        cotangents: Cotangents,
        grads: QKV,
        spec: Spec,
        sums: SpecGrads,
    ) -> None:
        """`attend_backward`, given what `_attend` is given."""

    def _fuses(self, spec: Spec, head_dim: int) -> bool:
        """Whether `_attend` takes q and k before norm and RoPE."""
        return spec.fusable(head_dim)

    def _made_ready(self, inputs: QKV, spec: Spec) -> tuple[QKV, Spec]:
        """The inputs after norm and RoPE and with any cached keys, and what is left to do."""
        (q, k), v, spec = self.transform(*inputs[:2], spec), inputs[2], spec.without_transforms()
        if spec.walk.sparse is not None and spec.chooses:
            spec = spec.along(spec.walk.sparse.chosen(q, k))
        if spec.cached is not None:
            k, v = spec.cached.joined(k, v)
            spec = spec.over(k.shape[1])
        return (q, k, v), spec

    def _attend_and_project(
        self,
        inputs: QKV,
        streams: Sequence[Stream],
        ys: Sequence[Tensor],
        saved: BlockActivations | None,
        spec: Spec,
    ) -> None:
        """The rest of `block`, once q, k and v are there."""
        if saved is None:
            out = self.attended(inputs, spec).out
        else:
            out = saved.out
            self.attend(inputs, Attended(out, saved.lse), spec)
        for stream, own, y in zip(streams, by_stream(out.flatten(2), streams), ys, strict=True):
            self.project_tokens(own, stream.out, y)


def without_row_bias(
    sums: SpecGrads, lse: Tensor, dlse: Tensor | None, walk: Walk | None = None
) -> SpecGrads:
    """The sums that are left once the gradient of a bias that is equal for all keys is added.

    Such a bias moves the log-sum-exp and nothing else. Summing over scores would add only noise.
    """
    if sums.bias is None or sums.bias.shape[3] != 1:
        return sums
    if dlse is not None:
        moved = dlse.where(lse.isfinite(), 0)
        if walk is not None and walk.sparse is not None:  # by number, and 0 if not walked
            rows = tables_of(walk.sparse.queries).rows[:-1]
            moved = moved[:, rows].masked_fill_(rows[:, None] < 0, 0)
        elif walk is not None and walk.groups.rows is not None:
            moved = moved[:, walk.groups.rows]
        sums.bias.add_(moved.mT[..., None].sum_to_size(sums.bias.shape))
    return replace(sums, bias=None)


def relative_weight(lse: Tensor, reference: Tensor) -> Tensor:
    """`exp(lse - reference)`, which is 0 for a row without keys."""
    return (lse - reference.masked_fill(reference == -torch.inf, 0)).exp_()


def too_coarse(result: Attended) -> bool:
    """Whether scores are so large that weights rebuilt from the log-sum-exp would be inexact.

    On a GPU the answer is no, since looking would stall it.
    """
    lse = result.lse
    if not lse.is_cpu or not lse.numel() or lse.abs().max().item() <= LARGE_LSE:
        return False
    return bool(((lse.abs() > LARGE_LSE) & lse.isfinite()).any())


def new_attended(like: Tensor, shape: tuple[int, ...]) -> Attended:
    return Attended(like.new_empty(shape), like.new_empty(shape[:-1], dtype=wide(like.dtype)))
