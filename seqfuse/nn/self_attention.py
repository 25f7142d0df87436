"""Self-attention over a token grid."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.modules import takes_dtensors
from seqfuse.core.records import replaced
from seqfuse.core.tensors import Device, is_dtensor
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.nn.children import Children, head_layout
from seqfuse.nn.norm import ACROSS_HEADS, NormChildren, new_norms, reason_to_call_norms
from seqfuse.ops import api, attention_checks, pattern_checks
from seqfuse.ops.kv_cache import KVCache
from seqfuse.ops.request import Request, checked_softcap, unwrap


class SelfAttention(nn.Module):
    """QKV projection, QK norm, RoPE, attention within windows, and output projection.

    Args:
        dim: the width C of the tokens. Without `head_dim`, `num_heads` must divide it.
        window, shift, causal: the pattern, as in `seqfuse.attention`. On a `[T, H, W]` grid,
            `(-1, 1, 1)` is temporal, `(1, -1, -1)` spatial and `(-1, 8, 8)` windowed attention.
        qk_norm: `"rms"` (or True) and `"layer"` normalise each head of q and k, with parameters
            that the heads share. `"rms_across_heads"` normalises all heads of a token together.
        dropout: on the attention weights, in training.
        parallel: the input is this rank's shard of the sequence.
        softcap: t > 0 makes a score `t·tanh(scale·q·k / t)`.
        num_kv_heads: the heads of k and v, a divisor of `num_heads`; by default, as many.
        head_dim: the size D of a head; `dim / num_heads` by default.
        scale: of the scores; `D ** -0.5` by default.
        pattern: a sliding or sparse pattern, in place of `window`.

    The state is `qkv`, `q_norm`, `k_norm` and `proj`, as in Open-Sora's attention.

    Example:
        >>> layer = SelfAttention(64, 4, window=(-1, 8, 8), qk_norm=True)
        >>> layer(torch.randn(2, 4, 12, 20, 64), rope=Rope.axial((4, 12, 20), (4, 6, 6))).shape
        torch.Size([2, 4, 12, 20, 64])
    """

    # For modules that were pickled without them.
    softcap: float | None = None
    scale: float | None = None
    num_kv_heads: int | None = None
    pattern: UserPattern | None = None
    norm_across_heads = False

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        window: Sequence[int] | None = None,
        shift: Sequence[int] | None = None,
        causal: bool = False,
        qkv_bias: bool = True,
        qk_norm: bool | str = False,
        norm_eps: float = 1e-6,
        dropout: float = 0.0,
        parallel: SequenceParallel | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        softcap: float | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        out_bias: bool = True,
        scale: float | None = None,
        pattern: UserPattern | None = None,
    ) -> None:
        super().__init__()
        layout = head_layout(dim, num_heads, num_kv_heads, head_dim)
        _, self.num_kv_heads, self.head_dim = layout
        attention_checks.window(window, shift, None)
        pattern_checks.of_module(pattern, window, causal)
        for name, value in (("causal", causal), ("qkv_bias", qkv_bias), ("out_bias", out_bias)):
            checks.flag(name, value)
        attention_checks.parallel_type(parallel)
        self.dim, self.num_heads, self.causal, self.parallel = dim, num_heads, causal, parallel
        self.window = None if window is None else tuple(window)
        self.shift = None if shift is None else tuple(shift)
        self.dropout = checks.number("dropout", dropout, 0, 1)
        self.pattern = pattern
        self.softcap = checked_softcap(softcap)
        self.scale = None if scale is None else checks.number("scale", scale)
        norms = new_norms(qk_norm, layout, norm_eps, device, dtype)
        self.norm_across_heads = qk_norm == ACROSS_HEADS

        self.qkv = nn.Linear(dim, sum(layout.widths), qkv_bias, device, dtype)
        self.q_norm, self.k_norm = norms
        self.proj = nn.Linear(layout.widths[0], dim, out_bias, device, dtype)

    def forward(
        self,
        x: Tensor,
        *,
        rope: Rope | None = None,
        bias: Tensor | None = None,
        key_lengths: Tensor | Sequence[int] | None = None,
        shard_sizes: Sequence[int] | None = None,
        replicated: Sequence[int] = (0, 0),
        pattern: UserPattern | None = None,
        grid: Sequence[int] | None = None,
        relative_bias: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """`[B, *grid, C]` to the same shape. The keywords are those of `seqfuse.attention`.

        A `pattern` replaces the module's.
        """
        request = Request(
            window=self.window,
            shift=self.shift,
            pattern=self.pattern if pattern is None else pattern,
            grid=grid,
            relative_bias=relative_bias,
            cache=cache,
            causal=self.causal,
            bias=bias,
            key_lengths=key_lengths,
            rope=rope,
            dropout_p=self.dropout if self.training else 0.0,
            parallel=self.parallel,
            shard_sizes=shard_sizes,
            replicated=replicated,
            softcap=self.softcap,
            scale=checks.constant(self.scale),
        )
        norms = NormChildren(self.q_norm, self.k_norm, self.norm_across_heads)
        layout = HeadLayout(self.num_heads, self.num_kv_heads or self.num_heads, self.head_dim)
        return self_attention(Children(self.qkv, norms, self.proj), x, self.dim, layout, request)

    def extra_repr(self) -> str:
        return described(
            self, "window", "shift", "pattern", "causal", "dropout", "scale", "softcap", "parallel"
        )


def described(layer: nn.Module, *options: str) -> str:
    """A layer's sizes, and those of its `options` that are set, as its `extra_repr`."""
    dim, heads, key_heads, head_dim = (
        getattr(layer, name) for name in ("dim", "num_heads", "num_kv_heads", "head_dim")
    )
    words = [f"{dim}, num_heads={heads}"]
    words += [f"num_kv_heads={key_heads}"] * (key_heads not in (None, heads))
    words += [f"head_dim={head_dim}"] * (heads * head_dim != dim)
    return ", ".join(words + [f"{n}={getattr(layer, n)}" for n in options if getattr(layer, n)])


