"""The submodules of one stream of an attention layer, and whether one op may read their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.core import checks
from seqfuse.core.modules import LINEARS, reason_to_call
from seqfuse.layout.heads import HeadLayout
from seqfuse.nn.norm import NormChildren
from seqfuse.ops import attention_checks
from seqfuse.ops.projections import QKV


def head_layout(dim: int, heads: int, key_heads: int | None, head_dim: int | None) -> HeadLayout:
    """The layout that a module's `dim`, `num_heads`, `num_kv_heads` and `head_dim` describe."""
    head_dim = checks.head_size("dim", dim, heads) if head_dim is None else head_dim
    checks.positive_int("dim", dim)
    checks.positive_int("head_dim", head_dim)
    return HeadLayout(*attention_checks.head_counts(heads, key_heads), head_dim)


class Children(NamedTuple):
    """Any of them may have been wrapped, hooked or replaced."""

    qkv: nn.Module | tuple[nn.Module, ...]  # or one each for q, k and v
    norms: NormChildren
    proj: nn.Module | None
    names: tuple[str, ...] = ("qkv", "proj")  # of the projections

    @property
    def inputs(self) -> tuple[nn.Module, ...]:
        """The projections that give q, k and v."""
        return self.qkv if isinstance(self.qkv, tuple) else (self.qkv,)

    def reason_to_call_linears(self, replicas: bool = False) -> str | None:
        """Why the projections must be called, or None if the op can read their weights."""
        if self.proj is None:
            return f"there is no {self.names[-1]} for attention alone"
        for name, child in zip(self.names, (*self.inputs, self.proj), strict=True):
            if reason := reason_to_call(child, LINEARS, replicas):
                return f"{name} {reason}"
        return None

    @property
    def layers(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The weight and the bias of the projection before attention, and of the one after it."""
        assert self.proj is not None
        out = self.proj.weight, self.proj.bias
        if isinstance(self.qkv, tuple):
            return ([each.weight for each in self.qkv], [each.bias for each in self.qkv]), out
        return (self.qkv.weight, self.qkv.bias), out

    def project_out(self, attended: Tensor) -> Tensor:
        """`[..., heads·D]` after the output projection, if there is one."""
        return attended if self.proj is None else self.proj(attended)

    def project(
        self,
        x: Tensor,
        layout: HeadLayout,
        call_norms: bool,
        rotate: Callable[[Tensor], Tensor] | None = None,
        rotate_first: bool = False,
    ) -> QKV:
        """q, k and v as `[..., heads, D]`, by calling `qkv` and, with `call_norms`, the norms."""
        counts = [layout.heads, layout.key_heads, layout.key_heads]
        if isinstance(self.qkv, tuple):
            q, k, v = (_by_head(each(x), n) for each, n in zip(self.qkv, counts, strict=True))
        else:
            q, k, v = _by_head(self.qkv(x), sum(counts)).split(counts, -2)
        if rotate is not None and rotate_first:
            q, k = rotate(q), rotate(k)
        if call_norms:
            q, k = self.norms.called(q, k)
        if rotate is not None and not rotate_first:
            q, k = rotate(q), rotate(k)
        return q.to(v.dtype), k.to(v.dtype), v


def _by_head(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, x.shape[-1] // heads))
