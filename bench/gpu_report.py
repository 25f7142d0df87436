"""Everything that needs a GPU, for a machine that has one and can install nothing.

Each stage is stopped before ten minutes. Its log and the summary are written as it goes, so any
subset of the stages can be run, in any number of calls.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench.workloads import FULL_SIZE

Commands = list[list[str]]  # they run side by side

ROOT = Path(__file__).parents[1]
STAGE_SECONDS = 560
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# These need nothing beyond torch, Triton and pytest.
TESTS = {
    "tests": ["tests/ops/test_accuracy.py", "tests/ops/test_sdpa.py", "tests/ops/test_graphs.py"],
    "tests-options": [
        "tests/ops/test_masks.py",
        "tests/ops/test_autograd.py",
        "tests/kernels/test_launches.py",
    ],
    "tests-ranks": ["tests/ops/test_parallel.py", "tests/comm/test_overlap.py"],
}


def stages(out: Path) -> dict[str, Commands]:
    check, bench = [sys.executable, "-m", "seqfuse", "check"], [sys.executable, "-m", "bench"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    table = {"check": [check]}
    for name, files in TESTS.items():
        # Most of a test's time is compilation, which takes one core.
        count = max(1, (os.cpu_count() or 1) // (5 if name == "tests-ranks" else 1))
        table[name] = [[*PYTEST, *files, f"--part={part}/{count}"] for part in range(count)]
    table["two-ranks"] = [[*torchrun, *check[1:]]]
    if sanitizer := shutil.which("compute-sanitizer"):
        table["sanitizer"] = [[sanitizer, "--error-exitcode=1", *check]]
    for workload in FULL_SIZE:
        tuning = [f"--tuning-file={out / 'tuning.json'}", f"--out={out / f'tune-{workload}.json'}"]
        table[f"tune-{workload}"] = [[*bench, "tune", "--workloads", workload, *tuning]]
    for workload in FULL_SIZE:
        result = f"--out={out / f'attention-{workload}.json'}"
        table[f"bench-{workload}"] = [[*bench, "attention", "--workloads", workload, result]]
    table["scaling"] = [[*bench, "scaling", f"--out={out / 'scaling.json'}"]]
    return table


def run_stage(name: str, commands: Commands, out: Path, seconds: float = STAGE_SECONDS) -> bool:
    """Run a stage, and add its outcome to `summary.json`. Returns whether it passed."""
    tuned = str(out / "tuning.json") if name.startswith("bench-") else ""
    env = os.environ | {"SEQFUSE_TUNING_FILE": tuned, "PYTHONUNBUFFERED": "1"}
    if name == "sanitizer":  # or an overrun would stay inside the allocator's block
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    start = time.monotonic()
    with (out / f"{name}.log").open("w") as log:
        processes = [
            subprocess.Popen(c, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
            for c in commands
        ]
        try:
            codes = [p.wait(max(0, start + seconds - time.monotonic())) for p in processes]
            outcome = "failed" if any(codes) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            for process in processes:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks
    elapsed, path = round(time.monotonic() - start), out / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(
        json.dumps(summary | {name: {"outcome": outcome, "seconds": elapsed}}, indent=1)
    )
    print(f"{name}: {outcome} after {elapsed} s; see {log.name}", flush=True)
    return outcome == "passed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(stages(Path()))
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{names} (default: all)")
    default = os.environ.get("OUT") or "results/gpu-report"
    parser.add_argument("--out", type=Path, default=default, help="default: $OUT, or %(default)s")


def main(args: argparse.Namespace) -> int:
    out = args.out.resolve()
    table = stages(out)
    if unknown := [name for name in args.stages if name not in table]:
        print(f"Unknown stage {unknown[0]}; there are {', '.join(table)}.", file=sys.stderr)
        return 2
    if not torch.cuda.is_available():
        print("The GPU report needs a GPU, and there is none. Nothing was run.", file=sys.stderr)
        return 1
    out.mkdir(parents=True, exist_ok=True)
    passed = [run_stage(name, table[name], out) for name in args.stages or table]
    return 0 if all(passed) else 1
