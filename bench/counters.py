"""Count what the kernels and their launchers cost, without a GPU. Nothing here is a time.

The kernels are compiled for sm_90 in bfloat16, at width 1152 with 16 heads, QK norm and 3-D RoPE.
`tests/ptxrun` executes one program of each launch, and divides its counts by an H100's peak rates.
"""

import argparse
import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import seqfuse
from bench.launches import backward, meta, real_ops_on_meta
from bench.workloads import ACROSS, FULL_SIZE, Workload
from seqfuse.comm import executor
from seqfuse.kernels.runtime import launch
from seqfuse.kernels.runtime.offline import Compiler, compiling
from seqfuse.layout.groups import equal_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.qk_norm import Norms
from seqfuse.layout.spec import TRANSFORMS, Rotary, Spec, SpecGrads
from seqfuse.ops.backends.triton_backends import TritonBackend
from tests import ptxrun

WIDTH, HEADS, HEAD_DIM, DTYPE = 1152, 16, 72, torch.bfloat16
UNITS = ("tensor cores", "issue", "shared memory", "L2")
SECTOR_BYTES = 32
MASKED_LENGTHS = range(1000, 1033)
RING_RANKS = 8
NORM_TARGET = 1.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))


def first_programs(
    backend: str, grid: tuple[int, ...], window: tuple[int, ...] | None, training: bool
) -> dict[str, Any]:
    """The first `Run` of each kernel that a layer launches."""
    layer = seqfuse.nn.SelfAttention(WIDTH, HEADS, window=window, qk_norm=True, dtype=DTYPE)
    x, rope = torch.zeros(1, *grid, WIDTH, dtype=DTYPE), seqfuse.Rope.axial(grid, (24, 24, 24))
    layer.requires_grad_(False)  # the weights' gradients are torch's matmuls
    layer.q_norm.requires_grad_(training), layer.k_norm.requires_grad_(training)
    with ptxrun.compiled(90, blocks=[0]) as runs, seqfuse.use_backend(backend):
        y = layer(x.requires_grad_(training), rope=rope)
        if training:
            backward(y)
    return {run.kernel: run for run in reversed(runs)}


def sectors_over_operands(run: Any, tensors: int, tokens: int) -> float:
    """What a program read, over its share of that many tensors of the shape of q."""
    own_bytes = tensors * tokens * WIDTH * DTYPE.itemsize / run.grid[0]
    return run.counts["global sectors read"] * SECTOR_BYTES / own_bytes


def _kernels() -> Iterator[str]:
    grid, window, tokens = (16, 4, 4), (-1, 1, 1), 256
    short = first_programs("triton", grid, window, True)
    dense = first_programs("fused", (1, 45, 80), None, False)
    runs = {
        "block_forward, groups of 16, inference": first_programs("fused", grid, window, False),
        "block_forward, groups of 16, training": first_programs("fused", grid, window, True),
        "short_forward, groups of 16": short,
        "short_backward, groups of 16": short,
        "qkv_forward": dense,
        "streaming_forward, 3,600 keys": dense,
        "linear_forward, output projection": dense,
    }
    yield f"{'Modelled cycles of one program':42}" + "".join(f"{unit:>15}" for unit in UNITS)
    for title, launched in runs.items():
        cycles = launched[title.partition(",")[0]].cycles
        yield f"{title:42}" + "".join(f"{cycles[unit]:15,}" for unit in UNITS)
    for name, operands in (("short_forward", "q k v"), ("short_backward", "q k v dO")):
        ratio = sectors_over_operands(short[name], len(operands.split()), tokens)
        yield f"{name} reads {ratio:.2f}x the sectors of {', '.join(operands.split())}"


