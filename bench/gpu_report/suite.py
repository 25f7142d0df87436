"""The stages that test: pytest, the self-check on one rank and on two, and compute-sanitizer."""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from bench.gpu_report.context import Context
from bench.gpu_report.jobs import FAILED, NOT_RUN, OUT_OF_TIME, PASSED, Job, Note, cores
from bench.record import Json

# These need nothing beyond torch, Triton and pytest. The most valuable come first.
ON_ONE_RANK = {
    "nccl": ["tests/device/test_nccl.py"],
    "tests": ["tests/ops/test_accuracy.py", "tests/ops/test_sdpa.py", "tests/ops/test_graphs.py"],
    "tests-faults": ["tests/faults/test_kernels.py"],
    "tests-options": [
        "tests/ops/test_masks.py",
        "tests/ops/test_autograd.py",
        "tests/kernels/test_launches.py",
    ],
    "tests-multihead": ["tests/nn/test_multihead_attention.py"],
}
ON_RANKS = {
    "tests-strategies": ["tests/ops/test_strategies.py"],
    "reduce-overhead": ["tests/device/test_cuda_graphs.py"],
    "tests-ranks": ["tests/ops/test_parallel.py", "tests/comm/test_overlap.py"],
    "tests-tensor-parallel": ["tests/device/test_tensor_parallel.py"],
    "tests-zero-bubble": ["tests/device/test_zero_bubble.py"],
    "tests-compile": ["tests/ops/test_compile.py", "tests/nn/test_drop_in_compile.py"],
    "tests-sharded-faults": [
        "tests/faults/test_ranks.py",
        "tests/faults/test_pytorch.py",
        "tests/nn/test_multihead_parallel.py",
    ],
}
TESTS = ON_ONE_RANK | ON_RANKS
CHECKS = ("check", "two-ranks", "sanitizer")
# It runs on the CPU alone, and needs expecttest.
LEFT_OUT = "tests/nn/test_multihead_attention.py::test_pytorchs_own_samples"

# Each has a CUDA context of about 0.7 GiB, and one that starts ranks keeps up to nine more.
MOST_PROCESSES, MOST_WITH_RANKS = 12, 3
PATIENCE = 180  # for one test, which may compile a dozen kernels
REASON_CHARACTERS, MOST_REASONS = 3000, 100
ABSENT = "unavailable"
SANITIZER_OPTIONS = (
    "--error-exitcode=1",
    "--launch-timeout=600",  # Python may take more than the default 10 s to reach CUDA
    "--report-api-errors=no",  # PyTorch and cuBLAS probe with calls that may fail
)


def run(context: Context, stages: Sequence[str], keywords: str | None) -> None:
    """Run those of `stages` that test, all at once."""
    makers = dict(zip(CHECKS, (check, _two_ranks, _sanitizer), strict=True))
    jobs = [job for name, make in makers.items() if name in stages and (job := make(context))]
    if jobs:
        kernels = context.worker("the check's kernels", "compile", workloads=[], check=True)
        for job in jobs:
            job.after = kernels
        jobs.append(kernels)

    alone, ranks = ({s: t[s] for s in t if s in stages} for t in (ON_ONE_RANK, ON_RANKS))
    tally = _Tally(context, alone | ranks)
    with_ranks = min(max(cores() // 5, 1), MOST_WITH_RANKS) if ranks else 0
    without = max(min(cores(), MOST_PROCESSES) - with_ranks, 1) if alone else 0
    taken = context.scratch / "taken"
    taken.mkdir()
    for name, table, count in (("tests", alone, without), ("ranks", ranks, with_ranks)):
        command = [sys.executable, "-m", "pytest", "-qq", "--no-summary", "-p", "no:cacheprovider"]
        command += ["-p", "bench.gpu_report.sharing", f"--taken={taken}", "-m", ""]
        command += [f"--deselect={LEFT_OUT}", "-k", keywords or ""]
        command += [path for paths in table.values() for path in paths]
        env = context.interpreting() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        jobs += [Job(f"{name} {n}", command, env, PATIENCE, None, tally.add) for n in range(count)]
    context.runner.run(jobs, at_once=len(jobs))
    tally.finish()


def check(context: Context) -> Job:
    job = context.worker("check", "check")
    job.env, job.on_end = context.interpreting(), context.conclude
    return job


def _two_ranks(context: Context) -> Job:
    job = check(context)
    python, *module = job.command
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job.name, job.command = "two-ranks", [python, "-m", *torchrun, "--nproc-per-node=2", *module]
    return job


def _sanitizer(context: Context) -> Job | None:
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer or context.rehearsal:  # it fails a program that never calls CUDA
        context.folder.conclude("sanitizer", ABSENT)
        return None
    job = check(context)
    job.name, job.command = "sanitizer", [sanitizer, *SANITIZER_OPTIONS, *job.command]
    # Or an overrun would stay inside the allocator's block.
    job.env = {**job.env, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return job


def describe(tests: Json) -> str:
    return (
        ", ".join(f"{count} {outcome}" for outcome, count in tests["counts"].items()) or "no test"
    )


class _Tally:
    """Sorts the outcomes of tests into their stages, and saves them as they come."""

    def __init__(self, context: Context, stages: Mapping[str, Sequence[str]]) -> None:
        self.context, self.started = context, time.monotonic()
        self.stage_of = {path: stage for stage, paths in stages.items() for path in paths}
        self.outcomes: dict[str, dict[str, str]] = {stage: {} for stage in stages}
        self.reasons: dict[str, dict[str, str]] = {stage: {} for stage in stages}
        self.seconds = dict.fromkeys(stages, 0.0)

    def add(self, note: Note) -> None:
        for test in note.get("collected", ()):
            self.outcomes[self._stage(test)].setdefault(test, NOT_RUN)
        if not (test := note.get("test") or note.get("fault")):
            return
        stage, outcome = self._stage(test), note.get("outcome", FAILED)
        if self.outcomes[stage].get(test) == FAILED:
            return  # the first reason says more than the crash that followed
        self.outcomes[stage][test] = outcome
        self.seconds[stage] = time.monotonic() - self.started
        if outcome == FAILED and len(self.reasons[stage]) < MOST_REASONS:
            reason = self.reasons[stage][test] = note["reason"][-REASON_CHARACTERS:]
            lines = reason.strip().splitlines()
            cause = next((line for line in lines if line.startswith("E ")), lines[-1])
            self.context.folder.say(f"FAILED {test}: {cause.removeprefix('E ').strip()[:150]}")
        self._save(stage, OUT_OF_TIME)

    def finish(self) -> None:
        late = time.monotonic() >= self.context.runner.deadline
        for stage in self.outcomes:
            self._save(stage, OUT_OF_TIME if late else FAILED)

    def _stage(self, test: str) -> str:
        """A failure to collect may name a folder, and then counts against the first stage in it."""
        path = test.partition("::")[0]
        return next(stage for file, stage in self.stage_of.items() if file.startswith(path))

    def _save(self, stage: str, if_incomplete: str) -> None:
        counts = Counter(self.outcomes[stage].values())
        outcome = if_incomplete if counts[NOT_RUN] or not counts else PASSED
        folder = self.context.folder
        folder.results["tests"][stage] = {"counts": dict(counts), "failed": self.reasons[stage]}
        folder.conclude(stage, FAILED if counts[FAILED] else outcome, self.seconds[stage])
