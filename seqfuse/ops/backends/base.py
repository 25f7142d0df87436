"""What a backend must do, and torch's matmul as the default for the projections."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.layout.spec import LARGE_LSE, Spec, SpecGrads, wide

QKV = tuple[Tensor, Tensor, Tensor]


class Weights(NamedTuple):
    qkv_weight: Tensor  # [3·heads·D, C]
    qkv_bias: Tensor | None
    out_weight: Tensor  # [outputs, heads·D]
    out_bias: Tensor | None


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


class BlockResult(NamedTuple):
    """The output, and what backward needs: the same on every backend. All are contiguous."""

    y: Tensor  # [B, L, outputs]
    qkv: Tensor | None  # [B, L, 3, heads, D], before norm and RoPE; None if nothing is saved
    out: Tensor
    lse: Tensor


class Backend(ABC):
    """Every stage writes into tensors that the caller made, which may be an exchange's buffers."""

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, add: bool = False
    ) -> None:
        """`x[rows, K] @ weightᵀ + bias` into the contiguous `out[pieces, rows, N / pieces]`.

        With `add` it is added to `out`, in one piece and without a bias. Given a transposed weight,
        this is also a projection's input gradient.
        """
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
        """Norm, RoPE and attention."""
        if result.out.numel() and inputs[1].numel():
            self._attend(inputs, result, spec)
        else:
            result.out.zero_()
            result.lse.fill_(-torch.inf)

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

    def block(self, x: Tensor, weights: Weights, result: BlockResult, spec: Spec) -> None:
        """The whole layer on `x[B, L, C]`. Without `result.qkv`, only `y` need be filled."""
        samples, tokens, *head = result.out.shape
        packed = x.new_empty((samples, tokens, 3, *head)) if result.qkv is None else result.qkv
        self.project(x.flatten(0, 1), weights.qkv_weight, weights.qkv_bias, one_piece(packed))
        self.attend(split_qkv(packed), Attended(result.out, result.lse), spec)
        self.project_out(result, weights)

    def project_out(self, result: BlockResult, weights: Weights) -> None:
        rows = one_piece(result.out)[0]
        self.project(rows, weights.out_weight, weights.out_bias, one_piece(result.y))

    def merge(self, running: RunningSoftmax, part: Attended, factors: Tensor | None) -> None:
        """Add `part` to `running`. A row weighs the exponential of its lse, times its factor."""
        row_max = torch.maximum(running.row_max, part.lse)
        decay, weight = (relative_weight(lse, row_max) for lse in (running.row_max, part.lse))
        weight = weight if factors is None else weight * factors
        running.weighted.mul_(decay[..., None]).addcmul_(part.out, weight[..., None])
        running.row_sum.mul_(decay).add_(weight)
        running.row_max.copy_(row_max)

    def transform(self, q: Tensor, k: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
        """Norm and RoPE alone, for keys that travel after them. A bare core has neither."""
        raise NotImplementedError

    def transform_backward(
        self, q: Tensor, k: Tensor, dq: Tensor, dk: Tensor, spec: Spec, sums: SpecGrads
    ) -> None:
        """Turn `dq` and `dk`, in place, into the gradients of the raw `q` and `k`."""
        raise NotImplementedError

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
    return lse.is_cpu and bool(((lse.abs() > LARGE_LSE) & lse.isfinite()).any())


def new_attended(like: Tensor, shape: tuple[int, ...]) -> Attended:
    return Attended(like.new_empty(shape), like.new_empty(shape[:-1], dtype=wide(like.dtype)))


def split_qkv(packed: Tensor) -> QKV:
    """q, k and v as views of `[B, L, 3, heads, D]`."""
    q, k, v = packed.unbind(2)
    return q, k, v


def one_piece(tensor: Tensor) -> Tensor:
    """A contiguous `[B, L, ...]` as `[1, B·L, features]`."""
    return tensor.flatten(2).flatten(0, 1)[None]
