"""`python -m bench.gpu_report.worker TASK JSON`: what the report runs in processes of their own."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import seqfuse.__main__
from bench import measure
from bench.contenders import CONTENDERS, INDUCTOR_PEERS, Contender, Unavailable
from bench.gpu_report import compiling, notes
from bench.problem import PASSES, TOLERANCE, Problem, Results
from bench.race import race
from bench.record import Json
from bench.tune import default_and_tuned, tuning_from
from bench.workloads import FULL_SIZE, TINY_SIZE, Workload
from seqfuse.kernels.runtime import launch, tiles, tuning_file
from seqfuse.tools.tuning import replicas_of, tune_replica

REHEARSED_TILES = 2  # of each kernel: a CPU takes long to compile and interpret them


@dataclass(frozen=True)
class Worker:
    """Each public method is a task. It returns the process's exit status, or None for 0."""

    rehearsal: bool

    def compile(self, workloads: Sequence[str], check: bool) -> None:
        calls = compiling.layer_calls([self._workload(name) for name in workloads])
        if check and not self.rehearsal:  # on a CPU the check has other sizes, and is interpreted
            calls |= compiling.check_calls()
        compiling.compile_chosen(calls, self._device)

    def compile_candidates(self, workloads: Sequence[str]) -> None:
        calls = compiling.layer_calls([self._workload(name) for name in workloads])
        compiling.compile_candidates(calls, self._device)

    def check(self) -> int:
        return seqfuse.__main__.main(["check"])

    def warm(self, workload: str, contenders: Sequence[str]) -> None:
        """Run each contender once, so that the caches on disk hold all that it compiles."""
        problem = self._problem(workload)
        for name in contenders:
            for which in PASSES:
                if _attempt(workload, which, name):
                    continue
                try:
                    contender = _builder(name)(problem)
                    if which == "forward" or not contender.no_backward:
                        problem.run(contender.layer, which, contender.pieces)
                except Exception as error:  # `time` meets it again, unless the GPU was just full
                    print(f"{name}, {which}: {type(error).__name__}: {error}")
                measure.wait_for(self._device)
        notes.attempt(None)

    def time(self, workload: str, contenders: Sequence[str], left_out: Sequence[str]) -> None:
        problem = self._problem(workload)
        builders = {name: _late if name in left_out else _builder(name) for name in contenders}
        if _attempt(workload, "both passes", "the float32 reference"):
            raise RuntimeError("the reference crashed, so no contender can be checked")
        result = race(problem, builders, self._repeats, print, partial(_attempt, workload))
        result["auto"] = {
            which: _what_auto_runs(problem, which)
            for which, entries in result["passes"].items()
            if "seconds" in entries.get("auto", ())
            and not _attempt(workload, which, "auto's kernels")
        }
        notes.attempt(None)
        notes.add(result=result)

    def tune(self, workload: str, path: str) -> int:
        """Add inference and training to the tuning file `path`, and time them without and with."""
        problem, file, status = self._problem(workload), Path(path), 0
        timer = _same_time_for_all if self.rehearsal else None
        winners = tuning_file.read(file).get(tuning_file.device_name(self._device))
        winners = winners or tuning_file.Tuned()
        for which in PASSES:
            if notes.attempt(f"{workload}, {which}, preparing to tune"):
                status = 1
                continue
            with seqfuse.use_backend("torch"):
                (replica,) = replicas_of(_step(problem, which))
            layer = replica.layer
            if layer not in winners.backends:
                tune_replica(replica, winners, print, timer, notes.attempt)
                tuning_file.save(file, self._device, winners)
            del replica
            entry = {"backend": winners.backends[layer]} | self._compared(problem, which, file)
            notes.add(tuned=entry, **{"pass": which})
            status |= "reason" in entry
        notes.attempt(None)
        return status

    def _compared(self, problem: Problem, which: str, file: Path) -> Json:
        name, step = problem.workload.name, _step(problem, which)
        if fault := _attempt(name, which, "tuned auto"):
            return {"reason": f"it failed when tuned: {fault}"}
        with tuning_from(file):
            error, where = problem.worst_error(step())
        if error > TOLERANCE[problem.dtype]:
            return {"reason": f"when tuned, {where} is off by {error:.2g}"}
        if fault := _attempt(name, which, "auto"):
            return {"reason": f"it failed with the defaults: {fault}"}
        return default_and_tuned(step, self._device, file, self._repeats // 2)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu" if self.rehearsal else "cuda:0")

    @property
    def _repeats(self) -> int:
        return 2 if self.rehearsal else 15

    def _workload(self, name: str) -> Workload:
        return (TINY_SIZE if self.rehearsal else FULL_SIZE)[name]

    def _problem(self, name: str) -> Problem:
        return Problem(self._workload(name), self._device, compiling.DTYPE)


def _attempt(workload: str, which: str, contender: str) -> str | None:
    return notes.attempt(f"{workload}, {which}, {contender}")


def _builder(name: str) -> Callable[[Problem], Contender]:
    if name in INDUCTOR_PEERS:
        from torch._inductor import config

        # Inductor times a few variants of each kernel. It must not keep the choices that it made
        # while other jobs shared the GPU.
        config.autotune_local_cache = False
    return CONTENDERS[name]


def _late(problem: Problem) -> Contender:
    raise Unavailable("it was not compiled in time")


def _step(problem: Problem, which: str) -> Callable[[], Results]:
    return partial(problem.run, partial(problem.layer, rope=problem.rope), which)


def _what_auto_runs(problem: Problem, which: str) -> Json:
    with launch.recording() as kernels:
        (replica,) = replicas_of(_step(problem, which))
    path, source = tuning_file.location(), "untuned"
    own = tuning_file.read(path).get(tuning_file.device_name(problem.device)) if path else None
    if own and replica.layer in own.backends:
        source = "tuned"
    elif replica.layer in tuning_file.shipped(problem.device).backends:
        source = "on the shipped table"
    if path and source != "tuned":
        source += ", since the tuning file lacks this layer"
    return {"tuning": source, "kernels": list(dict.fromkeys(kernels))}


def _same_time_for_all(function: Callable[[], object]) -> float:
    """The interpreter is never timed, so in a rehearsal the defaults win."""
    function()
    return 1.0


def main(task: str, given: str) -> int | None:
    arguments = json.loads(given)
    worker = Worker(arguments.pop("rehearsal"))
    every, most = tiles.candidates, REHEARSED_TILES if worker.rehearsal else None
    with mock.patch.object(tiles, "candidates", lambda problem: every(problem)[:most]):
        return getattr(worker, task)(**arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
