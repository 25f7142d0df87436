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

    qkv: nn.Module
    norms: NormChildren
    proj: nn.Module

    def reason_to_call_linears(self, replicas: bool = False) -> str | None:
        """Why the projections must be called, or None if the op can read their weights."""
        for name, child in (("qkv", self.qkv), ("proj", self.proj)):
            if reason := reason_to_call(child, LINEARS, replicas):
                return f"{self.norms.prefix}{name} {reason}"
        return None

    @property
    def layers(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The weight and the bias of each projection."""
        return (self.qkv.weight, self.qkv.bias), (self.proj.weight, self.proj.bias)

    def project(
        self,
        x: Tensor,
        layout: HeadLayout,
        call_norms: bool,
        rotate: Callable[[Tensor], Tensor] | None = None,
        rotate_first: bool = False,
    ) -> QKV:
        """q, k and v as `[..., heads, D]`, by calling `qkv` and, with `call_norms`, the norms."""
        packed, (heads, key_heads, _) = self.qkv(x), layout
        all_heads = heads + 2 * key_heads
        by_head = torch.unflatten(packed, -1, (all_heads, packed.shape[-1] // all_heads))
        q, k, v = by_head.split([heads, key_heads, key_heads], -2)
        if rotate is not None and rotate_first:
            q, k = rotate(q), rotate(k)
        if call_norms:
            q, k = self.norms.called(q, k)
        if rotate is not None and not rotate_first:
            q, k = rotate(q), rotate(k)
        return q.to(v.dtype), k.to(v.dtype), v
