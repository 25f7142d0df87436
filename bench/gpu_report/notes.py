"""How a job tells the report what it is about to run and what it found: lines of JSON in a file."""

import functools
import json
import os
from pathlib import Path
from typing import Any

NOTES, FAULTS = "SEQFUSE_REPORT_NOTES", "SEQFUSE_REPORT_FAULTS"


def add(**note: Any) -> None:
    with open(os.environ[NOTES], "a") as file:
        file.write(json.dumps(note) + "\n")


def attempt(name: str | None) -> str | None:
    """From now on a crash or a hang is the fault of `name`, or with None of nothing in particular.

    If `name` has crashed or hung a job before, this returns how, and the caller leaves it out.
    """
    fault = None if name is None else _faults().get(name)
    add(attempt=None if fault else name)
    return fault


@functools.cache
def _faults() -> dict[str, str]:
    return json.loads(Path(os.environ[FAULTS]).read_text())
