"""Sequence parallelism, fused attention and sparse patterns for diffusers' transformers."""

import sys

from seqfuse.integrations.diffusers import pickled
from seqfuse.integrations.diffusers.adapter import Adapter, register
from seqfuse.integrations.diffusers.parallelization import (
    convert,
    parallelize,
    restore,
    set_pattern,
)
from seqfuse.integrations.diffusers.processor import Processor
from seqfuse.integrations.diffusers.shards import Shards

__all__ = [
    "Adapter",
    "Processor",
    "Shards",
    "convert",
    "parallelize",
    "register",
    "restore",
    "set_pattern",
]

sys.modules.update({f"{__name__}.{name}": pickled for name in pickled.FILES})
