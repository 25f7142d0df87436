"""Tune each workload's layer, then time `auto` with the winners and with the shipped defaults."""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import seqfuse
from bench import arguments, measure, record
from bench.problem import as_tuple
from bench.workloads import FULL_SIZE, Workload
from seqfuse.kernels.runtime import tuning_file
from seqfuse.kernels.runtime.autotune import Timer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=list(FULL_SIZE), default=list(FULL_SIZE))
    parser.add_argument("--tuning-file", type=Path, default=Path("results/tuning.json"))
    arguments.add_common(parser, "results/tune.json")


@contextmanager
def tuning_from(path: Path | None) -> Iterator[None]:
    try:
        with mock.patch.dict(os.environ, SEQFUSE_TUNING_FILE=str(path or "")):
            tuning_file.reload()
            yield
    finally:
        tuning_file.reload()


def compare(
    workload: Workload, device: torch.device, path: Path, repeats: int, timer: Timer | None = None
) -> dict[str, float]:
    """Median seconds of forward and backward, `default` and `tuned`, in alternating rounds."""
    layer, rope = workload.layer(device, torch.bfloat16), workload.tables(device)
    x = torch.randn(workload.shape, device=device, dtype=torch.bfloat16, requires_grad=True)

    def step() -> None:
        ys = as_tuple(layer(x, rope=rope))
        torch.autograd.grad(ys, [x, *layer.parameters()], [y.detach() for y in ys])

    with tuning_from(path):
        seqfuse.tune(step, timer=timer)
    return default_and_tuned(step, device, path, repeats)


def default_and_tuned(
    step: measure.Step, device: torch.device, path: Path, repeats: int
) -> dict[str, float]:
    """Median seconds of `step`, without the tuning file `path` and with it."""
    samples: dict[str, list[float]] = {"default": [], "tuned": []}
    for _ in range(repeats):
        for name, source in (("default", None), ("tuned", path)):
            with tuning_from(source):
                step()  # reads the file, and compiles if need be
                calls = math.ceil(measure.SAMPLE_SECONDS / measure.seconds(step, device))
                samples[name].append(measure.seconds(step, device, calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def main(args: argparse.Namespace) -> int:
    if args.device.type != "cuda":
        print("Tuning needs a GPU: interpreted kernels say nothing of speed.", file=sys.stderr)
        return 1
    results: record.Json = record.new_record(args.device) | {"seconds": {}}
    for name in args.workloads:
        times = compare(FULL_SIZE[name], args.device, args.tuning_file, arguments.repeats(args))
        default, tuned = times["default"] * 1e3, times["tuned"] * 1e3
        print(f"{name}: default {default:.3f} ms, tuned {tuned:.3f} ms, {default / tuned:.2f}x")
        results["seconds"][name] = times
        record.save(results, args.out)
    return 0
