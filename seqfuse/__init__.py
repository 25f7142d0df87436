"""Triton-fused, sequence-parallel attention for PyTorch."""

from seqfuse import nn
from seqfuse.comm.collectives import gather, split
from seqfuse.comm.group import SequenceParallel
from seqfuse.layout.rope import Rope
from seqfuse.ops.api import attention, attention_block
from seqfuse.ops.backends.selection import use_backend
from seqfuse.tools.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "Rope",
    "SequenceParallel",
    "attention",
    "attention_block",
    "gather",
    "nn",
    "split",
    "tune",
    "use_backend",
]
