"""Triton-fused, sequence-parallel attention for PyTorch."""

from seqfuse import integrations, nn
from seqfuse.comm.collectives import gather, split
from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations.any_model import parallelize_attention
from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.boxes import ChunkCausal, Neighborhood, Sliding
from seqfuse.layout.sparse.given import BlockSparse, Packed, TopBlocks
from seqfuse.nn.conversion import convert
from seqfuse.ops.api import attention, attention_block
from seqfuse.ops.backends.selection import register_backend, use_backend
from seqfuse.ops.explanation import explain
from seqfuse.ops.kv_cache import KVCache
from seqfuse.ops.scaled_dot_product import scaled_dot_product_attention
from seqfuse.tools.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "BlockSparse",
    "ChunkCausal",
    "KVCache",
    "Neighborhood",
    "Packed",
    "QKNorm",
    "Rope",
    "SequenceParallel",
    "Sliding",
    "TopBlocks",
    "attention",
    "attention_block",
    "convert",
    "explain",
    "gather",
    "integrations",
    "nn",
    "parallelize_attention",
    "register_backend",
    "scaled_dot_product_attention",
    "split",
    "tune",
    "use_backend",
]
