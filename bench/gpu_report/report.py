"""Checks the arguments, runs the stages, and prints their outcomes."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import record, targets
from bench.contenders import CONTENDERS
from bench.gpu_report import headline, suite, tuning
from bench.gpu_report.context import WORKLOADS, Context
from bench.gpu_report.folder import LOG, TUNING, Folder
from bench.gpu_report.jobs import PASSED, ROOT, Runner
from seqfuse.kernels.runtime import tuning_file

SETS = {
    "headline": ["check", *(f"bench-{name}" for name in WORKLOADS)],
    "all-tests": [*suite.TESTS, *suite.CHECKS],
    "all-tuning": [f"tune-{name}" for name in WORKLOADS],
}
STAGES = [*dict.fromkeys(stage for stages in SETS.values() for stage in stages), "scaling"]
REHEARSAL = "REHEARSAL on a CPU, at tiny sizes. No figure here says anything of a GPU."


def run(args: argparse.Namespace, deadline: float) -> int:
    named = args.stages or ["headline"]
    stages = list(dict.fromkeys(stage for name in named for stage in SETS.get(name, [name])))
    out = (args.out or Path("results", "rehearsal" if args.rehearse else "gpu-report")).resolve()
    device = torch.device("cpu" if args.rehearse else "cuda:0")
    try:
        _check_arguments(args, stages)
        if not (args.rehearse or torch.cuda.is_available()):
            message = "The GPU report needs a GPU, and there is none. Nothing was run."
            print(f"{message} --rehearse tries its steps on the CPU.", file=sys.stderr)
            return 1
        tuned = _tuning_file(args.tuning_file, out, stages, device)
        about = {"rehearsal": args.rehearse, "size": "tiny" if args.rehearse else "full"}
        empty: record.Json = {"results": [], "tuning": {}, "tests": {}}
        folder = Folder(out, record.new_record(device) | about | empty)
        folder.begin(stages)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2

    folder.say(record.headline(folder.results) + f"\n{REHEARSAL}" * args.rehearse)
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(Path(scratch), _environment(args.rehearse), folder.log, deadline)
        context = Context(folder, runner, Path(scratch), args.rehearse)
        timed = _workloads("bench-", stages)
        # Beside a benchmark, the check fills a core while the peers compile.
        check_later = bool(timed) and "check" in stages
        suite.run(context, [s for s in stages if s != "check" or not check_later], args.keywords)
        tuning.run(context, _workloads("tune-", stages))
        headline.run(context, timed, args.contenders or list(CONTENDERS), tuned, check_later)
        if "scaling" in stages:
            headline.scaling(context)
    _print_outcomes(folder, stages)
    return int(
        any(folder.summary[stage]["outcome"] not in (PASSED, suite.ABSENT) for stage in stages)
    )


def _workloads(prefix: str, stages: Sequence[str]) -> list[str]:
    return [stage.removeprefix(prefix) for stage in stages if stage.startswith(prefix)]


def _check_arguments(args: argparse.Namespace, stages: Sequence[str]) -> None:
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise ValueError(f"Unknown stage {unknown[0]}; there are {', '.join([*SETS, *STAGES])}.")
    if unknown := [name for name in args.contenders or () if name not in CONTENDERS]:
        raise ValueError(f"Unknown contender {unknown[0]}; there are {', '.join(CONTENDERS)}.")
    if (args.contenders or args.tuning_file) and not _workloads("bench-", stages):
        raise ValueError("--contenders and --tuning-file need a bench stage.")
    if args.tuning_file and _workloads("tune-", stages):
        raise ValueError("After tune stages the bench stages use their file: omit --tuning-file.")
    if args.keywords and not suite.TESTS.keys() & stages:
        raise ValueError("-k needs a stage of tests.")


def _tuning_file(
    given: Path | None, out: Path, stages: Sequence[str], device: torch.device
) -> Path | None:
    """The one that the bench stages run with. One that would be ignored raises instead."""
    if _workloads("tune-", stages):
        try:
            tuning_file.read(out / TUNING)
        except ValueError as error:
            raise ValueError(f"Tuning cannot add to {out / TUNING}: {error}.") from error
        return out / TUNING
    path = (
        given or os.environ.get("SEQFUSE_TUNING_FILE") or ((out / TUNING).exists() and out / TUNING)
    )
    if not path or not _workloads("bench-", stages):
        return None
    path = Path(path).expanduser().resolve()
    headline.require_tuning(path, tuning_file.device_name(device))
    return path


def _environment(rehearsal: bool) -> dict[str, str]:
    from triton import knobs

    # Ranks meet on this machine, whose host name may not resolve.
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    for name in ("TRITON_INTERPRET", "SEQFUSE_BACKEND"):
        env.pop(name, None)
    if rehearsal:
        # Or Inductor spends ten seconds of each process on trying the CPU's vector instructions.
        env |= {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    return env | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "SEQFUSE_TUNING_FILE": "",
        # If it is unset, Inductor points it elsewhere, and our compiled kernels are not found.
        "TRITON_CACHE_DIR": knobs.cache.dir,
        # The jobs themselves fill the cores.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _print_outcomes(folder: Folder, stages: Sequence[str]) -> None:
    """Last, since only the end of a long output may be kept."""
    results, lines = folder.results, [""]
    for stage in stages:
        outcome, seconds = folder.summary[stage].values()
        counts = f"; {suite.describe(results['tests'][stage])}" if stage in results["tests"] else ""
        lines.append(f"{stage}: {outcome} after {seconds} s{counts}")
    if _workloads("bench-", stages):
        lines += ["", *map(headline.describe_tuning, results["results"])]
        lines += ["", *map(targets.describe, results.get("targets", []))]
        timed = [result["workload"]["name"] for result in results["results"]]
        lines += [f"{n}: not measured" for n in _workloads("bench-", stages) if n not in timed]
    lines += ["", f"Saved to {folder.path}; {LOG} has every job's output."]
    folder.say("\n".join(lines + [REHEARSAL] * results["rehearsal"]))
