"""Whether the one-launch kernel should beat cuBLAS around `short_forward`: a model of an H100.

Times are in cycles of one processor. Those of `block_forward` follow from what the emulator counts
(`python -m bench counters`), and assume that its busiest unit never idles.
"""

import math
from typing import NamedTuple

from seqfuse.kernels.runtime.tiles import head_parts, is_small_head

BLOCK_M, BLOCK_N = 128, 256  # the tile of `block_forward`
ATTENTION_CYCLES = 3_650  # that one head of such a tile keeps shared memory busy
L2_BYTES, DRAM_BYTES = 40, 12  # in a cycle, while every processor loads; DRAM gives 2.7 TB/s
CUBLAS_FLOPS = 2_800  # in a cycle: 650 TFLOP/s
LAUNCH_CYCLES = 7_000  # 4 µs


class Work(NamedTuple):
    """One device's share of a self-attention layer in half precision."""

    tokens: int
    groups: int
    longest: int  # tokens in a group
    heads: int
    head_dim: int
    inputs: int  # the widths of x and y
    outputs: int
    training: bool


def one_launch_is_ahead(work: Work, processors: int) -> bool:
    """Whether `block_forward` should be faster than `short_forward` between two matmuls.

    Backward does not count: its projections are taken to be as fast as cuBLAS.
    """
    if not (0 < work.longest <= BLOCK_M and is_small_head(work.head_dim)):
        return False
    waves = math.ceil(work.groups / (BLOCK_M // work.longest) / processors)
    inner = work.heads * work.head_dim
    matmuls = 2 * inner * (3 * work.inputs + work.outputs) / CUBLAS_FLOPS
    attention = 2 * 4 * inner / DRAM_BYTES  # reads q, k and v, and writes the output
    three_launches = work.tokens * (matmuls + attention) / processors + 2 * LAUNCH_CYCLES
    return waves * tile_cycles(work) < three_launches


def tile_cycles(work: Work) -> float:
    """How long one program of `block_forward` keeps L2 or shared memory busy, whichever is more."""
    inner, passes = work.heads * work.head_dim, math.ceil(work.outputs / BLOCK_N)
    per_token = work.heads * work.inputs + (passes + 1) * inner + work.outputs
    if work.training:  # stores q, k and v, and reads each head's cos and sin in float32
        per_token += (3 + 4) * inner
    l2_bytes = 2 * (BLOCK_M * per_token + inner * (3 * work.inputs + work.outputs))
    qkv = _dot_cycles(work.inputs, 4 * head_parts(work.head_dim)[0])
    shared = work.heads * (qkv + ATTENTION_CYCLES) + passes * _dot_cycles(inner, BLOCK_N)
    return max(l2_bytes / L2_BYTES, shared)


def _dot_cycles(depth: int, columns: int) -> float:
    """The cycles for which a dot keeps shared memory busy.

    It moves 128 bytes in a cycle. Both operands are written to it once. Each of the two warpgroups
    then reads its own rows and all columns.
    """
    return 2 * depth * (2 * BLOCK_M + 3 * columns) / 128
