"""Which tile each kernel runs on: a pure function of the architecture and the problem."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

# Shared memory that one program may use, by compute capability.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 87: 163 << 10, 89: 99 << 10, 90: 227 << 10}
SHARED_BYTES |= {100: 227 << 10, 103: 227 << 10}
SMALLEST_SHARED_BYTES = 99 << 10
SHORT_KERNELS = "short_forward", "short_backward", "block_forward"  # a tile holds whole groups
LONGEST_BUCKET = 4096  # longer groups all run best on the same tile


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

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The kernel's last arguments."""
        return tuple(size for size in (self.rows, self.columns, self.step) if size)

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
    length: int  # the longest group, as a power of two; but see `_linear` and `_across_heads`
    indirect: bool  # whether the loop loads through a row table
    bias_itemsize: int  # 0 without a bias
    dropout: bool
    shared_keys: bool  # whether query heads share a key head


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def head_parts(head_dim: int) -> tuple[int, ...]:
    """Widths of the one or two tiles that hold a head: 72 is 64 + 16, not 128.

    A tile is a power of two, and at least the 16 columns that a dot needs.
    """
    whole = max(16, power_of_two(head_dim))
    main = whole // 2
    tail = max(16, power_of_two(head_dim - main))
    return (main, tail) if main + tail < whole else (whole,)


def is_small_head(head_dim: int) -> bool:
    """Whether a head is small enough for the kernels' fastest path.

    Then q, k and v fit one accumulator of four times the head's first part, and the rope angles of
    a tile fit the registers.
    """
    main = head_parts(head_dim)[0]
    return main <= 64 and head_dim <= main + main // 4


def head_rows(heads: int) -> int:
    """The rows of a tile that holds all heads of a token. RoPE by halves needs 16, for a dot."""
    return max(16, power_of_two(heads))


def length_bucket(length: int) -> int:
    return min(power_of_two(length), LONGEST_BUCKET)


def shared_bytes(arch: int) -> int:
    return SHARED_BYTES.get(arch, SMALLEST_SHARED_BYTES)


@functools.cache
def default_tile(problem: Problem) -> Tile:
    """The tile that ships with the package."""
    tile = _RULES[problem.kernel](problem)
    cramped = shared_bytes(problem.arch) == SMALLEST_SHARED_BYTES
    if cramped and not problem.kernel.startswith("streaming"):  # four stages of a projection
        tile = replace(tile, stages=min(tile.stages, 3))
    return tile


