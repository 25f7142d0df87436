"""Which launches share a compiled kernel.

Triton compiles anew whenever an integer argument turns 1 or a multiple of 16, even inside a tuple,
and takes long to find that out for nested tuples. Our kernels state what they know of their
integers as constants, so here only an integer's width counts.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.operands import HeadShape, Strided
from seqfuse.kernels.runtime.tiles import Tile

INT32 = range(-(2**31), 2**31)
# Integers of either width that Triton sees nothing special in.
PLAIN_INT32, PLAIN_INT64 = 3, 2**32 + 3


def signature(kernel: Any, tile: Tile, arguments: tuple[Any, ...]) -> Hashable:
    """A key that is equal for two launches if `compile_for` gives them the same code."""
    constants = [arguments[index] for index in _constant_parameters(kernel.fn)]
    return kernel.fn, tile, *constants, _types(arguments)


def compile_for(kernel: Any, tile: Tile, arguments: tuple[Any, ...]) -> Any:
    """The `CompiledKernel` for the current device. Triton keeps it, in memory and on disk."""
    constants = _constant_parameters(kernel.fn)
    plain = [a if index in constants else _plain(a) for index, a in enumerate(arguments)]
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    return kernel.warmup(*plain, *tile.sizes, grid=(1,), **options)


@functools.cache
def _constant_parameters(function: Callable[..., None]) -> tuple[int, ...]:
    """The places of the `tl.constexpr` parameters, other than the tile's sizes."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    constants = ((index, p.name) for index, p in parameters if p.annotation is tl.constexpr)
    return tuple(index for index, name in constants if not name.startswith("BLOCK_"))


def _types(values: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """What the compiled code depends on of each value. The commonest kinds come first."""
    types: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Strided and not value.HUGE.value:  # so its strides are 32 bits wide
            data = value.data
            types.append((data.dtype, data.data_ptr() % 16 == 0, value.ALIGN.value))
        elif kind is int:
            types.append("i32" if value in INT32 else "i64")
        elif kind is tl.constexpr:
            types.append(value.value)
        elif kind is HeadShape:
            types.append(value.DIM.value)
        elif isinstance(value, tuple):
            types.append(_types(value))
        elif value is None:
            types.append(None)
        elif isinstance(value, Tensor):
            types.append((value.dtype, value.data_ptr() % 16 == 0))
        else:
            types.append(kind)
    return tuple(types)


def _plain(value: Any) -> Any:
    if type(value) is int:
        return PLAIN_INT32 if value in INT32 else PLAIN_INT64
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_plain, value))
    return value
