"""What the stages of one report share."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import targets
from bench.gpu_report.folder import Folder
from bench.gpu_report.jobs import Job, Runner
from bench.workloads import FULL_SIZE

# Those with a target come first, since the deadline may cut the others off.
WORKLOADS = tuple(
    dict.fromkeys([*targets.SHORT_GROUPS, *targets.LONG_DENSE, *targets.MODELS, *FULL_SIZE])
)
WORKER = ("-m", "bench.gpu_report.worker")


@dataclass(frozen=True)
class Context:
    folder: Folder
    runner: Runner
    scratch: Path  # deleted at the end
    rehearsal: bool

    def worker(self, name: str, task: str, **arguments: Any) -> Job:
        """A job that calls `task` of `worker.py`."""
        given = json.dumps({"rehearsal": self.rehearsal, **arguments})
        return Job(name, [sys.executable, *WORKER, task, given])

    def interpreting(self) -> dict[str, str]:
        """The environment of a job that must launch Triton kernels."""
        return {"TRITON_INTERPRET": "1"} if self.rehearsal else {}

    def after_share(self, share: float) -> float:
        """The moment at which `share` of the remaining time is gone."""
        now = time.monotonic()
        return now + share * (self.runner.deadline - now)

    def conclude(self, job: Job) -> None:
        """For a job that is a whole stage."""
        self.folder.conclude(job.name, job.outcome, job.seconds)
