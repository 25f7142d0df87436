"""Named ranges for `torch.profiler`, which cost next to nothing while it is off."""

import contextlib

import torch

from seqfuse.core.torch_internals import is_profiling

_NOTHING = contextlib.nullcontext()


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A block that shows as `name` in a profile."""
    return torch.profiler.record_function(name) if is_profiling() else _NOTHING
