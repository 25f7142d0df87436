"""`python -m bench attention`: a whole layer on every backend, beside its peers."""

import argparse
import functools
import gc
import itertools
import sys
import time

import torch

from bench import arguments, record, targets
from bench.contenders import CONTENDERS, OURS
from bench.problem import Problem
from bench.race import race
from bench.record import Json
from bench.workloads import CPU_SIZE, CPU_TARGET, FULL_SIZE

SETS = {"models": tuple(FULL_SIZE), "cpu-target": tuple(CPU_TARGET)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*SETS, *FULL_SIZE, *CPU_TARGET],
        default=["models"],
        metavar="NAME",
        help="%(choices)s; the first two are sets (default: models)",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=list(CONTENDERS),
        default=list(CONTENDERS),
        metavar="NAME",
        help="%(choices)s (default: all)",
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, bfloat16 on a GPU",
    )
    parser.add_argument("--size", choices=["full", "cpu"], help="default: full on a GPU")
    arguments.add_common(parser, "results/attention.json")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if any contender's numbers are wrong, or one of ours fails."""
    torch.set_num_threads(args.threads)
    on_gpu = args.device.type == "cuda"
    size = args.size or ("full" if on_gpu else "cpu")
    known = (FULL_SIZE if size == "full" else CPU_SIZE) | CPU_TARGET
    names = dict.fromkeys(name for given in args.workloads for name in SETS.get(given, [given]))
    dtypes = dict.fromkeys(args.dtype or ["bfloat16" if on_gpu else "float32"])
    builders = {name: CONTENDERS[name] for name in args.contenders}
    run: Json = record.new_record(args.device) | {"size": size, "results": []}
    print(record.headline(run), flush=True)

    jobs, start = list(itertools.product(dtypes, names)), time.monotonic()
    for number, (dtype, name) in enumerate(jobs, 1):
        say = functools.partial(_progress, f"{number}/{len(jobs)} {name} {dtype}", start)
        problem = Problem(known[name], args.device, getattr(torch, dtype))
        run["results"].append(race(problem, builders, arguments.repeats(args), say))
        run["targets"] = targets.evaluate(run)
        record.save(run, args.out)
        print(table(run["results"][-1]), flush=True)
        del problem
        torch.compiler.reset()  # Dynamo gives up on a function after a few shapes
        gc.collect()

    print("", *map(targets.describe, run["targets"]), f"Saved {args.out}", sep="\n")
    return int(any(map(has_fault, run["results"])))


def has_fault(result: Json) -> bool:
    """Whether any contender's numbers are wrong, or one of ours failed."""
    return any(
        entry["status"] == "wrong" or (entry["status"] == "failed" and name in OURS)
        for entries in result["passes"].values()
        for name, entry in entries.items()
    )


def table(result: Json) -> str:
    workload, passes = result["workload"], result["passes"]
    shape = [workload["batch"], *workload["grid"], workload["width"]]
    lines = [
        f"\n{workload['name']}: {result['dtype']} {shape}, window {workload['window']}",
        f"{'':18}" + "".join(f"{which:>32}" for which in passes),
        f"{'':18}" + f"{'ms':>12}{'vs eager':>10}{'peak MiB':>10}" * len(passes),
    ]
    for name in passes["forward"]:
        cells, notes = "", []
        for entries in passes.values():
            entry = entries[name]
            if entry["status"] == "ok":
                ratio = targets.speedup(entries, ["eager"], name)
                versus = "" if ratio is None else f"{ratio:.2f}x"
                cells += f"{entry['seconds'] * 1e3:12.3f}{versus:>10}"
                cells += f"{entry['peak_bytes'] / 2**20:10.1f}"
            else:
                cells += f"{entry['status']:>32}"
            if "differs" in entry:
                notes.append(f"not the same layer: {entry['differs']}")
            elif "reason" in entry:
                notes.append(entry["reason"][:160])
        lines.append(f"{name:18}{cells}  {'; '.join(dict.fromkeys(notes))}".rstrip())
    return "\n".join(lines)


def _progress(job: str, start: float, message: str) -> None:
    print(f"[{time.monotonic() - start:4.0f} s] {job}: {message}", file=sys.stderr, flush=True)
