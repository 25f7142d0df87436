"""Attention from video tokens to text."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm.dtensor import DTensorLayout
from seqfuse.core import checks
from seqfuse.core.modules import refuse_dtensor_parameters
from seqfuse.core.tensors import Device, is_dtensor
from seqfuse.layout.heads import HeadLayout
from seqfuse.nn.norm import ACROSS_HEADS, NormChildren, new_norms, reason_to_call_norms
from seqfuse.ops import api, attention_checks

UNFUSED = "q_linear and kv_linear have different inputs"


class CrossAttention(nn.Module):
    """Each token attends to its own sample's context.

    It needs no `parallel`: shard `x` in any way, and give every rank the whole context.

    Args:
        dim: the width C of the tokens; `num_heads` must divide it.
        context_dim: the width of the context; `dim` by default.
        dropout: on the attention weights, in training.
        qk_norm, norm_eps: as in `SelfAttention`.

    The state is `q_linear`, `kv_linear` and `proj`, as in Open-Sora's cross attention, and with
    `qk_norm` also `q_norm` and `k_norm`.

    Example:
        >>> layer, text = CrossAttention(64, 4, context_dim=32), torch.randn(1, 7 + 3, 32)
        >>> layer(torch.randn(2, 4, 12, 20, 64), text, lengths=[7, 3]).shape
        torch.Size([2, 4, 12, 20, 64])
    """

    norm_across_heads = False  # for modules that were pickled without it

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        context_dim: int | None = None,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        qk_norm: bool | str = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.head_dim = checks.head_size("dim", dim, num_heads)
        self.dim, self.num_heads = dim, num_heads
        self.context_dim = dim if context_dim is None else context_dim
        checks.positive_int("context_dim", self.context_dim)
        self.dropout = checks.number("dropout", dropout, 0, 1)
        layout = HeadLayout(num_heads, num_heads, self.head_dim)
        self.q_norm, self.k_norm = new_norms(qk_norm, layout, norm_eps, device, dtype)
        self.norm_across_heads = qk_norm == ACROSS_HEADS
        self.q_linear = nn.Linear(dim, dim, True, device, dtype)
        self.kv_linear = nn.Linear(self.context_dim, 2 * dim, True, device, dtype)
        self.proj = nn.Linear(dim, dim, True, device, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that was pickled without norms gets the children that stand for none."""
        absent = {"q_norm": nn.Identity(), "k_norm": nn.Identity()}
        children = (
            state["_modules"] if "q_norm" in state["_modules"] else absent | state["_modules"]
        )
        super().__setstate__(state | {"_modules": children})  # type: ignore[no-untyped-call]

    def forward(
        self, x: Tensor, context: Tensor, lengths: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """`x[B, *grid, C]` to the same shape.

        Args:
            context: `[B, L, context_dim]`, or packed as `[1, sum(lengths), context_dim]`.
            lengths: how many rows each sample attends to: its first ones, or, when packed, the
                next ones. A context with one sample counts as packed. None is all L rows.
        """
        dropout = self.dropout if self.training else 0.0
        return self.attend(x, context, lengths, dropout, ("context", "lengths"))

    def attend(
        self,
        x: Tensor,
        context: Tensor,
        lengths: Tensor | Sequence[int] | None,
        dropout: float,
        names: tuple[str, str],
    ) -> Tensor:
        """`forward`, for a subclass that has other `names` for the context and its lengths."""
        if is_dtensor(x):
            refuse_dtensor_parameters(self)
            layout = DTensorLayout.of("x", x, range(x.dim() - 1))
            local, context = layout.local("x", x), layout.whole(names[0], context, batched=True)
            return layout.wrap(self.attend(local, context, lengths, dropout, names))
        attention_checks.tokens("x", x, self.dim)
        attention_checks.tokens(names[0], context, self.context_dim)
        packed = lengths is not None and context.shape[0] == 1
        if not packed and context.shape[0] != x.shape[0]:
            raise ValueError(
                f"{names[0]} must have the {x.shape[0]} samples of x, or be packed into one with "
                f"{names[1]} given; got shape {tuple(context.shape)}"
            )
        if lengths is not None:
            lengths = attention_checks.lengths(names[1], lengths, x)
            attention_checks.length_values(
                names[1], lengths, math.prod(context.shape[1:-1]), packed
            )
        q = torch.unflatten(self.q_linear(x), -1, (self.num_heads, self.head_dim))
        kv = torch.unflatten(self.kv_linear(context), -1, (2, self.num_heads, self.head_dim))
        k, v = kv.unbind(-3)
        norms, norm = NormChildren(self.q_norm, self.k_norm, self.norm_across_heads), None
        heads = HeadLayout(self.num_heads, self.num_heads, self.head_dim)
        if reason_to_call_norms([norms], heads, x) is None:
            norm = norms.as_argument(x)
        else:
            q, k = (each.to(v.dtype) for each in norms.called(q, k))
        request = api.Request(
            key_lengths=lengths, packed=packed, dropout_p=dropout, qk_norm=norm, unfused=UNFUSED
        )
        y: Tensor = self.proj(api.attend(q, k, v, request)[0].flatten(-2))
        return y
