"""Runs processes side by side until a deadline, and restarts one without what crashed it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.gpu_report import notes

ROOT = Path(__file__).parents[2]
PASSED, FAILED, OUT_OF_TIME, NOT_RUN = "passed", "failed", "out of time", "not run"
POLL_SECONDS = 0.1
EXIT_SECONDS = 10  # a process that is stuck in the GPU's driver may take longer, and is left to it
LOG_BYTES = 200_000  # of each job

Note = dict[str, Any]


@dataclass(eq=False)
class Job:
    name: str
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    patience: float = float("inf")  # seconds without a note, after which it is taken to hang
    after: "Job | None" = None  # it starts once that one has ended, in whichever way
    on_note: Callable[[Note], None] = lambda note: None
    on_end: Callable[["Job"], None] = lambda job: None
    outcome: str = NOT_RUN
    seconds: float = 0.0
    logged: int = 0


class _Tail:
    """The whole lines that a file has gained."""

    def __init__(self, path: Path) -> None:
        path.write_bytes(b"")
        self.path, self.read = path, 0

    def lines(self, last: bool = False) -> list[str]:
        with self.path.open("rb") as file:
            file.seek(self.read)
            data = file.read()
        if not last:
            data = data[: data.rfind(b"\n") + 1]
        self.read += len(data)
        return data.decode(errors="replace").splitlines()


class _Process:
    """One start of a job."""

    def __init__(self, job: Job, stem: Path, env: Mapping[str, str]) -> None:
        self.job, self.attempt = job, None
        self.started = self.heard = time.monotonic()
        self.output, self.notes = _Tail(stem.with_suffix(".log")), _Tail(stem.with_suffix(".notes"))
        with self.output.path.open("ab") as output:
            self.keeper = subprocess.Popen(
                [sys.executable, "-I", Path(__file__).with_name("keeper.py"), *job.command],
                cwd=ROOT,
                env={**env, **job.env, notes.NOTES: str(self.notes.path)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # a signal to our group must not kill the keeper first
            )

    def stop(self) -> None:
        assert self.keeper.stdin is not None
        self.keeper.stdin.close()


class Runner:
    """`faults` says what has crashed or hung a job, and how. Later jobs leave it out too."""

    def __init__(
        self, scratch: Path, env: Mapping[str, str], log: Callable[[str], None], deadline: float
    ) -> None:
        self.scratch, self.log, self.deadline = scratch, log, deadline
        self.env = {**env, notes.FAULTS: str(scratch / "faults.json")}
        self.faults: dict[str, str] = {}
        self._starts = 0
        self._save_faults()

    def run(self, jobs: Sequence[Job], at_once: int = 1, until: float = float("inf")) -> None:
        """Start `jobs` in their order. When this returns, none of their processes is left."""
        waiting, until = list(jobs), min(until, self.deadline)
        running: list[_Process] = []
        try:
            while (waiting or running) and time.monotonic() < until:
                ready = [job for job in waiting if not job.after or job.after.outcome != NOT_RUN]
                for job in ready[: at_once - len(running)]:
                    waiting.remove(job)
                    running.append(self._start(job))
                time.sleep(POLL_SECONDS)
                for process in list(running):
                    if state := self._state(process):
                        running.remove(process)
                        if self._goes_on(process, state):
                            waiting.insert(0, process.job)
        finally:
            for process in running:
                process.stop()
            last = time.monotonic() + EXIT_SECONDS
            for process in running:
                self._collect(process, last)
        for job in [*(p.job for p in running), *(job for job in waiting if job.seconds)]:
            self._end(job, OUT_OF_TIME)

    def _start(self, job: Job) -> _Process:
        self._starts += 1
        self.log(f"[{job.name}] $ {' '.join(job.command)}")
        return _Process(job, self.scratch / f"job-{self._starts}", self.env)

    def _state(self, process: _Process) -> str | None:
        """None while it runs well, then `PASSED` or what went wrong."""
        code = process.keeper.poll()
        self._read(process)
        if code is not None:
            return f"its process ended with status {code}" if code else PASSED
        if time.monotonic() - process.heard > process.job.patience:
            return f"it did not finish in {process.job.patience:g} s"
        return None

    def _goes_on(self, process: _Process, state: str) -> bool:
        """Wind the process up. Returns whether its job starts again."""
        job, name = process.job, process.attempt
        process.stop()
        self._collect(process, time.monotonic() + EXIT_SECONDS)
        if state == PASSED or name is None or name in self.faults:
            if state != PASSED:
                self.log(f"[{job.name}] {state}")
            self._end(job, PASSED if state == PASSED else FAILED)
            return False
        self.log(f"[{job.name}] {name}: {state}. Going on without it.")
        self.faults[name] = state
        self._save_faults()
        job.on_note({"fault": name, "reason": state})
        return True

    def _collect(self, process: _Process, until: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.keeper.wait(max(0, until - time.monotonic()))
        self._read(process, last=True)
        process.job.seconds += time.monotonic() - process.started

    def _read(self, process: _Process, last: bool = False) -> None:
        job = process.job
        for line in process.output.lines(last):
            if job.logged < LOG_BYTES:
                job.logged += len(line) + 1
                self.log(f"[{job.name}] {line[:2000]}")
        for note in map(json.loads, process.notes.lines()):
            process.heard = time.monotonic()
            if "attempt" in note:
                process.attempt = note["attempt"]
            else:
                job.on_note(note)

    def _end(self, job: Job, outcome: str) -> None:
        job.outcome = outcome
        self.log(f"[{job.name}] {outcome} after {job.seconds:.0f} s")
        job.on_end(job)

    def _save_faults(self) -> None:
        draft = self.scratch / "faults.draft"
        draft.write_text(json.dumps(self.faults))
        draft.replace(self.env[notes.FAULTS])


def cores() -> int:
    return len(os.sched_getaffinity(0))
