"""Decorators and primitives that mean the same compiled and under Triton's interpreter."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

F = TypeVar("F", bound=Callable[..., Any])

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# Triton's own functions stay compiled if the variable was set after it was imported.
INTERPRETER_WORKS = bool(INTERPRETED) and not isinstance(tl.sum, triton.JITFunction)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class _Jitted(triton.JITFunction):  # type: ignore[misc]
    """A jitted function whose key in Triton's disk cache is the same in every process.

    Triton 3.6 hashes a callee's constants only if it has hashed that callee before. The key would
    depend on which kernels ran first, so it is computed twice.
    """

    @property
    def cache_key(self) -> str:
        with self._hash_lock:
            if self.hash is None:  # type: ignore[has-type]
                _ = super().cache_key
                self.hash = None
            return super().cache_key


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`. The last parameters, named `BLOCK_…`, get `Tile.sizes`."""
    return triton.jit(function) if INTERPRETED else _Jitted(function)


def device(function: F) -> F:
    """A function that kernels call.

    The interpreter runs it as plain Python: its own wrapper would patch all of `tl` on each call.
    """
    return function if INTERPRETED else cast(F, _Jitted(function))


@device
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` as `dtype`, rounded to nearest even."""
    if INTERPRETED:
        if dtype == tl.bfloat16 and x.dtype == tl.float32:  # the interpreter's cast truncates
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
            x = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@device
def widened(x: tl.tensor) -> tl.tensor:
    """`x` as float32."""
    if INTERPRETED:
        if x.dtype == tl.bfloat16:  # far quicker than the interpreter's cast
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@device
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in float32; `acc` may be None. `PRECISION` concerns float32 operands only."""
    if INTERPRETED:  # it would multiply the bit patterns of bf16
        a, b = widened(a), widened(b)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@device
def zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)


@device
def as_accumulator(x: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """`x` in float32, spread over the threads as the result of a dot is, and 0 unless `valid`.

    Triton has no way to ask for that layout, so this adds a product of zeros. What is computed from
    the result then meets the result of a real dot without a trip through shared memory. Columns
    that are known not to be valid take no registers and no arithmetic.
    """
    x = widened(x)
    if not INTERPRETED:
        left, right = zeros(x.shape[0], 16), zeros(16, x.shape[1])
        x = tl.dot(left.to(tl.float16), right.to(tl.float16), x)
    return tl.where(valid, x, 0.0)


@device
def blocks(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (count + size - 1) // size


@device
def hidden_zero(counter: tl.tensor, PURE: tl.constexpr = False) -> tl.tensor:
    """A 0 that seems to depend on a loop's `counter`, so the compiler cannot lift it out.

    What is derived from it is computed where it is used, and does not wait in a register. Only
    a `PURE` one can be in a pipelined loop, but two of those are merged.
    """
    zero = tl.full((), 0, tl.int32)
    if not INTERPRETED:
        zero = tl.inline_asm_elementwise(
            "shr.u32 $0, $1, 31;", "=r,r", [counter], tl.int32, PURE, 1
        )
    return zero


@device
def load_vector(at: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """A layer's bias or a norm's weight, in float32. Every program reads it, so it stays cached."""
    return widened(tl.load(at, mask=valid, other=0.0, eviction_policy="evict_last"))


@device
def opaque(x: tl.tensor) -> tl.tensor:
    """The int32 `x`, hidden from the compiler, which must then move it instead of deriving it."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)
    return x
