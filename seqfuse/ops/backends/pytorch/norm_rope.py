"""Norm and RoPE of a batch in torch ops, in at least float32, with a written backward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.qk_norm import Affine
from seqfuse.layout.rope import pair_views
from seqfuse.layout.spec import Rotary, Spec, part
from seqfuse.ops.backends.pytorch.group_batches import Rows


@dataclass(frozen=True)
class Angles:
    """The rope tables of one batch: `[samples or 1, count, size, heads or 1, R]`."""

    cos: Tensor
    sin: Tensor
    halves: bool

    @classmethod
    def of(cls, rotary: Rotary, rows: Rows) -> "Angles":
        if rotary.entries is None:
            return cls(rows.take(rotary.cos), rows.take(rotary.sin), rotary.halves)
        entries = rows.take(rotary.entries[None])[0]
        cos, sin = (part(table, 0, rows.samples)[:, entries] for table in (rotary.cos, rotary.sin))
        return cls(cos, sin, rotary.halves)

    def turn(self, x: Tensor, transposed: bool = False) -> Tensor:
        width = self.cos.shape[-1]
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        torch.mul(x[..., :width], self.cos, out=out[..., :width])
        out[..., width:] = x[..., width:]
        a, b = pair_views(x[..., :width], self.halves)
        out_a, out_b = pair_views(out[..., :width], self.halves)
        sin_a, sin_b = pair_views(self.sin, self.halves)
        if transposed:  # not the inverse: the two angles of a pair may differ
            out_a.addcmul_(b, sin_b)
            out_b.addcmul_(a, sin_a, value=-1)
        else:
            out_a.addcmul_(b, sin_a, value=-1)
            out_b.addcmul_(a, sin_b)
        return out


class Transformed:
    """`raw[..., heads, D]` through norm and RoPE. `spec` gives the norm's kind and its epsilon."""

    def __init__(self, raw: Tensor, norm: Affine | None, spec: Spec, angles: Angles | None):
        self.raw, self.norm, self.centred, self.angles = raw, norm, spec.centred, angles
        if norm is not None:
            x = self._by_norm(raw.to(wide(raw.dtype)))
            x = x - x.mean(-1, keepdim=True) if spec.centred else x
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            self.inverse = length.square_().div_(x.shape[-1]).add_(spec.norm_eps).rsqrt_()
            self.unit, self.weight = x * self.inverse, norm.weight.to(x.dtype)

    def value(self) -> Tensor:
        """The result, in the dtype of `raw`."""
        x = self.raw
        if self.norm is not None:
            x = self.unit * self.weight
            x = (x if self.norm.bias is None else x.add_(self.norm.bias)).view(self.raw.shape)
        if self.angles is not None:
            x = self.angles.turn(x.to(wide(x.dtype)))
        return x.to(self.raw.dtype)

    def backward(self, grad: Tensor, total: Affine | None) -> Tensor:
        """The gradient of `raw`. Those of the norm's parameters are added to `total`."""
        if self.angles is not None:
            grad = self.angles.turn(grad.to(wide(grad.dtype)), transposed=True)
        if self.norm is None:
            return grad
        grad = self._by_norm(grad)
        both = grad * self.unit
        if total is not None:
            total.weight.add_(both.flatten(0, -2).sum(0))
            if total.bias is not None:
                total.bias.add_(grad.flatten(0, -2).sum(0, dtype=both.dtype))
        along = (both @ self.weight)[..., None]
        grad = (grad * self.weight).addcmul_(self.unit, along, value=-1 / len(self.weight))
        if self.centred:
            grad -= grad.mean(-1, keepdim=True)
        return grad.mul_(self.inverse).view(self.raw.shape)

    def _by_norm(self, x: Tensor) -> Tensor:
        """`x`, with what is normalised together as its last axis."""
        assert self.norm is not None
        return x if len(self.norm.weight) == x.shape[-1] else x.flatten(-2)
