"""Self-attention over a token grid."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.modules import LINEARS, reason_to_call, takes_dtensors
from seqfuse.core.records import replaced
from seqfuse.core.tensors import Device, is_dtensor
from seqfuse.layout.rope import Rope
from seqfuse.nn.norm import RMSNorm
from seqfuse.ops import api, attention_checks
from seqfuse.ops.api import Request


class SelfAttention(nn.Module):
    """QKV projection, QK norm, RoPE, attention within windows, and output projection.

    Args:
        dim: the width C of the tokens; `num_heads` must divide it.
        window, shift, causal: the pattern, as in `seqfuse.attention`. On a `[T, H, W]` grid,
            `(-1, 1, 1)` is temporal, `(1, -1, -1)` spatial and `(-1, 8, 8)` windowed attention.
        qk_norm: RMSNorm on each head of q and k, with one weight for all heads.
        dropout: on the attention weights, in training.
        parallel: the input is this rank's shard of the sequence.
        softcap: t > 0 makes a score `t·tanh(scale·q·k / t)`.

    The state is `qkv`, `q_norm`, `k_norm` and `proj`, as in Open-Sora's attention.

    Example:
        >>> layer = SelfAttention(64, 4, window=(-1, 8, 8), qk_norm=True)
        >>> layer(torch.randn(2, 4, 12, 20, 64), rope=Rope.axial((4, 12, 20), (4, 6, 6))).shape
        torch.Size([2, 4, 12, 20, 64])
    """

    softcap: float | None = None  # for modules that were pickled without it

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        window: Sequence[int] | None = None,
        shift: Sequence[int] | None = None,
        causal: bool = False,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        dropout: float = 0.0,
        parallel: SequenceParallel | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = checks.head_size("dim", dim, num_heads)
        attention_checks.window(window, shift, None)
        for name, value in (("causal", causal), ("qkv_bias", qkv_bias), ("qk_norm", qk_norm)):
            checks.flag(name, value)
        attention_checks.parallel_type(parallel)
        norm_eps = checks.number("norm_eps", norm_eps, 0)
        self.dim, self.num_heads, self.causal, self.parallel = dim, num_heads, causal, parallel
        self.window = None if window is None else tuple(window)
        self.shift = None if shift is None else tuple(shift)
        self.dropout = checks.number("dropout", dropout, 0, 1)
        self.softcap = api.checked_softcap(softcap)

        def norm() -> nn.Module:
            return RMSNorm(self.head_dim, norm_eps, device, dtype) if qk_norm else nn.Identity()

        self.qkv = nn.Linear(dim, 3 * dim, qkv_bias, device, dtype)
        self.q_norm, self.k_norm = norm(), norm()
        self.proj = nn.Linear(dim, dim, True, device, dtype)

    def forward(
        self,
        x: Tensor,
        *,
        rope: Rope | None = None,
        bias: Tensor | None = None,
        key_lengths: Tensor | Sequence[int] | None = None,
        shard_sizes: Sequence[int] | None = None,
        replicated: Sequence[int] = (0, 0),
    ) -> Tensor:
        """`[B, *grid, C]` to the same shape. The keywords are those of `seqfuse.attention`."""
        request = Request(
            window=self.window,
            shift=self.shift,
            causal=self.causal,
            bias=bias,
            key_lengths=key_lengths,
            rope=rope,
            dropout_p=self.dropout if self.training else 0.0,
            parallel=self.parallel,
            shard_sizes=shard_sizes,
            replicated=replicated,
            softcap=self.softcap,
        )
        children = Children(self.qkv, self.q_norm, self.k_norm, self.proj)
        return self_attention(children, x, self.dim, self.num_heads, request)

    def extra_repr(self) -> str:
        names = ("window", "shift", "causal", "dropout", "softcap", "parallel")
        options = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return ", ".join([f"{self.dim}, num_heads={self.num_heads}", *options])


class Children(NamedTuple):
    """The submodules of a self-attention layer. Any may have been wrapped, hooked or replaced."""

    qkv: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module
    proj: nn.Module


def self_attention(
    children: Children,
    x: Tensor,
    width: int,
    heads: int,
    request: api.Request,
    rotate: Callable[[Tensor], Tensor] | None = None,
    rotate_first: bool = False,
) -> Tensor:
    """The layer on `x[B, *grid, width]`: as one op where that is safe, else by calling `children`.

    Args:
        rotate: turns this rank's q or k `[B, *grid, heads, D]`, where tables in `request` cannot.
        rotate_first: do so before the norm.
    """
    qkv, q_norm, k_norm, proj = children
    if is_dtensor(x) and not takes_dtensors(qkv):
        layout, request = api.unwrap("x", x, x.dim() - 1, request)
        local = layout.local("x", x)
        return layout.wrap(
            self_attention(children, local, width, heads, request, rotate, rotate_first)
        )
    with raising_together(request.peers):
        if not is_dtensor(x):  # otherwise the op or the children check it
            attention_checks.tokens("x", x, width)
        unfused = unfused_reason(children, replicas=is_dtensor(x))
        if rotate is not None:
            unfused = unfused or "rope is called on q and k, between the projections"
        if unfused is not None:
            q, k, v = _project(children, x, heads, rotate, rotate_first)
    if unfused is not None:
        y: Tensor = proj(api.attend(q, k, v, replaced(request, unfused=unfused))[0].flatten(-2))
        return y
    assert isinstance(qkv, nn.Linear) and isinstance(proj, nn.Linear)
    if isinstance(q_norm, RMSNorm) and isinstance(k_norm, RMSNorm):
        request = replaced(
            request, q_norm_weight=q_norm.weight, k_norm_weight=k_norm.weight, norm_eps=q_norm.eps
        )
    return api.attend_block(x, (qkv.weight, qkv.bias), (proj.weight, proj.bias), heads, request)


def unfused_reason(children: Children, replicas: bool = False) -> str | None:
    """Why the children must be called one by one, or None if one op can read their weights."""
    qkv, q_norm, k_norm, proj = children
    norms = (nn.Identity,) if type(q_norm) is nn.Identity else (RMSNorm,)
    for name, child, kinds in (
        ("qkv", qkv, LINEARS),
        ("proj", proj, LINEARS),
        ("q_norm", q_norm, norms),
        ("k_norm", k_norm, norms),
    ):
        if reason := reason_to_call(child, kinds, replicas):
            return f"{name} {reason}"
    if isinstance(q_norm, RMSNorm) and checks.constant(q_norm.eps) != checks.constant(k_norm.eps):
        return "q_norm and k_norm differ in eps"
    return None


def _project(
    children: Children,
    x: Tensor,
    heads: int,
    rotate: Callable[[Tensor], Tensor] | None,
    rotate_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    packed = children.qkv(x)
    q, k, v = torch.unflatten(packed, -1, (3, heads, packed.shape[-1] // (3 * heads))).unbind(-3)
    if rotate is not None and rotate_first:
        q, k = rotate(q), rotate(k)
    q, k = children.q_norm(q), children.k_norm(k)
    if rotate is not None and not rotate_first:
        q, k = rotate(q), rotate(k)
    return q.to(v.dtype), k.to(v.dtype), v
