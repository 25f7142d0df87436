"""Attention over two streams, such as text and video, that have weights of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.records import replaced
from seqfuse.core.tensors import Device
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.nn.children import Children, head_layout
from seqfuse.nn.norm import ACROSS_HEADS, NormChildren, new_norms, reason_to_call_norms
from seqfuse.nn.self_attention import described
from seqfuse.ops import api, attention_checks, pattern_checks
from seqfuse.ops.request import Request, checked_softcap


class JointAttention(nn.Module):
    """The two-stream layer of Flux, SD3 and HunyuanVideo.

    Each stream has its own projections and norms, and all tokens of both attend to each other.

    Args:
        context_dim: the width of the context; `dim` by default.
        context_first: the sequence is `[context, x]`, and otherwise `[x, context]`.
        parallel: `x` is this rank's shard, and every rank holds the whole context. The context's
            gradient is complete once it is summed over the ranks, as those of the parameters are.

    The other arguments are those of `SelfAttention`. The state is `qkv`, `q_norm`, `k_norm` and
    `proj`, and the same four with `context_` in front.

    Example:
        >>> layer = JointAttention(64, 4, context_dim=32, qk_norm=True)
        >>> y, y_context = layer(torch.randn(2, 100, 64), torch.randn(2, 7, 32))
        >>> y.shape, y_context.shape
        (torch.Size([2, 100, 64]), torch.Size([2, 7, 32]))
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        context_dim: int | None = None,
        context_first: bool = True,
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
        self.num_heads, self.num_kv_heads, self.head_dim = layout
        self.dim, self.context_dim = dim, dim if context_dim is None else context_dim
        checks.positive_int("context_dim", self.context_dim)
        flags = {"context_first": context_first, "causal": causal}
        for name, value in (flags | {"qkv_bias": qkv_bias, "out_bias": out_bias}).items():
            checks.flag(name, value)
        attention_checks.parallel_type(parallel)
        attention_checks.window(window, shift, None)
        pattern_checks.of_module(pattern, window, causal)
        self.window, self.shift, self.pattern = checks.frozen(window), checks.frozen(shift), pattern
        self.context_first, self.causal, self.parallel = context_first, causal, parallel
        self.dropout = checks.number("dropout", dropout, 0, 1)
        self.softcap = checked_softcap(softcap)
        self.scale = None if scale is None else checks.number("scale", scale)
        self.norm_across_heads = qk_norm == ACROSS_HEADS

        def stream(width: int) -> tuple[nn.Module, nn.Module, nn.Module, nn.Module]:
            norms = new_norms(qk_norm, layout, norm_eps, device, dtype)
            qkv = nn.Linear(width, sum(layout.widths), qkv_bias, device, dtype)
            return qkv, *norms, nn.Linear(layout.widths[0], width, out_bias, device, dtype)

        self.qkv, self.q_norm, self.k_norm, self.proj = stream(dim)
        context = stream(self.context_dim)
        self.context_qkv, self.context_q_norm, self.context_k_norm, self.context_proj = context

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        *,
        rope: Rope | None = None,
        bias: Tensor | None = None,
        key_lengths: Tensor | Sequence[int] | None = None,
        shard_sizes: Sequence[int] | None = None,
        pattern: UserPattern | None = None,
        grid: Sequence[int] | None = None,
        relative_bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`x[B, L, dim]` and `context[B, M, context_dim]`, each to the same shape.

        The keywords are those of `seqfuse.attention`. `rope`, `bias` and `key_lengths` cover the
        whole sequence of both streams, and `shard_sizes` only `x`. A window, a pattern or a
        relative bias needs the `grid` of x, and the context's tokens are then global.
        """
        request = Request(
            window=self.window,
            shift=self.shift,
            pattern=self.pattern if pattern is None else pattern,
            grid=grid,
            relative_bias=relative_bias,
            causal=self.causal,
            scale=checks.constant(self.scale),
            bias=bias,
            key_lengths=key_lengths,
            rope=rope,
            dropout_p=self.dropout if self.training else 0.0,
            parallel=self.parallel,
            shard_sizes=shard_sizes,
            softcap=self.softcap,
            num_kv_heads=self.num_kv_heads,
        )
        across = self.norm_across_heads
        norms = NormChildren(self.q_norm, self.k_norm, across)
        context_norms = NormChildren(
            self.context_q_norm, self.context_k_norm, across, ("context_q_norm", "context_k_norm")
        )
        children = (
            Children(self.qkv, norms, self.proj),
            Children(
                self.context_qkv, context_norms, self.context_proj, ("context_qkv", "context_proj")
            ),
        )
        with raising_together(request.peers):
            attention_checks.tokens("x", x, self.dim)
            attention_checks.tokens("context", context, self.context_dim)
            attention_checks.two_streams(x, context)
        layout = HeadLayout(self.num_heads, self.num_kv_heads, self.head_dim)
        return joint_attention(children, (x, context), layout, self.context_first, request)

    def extra_repr(self) -> str:
        options = "window", "shift", "pattern", "causal", "dropout", "scale", "softcap", "parallel"
        return f"{described(self, *options)}, context_first={self.context_first}"


def joint_attention(
    children: tuple[Children, Children],
    inputs: tuple[Tensor, Tensor],
    layout: HeadLayout,
    context_first: bool,
    request: Request,
) -> tuple[Tensor, Tensor]:
    """The layer on x and the context: as one op where that is safe, else by calling `children`."""
    (own, other), (x, context) = children, inputs
    with raising_together(request.peers):
        call_norms = reason_to_call_norms([own.norms, other.norms], layout, x)
        unfused = own.reason_to_call_linears() or other.reason_to_call_linears() or call_norms
        if (
            unfused is None
            and request.parallel is not None
            and request.parallel.strategy == "windows"
        ):
            unfused = "the strategy 'windows' sends q, k and v of two streams"
        if call_norms is None:
            norms = own.norms.as_argument(x), other.norms.as_argument(x)
            request = replaced(request, qk_norm=norms[0], context_norm=norms[1])
        if unfused is not None:
            streams = [
                other.project(context, layout, call_norms is not None),
                own.project(x, layout, call_norms is not None),
            ]
            in_order = streams if context_first else streams[::-1]
            q, k, v = (torch.cat(pair, 1) for pair in zip(*in_order, strict=True))
    if unfused is None:
        both = (x, *own.layers), (context, *other.layers)
        return api.attend_joint(both, layout.heads, context_first, request)
    request = api.with_context(replaced(request, unfused=unfused), context.shape[1], context_first)
    out = api.attend(q, k, v, request)[0].flatten(2)
    if context_first:
        of_context, of_x = out.split([context.shape[1], x.shape[1]], 1)
    else:
        of_x, of_context = out.split([x.shape[1], context.shape[1]], 1)
    return own.project_out(of_x), other.project_out(of_context)
