"""Which tile each kernel runs on: a pure function of the architecture and the problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from seqfuse.kernels.operands import head_parts

# Shared memory that one program may use, by compute capability.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 87: 163 << 10, 89: 99 << 10, 90: 227 << 10}
SHARED_BYTES |= {100: 227 << 10, 103: 227 << 10}
SMALLEST_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class Tile:
    """A program owns `rows` tokens and `columns` features, and its loop advances by `step`.

    Sizes that a kernel does not have are 0.
    """

    rows: int
    warps: int
    step: int = 0
    stages: int = 1
    columns: int = 0

    def smaller(self) -> "Tile | None":
        """The next tile to try if this one does not fit. It launches the same programs."""
        if self.stages > 2:
            return replace(self, stages=self.stages - 1)
        if self.step > 16:
            return replace(self, step=self.step // 2)
        return replace(self, stages=1) if self.stages == 2 else None


@dataclass(frozen=True)
class Problem:
    """All that a choice of tile may depend on. The number of tokens is not part of it."""

    kernel: str
    arch: int  # compute capability: 90 is an H100
    itemsize: int
    head_dim: int  # 0 for the plain projection
    length: int  # the longest group, as a power of two
    indirect: bool  # whether the loop loads through a row table
    masked: bool  # whether there is a bias or dropout
    shared_keys: bool  # whether query heads share a key head


def shared_bytes(arch: int) -> int:
    return SHARED_BYTES.get(arch, SMALLEST_SHARED_BYTES)


def default_tile(problem: Problem) -> Tile:
    """The tile that ships with the package."""
    return _RULES[problem.kernel](problem)


def _width(problem: Problem) -> int:
    return sum(head_parts(problem.head_dim))


def _norm_rope(problem: Problem) -> Tile:
    return Tile(rows=32, warps=4 if _width(problem) <= 128 else 8)


def _packed_rows(problem: Problem, heads: int, squares: int) -> int:
    """Rows enough for the longest group, if so many heads and score tiles fit shared memory."""
    rows = min(max(problem.length, 64 if problem.itemsize == 2 else 32), 128)
    while problem.itemsize * rows * (heads * _width(problem) + squares * rows) > shared_bytes(
        problem.arch
    ):
        rows //= 2
    return rows


def _short_forward(problem: Problem) -> Tile:
    rows = _packed_rows(problem, heads=3, squares=0)
    return Tile(rows, warps=8 if rows == 128 or problem.itemsize == 4 else 4)


def _short_backward(problem: Problem) -> Tile:
    rows = _packed_rows(problem, heads=4, squares=2)
    return Tile(rows, warps=8 if rows == 128 or problem.itemsize == 4 else 4)


def _block(problem: Problem) -> Tile:
    if problem.itemsize == 4:
        return Tile(_packed_rows(problem, 3, 0), warps=8, step=32, stages=2, columns=64)
    rows = _packed_rows(replace(problem, length=128), heads=3, squares=0)
    return Tile(rows, warps=8, step=64, stages=4, columns=128)


def _qkv(problem: Problem) -> Tile:
    if problem.itemsize == 4:
        return Tile(rows=64 if _width(problem) <= 128 else 32, warps=8, step=32, stages=2)
    return Tile(rows=128 if _width(problem) <= 96 else 64, warps=8, step=64, stages=4)


def _linear(problem: Problem) -> Tile:
    if problem.itemsize == 4:
        return Tile(rows=64, warps=4, step=32, stages=3, columns=64)
    # The L2 cache can feed the matrix units only for 128 x 256 values. `length` is the largest
    # power of two that divides the outputs: 1152 is not a multiple of 256.
    rows, columns = (128, 256) if problem.length >= 256 else (256, 128)
    return Tile(rows, warps=8, step=64, stages=4, columns=columns)


def _streaming(problem: Problem, step: int, warps: int = 8) -> Tile:
    width = _width(problem)
    if problem.itemsize == 4:
        return Tile(rows=64 if width <= 128 else 16, warps=8, step=32, stages=2)
    if width > 128:
        return Tile(rows=64, warps=8, step=32, stages=2)
    stages = 5 if problem.indirect else 3  # a load through a table takes two more
    if problem.length <= 64:
        return Tile(rows=64, warps=4, step=step, stages=stages)
    return Tile(rows=128, warps=warps, step=step, stages=stages)


def _streaming_forward(problem: Problem) -> Tile:
    """With 4 warps two programs share a processor, so one's softmax overlaps the other's dots."""
    return _streaming(problem, 64, warps=4 if _width(problem) <= 80 and not problem.masked else 8)


def _streaming_dkdv(problem: Problem) -> Tile:
    return _streaming(problem, 64 if _width(problem) <= 80 and not problem.shared_keys else 32)


def _bias_gradient(problem: Problem) -> Tile:
    side = 64 if problem.itemsize == 2 else 32 if _width(problem) <= 128 else 16
    return Tile(rows=side, warps=8 if side == 64 else 4, stages=2, columns=side)


_RULES: dict[str, Callable[[Problem], Tile]] = {
    "norm_rope_forward": _norm_rope,
    "norm_rope_backward": _norm_rope,
    "short_forward": _short_forward,
    "short_backward": _short_backward,
    "block_forward": _block,
    "qkv_forward": _qkv,
    "linear_forward": _linear,
    "bias_gradient": _bias_gradient,
    "streaming_forward": _streaming_forward,
    "streaming_dq": lambda problem: _streaming(problem, 64),
    "streaming_dkdv": _streaming_dkdv,
}