def candidates(problem: Problem) -> list[Tile]:
    """The tiles that tuning tries: the default, then its neighbours."""
    tile = default_tile(problem)
    packed = problem.kernel in SHORT_KERNELS
    elementwise = _RULES[problem.kernel] is _elementwise or problem.kernel.startswith("across")
    least = max(problem.length if packed else 0, 16 if problem.itemsize == 4 or elementwise else 64)
    options = [tile, replace(tile, warps=4 if tile.warps == 8 else 8)]
    options += [
        replace(tile, rows=rows, warps=warps)
        for rows, warps in ((tile.rows // 2, 4), (tile.rows * 2, 8))
        if least <= rows <= 128 or (least <= rows <= 256 and problem.kernel == "linear_forward")
    ]
    if tile.columns:
        options.append(
            replace(tile, columns=tile.columns // 2 if tile.columns > 128 else tile.columns * 2)
        )
    if tile.step:
        options += [replace(tile, stages=tile.stages + more) for more in (-1, 1)]
        options += [replace(tile, step=tile.step // 2), replace(tile, step=tile.step * 2, warps=8)]
    return list(dict.fromkeys(options))


def within_blocks(tile: Tile, side: int, crowded: bool) -> Tile:
    """A streaming kernel's `tile`, for a sparse walk whose blocks are multiples of `side`.

    A `crowded` kernel would spill with a step of 64.
    """
    rows = min(tile.rows, side)
    step, columns = (min(size, side, 32 if crowded else 64) for size in (tile.step, tile.columns))
    return replace(tile, rows=rows, step=step, columns=columns, warps=8 if rows == 128 else 4)


def _width(problem: Problem) -> int:
    return sum(head_parts(problem.head_dim))


def _operands_in_registers(problem: Problem) -> bool:
    """Whether a dot's operands must be loaded into registers.

    Hopper's and Blackwell's matrix units read shared memory; the others need more registers.
    """
    return not 90 <= problem.arch < 120


def _elementwise(problem: Problem) -> Tile:
    return Tile(rows=32, warps=4 if _width(problem) <= 128 else 8)


def _across_heads(problem: Problem, per_thread: int) -> Tile:
    """`length` is the `head_rows`. A thread holds about `per_thread` values of each tensor."""
    warps = power_of_two(problem.length * _width(problem) // (32 * per_thread))
    return Tile(rows=32, warps=min(max(warps, 4), 16))


def _packed_rows(problem: Problem, heads: int, squares: int) -> int:
    """Rows enough for the longest group, if so many heads and score tiles fit shared memory."""
    rows = min(max(problem.length, 64 if problem.itemsize == 2 else 32), 128)
    room = shared_bytes(problem.arch) // problem.itemsize
    while rows * (heads * _width(problem) + squares * rows) > room:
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
    if _operands_in_registers(problem):
        return Tile(_packed_rows(problem, 3, 0), warps=8, step=32, stages=4, columns=128)
    rows = _packed_rows(replace(problem, length=128), heads=3, squares=0)
    columns = 128 if problem.shared_keys or problem.bias_itemsize == 4 else 256  # which would spill
    return Tile(rows, warps=8, step=64, stages=4, columns=columns)


def _qkv(problem: Problem) -> Tile:
    if problem.itemsize == 4:
        return Tile(rows=64 if _width(problem) <= 128 else 32, warps=8, step=32, stages=2)
    return Tile(rows=128 if _width(problem) <= 96 else 64, warps=8, step=64, stages=4)


def _linear(problem: Problem) -> Tile:
    if problem.itemsize == 4:
        return Tile(rows=64, warps=4, step=32, stages=3, columns=64)
    # The L2 cache can feed the matrix units only for 128 x 256 values. `length` is the largest
    # power of two that the outputs fill, or nearly. A width of 256 reads less shared memory.
    rows, columns = (128, 256) if problem.length >= 256 else (256, 128)
    return Tile(rows, warps=8, step=64, stages=4, columns=columns)


def _streaming(problem: Problem, step: int, warps: int = 8) -> Tile:
    width = _width(problem)
    if problem.itemsize == 4:
        return Tile(rows=64 if width <= 128 else 16, warps=8, step=32, stages=2)
    if width > 128:
        return Tile(rows=64, warps=8, step=32, stages=2)
    stages = 5 if problem.indirect else 3  # a load through a table takes two more
    step = 32 if _operands_in_registers(problem) else step
    if problem.length <= 64:
        return Tile(rows=64, warps=4, step=step, stages=stages)
    return Tile(rows=128, warps=warps, step=step, stages=stages)


def _streaming_forward(problem: Problem) -> Tile:
    """The default tile of `streaming_forward`.

    With 4 warps two programs share a processor, so one's softmax overlaps the other's dots.
    """
    roomy = _width(problem) <= 80 and not (problem.bias_itemsize or problem.dropout)
    return _streaming(problem, 64, warps=4 if roomy else 8)


def _streaming_dkdv(problem: Problem) -> Tile:
    crowded = problem.shared_keys or problem.dropout  # a step of 64 would spill
    return _streaming(problem, 32 if crowded or _width(problem) > 80 else 64)


def _bias_gradient(problem: Problem) -> Tile:
    side = 64 if problem.itemsize == 2 else 32 if _width(problem) <= 128 else 16
    return Tile(rows=side, warps=8 if side == 64 else 4, stages=2, columns=side)


_RULES: dict[str, Callable[[Problem], Tile]] = {
    "norm_rope_forward": _elementwise,
    "norm_rope_backward": _elementwise,
    "across_heads_forward": lambda problem: _across_heads(problem, 32),
    "across_heads_backward": lambda problem: _across_heads(problem, 16),
    "ring_merge": _elementwise,
    "short_forward": _short_forward,
    "short_backward": _short_backward,
    "block_forward": _block,
    "qkv_forward": _qkv,
    "linear_forward": _linear,
    "bias_gradient": _bias_gradient,
    "sparse_bias_gradient": _bias_gradient,
    "relative_gradient": _bias_gradient,
    "streaming_forward": _streaming_forward,
    "streaming_dq": lambda problem: _streaming(problem, 64),
    "streaming_dkdv": _streaming_dkdv,
}
KERNELS = tuple(_RULES)
