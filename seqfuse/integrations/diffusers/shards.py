"""How one call's tokens are shared out."""

from torch import Tensor

from seqfuse.comm.collectives import all_gather, own_shard
from seqfuse.comm.group import SequenceParallel, rank_and_size
from seqfuse.integrations.diffusers.hooks import skipping_scores
from seqfuse.layout.rope import Rope
from seqfuse.layout.shards import chunk_sizes
from seqfuse.ops import api

UNFUSED = "the processor calls to_q, to_k, to_v and to_out itself"


class Shards:
    """`tokens` tokens, cut among the ranks as by `torch.chunk`.

    It reaches the attention layers as an argument of the blocks. Kept on the model, it could be a
    later call's by the time checkpointing recomputes them. It is not a tuple or a dataclass, since
    FSDP2 would round the tables in those to the parameters' dtype.

    Args:
        rope: tables over all tokens, the replicated ones included.
    """

    def __init__(self, tokens: int, parallel: SequenceParallel, rope: Rope | None = None) -> None:
        rank, ranks = rank_and_size(parallel.group_name)
        self.tokens, self.parallel, self.rope = tokens, parallel, rope
        self.sizes = chunk_sizes(tokens, ranks)
        self.size = self.sizes[rank]

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's part. Backward sends nothing: the mean over the ranks joins the parts."""
        if whole.shape[dim] != self.tokens:
            raise ValueError(
                f"expected {self.tokens} tokens along dim {dim}, got shape {tuple(whole.shape)}"
            )
        return own_shard(whole, dim, self.sizes, self.parallel.group_name)

    def gather(self, shard: Tensor) -> Tensor:
        """All tokens, from each rank's `[B, size, ...]`."""
        return all_gather(shard, 1, self.sizes, self.parallel.group_name)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, front: int = 0
    ) -> Tensor:
        """Full attention on `[B, front + size, heads, D]`; all ranks hold the `front` tokens."""
        if skipping_scores():
            return v
        request = api.Request(
            bias=bias,
            rope=self.rope,
            parallel=self.parallel,
            shard_sizes=self.sizes,
            replicated=(front, 0),
            unfused=UNFUSED,
        )
        return api.attend(q, k, v, request)[0]