def norm_traffic(workload: Workload) -> tuple[float, float]:
    """The bytes of a workload's norm and RoPE over the least that they could be, on 64 tokens.

    Forward must read and write q and k once, and read the tables. Backward also reads dq and dk.
    """
    tokens, heads, head_dim = 64, workload.heads, workload.head_dim
    q = torch.ones(1, tokens, heads, head_dim, dtype=DTYPE)
    weight = q.new_ones(workload.width if workload.qk_norm == ACROSS else head_dim)
    groups, angles = equal_groups(1, tokens), torch.zeros(2, 1, tokens, 1, head_dim)
    rotary, norms = Rotary(angles[0], angles[1], None, False), Norms.of(weight, weight, None, None)
    spec = Spec(Walk(groups, groups), 1.0, TRANSFORMS, norms=norms, rotary=rotary)

    def moved(step: Callable[[], object], tensors: int) -> float:
        with ptxrun.compiled(90) as runs:
            step()
        sectors = sum(r.counts[f"global sectors {v}"] for r in runs for v in ("read", "written"))
        return float(sectors * SECTOR_BYTES / (tensors * q.nbytes + angles.nbytes))

    backend, sums = TritonBackend(), SpecGrads.zeros(spec, False)
    return (
        moved(lambda: backend.transform(q, q, spec), 4),
        moved(lambda: backend.transform_backward(q, q, q.clone(), q.clone(), spec, sums), 6),
    )


def _norms() -> Iterator[str]:
    for name in ("wan-dense", "flux", "opensora-720p-windowed"):
        ratios = "{:.2f}x the least bytes, and {:.2f}x in backward".format(
            *norm_traffic(FULL_SIZE[name])
        )
        yield f"Norm and RoPE of {name} move {ratios} (target for forward: {NORM_TARGET}x)"


def masked_compilations() -> int:
    """How many kernels are compiled to train on each of `MASKED_LENGTHS` with a padding mask."""
    with compiling(Compiler(90)) as binaries, real_ops_on_meta(), seqfuse.use_backend("triton"):
        for length in MASKED_LENGTHS:
            q = meta(2, length, HEADS, HEAD_DIM, dtype=DTYPE)
            mask = meta(2, 1, 1, length, dtype=torch.bool, grad=False)
            backward(seqfuse.attention(q, q, q, bias=mask))  # type: ignore[arg-type]
    # Equal machine code from two compilations is still two objects.
    return len({id(binary.cubin) for binary in binaries})


def _compilations() -> Iterator[str]:
    yield f"{len(MASKED_LENGTHS)} lengths with a padding mask: {masked_compilations()} compilations"


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "aten":
            self.counts["views" if op.is_view else "other aten calls"] += 1
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _one_rank_of(ranks: int) -> Iterator[None]:
    """A process group whose other ranks do not exist."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def ring_operations() -> Counter[str]:
    """What one rank issues in a repeated forward call under `ring`."""
    length, mode = 4096, _Operations()
    q = meta(1, length, HEADS, HEAD_DIM, dtype=DTYPE, grad=False)
    with (
        _one_rank_of(RING_RANKS),
        real_ops_on_meta(),
        seqfuse.use_backend("triton"),
        mock.patch.object(launch.Launcher, "run") as run,
        mock.patch.object(executor.Runtime, "start"),
    ):
        parallel = seqfuse.SequenceParallel(strategy="ring")
        for counting in (contextlib.nullcontext(), mode):
            run.reset_mock()
            with counting:
                seqfuse.attention(q, q, q, parallel=parallel, shard_sizes=[length] * RING_RANKS)
    return mode.counts + Counter(launches=run.call_count)


def _ring() -> Iterator[str]:
    counts = ", ".join(f"{count} {name}" for name, count in ring_operations().items())
    yield f"One of {RING_RANKS} ranks of a ring, forward: {counts}"


PARTS: dict[str, Callable[[], Iterator[str]]] = {
    "kernels": _kernels,
    "norms": _norms,
    "compilations": _compilations,
    "ring": _ring,
}


def main(args: argparse.Namespace) -> int:
    for part in args.parts:
        for line in PARTS[part]():
            print(line, flush=True)
    return 0
