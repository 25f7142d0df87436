"""Sequence parallelism for diffusers' video transformers."""

from seqfuse.integrations.diffusers.adapter import Adapter, register
from seqfuse.integrations.diffusers.parallelization import parallelize
from seqfuse.integrations.diffusers.processor import Processor
from seqfuse.integrations.diffusers.shards import Shards

__all__ = ["Adapter", "Processor", "Shards", "parallelize", "register"]
