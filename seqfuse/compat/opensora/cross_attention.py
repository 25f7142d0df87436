"""Open-Sora's cross attention."""

from collections.abc import Sequence

from torch import Tensor, nn

from seqfuse.comm.collectives import reduce_backward
from seqfuse.comm.group import rank_and_size
from seqfuse.compat.opensora.communication import current_parallel
from seqfuse.core import checks
from seqfuse.nn.cross_attention import CrossAttention
from seqfuse.ops import attention_checks


class MultiHeadCrossAttention(CrossAttention):
    """`seqfuse.nn.CrossAttention` under Open-Sora's names."""

    def __init__(
        self, d_model: int, num_heads: int, attn_drop: float = 0.0, proj_drop: float = 0.0
    ) -> None:
        checks.head_size("d_model", d_model, num_heads)
        super().__init__(d_model, num_heads)
        self.d_model = d_model
        self.attn_drop, self.proj_drop = nn.Dropout(attn_drop), nn.Dropout(proj_drop)

    def forward(
        self, x: Tensor, cond: Tensor, mask: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """Attend from `x` to `cond`, and return a tensor shaped like `x`.

        `mask` holds each sample's number of rows in `cond`, which is packed or `[B, L, C]`.
        """
        dropout = self.attn_drop.p if self.attn_drop.training else 0.0
        y: Tensor = self.proj_drop(self.attend(x, cond, mask, dropout, ("cond", "mask")))
        return y


class SeqParallelMultiHeadCrossAttention(MultiHeadCrossAttention):
    """Cross attention for a shard of x.

    Nothing travels in forward, and `cond` gets its complete gradient.
    """

    def forward(
        self, x: Tensor, cond: Tensor, mask: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        parallel = current_parallel()
        attention_checks.tokens("cond", cond, self.context_dim)
        if parallel is not None:
            group = parallel.group_name
            (cond,) = reduce_backward([cond], group, 1 / rank_and_size(group)[1])
        return super().forward(x, cond, mask)
