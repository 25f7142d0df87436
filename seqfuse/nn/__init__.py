"""Modules: parameters and options only."""

from seqfuse.nn.cross_attention import CrossAttention
from seqfuse.nn.multihead_attention import MultiheadAttention
from seqfuse.nn.self_attention import SelfAttention

__all__ = ["CrossAttention", "MultiheadAttention", "SelfAttention"]
