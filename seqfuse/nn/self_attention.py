"""Self-attention over a token grid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.layout.rope import Device, Rope
from seqfuse.nn.children import Children, self_attention
from seqfuse.nn.norm import RMSNorm
from seqfuse.ops import checks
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

    The state is `qkv`, `q_norm`, `k_norm` and `proj`, as in Open-Sora's attention.

    Example:
        >>> layer = SelfAttention(64, 4, window=(-1, 8, 8), qk_norm=True)
        >>> layer(torch.randn(2, 4, 12, 20, 64), rope=Rope.axial((4, 12, 20), (4, 6, 6))).shape
        torch.Size([2, 4, 12, 20, 64])
    """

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
    ) -> None:
        super().__init__()
        self.head_dim = checks.head_size("dim", dim, num_heads)
        checks.window(window, shift, None)
        for name, value in (("causal", causal), ("qkv_bias", qkv_bias), ("qk_norm", qk_norm)):
            checks.flag(name, value)
        checks.parallel_type(parallel)
        norm_eps = checks.number("norm_eps", norm_eps, 0)
        self.dim, self.num_heads, self.causal, self.parallel = dim, num_heads, causal, parallel
        self.window = None if window is None else tuple(window)
        self.shift = None if shift is None else tuple(shift)
        self.dropout = checks.number("dropout", dropout, 0, 1)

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
        )
        children = Children(self.qkv, self.q_norm, self.k_norm, self.proj)
        return self_attention(children, x, self.dim, self.num_heads, request)

    def extra_repr(self) -> str:
        names = ("window", "shift", "causal", "dropout", "parallel")
        options = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return ", ".join([f"{self.dim}, num_heads={self.num_heads}", *options])