def self_attention(
    children: Children,
    x: Tensor,
    width: int,
    layout: HeadLayout,
    request: Request,
    rotate: Callable[[Tensor], Tensor] | None = None,
    rotate_first: bool = False,
) -> Tensor:
    """The layer on `x[B, *grid, width]`: as one op where that is safe, else by calling `children`.

    If only the projections must be called, as under LoRA, the op still does the norm and RoPE.

    Args:
        rotate: turns this rank's q or k `[B, *grid, heads, D]`, where tables in `request` cannot.
        rotate_first: do so before the norm.
    """
    replicas = is_dtensor(x)
    if replicas and not takes_dtensors(children.inputs[0]):
        mesh, request = unwrap("x", x, x.dim() - 1, request)
        local = mesh.local("x", x)
        return mesh.wrap(
            self_attention(children, local, width, layout, request, rotate, rotate_first)
        )
    with raising_together(request.peers):
        if not replicas:  # otherwise the op or the children check it
            attention_checks.tokens("x", x, width)
        call_norms = reason_to_call_norms([children.norms], layout, x, replicas)
        if rotate is not None:
            call_norms = call_norms or "rope is called on q and k, between the projections"
        unfused = children.reason_to_call_linears(replicas) or call_norms
        norm = None if call_norms else children.norms.as_argument(x)
        if unfused is not None:
            q, k, v = children.project(x, layout, call_norms is not None, rotate, rotate_first)
    request = replaced(request, qk_norm=norm, num_kv_heads=layout.key_heads, unfused=unfused)
    if unfused is None:
        return api.attend_block(x, *children.layers, layout.heads, request)
    return children.project_out(api.attend(q, k, v, request)[0].flatten(-2))
