"""`python -m bench patterns`: sliding and sparse attention beside its peers, and its growth."""

import argparse
import functools
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import arguments, measure, record
from bench.contenders import Unavailable
from bench.overlap.layers import dtype_on
from bench.overlap.rows import describe, legend, row
from bench.pattern_peers import CONTENDERS, Attend, ours
from bench.problem import PASSES, TOLERANCE
from bench.record import Json
from seqfuse import ChunkCausal, Neighborhood, TopBlocks
from seqfuse.layout.cache import TABLES
from seqfuse.layout.patterns import Sparse
from seqfuse.layout.shards import Grid
from seqfuse.layout.sparse.walk import SparseWalk


class Workload(NamedTuple):
    grid: tuple[int, ...]
    head: tuple[int, int]  # how many, and their size
    pattern: Any
    targets: tuple[float | None, float | None] = (None, None)  # over dense, in each of the passes


# NATTEN publishes 3.4x and 9.7x over cuDNN for the first two, on an H100.
NATTEN_GRID, NATTEN_SIZE = (30, 48, 80), (18, 24, 24)
ON_GPU = {
    "sliding": Workload(NATTEN_GRID, (24, 128), Neighborhood(NATTEN_SIZE), (3.4, None)),
    "strided": Workload(NATTEN_GRID, (24, 128), Neighborhood(NATTEN_SIZE, (16, 8, 8)), (9.7, None)),
    "top-blocks": Workload((16, 28, 52), (12, 128), TopBlocks((4, 4, 4), 0.125)),
    "chunk-causal": Workload((21, 30, 52), (12, 128), ChunkCausal(3, 12, 3)),
}
ON_CPU = {
    "sliding": Workload((8, 32, 32), (4, 64), Neighborhood((4, 16, 16))),
    "strided": Workload((8, 32, 32), (4, 64), Neighborhood((4, 16, 16), (2, 8, 8)), (4, 3)),
    "top-blocks": Workload((8, 32, 32), (4, 64), TopBlocks((4, 4, 4), 0.125)),
    "chunk-causal": Workload((8, 32, 32), (4, 64), ChunkCausal(1, 3, 1)),
}
FEWER_PAIRS = {"sliding": 5, "strided": 10.5}
SHORT, LONG, NEAR, MOST_GROWTH = (32, 16, 16), (320, 16, 16), Neighborhood((3, 7, 7)), 13
TABLES_GRID, MOST_SECONDS = (33, 45, 80), 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rows = [*ON_CPU, "blocks", "growth"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    peers = [name for name in CONTENDERS if name != "seqfuse"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers, help="default: all")
    arguments.add_common(parser, "results/patterns.json")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if a target is missed, or a peer's result is not ours."""
    torch.set_num_threads(args.threads)
    device, repeats = args.device, arguments.repeats(args)
    run: Json = record.new_record(device) | {"rows": []}
    print(f"{record.headline(run)}. {legend(repeats)}", flush=True)
    workloads = ON_GPU if device.type == "cuda" else ON_CPU
    parts = [
        race(name, workloads[name], args.peers, device, repeats)
        for name in args.rows
        if name in workloads
    ]
    parts += [blocks(device)] if "blocks" in args.rows else []
    parts += [growth(device, repeats)] if "growth" in args.rows else []
    for found in chain(*parts):
        run["rows"].append(found)
        record.save(run, args.out)
        print(describe(found), flush=True)
    return int(any(found["met"] is False for found in run["rows"]))


def race(
    title: str, workload: Workload, peers: Sequence[str], device: torch.device, repeats: int
) -> Iterator[Json]:
    """Our speed over each peer's. All but `dense` must give our result."""
    tensors = _tensors(workload.grid, workload.head, device)
    build = functools.cache(lambda name: CONTENDERS[name](workload.pattern, tensors[0]))
    for which, target in zip(PASSES, workload.targets, strict=True):
        steps = {"seqfuse": functools.partial(_run, build("seqfuse"), tensors, which)}
        expected = steps["seqfuse"]()
        for name in peers:
            what = f"{title}, {which}, {name}"
            try:
                step = functools.partial(_run, build(name), tensors, which)
                errors = [(a - b).norm() / b.norm() for a, b in zip(step(), expected, strict=True)]
            except (Unavailable, NotImplementedError) as error:
                yield {"what": what, "reason": str(error).splitlines()[0][:160], "met": None}
                continue
            if name == "dense" or all(error <= TOLERANCE[tensors[0].dtype] for error in errors):
                steps[name] = step
            else:
                yield {"what": what, "reason": "its result is not ours", "met": False}
        rounds = list(measure.interleaved(steps, device, repeats))
        yield row(f"{title}, {which}, time", [times["seqfuse"] for times in rounds], "seconds")
        for name in list(steps)[1:]:
            ratios = [times[name] / times["seqfuse"] for times in rounds]
            least = target if name == "dense" else None
            yield row(f"{title}, {which}, speed over {name}", ratios, "ratio", least)


def blocks(device: torch.device) -> Iterator[Json]:
    """The scores that the kernels' lists cover, and the time to make such lists."""

    def walk_of(shape: tuple[int, ...], pattern: Any) -> SparseWalk:
        walk = Sparse(pattern).walk(Grid(shape), Grid(shape), False, device).sparse
        assert walk is not None
        walk.blocks()
        return walk

    for name, least in FEWER_PAIRS.items():
        grid, _, pattern, _ = ON_GPU[name]
        walk = walk_of(grid, pattern)
        spans = walk.lists(by_key=False).spans
        scores = int((spans[..., 3] - spans[..., 0]).sum()) * walk.blocks().size ** 2
        what = f"{name} on {grid}, dense attention's scores over those in the kernels' blocks"
        yield row(what, [math.prod(grid) ** 2 / scores], "ratio", least)
        TABLES.clear()
        build = functools.partial(walk_of, TABLES_GRID, pattern)
        what = f"{name} on {math.prod(TABLES_GRID):,} tokens"
        yield row(f"{what}, tables", [measure.seconds(build, device)], "seconds", most=MOST_SECONDS)
        builds = TABLES.builds
        build()
        yield row(f"{what}, tables built by a second call", [TABLES.builds - builds], "", most=0)


def growth(device: torch.device, repeats: int) -> Iterator[Json]:
    """Time and peak memory of forward and backward, each with its tables built anew."""

    def step(tensors: Sequence[Tensor]) -> None:
        _run(ours(NEAR, tensors[0]), tensors, PASSES[1])
        TABLES.clear()

    steps = {g: functools.partial(step, _tensors(g, (2, 32), device)) for g in (SHORT, LONG)}
    title = f"{NEAR.size} neighbours, grid {LONG} over {SHORT}"
    steps[SHORT]()
    TABLES.clear()
    peaks = [measure.peak_bytes(each, device) for each in steps.values()]
    yield row(f"{title}, peak memory", [peaks[1] / peaks[0]], "ratio", most=MOST_GROWTH)
    ratios = [times[LONG] / times[SHORT] for times in measure.interleaved(steps, device, repeats)]
    yield row(f"{title}, time", ratios, "ratio", most=MOST_GROWTH)


def _tensors(grid: tuple[int, ...], head: tuple[int, int], device: torch.device) -> list[Tensor]:
    """q, k, v and the output's cotangent."""
    torch.manual_seed(0)
    return [torch.randn(1, *grid, *head, device=device, dtype=dtype_on(device)) for _ in range(4)]


def _run(attend: Attend, tensors: Sequence[Tensor], which: str) -> Sequence[Tensor]:
    if which == PASSES[0]:
        return [attend(*tensors[:3])]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    return torch.autograd.grad(attend(*leaves), leaves, tensors[3])
