"""Backends by name: which one is asked for, whether it can run, and what `auto` means."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqfuse.kernels import tuning_file
from seqfuse.kernels.estimate import Work, one_launch_is_ahead
from seqfuse.kernels.tuning_file import Layer
from seqfuse.ops.backends import flash_backend
from seqfuse.ops.backends.base import Backend
from seqfuse.ops.backends.torch_backend import TorchBackend

NAMES = ("auto", "fused", "triton", "flash", "torch")
LARGEST_TRITON_HEAD = 256
OLDEST_TRITON_GPU = (8, 0)
SHORT_GROUP = 128
# Beyond this many keys, dense attention is bound by the matrix units, where cuDNN is ahead.
LONG_GROUP = 2048


class _Choice:
    """One block's backend. Two are equal only if they are the same block."""

    def __init__(self, name: str) -> None:
        self.name = name


# The default, then the open blocks of all threads. A plain global, because Dynamo guards on one
# and cannot trace a ContextVar.
_choices = [_Choice(os.environ.get("SEQFUSE_BACKEND") or "auto")]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the calls inside the block, and later their backward, on the backend `name`.

    The choice holds for the whole process: of the blocks that are open in any thread, the latest
    counts. `SEQFUSE_BACKEND` sets the default.

    Args:
        name: `"fused"` (projections and attention in Triton), `"triton"` (attention in Triton),
            `"flash"` (attention in flash-attn), `"torch"` or `"auto"`. A named backend runs or
            raises: it never falls back.

    Example:
        >>> with use_backend("torch"):
        ...     requested()
        'torch'
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of the backends {NAMES}, got {name!r}")
    choice = _Choice(name)
    _choices.append(choice)
    try:
        yield
    finally:
        _choices.remove(choice)


def requested() -> str:
    name = _choices[-1].name
    if name not in NAMES:
        raise ValueError(f"SEQFUSE_BACKEND must be one of {NAMES}, got {name!r}")
    return name


def obstacle(name: str, like: Tensor, head_dim: int, masked: str | None) -> Exception | None:
    """Why backend `name` cannot run on tensors like `like`, as the error to raise.

    `masked` names what the call needs beyond plain attention, such as a bias.
    """
    if name in ("auto", "torch"):
        return None
    if name == "flash" and (error := flash_backend.obstacle(like.dtype, masked)):
        return error
    instead = "use the 'torch' or 'auto' backend"
    if like.dtype == torch.float64:
        return TypeError(f"the {name!r} backend does not take dtype float64: {instead}")
    if head_dim > LARGEST_TRITON_HEAD:
        return ValueError(
            f"the {name!r} backend takes a head size up to {LARGEST_TRITON_HEAD}, "
            f"got {head_dim}: {instead}"
        )
    reason = _triton_obstacle(like.device)
    return RuntimeError(f"the {name!r} backend {reason}, or {instead}") if reason else None


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs Triton: install it"
    from seqfuse.kernels.language import INTERPRETER_WORKS

    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_TRITON_GPU:
            return "needs an NVIDIA GPU of compute capability 8.0 or later: use one"
    elif device.type != "meta" and not (device.type == "cpu" and INTERPRETER_WORKS):
        return (
            f"got tensors on {device.type}: move them to a GPU, or set TRITON_INTERPRET=1 before "
            "Python starts to interpret the kernels on the CPU"
        )
    return None


def resolve(name: str, like: Tensor, layer: Layer, work: Work | None) -> Backend:
    """The backend for one call. It depends on nothing that differs in backward."""
    if name == "auto":
        name = tuning_file.tuned(like.device).backends.get(layer, "")
        if not name or name not in usable(like, layer):
            name = shipped(like, layer, work)
    return _instance(name)


def usable(like: Tensor, layer: Layer) -> list[str]:
    """The backends that `auto` may choose from."""
    if obstacle("triton", like, layer.head_dim, None):
        return ["torch"]
    names = ["fused"] * layer.projections + ["triton"] + ["sdpa"] * layer.transforms + ["torch"]
    return (
        names if layer.masks or obstacle("flash", like, layer.head_dim, None) else [*names, "flash"]
    )


def shipped(like: Tensor, layer: Layer, work: Work | None) -> str:
    """What `auto` means until it is tuned. No GPU has timed these rules yet.

    `work` is None unless the layer's projections are part of the call.
    """
    if not like.is_cuda or obstacle("triton", like, layer.head_dim, None):
        return "torch"
    if work is not None and like.itemsize == 2:
        gpu = _properties(like.device)
        if gpu.major == 9 and one_launch_is_ahead(work, gpu.multi_processor_count):
            return "fused"
    long_and_dense = layer.length > LONG_GROUP and not layer.indirect
    # In float32 our dots do not use the matrix units, and PyTorch's do.
    needs_matrix_units = like.dtype == torch.float32 and layer.length > SHORT_GROUP
    if (long_and_dense or needs_matrix_units) and not layer.masks and layer.head_dim % 8 == 0:
        return "sdpa"
    return "triton"


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


@functools.cache
def _instance(name: str) -> Backend:
    if name == "torch":
        return TorchBackend()
    from seqfuse.ops.backends import triton_backends

    if name == "flash":
        return triton_backends.AfterNormRope(flash_backend.FlashAttention())
    if name == "sdpa":  # not a name that users pass: PyTorch's attention after our norm and RoPE
        return triton_backends.AfterNormRope(TorchBackend())
    return triton_backends.FusedBackend() if name == "fused" else triton_backends.TritonBackend()
