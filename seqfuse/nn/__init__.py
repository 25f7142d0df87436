"""Modules: their parameters and options, and how those are built and sharded."""

from seqfuse.nn.cross_attention import CrossAttention
from seqfuse.nn.lazy import LazyInitContext
from seqfuse.nn.multihead_attention import MultiheadAttention
from seqfuse.nn.parallel_linear import ColumnParallelLinear, RowParallelLinear
from seqfuse.nn.self_attention import SelfAttention
from seqfuse.nn.tensor_parallel_attention import TensorParallelAttention

__all__ = [
    "ColumnParallelLinear",
    "CrossAttention",
    "LazyInitContext",
    "MultiheadAttention",
    "RowParallelLinear",
    "SelfAttention",
    "TensorParallelAttention",
]
