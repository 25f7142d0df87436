"""`python -m bench scaling`: saved bytes, growth with tokens and windows, and Python overhead."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import torch

import seqfuse
from bench import arguments, measure, record, saved
from bench.contenders import Unavailable, on_backend
from bench.problem import PASSES, Problem
from bench.record import Json
from bench.workloads import Workload
from seqfuse.layout.cache import TABLES
from seqfuse.ops.backends import selection

SAVED_LIMIT, SAVED_PARALLEL_LIMIT, TENFOLD_LIMIT = 5.5, 6.5, 13

# The smaller layer of each pair, by device. The larger has ten times the first grid axis.
DENSE = {
    "cpu": Workload("dense", 1, (600,), None, 144, 2, True, (72,)),
    "cuda": Workload("dense", 1, (4096,), None, 1152, 16, True, (72,)),
}
WINDOWED = {
    "cpu": Workload("windowed", 1, (2, 23, 40), (1, 8, 8), 288, 4, True, (24, 24, 24)),
    "cuda": Workload("windowed", 1, (6, 45, 80), (1, 8, 8), 1152, 16, True, (24, 24, 24)),
}
# So little work that a call's time is the host's. It still has a row table, a norm and RoPE.
TINY = Workload("tiny", 1, (4, 2), (-1, 1), 32, 2, True, (16, 0))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="default: all"
    )
    arguments.add_common(parser, "results/scaling.json")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if a target is missed."""
    torch.set_num_threads(args.threads)
    run: Json = record.new_record(args.device) | {"rows": []}
    print(record.headline(run), flush=True)
    for part in args.parts:
        for row in PARTS[part](args.device, arguments.repeats(args)):
            run["rows"].append({"part": part, **row})
            record.save(run, args.out)
            print(describe(row), flush=True)
    print(f"Saved {args.out}")
    return int(any(row.get("met") is False for row in run["rows"]))


def describe(row: Json) -> str:
    if "reason" in row:
        return f"{row['what']}: not measured: {row['reason']}"
    line = f"{row['what']}: {round(row['value'], 2):g}{row['unit']}"
    if row["limit"] is None:
        return line
    return f"{line} (at most {row['limit']}{row['unit']}): {'met' if row['met'] else 'MISSED'}"


def _row(what: str, value: float, unit: str, limit: float | None = None) -> Json:
    met = None if limit is None else value <= limit
    return {"what": what, "value": value, "unit": unit, "limit": limit, "met": met}


def _saved(device: torch.device, repeats: int) -> Iterator[Json]:
    found = saved.measure(device)
    for row in found:
        what = f"saved per added token, {row['backend']}"
        if "reason" in row:
            yield {"what": what, "reason": row["reason"]}
        else:
            limit = SAVED_LIMIT if row["ranks"] == 1 else SAVED_PARALLEL_LIMIT
            yield _row(
                f"{what}, {row['pattern']}, {row['ranks']} rank(s)", row["ratio"], "x", limit
            )
    rebuilt = sum(row["rebuilt"] for row in found if row.get("ranks") == saved.RANKS)
    yield _row(f"tables and plans rebuilt by repeated calls on {saved.RANKS} ranks", rebuilt, "", 0)


Steps = list[measure.Step]


def _each(
    title: str,
    workloads: list[Workload],
    device: torch.device,
    rows: Callable[[str, Steps], Iterator[Json]],
) -> Iterator[Json]:
    """For each backend and pass, the `rows` of one warmed-up step per workload."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    problems = [Problem(workload, device, dtype) for workload in workloads]
    for backend in selection.NAMES:
        try:
            layers = [on_backend(backend, problem).layer for problem in problems]
        except Unavailable as error:
            yield {"what": f"{title}, {backend}", "reason": str(error)}
            continue
        for which in PASSES:
            pairs = zip(problems, layers, strict=True)
            steps: Steps = [functools.partial(p.run, layer, which) for p, layer in pairs]
            for step in steps:
                step()
            yield from rows(f"{title}, {backend}, {which}", steps)


def _tenfold(workload: Workload) -> list[Workload]:
    return [workload, replace(workload, grid=(10 * workload.grid[0], *workload.grid[1:]))]


def _medians(steps: Steps, device: torch.device, repeats: int) -> list[float]:
    rounds = list(measure.interleaved(dict(enumerate(steps)), device, repeats))
    return [statistics.median(times[i] for times in rounds) for i in range(len(steps))]


def _memory(device: torch.device, repeats: int) -> Iterator[Json]:
    def rows(what: str, steps: Steps) -> Iterator[Json]:
        small, large = (measure.peak_bytes(step, device) for step in steps)
        yield _row(what, large / small, "x", TENFOLD_LIMIT) | {"bytes": [small, large]}

    title = "peak memory at ten times the tokens of a dense layer"
    return _each(title, _tenfold(DENSE[device.type]), device, rows)


def _time(device: torch.device, repeats: int) -> Iterator[Json]:
    def rows(what: str, steps: Steps) -> Iterator[Json]:
        small, large = _medians(steps, device, repeats)
        yield _row(what, large / small, "x", TENFOLD_LIMIT) | {"seconds": [small, large]}

    return _each("time at ten times the windows", _tenfold(WINDOWED[device.type]), device, rows)


def _overhead(device: torch.device, repeats: int) -> Iterator[Json]:
    def rows(what: str, steps: Steps) -> Iterator[Json]:
        builds = TABLES.builds
        yield _row(what, round(1e6 * _medians(steps, device, repeats)[0]), " µs")
        yield _row(f"{what}, tables rebuilt", TABLES.builds - builds, "", 0)
        if device.type == "cuda":
            yield _row(f"{what}, waits for the GPU", int(_synchronizes(steps[0])), "", 0)

    yield from _each(f"repeated call on {TINY.tokens} tokens", [TINY], device, rows)
    if device.type == "cpu":
        yield from _without_launches(device, repeats)


def _without_launches(device: torch.device, repeats: int) -> Iterator[Json]:
    """Our own Python on the `fused` backend, up to the point where Triton would take over."""
    from seqfuse.kernels.runtime.launch import Launcher

    layer, rope = TINY.layer(device, torch.float32), TINY.tables(device)
    x = torch.zeros(TINY.shape, requires_grad=True)
    steps: Steps = [
        torch.no_grad()(lambda: layer(x, rope=rope)),
        lambda: torch.autograd.grad(layer(x, rope=rope), [x, *layer.parameters()], x.detach()),
    ]
    with (
        mock.patch.object(selection, "_unavailable", lambda *_: None),
        mock.patch.object(Launcher, "run", lambda *_: None),
        seqfuse.use_backend("fused"),
    ):
        for step in steps:
            step()
        medians = _medians(steps, device, repeats)
    for which, seconds in zip(PASSES, medians, strict=True):
        yield _row(f"repeated call, fused, {which}, launches left out", round(1e6 * seconds), " µs")


def _synchronizes(step: measure.Step) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


PARTS = {"saved": _saved, "memory": _memory, "time": _time, "overhead": _overhead}
