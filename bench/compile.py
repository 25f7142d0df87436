"""Compile every launch of the workloads for a GPU architecture, and audit the machine code.

No GPU is needed. On sm_90, in half precision, a kernel must have no spills, use the warpgroup
matrix instructions if it multiplies matrices, pipeline the loads of its loop, and load no tile two
bytes at a time. On sm_90, in any precision, it must pass the scans of `bench.miscompiles`.
Elsewhere it must compile and fit the shared memory.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from bench import miscompiles, sass

if TYPE_CHECKING:
    from seqfuse.kernels.runtime.offline import Binary, MachineCode

ARCHITECTURES = ("sm_80", "sm_86", "sm_90", "sm_100")
MATRIX_INSTRUCTIONS = ("HGMMA", "UTCHMMA", "HMMA")
WITHOUT_DOT = (
    "norm_rope_forward",
    "norm_rope_backward",
    "across_heads_forward",
    "across_heads_backward",
    "ring_merge",
)
WITHOUT_LOOP = (*WITHOUT_DOT, "short_forward", "short_backward")
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=ARCHITECTURES, default="sm_90")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="some of the workloads and options"
    )


def count(code: "MachineCode", *prefixes: str) -> int:
    return sum(n for opcode, n in code.instructions.items() if opcode.startswith(prefixes))


def tile_loads(code: "MachineCode") -> Counter[int]:
    """Loads from global memory, by bytes per thread.

    Vectors that every program reads (a layer's bias, a norm's weight, a padding mask) are marked
    to be evicted last, and left out.
    """
    widths: Counter[int] = Counter()
    for opcode, n in code.instructions.items():
        name, *modifiers = opcode.split(".")
        if name in ("LDG", "LDGSTS") and "EL" not in modifiers:
            widths[next((LOAD_BYTES[m] for m in modifiers if m in LOAD_BYTES), 4)] += n
    return widths


def faults(code: "MachineCode") -> list[str]:
    """The marks for sm_90 in half precision that `code` misses."""
    matmuls = count(code, "HGMMA")
    marks = {
        "spills": code.spilled_bytes or count(code, "LDL", "STL"),
        "no HGMMA": code.binary.kernel not in WITHOUT_DOT and (not matmuls or count(code, "HMMA")),
        # ptxas falls back to this when it cannot prove the accumulators untouched in between.
        "waits after every HGMMA": 1 < matmuls <= count(code, "WARPGROUP.DEPBAR"),
        "loads not pipelined": code.binary.kernel not in WITHOUT_LOOP
        and not count(code, "LDGSTS", "UTMALDG"),
        "2-byte loads": tile_loads(code)[2],
    }
    return [fault for fault, missed in marks.items() if missed]


def wrong_code(code: "MachineCode") -> list[str]:
    """The first finding of each scan for a miscompiled wgmma."""
    if not count(code, "HGMMA"):
        return []
    blocks = sass.parse(code.listing)
    scans = {
        "unwritten descriptor": miscompiles.unwritten_descriptors(blocks),
        "overwritten operand": miscompiles.overwritten_operands(blocks),
    }
    return [f"{scan} (1 of {len(found)}): {found[0]}" for scan, found in scans.items() if found]


def row(code: "MachineCode") -> str:
    tile = code.binary.tile
    sizes = "x".join(str(size) for size in (tile.rows, tile.columns, tile.step) if size)
    matrix = next((name for name in MATRIX_INSTRUCTIONS if count(code, name)), "-")
    loads = " ".join(f"{n}x{width}B" for width, n in sorted(tile_loads(code).items(), reverse=True))
    return (
        f"  {code.binary.kernel:19}{sizes:>11}{tile.warps:6}{tile.stages:7}{code.registers:6}"
        f"{code.spilled_bytes:7}{code.binary.shared_bytes / 1024:7.0f}  {matrix:8}{loads}"
    )


def audit(binary: "Binary", arch: str, dtype: str) -> tuple[str, list[str]]:
    """A kernel's row of the table, and what is wrong with it."""
    from seqfuse.kernels.runtime.offline import disassemble

    code = disassemble(binary)
    if arch != "sm_90":
        return row(code), []
    return row(code), (faults(code) if dtype != "float32" else []) + wrong_code(code)


def main(args: argparse.Namespace) -> int:
    os.environ.pop("TRITON_INTERPRET", None)
    import torch
    import triton

    from bench import launches
    from bench.precompile import precompile

    calls = launches.WORKLOADS | launches.OPTIONS
    if unknown := set(args.only or ()) - set(calls):
        print(f"--only takes {', '.join(calls)}; got {', '.join(unknown)}", file=sys.stderr)
        return 2
    print(f"Compiled, not run: {args.arch}, {args.dtype}, Triton {triton.__version__}")
    print(f"  {'kernel':19}{'tile':>11} warps stages  regs  spill  smem/K matrix  loads")
    sys.stdout.flush()
    calls = {name: calls[name] for name in args.only or calls}
    cores = len(os.sched_getaffinity(0))
    # A kernel that does not compile or fit raises here.
    binaries = precompile(calls, int(args.arch[3:]), getattr(torch, args.dtype), cores).binaries
    distinct = list(dict.fromkeys(binary for name in calls for binary in binaries[name]))
    failed = 0
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(audit, arch=args.arch, dtype=args.dtype), distinct)
        seen: set[Binary] = set()
        for name in calls:
            fresh = set(binaries[name]) - seen
            print(name if fresh else f"{name}: the same kernels as above", flush=True)
            for line, missed in itertools.islice(results, len(fresh)):
                print(line + "".join(f"  FAIL: {fault}" for fault in missed), flush=True)
                failed += bool(missed)
            seen |= fresh
    print(f"{len(seen)} kernels, {failed} below the marks")
    return 1 if failed or not seen else 0
