"""The one place where a tile is chosen and a kernel is launched."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from seqfuse.kernels.device.language import INTERPRETED
from seqfuse.kernels.runtime import tuning_file
from seqfuse.kernels.runtime.specialisation import compile_for, signature
from seqfuse.kernels.runtime.tiles import SHORT_KERNELS, Problem, Tile, default_tile, length_bucket
from seqfuse.layout.spec import Spec

# Without a GPU, the kernels take the paths that they would take on an H100.
H100_ARCH, H100_PROCESSORS = 90, 132

_problem = functools.cache(Problem)  # there are few, and looking one up is quicker than making it
_compiled: dict[Hashable, Any] = {}  # by device and signature


class Launcher:
    """Chooses tiles and runs kernels. Subclasses compile without running, or try other tiles."""

    def arch(self, device: torch.device) -> int:
        return _cuda_device(device)[0] if device.type == "cuda" else H100_ARCH

    def tile(self, problem: Problem, device: torch.device) -> Tile:
        return tuning_file.tuned(device).tiles.get(problem) or default_tile(problem)

    def run(self, kernel: Any, tile: Tile, programs: int, arguments: tuple[Any, ...]) -> None:
        """Raises `OutOfResources` if the tile does not fit."""
        if INTERPRETED:
            with numpy.errstate(all="ignore"):  # a softmax relies on infinities
                kernel[(programs,)](*arguments, *tile.sizes)
            return
        # Triton launches on the current device, not on the tensors'.
        with torch.cuda.device(arguments[0].data.get_device()):
            key = driver.active.get_current_device(), signature(kernel, tile, arguments)
            if (compiled := _compiled.get(key)) is None:
                compiled = _compiled[key] = compile_for(kernel, tile, arguments)
            compiled[programs, 1, 1](*arguments, *tile.sizes)

    @functools.cached_property
    def oversized(self) -> set[Hashable]:
        """The launches whose tile did not fit, so that none is tried twice."""
        return set()


_launcher = Launcher()


@contextlib.contextmanager
def using(launcher: Launcher) -> Iterator[None]:
    """Send every launch of this process through `launcher`, backward's included."""
    global _launcher
    before, _launcher = _launcher, launcher
    try:
        yield
    finally:
        _launcher = before


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Lists the names of the kernels that are launched within the block."""
    names: list[str] = []
    inner = _launcher

    class Recording(Launcher):
        def arch(self, device: torch.device) -> int:
            return inner.arch(device)

        def run(self, kernel: Any, tile: Tile, programs: int, arguments: tuple[Any, ...]) -> None:
            inner.run(kernel, tile, programs, arguments)
            names.append(kernel.fn.__name__)

    with using(Recording()):
        yield names


def choose_tile(
    kernel: str, like: Tensor, length: int = 0, spec: Spec | None = None, shared_keys: bool = False
) -> Tile:
    """The tile for activations `like`, whose longest group has `length` tokens."""
    head_dim = like.shape[3] if like.dim() == 4 else 0
    bucket = length_bucket(length)
    arch = _launcher.arch(like.device)
    options = (False, 0, False)
    if spec is not None:
        indirect = spec.groups.rows is not None or spec.key_groups.rows is not None
        indirect |= spec.walk.sparse is not None and kernel not in SHORT_KERNELS
        bias_itemsize = 0 if spec.bias is None else spec.bias.itemsize
        options = indirect, 4 if spec.relative else bias_itemsize, spec.dropout is not None
    problem = _problem(kernel, arch, like.itemsize, head_dim, bucket, *options, shared_keys)
    return _launcher.tile(problem, like.device)


class Launch(NamedTuple):
    """A kernel with all that it needs to run. Its grid has one axis: the others stop at 65,535."""

    kernel: Any
    tile: Tile
    programs: int
    arguments: tuple[Any, ...]

    def run(self) -> None:
        """Start the kernel, with a smaller pipeline if that of `tile` does not fit the GPU."""
        kernel, tile, programs, arguments = self
        oversized = _launcher.oversized
        while programs:
            if not oversized or _attempt(kernel, tile, arguments) not in oversized:
                try:
                    _launcher.run(kernel, tile, programs, arguments)
                    return
                except OutOfResources:
                    if tile.smaller() is None:
                        raise
                    oversized.add(_attempt(kernel, tile, arguments))
            tile = tile.smaller() or tile


def _attempt(kernel: Any, tile: Tile, arguments: tuple[Any, ...]) -> Hashable:
    return arguments[0].data.device, signature(kernel, tile, arguments)


def precision(like: Tensor) -> str:
    """How a dot multiplies float32 operands: in TF32 only where torch's own matmul would."""
    tf32 = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 and like.device.type != "cpu" else "ieee"


def processors(device: torch.device) -> int:
    return _cuda_device(device)[1] if device.type == "cuda" else H100_PROCESSORS


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@functools.cache
def _cuda_device(device: torch.device) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(device)
    return properties.major * 10 + properties.minor, properties.multi_processor_count
