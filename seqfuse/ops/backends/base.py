"""Two interfaces: a `Core` only attends, and a `Backend` runs a whole layer around attention."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.spec import LARGE_LSE, Spec, SpecGrads
from seqfuse.ops.projections import QKV, Linear, Weights, as_matrix, one_piece


class Attended(NamedTuple):
    """Attention's two results, or their gradients."""

    out: Tensor  # [B, Lq, heads, D]
    lse: Tensor  # [B, Lq, heads]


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

    qkv: Tensor  # [B, L, *Projection.token_shape], before norm and RoPE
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
        """Apply `layer` to `x[rows, K]`, into the contiguous `out[pieces, rows, N / pieces]`.

        With `add` the result is added to `out`, in one piece and without a bias.
        """
        weight, bias = layer
        pieces, _, width = out.shape
        if add:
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

    def attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        """Fill `result` by norm, RoPE and attention."""
        if result.out.numel() and inputs[1].numel():
            self._attend(inputs, result, spec)
        else:
            result.out.zero_()
            result.lse.fill_(-torch.inf)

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
        if result.out.numel() and inputs[1].numel():
            sums = without_row_bias(sums, result.lse, cotangents.lse, spec.groups.rows)
            self._attend_backward(inputs, result, cotangents, grads, spec, sums)
        else:
            for grad in grads:
                grad.zero_()

    def block(
        self, x: Tensor, weights: Weights, y: Tensor, saved: BlockActivations | None, spec: Spec
    ) -> None:
        """Fill the contiguous `y` with the whole layer on `x[B, L, C]`, and in training `saved`."""
        qkv = x.new_empty((*x.shape[:2], *weights.qkv.token_shape)) if saved is None else saved.qkv
        weights.qkv.forward(self.project, x, qkv)
        self._attend_and_project(weights.qkv.split(qkv), weights, y, saved, spec)

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        """Add `part` to `running`. A row weighs the exponential of its lse, times its factor."""
        row_max = torch.maximum(running.row_max, part.lse)
        decay, weight = (relative_weight(lse, row_max) for lse in (running.row_max, part.lse))
        weight = weight if factors is None else weight * factors
        running.weighted.mul_(decay[..., None]).addcmul_(part.out, weight[..., None])
        running.row_sum.mul_(decay).add_(weight)
        running.row_max.copy_(row_max)

    @abstractmethod
    def transform(self, q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
        """q and k after norm and RoPE alone, for keys that travel after those."""

    @abstractmethod
    def transform_backward(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads
    ) -> None:
        """Turn `dq` and `dk`, in place, into the gradients of the raw `q` and `k`."""

    @abstractmethod
    def _attend(self, inputs: QKV, result: Attended, spec: Spec) -> None:
        """`attend`, given at least one query and one key."""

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
        """`attend_backward`, given at least one query and one key."""

    def _attend_and_project(
        self, inputs: QKV, weights: Weights, y: Tensor, saved: BlockActivations | None, spec: Spec
    ) -> None:
        """The rest of `block`, once q, k and v are there."""
        if saved is None:
            out = self.attended(inputs, spec).out.contiguous()
        else:
            out = saved.out
            self.attend(inputs, Attended(out, saved.lse), spec)
        self.project(as_matrix(out), weights.out, one_piece(y))


def without_row_bias(
    sums: SpecGrads, lse: Tensor, dlse: Tensor | None, rows: Tensor | None = None
) -> SpecGrads:
    """The sums that are left once the gradient of a bias that is equal for all keys is added.

    Such a bias moves the log-sum-exp and nothing else. Summing over scores would add only noise.
    """
    if sums.bias is None or sums.bias.shape[3] != 1:
        return sums
    if dlse is not None:
        moved = dlse.where(lse.isfinite(), 0)
        moved = moved if rows is None else moved[:, rows]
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
