"""DistriFusion's tensor-parallel attention."""

from seqfuse.compat.distrifuser.attention import DistriAttentionTP
from seqfuse.compat.distrifuser.config import DistriConfig

__all__ = ["DistriAttentionTP", "DistriConfig"]
