"""Backends by name: which one is asked for, whether it can run, and what `auto` means."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqfuse.kernels.runtime import tuning_file
from seqfuse.kernels.runtime.estimate import Work, one_launch_is_ahead
from seqfuse.kernels.runtime.tuning_file import Layer
from seqfuse.layout import cache
from seqfuse.layout.spec import TRANSFORMS
from seqfuse.ops.backends.base import Backend
from seqfuse.ops.backends.flash import flash_backend
from seqfuse.ops.backends.pytorch.backend import TorchBackend
from seqfuse.ops.backends.pytorch.core import TorchCore
from seqfuse.ops.backends.registered import AttentionFunction, RegisteredBackend

NAMES = ("auto", "fused", "triton", "flash", "torch")
LARGEST_TRITON_HEAD = 256
OLDEST_TRITON_GPU = (8, 0)
SHORT_GROUP = 128
# Beyond this many keys, dense attention is bound by the matrix units, where cuDNN is ahead.
LONG_GROUP = 2048
# A call with no other features suits any fused attention kernel. Tuning files call the rest masks.
UNMASKED = TRANSFORMS | {"window", "causal", "grouped heads", "cache"}


class _Choice:
    """The backend of one `use_backend` block. Two are equal only if they are the same block."""

    def __init__(self, name: str) -> None:
        self.name = name


# The default, then the open blocks of all threads. A plain global, because Dynamo guards on one
# and cannot trace a ContextVar.
_choices = [_Choice(os.environ.get("SEQFUSE_BACKEND") or "auto")]
_registered: dict[str, RegisteredBackend] = {}


def register_backend(name: str, function: AttentionFunction) -> None:
    """Make `function` the attention kernel of a backend that `use_backend(name)` selects.

    seqfuse still does the projections, the norm, RoPE, windows, the exchange and backward. Register
    on every rank. Registering a name again replaces its function.

    Args:
        function: `function(q, k, v, *, causal, scale)` gets `[B, L, heads, D]` after norm and RoPE,
            with k and v repeated to the heads of q. It returns the output, or the output and the
            natural log-sum-exp `[B, L, heads]`, which training, `return_lse` and `ring` need.
            `causal` is true only if q and k are equally long.

    Example:
        >>> import seqfuse
        >>> def plain(q, k, v, *, causal, scale):
        ...     qkv = (each.transpose(1, 2) for each in (q, k, v))
        ...     sdpa = torch.nn.functional.scaled_dot_product_attention
        ...     return sdpa(*qkv, is_causal=causal, scale=scale).transpose(1, 2)
        >>> register_backend("plain", plain)
        >>> with use_backend("plain"), torch.no_grad():
        ...     seqfuse.nn.SelfAttention(16, 2, window=(4,))(torch.randn(1, 10, 16)).shape
        torch.Size([1, 10, 16])
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not name or name in (*NAMES, "sdpa"):
        raise ValueError(f"name must not be empty or one of {(*NAMES, 'sdpa')}, got {name!r}")
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    _registered[name] = RegisteredBackend(name, function, _around_registered)
    cache.TABLES.forget_prepared_calls()


def is_registered(name: str) -> bool:
    return name not in NAMES and name in _registered


def gives_lse(name: str, like: Tensor, head_dim: int) -> bool:
    """Whether the registered backend `name` returns a log-sum-exp."""
    return _registered[name].gives_lse(like, head_dim)


def require_lse(name: str, like: Tensor, head_dim: int) -> None:
    """Raise if `name` is a registered backend that returns no log-sum-exp."""
    if is_registered(name) and not gives_lse(name, like, head_dim):
        raise _registered[name].lacks_lse()


def _around_registered(like: Tensor) -> Backend:
    """Our norm and RoPE kernels where they can run, and PyTorch's kernel for backward."""
    in_triton = like.is_cuda and not _unavailable("triton", like, like.shape[-1])
    return instance("sdpa" if in_triton else "torch")


def _unknown(argument: str, name: object) -> ValueError | None:
    if isinstance(name, str) and (name in NAMES or name in _registered):
        return None
    return ValueError(
        f"{argument} must be one of the backends {(*NAMES, *_registered)}, got {name!r}"
    )


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the calls inside the block, and later their backward, on the backend `name`.

    The choice holds for the whole process: of the blocks that are open in any thread, the latest
    counts. `SEQFUSE_BACKEND` sets the default.

    Args:
        name: `"fused"` (projections and attention in Triton), `"triton"` (attention in Triton),
            `"flash"` (attention in flash-attn), `"torch"`, `"auto"`, or one from
            `register_backend`. A named backend runs or raises: it never falls back.

    Example:
        >>> with use_backend("torch"):
        ...     requested()
        'torch'
    """
    if (error := _unknown("name", name)) is not None:
        raise error
    choice = _Choice(name)
    _choices.append(choice)
    try:
        yield
    finally:
        _choices.remove(choice)


def chosen() -> str:
    """The name of the backend that is asked for now. It may be no backend's."""
    return _choices[-1].name


