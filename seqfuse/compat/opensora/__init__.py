"""Open-Sora's attention layers (v1.2 and v1.3). Their state dicts load unchanged."""

from seqfuse.compat.opensora.attention import Attention, SeqParallelAttention
from seqfuse.compat.opensora.communication import (
    all_to_all,
    gather_forward_split_backward,
    get_sequence_parallel_group,
    set_sequence_parallel_group,
    split_forward_gather_backward,
)
from seqfuse.compat.opensora.cross_attention import (
    MultiHeadCrossAttention,
    SeqParallelMultiHeadCrossAttention,
)
from seqfuse.compat.opensora.rotary import RotaryEmbedding

__all__ = [
    "Attention",
    "MultiHeadCrossAttention",
    "RotaryEmbedding",
    "SeqParallelAttention",
    "SeqParallelMultiHeadCrossAttention",
    "all_to_all",
    "gather_forward_split_backward",
    "get_sequence_parallel_group",
    "set_sequence_parallel_group",
    "split_forward_gather_backward",
]
