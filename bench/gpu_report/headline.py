"""The bench stages: compile everything side by side, then time one workload at a time."""

import json
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bench import attention, targets
from bench.contenders import INDUCTOR_PEERS, OURS
from bench.gpu_report import suite
from bench.gpu_report.context import Context
from bench.gpu_report.jobs import FAILED, NOT_RUN, OUT_OF_TIME, PASSED, Job, Note, cores
from bench.record import Json
from bench.workloads import FULL_SIZE
from seqfuse.kernels.runtime import tuning_file

KERNELS = "our kernels"
COMPILING_SHARE = 0.45  # of the time, at most
# Seconds for one pass of one contender: if it was compiled before, and if it may not have been.
PATIENCE, PATIENCE_TO_COMPILE = 50, 110


def require_tuning(path: Path, device_name: str) -> None:
    try:
        devices = tuning_file.read(path)
    except ValueError as error:
        raise ValueError(f"The tuning file {path} cannot be used: {error}.") from error
    if device_name not in devices:
        holds = f"was tuned on {', '.join(devices)}" if devices else "is missing or empty"
        raise ValueError(f"The tuning file {path} {holds}, so it has nothing for {device_name}.")


def run(
    context: Context,
    workloads: Sequence[str],
    contenders: Sequence[str],
    tuned: Path | None,
    check: bool,
) -> None:
    """Time `workloads` with the tuning file `tuned`. With `check`, run that stage first."""
    if not workloads:
        return
    folder, env = context.folder, {"SEQFUSE_TUNING_FILE": str(tuned or "")}
    if tuned:
        hardware = folder.results["hardware"]
        try:
            require_tuning(tuned, "cpu" if context.rehearsal else hardware["name"])
        except ValueError as error:  # the tune stages before these left nothing
            folder.say(f"{error} Nothing is timed.")
            return
    folder.say(f"With the tuning file {tuned}" if tuned else "Untuned: with no tuning file")
    uncompiled = _compile(context, workloads, contenders, env, check)

    jobs = []
    for name in workloads:
        # FlexAttention alone could compile for all the time that is left.
        left_out = ["flex"] if f"flex on {name}" in uncompiled else []
        job = context.worker(
            f"bench-{name}", "time", workload=name, contenders=contenders, left_out=left_out
        )
        cold = {KERNELS, f"compiled on {name}", f"diffusers-compiled on {name}"}.intersection(
            uncompiled
        )
        job.env, job.patience = env, PATIENCE_TO_COMPILE if cold else PATIENCE
        job.on_note, job.on_end = partial(_add_result, context), partial(_conclude, context)
        jobs.append(job)
    context.runner.run(jobs)


def _compile(
    context: Context,
    workloads: Sequence[str],
    contenders: Sequence[str],
    env: dict[str, str],
    check: bool,
) -> list[str]:
    """Fill the caches of Triton and Inductor. Returns the jobs that did not get to their end.

    Each contender then runs once, so one that crashes is known before anything is timed.
    """
    ours = [name for name in contenders if name in OURS]
    kernels = context.worker(KERNELS, "compile", workloads=workloads if ours else [], check=check)
    kernels.env = env
    jobs = [kernels]
    for peer in (name for name in INDUCTOR_PEERS if name in contenders):
        for name in (n for n in workloads if FULL_SIZE[n].model or "diffusers" not in peer):
            jobs.append(
                context.worker(f"{peer} on {name}", "warm", workload=name, contenders=[peer])
            )
    late = [suite.check(context)] if check else []
    for name in workloads if ours else ():
        late.append(context.worker(f"seqfuse on {name}", "warm", workload=name, contenders=ours))
        late[-1].patience = PATIENCE_TO_COMPILE
    for job in late:
        job.after, job.env = kernels, {**job.env, **env}

    start = time.monotonic()
    context.runner.run([*late, *jobs], cores(), context.after_share(COMPILING_SHARE))
    unfinished = [job.name for job in jobs + late if job.outcome in (OUT_OF_TIME, NOT_RUN)]
    failed = [job.name for job in jobs + late if job.outcome == FAILED]
    context.folder.say(
        f"Compiled for {time.monotonic() - start:.0f} s"
        + f"; unfinished: {', '.join(unfinished)}" * bool(unfinished)
        + f"; failed: {', '.join(failed)}" * bool(failed)
    )
    return unfinished + failed


def _add_result(context: Context, note: Note) -> None:
    if "result" in note:
        result, results = note["result"], context.folder.results
        by_name = {old["workload"]["name"]: old for old in results["results"]}
        results["results"] = list((by_name | {result["workload"]["name"]: result}).values())
        results["targets"] = targets.evaluate(results)
        context.folder.save()
        context.folder.say(attention.table(result))


def _conclude(context: Context, job: Job) -> None:
    name, outcome = job.name.removeprefix("bench-"), job.outcome
    results = context.folder.results["results"]
    if outcome == PASSED and any(
        attention.has_fault(result) for result in results if result["workload"]["name"] == name
    ):
        outcome = FAILED
    context.folder.conclude(job.name, outcome, job.seconds)


def describe_tuning(result: Json) -> str:
    """Who chose what `auto` ran on a workload, and which of our kernels that was."""
    passes = [
        f"{which} {auto['tuning']} ({', '.join(auto['kernels']) or 'no Triton kernel'})"
        for which, auto in result["auto"].items()
    ]
    return f"{result['workload']['name']}, auto: {'; '.join(passes) or 'not timed'}"


def scaling(context: Context) -> None:
    path = context.scratch / "scaling.json"
    job = Job("scaling", [sys.executable, "-m", "bench", "scaling", f"--out={path}"])
    context.runner.run([job])
    if path.exists():
        context.folder.results["scaling"] = json.loads(path.read_text())["rows"]
    context.conclude(job)
