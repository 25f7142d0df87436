"""The options of `python -m bench overlap`, and which ranks it starts for them."""

import argparse
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch

from bench import link, record
from bench.arguments import positive
from bench.loopback import LinkError
from bench.overlap import (
    model_rows,
    model_timing,
    models,
    planning,
    rows,
    sparse,
    timeline,
    timing,
    traffic,
)
from bench.overlap.layers import dtype_on
from bench.problem import PASSES
from bench.record import Json
from bench.workloads import ACROSS, Workload

BOTH, SLOW = ("free", "slow"), ("slow",)
FORWARD, TRAINING = PASSES
# Each name in --rows adds contenders, with their links, to the races of a pattern and some passes.
RACES: list[tuple[str, str, Sequence[str], Mapping[str, Sequence[str]]]] = [
    ("heads", "dense", [FORWARD], {"heads": BOTH, "chunks=1": BOTH}),
    ("heads", "dense", [TRAINING], {"heads": BOTH, "chunks=1": SLOW}),
    ("streams", "dense", PASSES, {"heads": SLOW, "one stream": SLOW}),
    ("compiled", "dense", PASSES, {"heads": BOTH, "compiled": BOTH}),
    ("deepspeed", "dense", [TRAINING], {"heads": SLOW, "deepspeed": SLOW}),
    ("deepspeed", "windowed", [TRAINING], {"auto": SLOW, "deepspeed": SLOW}),
    ("windows", "windowed", PASSES, {"windows": BOTH}),
    ("ring", "dense", PASSES, {"ring": BOTH}),
    ("wan", "wan", PASSES, {"heads": BOTH}),
    ("joint", "joint", PASSES, {"heads": BOTH}),
    ("timeline", "dense", PASSES, {}),
]
ROWS = (*dict.fromkeys(race[0] for race in RACES), "halo", "bytes", "planning")
WINDOW, TEMPORAL = (-1, 8, 8), (-1, 1, 1)
GRIDS = {"cpu": (8, 16, 32), "cuda": (16, 45, 80)}
MODEL_GRIDS = GRIDS | {"cpu": (8, 16, 24)}
# Widths and rounds. A model is narrower on a CPU, so that attention outweighs the linear layers.
WIDTH, MODEL_WIDTHS = 1152, {"cpu": 384, "cuda": 2048}
REPEATS, MODEL_REPEATS = {"cpu": 3, "cuda": 15}, {"cpu": 7, "cuda": 15}
BYTES_GRID, BYTES_RANKS = (4, 45, 80), 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = parser.add_mutually_exclusive_group().add_argument
    what("--rows", nargs="+", choices=ROWS, help="of single layers (default: all)")
    what("--model", nargs="+", choices=models.NAMES, help="four blocks of these; needs diffusers")
    add("--passes", nargs="+", choices=PASSES, help="default: both, or forward with --model")
    rounds = f"timed rounds (default: {REPEATS}, or {MODEL_REPEATS} with --model)"
    add("--repeats", type=positive, help=rounds)
    add("--ranks", type=positive, help="that are timed (default: one per GPU, or 2)")
    grids = f"default: {GRIDS}, or {MODEL_GRIDS} with --model"
    add("--grid", type=positive, nargs=3, metavar=("T", "H", "W"), help=grids)
    add("--width", type=positive, help=f"default: {WIDTH}, or {MODEL_WIDTHS} with --model")
    add("--heads", type=positive, default=16, help="default: 16")
    add("--emulate", action="store_true", help="use CPU ranks even where there are GPUs")
    out = "results/overlap.json"
    add("--out", type=Path, default=Path(out), help=f"and the picture, as .png (default: {out})")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if a target is missed or a contender is wrong, and 2 if it cannot run."""
    torch.set_num_threads(1)
    ranks = args.ranks or max(2, 0 if args.emulate else torch.cuda.device_count())
    device = torch.device("cuda" if link.on_gpus(ranks) and not args.emulate else "cpu")
    grid = tuple(args.grid or (MODEL_GRIDS if args.model else GRIDS)[device.type])
    args.rows = () if args.model else args.rows or ROWS
    args.passes = args.passes or ([FORWARD] if args.model else PASSES)
    args.width = args.width or (MODEL_WIDTHS[device.type] if args.model else WIDTH)
    dense = Workload("dense", 1, grid, None, args.width, args.heads, False, None)
    if ranks < 2 or grid[0] % ranks or args.width % args.heads:
        print(
            f"--ranks ({ranks}) must be at least 2 and divide T ({grid[0]}), and "
            f"--heads ({args.heads}) must divide --width ({args.width})",
            file=sys.stderr,
        )
        return 2
    if args.model and (obstacle := _obstacle_to_models(dense, ranks)):
        print(obstacle, file=sys.stderr)
        return 2

    wire = "NCCL" if device.type == "cuda" else "gloo, on an emulated link"
    setting = (
        f"{ranks} {device.type.upper()} ranks over {wire}; {dense.tokens:,} tokens, width "
        f"{dense.width}, {dense.heads} heads, {str(dtype_on(device)).removeprefix('torch.')}"
    )
    run: Json = record.new_record(device) | {"setting": setting, "workload": asdict(dense)}
    run |= {"rows": [], "races": {}}
    repeats = args.repeats or (MODEL_REPEATS if args.model else REPEATS)[device.type]
    print(f"{record.headline(run)}\n{setting}. {rows.legend(repeats)}", flush=True)
    parts = [_races(args, dense, ranks, repeats, run)]
    if args.model:
        run["versions"]["diffusers"] = importlib.metadata.version("diffusers")
        parts.append(_models(args, dense, ranks, repeats, run))
    if "halo" in args.rows:
        parts += [sparse.hidden_rows(dense, which, repeats, args.emulate) for which in args.passes]
    if "bytes" in args.rows:
        parts += [_bytes(dense, ranks, args.emulate), sparse.bytes_rows(dense, args.emulate)]
    if "planning" in args.rows:
        parts.append(planning.rows(dense.width, dense.heads, WINDOW))
    try:
        for found in chain(*parts):
            run["rows"].append(found)
            record.save(run, args.out)
            print(rows.describe(found), flush=True)
    except LinkError as error:
        print(error, file=sys.stderr)
        return 2
    if not run["rows"]:
        print(f"none of {args.rows} is timed in {args.passes}", file=sys.stderr)
        return 2
    print(f"Saved {args.out}")
    if "timeline" in args.rows:
        _draw(run, args.out.with_suffix(".png"))
    return int(any(found["met"] is False for found in run["rows"]))


def _obstacle_to_models(dense: Workload, ranks: int) -> str | None:
    if dense.heads % ranks or dense.head_dim % 2 or dense.head_dim < 6:
        return (
            f"with --model, --ranks ({ranks}) must divide --heads ({dense.heads}), and --width "
            f"over --heads ({dense.head_dim}) must be even and at least 6"
        )
    if importlib.util.find_spec("diffusers") is None:
        return "--model needs diffusers: install seqfuse[diffusers]"
    return None


def _rotated(dense: Workload) -> Workload:
    sixth = dense.head_dim // 6 * 2
    return replace(dense, rope=(dense.head_dim - 2 * sixth, sixth, sixth))


def _models(
    args: argparse.Namespace, dense: Workload, ranks: int, repeats: int, run: Json
) -> Iterator[Json]:
    for name in dict.fromkeys(args.model):
        job = models.attention_of(name, _rotated(dense), ranks), args.passes, repeats
        found = link.run(model_timing.measure, ranks, *job, emulate=args.emulate)[0]
        run.setdefault("saved", {})[name] = found["saved"]
        for which, race in found["races"].items():
            run["races"][f"{name} model, {which}"] = race
            yield from model_rows.of_race(name, which, race)
        yield from model_rows.of_saved(name, found["saved"], ranks)


def _races(
    args: argparse.Namespace, dense: Workload, ranks: int, repeats: int, run: Json
) -> Iterator[Json]:
    rotated = _rotated(dense)
    for workload in (
        dense,
        replace(dense, name="windowed", window=WINDOW),
        replace(rotated, name="wan", qk_norm=ACROSS),
        replace(rotated, name="joint", qk_norm=True, text=dense.tokens // 8),  # Flux's share
    ):
        for which in (which for which in PASSES if which in args.passes):
            parts = [
                contenders
                for name, pattern, passes, contenders in RACES
                if name in args.rows and pattern == workload.name and which in passes
            ]
            if not parts:
                continue
            wanted: dict[str, set[str]] = {}
            for name, links in chain.from_iterable(part.items() for part in parts):
                wanted.setdefault(name, set()).update(links)
            job = workload, which, wanted, repeats, "timeline" in args.rows and workload is dense
            race = link.run(timing.race, ranks, *job, emulate=args.emulate)[0]
            run["races"][f"{workload.name}, {which}"] = race
            yield from rows.of_race(workload.name, which, race)


def _bytes(dense: Workload, ranks: int, emulate: bool) -> Iterator[Json]:
    def count(ranks: int, *jobs: traffic.Job) -> list[Json]:
        return link.run(traffic.count, ranks, jobs, emulate=emulate)[0]

    yield from rows.of_heads(*count(ranks, *((dense, 1, "heads", which) for which in PASSES)))
    windowed, temporal = (replace(dense, grid=BYTES_GRID, window=w) for w in (WINDOW, TEMPORAL))
    heads, on_h, on_w, *by_axis = count(
        BYTES_RANKS,
        (windowed, 1, "heads", "forward"),
        *((temporal, dim, "auto", "forward") for dim in (2, 3)),
        *((windowed, dim, "auto", "forward") for dim in (1, 2, 3)),
    )
    title = f"{BYTES_RANKS} ranks, {'x'.join(map(str, BYTES_GRID))}"
    yield rows.of_temporal(title, "H", on_h)
    yield rows.of_temporal(title, "W", on_w)
    for axis, found in zip("THW", by_axis, strict=True):
        yield from rows.of_windows(title, axis, found, heads)


def _draw(run: Json, path: Path) -> None:
    labels = {"chunks=1": "Exchange, then compute (chunks=1)", "heads": "Pipelined (the default)"}
    panels = {}
    for name, race in run["races"].items():
        if "timelines" in race:
            title = name.removeprefix("dense, ").replace("+", " and ").capitalize()
            title += f", on a link of {8e-6 * race['rate']:.0f} Mbit/s" if race["rate"] else ""
            panels[title] = {labels[key]: found for key, found in race["timelines"].items()}
    try:
        timeline.draw(panels, f"Measured on one dense layer: {run['setting']}", path)
    except ImportError:
        print("The picture needs matplotlib: install seqfuse[bench]")
    else:
        print(f"Saved {path}")
