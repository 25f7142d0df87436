"""Run by `test_precompile.py`, with an empty cache and no interpreter. Prints what it saw."""

import json
import multiprocessing
import time
from functools import partial
from itertools import chain

import torch
import triton
import triton.language as tl

import seqfuse
from bench import launches
from bench.precompile import precompile
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.kernels.runtime.offline import Compiler, compiling, disassemble
from seqfuse.kernels.runtime.tiles import Tile


@triton.jit
def product(a, b, out, depth, REPEAT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    """With `REPEAT`, all rows of A are one vector. A is then in registers, and miscompiled."""
    rows, step = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    acc = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    depth = depth // BLOCK_K * BLOCK_K  # so that the rows of A are known to be aligned
    for start in range(0, depth, BLOCK_K):
        right = tl.load(b + (start + step)[:, None] * BLOCK_M + rows[None, :])
        if REPEAT:
            left = tl.broadcast_to(tl.load(a + start + step)[None, :], (BLOCK_M, BLOCK_K))
        else:
            left = tl.load(a + rows[:, None] * depth + (start + step)[None, :])
        acc = tl.dot(left, right, acc)
    tl.store(out + rows[:, None] * BLOCK_M + rows[None, :], acc)


def multiply(dtype, depth=1024, repeat=False, step=64, stages=3):
    a, out = (launches.meta(64, depth, dtype=t, grad=False) for t in (dtype, torch.float32))
    Launch(product, Tile(64, 4, step=step, stages=stages), 1, (a, a, out, depth, repeat)).run()


def attend(dtype):
    q = launches.meta(1, 1024, 2, 32, dtype=dtype, grad=False)
    with seqfuse.use_backend("triton"):
        seqfuse.attention(q, q, q)


class OnDevice(Compiler):
    """As a launch on a GPU, it shares only the cache on disk with `precompile`."""

    def get_current_device(self):
        return 0


def main():
    misses = multiprocessing.Value("i", 0)

    def count_misses(cache_hit, **_):
        with misses.get_lock():
            misses.value += not cache_hit

    triton.knobs.compilation.listener = count_misses
    run = partial(precompile, arch=90, dtype=torch.bfloat16, workers=2)
    calls = {
        "attention": attend,
        "repeated": partial(multiply, repeat=True),
        "repeated, deeper": partial(multiply, repeat=True, depth=2048),
        "too large": partial(multiply, step=256, stages=4),
    }
    late = run(calls, deadline=time.monotonic())
    seen = {"late": [list(chain(*late.binaries.values())), late.unfinished]}

    binaries, seen["unfinished"] = run(calls, deadline=time.monotonic() + 600)
    seen["stages"] = {name: [b.tile.stages for b in found] for name, found in binaries.items()}
    seen["compilations"] = misses.value
    with compiling(OnDevice(90)) as launched, launches.real_ops_on_meta():
        for call in reversed(calls.values()):
            call(torch.bfloat16)
    seen["later compilations"] = misses.value - seen["compilations"]
    seen["same binaries"] = set(launched) == set(chain(*binaries.values()))

    try:
        run({"bad": partial(multiply, step=48)})
    except RuntimeError as error:
        seen["error"] = str(error)
    seen["workers left"] = len(multiprocessing.active_children())
    seen["listings"] = {n: disassemble(binaries[n][0]).listing for n in ("attention", "repeated")}
    seen["ptxas"] = triton.knobs.nvidia.ptxas.version
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
