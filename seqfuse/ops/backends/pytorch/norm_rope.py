"""RMSNorm and RoPE of a batch in torch ops, in at least float32, with a written backward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.rope import pair_views
from seqfuse.layout.spec import Rotary, part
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
    """`raw[..., heads, D]` after norm and RoPE, as `value`."""

    def __init__(self, raw: Tensor, weight: Tensor | None, eps: float, angles: Angles | None):
        self.angles, self.value = angles, raw
        self.norm: tuple[Tensor, Tensor, Tensor] | None = None
        if weight is None and angles is None:
            return
        x = raw.to(wide(raw.dtype))
        if weight is not None:
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            inverse = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
            unit, weight = x * inverse, weight.to(x.dtype)
            self.norm, x = (unit, inverse, weight), unit * weight
        self.value = (x if angles is None else angles.turn(x)).to(raw.dtype)

    def backward(self, grad: Tensor, weight_grad: Tensor | None) -> Tensor:
        """The gradient of `raw`. That of the weight is added to `weight_grad`."""
        if self.angles is not None:
            grad = self.angles.turn(grad.to(wide(grad.dtype)), transposed=True)
        if self.norm is None:
            return grad
        unit, inverse, weight = self.norm
        both = grad * unit
        if weight_grad is not None:
            weight_grad.add_(both.flatten(0, -2).sum(0))
        along = (both @ weight)[..., None]
        return (grad * weight).addcmul_(unit, along, value=-1 / unit.shape[-1]).mul_(inverse)
