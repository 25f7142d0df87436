"""The replacement for `torch.nn.MultiheadAttention`. Start with `module.py`."""

from seqfuse.nn.multihead_attention.module import MultiheadAttention, no_fast_path

__all__ = ["MultiheadAttention", "no_fast_path"]
