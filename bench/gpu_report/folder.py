"""The four files that a report leaves. Each is whole at any moment, and a later call adds to it."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from bench import record, targets
from bench.gpu_report.jobs import NOT_RUN
from bench.record import Json

SUMMARY, RESULTS, TUNING, LOG = "summary.json", "results.json", "tuning.json", "log.txt"
LOG_BYTES = 8 << 20


class Folder:
    """`summary` has each stage's outcome, and `results` what was measured, and on what."""

    def __init__(self, path: Path, fresh: Json) -> None:
        self.path, self.started, self._logged = path, time.monotonic(), 0
        earlier = _read(path / RESULTS)
        if fresh["rehearsal"] and earlier and not earlier.get("rehearsal"):
            raise ValueError(f"{path} holds measurements, which a rehearsal would replace")
        # Figures from other hardware or versions must not appear under these.
        same = all(earlier.get(key) == fresh[key] for key in ("hardware", "versions", "rehearsal"))
        self.results: Json = fresh | (earlier if same else {}) | {"date": fresh["date"]}
        self.summary: Json = _read(path / SUMMARY) if same or not earlier else {}

    def begin(self, stages: Sequence[str]) -> None:
        """Forget what an earlier call timed in `stages`, so that it cannot pass for this one's."""
        results = self.results
        results["results"] = [
            old for old in results["results"] if f"bench-{old['workload']['name']}" not in stages
        ]
        results["targets"] = targets.evaluate(results)
        for stage in stages:
            self.conclude(stage, NOT_RUN)

    def save(self) -> None:
        record.save(self.results, self.path / RESULTS)
        record.save(self.summary, self.path / SUMMARY)

    def conclude(self, stage: str, outcome: str, seconds: float = 0.0) -> None:
        self.summary[stage] = {"outcome": outcome, "seconds": round(seconds)}
        self.save()

    def log(self, text: str) -> None:
        if self._logged < LOG_BYTES:
            with (self.path / LOG).open("a", encoding="utf-8") as file:
                self._logged += file.write(f"{time.monotonic() - self.started:4.0f} s {text}\n")

    def say(self, text: str) -> None:
        self.log(text)
        print(text, flush=True)


def _read(path: Path) -> Json:
    try:
        found = json.loads(path.read_text()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not from an earlier report: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} is not from an earlier report")
    return found