def requested() -> str:
    """`chosen`, or an error if the environment names no backend."""
    name = chosen()
    if (error := _unknown("SEQFUSE_BACKEND", name)) is not None:
        raise error
    return name


def unsupported_reason(
    name: str, like: Tensor, head_dim: int, features: frozenset[str] = frozenset()
) -> Exception | None:
    """Why backend `name` cannot run a call with `features` on tensors like `like`, as an error."""
    if name == "auto":
        return None
    if name not in (*NAMES, "sdpa", *_registered):  # in an exported program
        return ValueError(f"the {name!r} backend is unknown here: call register_backend first")
    needs_triton = name != "torch" and name not in _registered
    if needs_triton and (error := _unavailable(name, like, head_dim)):
        return error
    if missing := features - instance(name).features:
        instead = "" if name == "torch" else ": use the 'torch' or 'auto' backend"
        return ValueError(
            f"the {name!r} backend does not take {', '.join(sorted(missing))}{instead}"
        )
    return None


def _unavailable(name: str, like: Tensor, head_dim: int) -> Exception | None:
    """Why a backend that needs Triton cannot run on tensors like `like` at all."""
    if name == "flash" and (error := flash_backend.unsupported_reason(like.dtype)):
        return error
    instead = "use the 'torch' or 'auto' backend"
    if like.dtype == torch.float64:
        return TypeError(f"the {name!r} backend does not take dtype float64: {instead}")
    if head_dim > LARGEST_TRITON_HEAD:
        return ValueError(
            f"the {name!r} backend takes a head size up to {LARGEST_TRITON_HEAD}, "
            f"got {head_dim}: {instead}"
        )
    reason = _triton_unavailable(like.device)
    return RuntimeError(f"the {name!r} backend {reason}, or {instead}") if reason else None


@functools.cache
def _triton_unavailable(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs Triton: install it"
    from seqfuse.kernels.device.language import INTERPRETER_WORKS

    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_TRITON_GPU:
            return "needs an NVIDIA GPU of compute capability 8.0 or later: use one"
    elif device.type != "meta" and not (device.type == "cpu" and INTERPRETER_WORKS):
        return (
            f"got tensors on {device.type}: move them to a GPU, or set TRITON_INTERPRET=1 before "
            "Python starts to interpret the kernels on the CPU"
        )
    return None


def resolve(
    name: str, like: Tensor, layer: Layer, work: Work | None, features: frozenset[str]
) -> str:
    """The backend of one call, never `auto`. It depends on nothing that differs in backward."""
    if name != "auto":
        return name
    tuned = tuning_file.tuned(like.device).backends.get(layer, "")
    preferred = [tuned] if tuned and tuned in usable(like, layer) else []
    for candidate in (*preferred, default_backend(like, layer, work), "torch"):
        if features <= instance(candidate).features:
            return candidate
    missing = ", ".join(sorted(features - instance("torch").features))
    raise ValueError(f"no backend takes {missing} on {like.device.type}")


def usable(like: Tensor, layer: Layer) -> list[str]:
    """The backends that tuning may choose from for all calls of this kind."""
    if unsupported_reason("triton", like, layer.head_dim):
        return ["torch"]
    names = ["fused"] * layer.projections + ["triton"] + ["sdpa"] * layer.transforms + ["torch"]
    flash = not layer.masks and not unsupported_reason("flash", like, layer.head_dim)
    return names + ["flash"] * flash


def default_backend(like: Tensor, layer: Layer, work: Work | None) -> str:
    """What `auto` means until it is tuned. No GPU has timed these rules yet.

    `work` is None unless one launch could run the whole layer at its best.
    """
    if not like.is_cuda or unsupported_reason("triton", like, layer.head_dim):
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


def instance(name: str) -> Backend:
    """The backend of this name, which must be available."""
    return _registered.get(name) or _built_in(name)


@functools.cache
def _built_in(name: str) -> Backend:
    if name == "torch":
        return TorchBackend()
    from seqfuse.ops.backends import triton_backends

    if name == "flash":
        return triton_backends.AfterNormRope(flash_backend.FlashAttention())
    if name == "sdpa":  # not a name that users pass: PyTorch's attention after our norm and RoPE
        return triton_backends.AfterNormRope(TorchCore())
    return triton_backends.FusedBackend() if name == "fused" else triton_backends.TritonBackend()
