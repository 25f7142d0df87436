"""The tune stages: compile every candidate side by side, then tune one workload at a time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench.gpu_report.context import Context
from bench.gpu_report.folder import TUNING
from bench.gpu_report.jobs import Note
from bench.record import Json
from seqfuse.kernels.runtime import tuning_file

COMPILING_SHARE = 0.5  # of the time, at most
PATIENCE = 60  # for one tile, which may still have to be compiled


def run(context: Context, workloads: Sequence[str]) -> None:
    if not workloads:
        return
    candidates = context.worker("candidates", "compile_candidates", workloads=workloads)
    context.runner.run([candidates], until=context.after_share(COMPILING_SHARE))
    context.folder.say(
        f"Compiling the candidates: {candidates.outcome}, {candidates.seconds:.0f} s"
    )

    # Workloads share kernels and kinds of layer. The first to reach one tunes it for all.
    path = context.scratch / TUNING
    jobs = [
        context.worker(f"tune-{name}", "tune", workload=name, path=str(path)) for name in workloads
    ]
    for name, job in zip(workloads, jobs, strict=True):
        job.env, job.patience = context.interpreting(), PATIENCE
        job.on_note, job.on_end = partial(_add, context, name, path), context.conclude
    context.runner.run(jobs)


def _add(context: Context, workload: str, path: Path, note: Note) -> None:
    if "tuned" in note:
        folder, kept = context.folder, context.folder.path / TUNING
        tuning_file.write(kept, tuning_file.merged(tuning_file.read(kept), tuning_file.read(path)))
        folder.results["tuning"].setdefault(workload, {})[note["pass"]] = note["tuned"]
        folder.save()
        folder.say(f"{workload}, {note['pass']}: {describe(note['tuned'])}")


def describe(entry: Json) -> str:
    if "reason" in entry:
        return f"{entry['backend']}; {entry['reason']}"
    default, tuned = entry["default"], entry["tuned"]
    return (
        f"{entry['backend']}; default {default * 1e3:.3f} ms, tuned {tuned * 1e3:.3f} ms, "
        f"{default / tuned:.2f}x"
    )
