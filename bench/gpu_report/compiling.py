"""Fills Triton's cache on disk with the kernels that later jobs will launch."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from unittest import mock

import torch

import seqfuse
import seqfuse.kernels
from bench.gpu_report.jobs import cores
from bench.launches import Call, backward, meta
from bench.precompile import precompile
from bench.problem import as_tuple
from bench.workloads import Workload
from seqfuse.kernels.runtime import tiles, tuning_file
from seqfuse.kernels.runtime.launch import Launcher
from seqfuse.kernels.runtime.offline import Compiler
from seqfuse.kernels.runtime.tiles import Problem, Tile
from seqfuse.tools import check

DTYPE = torch.bfloat16
TRITON_BACKENDS = ("fused", "triton")


def layer_calls(workloads: Sequence[Workload]) -> dict[str, Call]:
    """Inference and training on each Triton backend."""

    def call(workload: Workload, dtype: torch.dtype) -> None:
        layer, rope = workload.layer("meta", dtype), workload.tables("meta")
        x = meta(*workload.shape, dtype=dtype)
        for backend in TRITON_BACKENDS:
            with seqfuse.use_backend(backend):
                with torch.no_grad():
                    layer(x, rope=rope)
                backward(*as_tuple(layer(x, rope=rope)))

    return {workload.name: partial(call, workload) for workload in workloads}


def check_calls() -> dict[str, Call]:
    """The layers of `seqfuse check` on one GPU."""

    def call(case: check.Case, dtype: torch.dtype) -> None:
        heads, axes = 16, len(case.grid)
        layer = seqfuse.nn.SelfAttention(
            heads * check.HEAD_DIM, heads, window=case.window, shift=case.shift,
            causal=case.causal, qk_norm=True, device="meta", dtype=dtype,
        )  # fmt: skip
        rope = seqfuse.Rope.axial(case.grid, [check.HEAD_DIM // axes] * axes, device="meta")
        for backend in TRITON_BACKENDS:
            with seqfuse.use_backend(backend):
                backward(layer(meta(1, *case.grid, layer.dim, dtype=dtype), rope=rope))

    return {f"check, {case.name}": partial(call, case) for case in check.cases(on_gpu=True)}


def compile_chosen(calls: Mapping[str, Call], device: torch.device) -> None:
    """On the tiles that `device` will use."""
    tuned = tuning_file.tuned(device).tiles

    def choose(problem: Problem) -> Tile:
        return tuned.get(problem) or tiles.default_tile(problem)

    _compile({name: partial(_on_tiles, choose, call) for name, call in calls.items()}, device)


def compile_candidates(calls: Mapping[str, Call], device: torch.device) -> None:
    """On every tile that tuning will try. One that does not compile costs none of the others."""
    errors: list[str] = []

    def on_every_candidate(call: Call, dtype: torch.dtype) -> None:
        counts = [1]

        def choose(index: int, problem: Problem) -> Tile:
            options = tiles.candidates(problem)
            counts.append(len(options))
            tile = options[min(index, len(options) - 1)]
            broken = any(f"{problem.kernel} with {tile}" in error for error in errors)
            return options[0] if broken else tile

        index = 0
        while index < max(counts):
            _on_tiles(partial(choose, index), call, dtype)
            index += 1

    batches = [{name: partial(on_every_candidate, call) for name, call in calls.items()}]
    while batches:
        batch = batches.pop(0)
        try:
            _compile(batch, device)
        except RuntimeError as error:
            print(f"{', '.join(batch)}: {error}")
            if not isinstance(error, BrokenProcessPool) and str(error) not in errors:
                errors.append(str(error))
                batches.insert(0, batch)
            elif len(batch) > 1:  # the compiler crashed, or failed on a default tile
                batches += [{name: call} for name, call in batch.items()]


def _on_tiles(choose: Callable[[Problem], Tile], call: Call, dtype: torch.dtype) -> None:
    with mock.patch.object(Compiler, "tile", lambda _, problem, device: choose(problem)):
        call(dtype)


def _compile(calls: Mapping[str, Call], device: torch.device) -> None:
    arch = Launcher().arch(device)
    binaries = precompile(calls, arch, DTYPE, cores()).binaries
    print(f"Compiled {len(set().union(*binaries.values()))} kernels for sm_{arch}")
