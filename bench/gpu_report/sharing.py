"""A pytest plugin by which processes share one list of tests, and one GPU.

Each takes the next test that no other has taken, so one that is started again after a crash goes
on behind the test that crashed it.
"""

import contextlib
import gc
import hashlib
import os
import random
import sys
from collections import defaultdict
from pathlib import Path

import filelock
import pytest
import torch

from bench.gpu_report import notes

# Of the GPU's memory. A test that needs more runs again without a limit, one such at a time.
MEMORY_SHARE = 0.02
# Their slow cases are slow only in Triton's interpreter.
QUICK_ON_A_GPU = "tests/faults/"

_reports: list[pytest.TestReport] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--taken", type=Path, help="the folder in which the processes claim tests")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        notes.add(test=report.nodeid, outcome="failed", reason=report.longreprtext)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """One case of every test comes first, then a second, then two more, and so on."""
    cases = defaultdict(list)
    for item in items:
        quick = torch.cuda.is_available() and item.nodeid.startswith(QUICK_ON_A_GPU)
        if quick or not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    turn: dict[pytest.Item, int] = {}
    for name, group in cases.items():
        random.Random(name).shuffle(group)  # or the first would all be on one backend
        turn |= {item: index.bit_length() for index, item in enumerate(group)}
    items[:] = sorted(turn, key=turn.__getitem__)
    notes.add(collected=[item.nodeid for item in items])


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


def pytest_runtestloop(session: pytest.Session) -> bool:
    taken: Path = session.config.getoption("--taken")
    lock = filelock.FileLock(taken / "memory.lock")
    large: list[pytest.Item] = []

    def run_large(timeout: float) -> None:
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout):
            while large:
                _run(large.pop(0), limited=False)

    for item in session.items:
        try:
            (taken / hashlib.sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            continue
        if not _run(item, limited=True):
            large.append(item)
        if large:
            run_large(timeout=0)
    while large:
        notes.attempt(None)  # waiting for the others is no hang
        run_large(timeout=10)
    return True


def _run(item: pytest.Item, limited: bool) -> bool:
    """Run a test and note its outcome. Returns False instead if the limit on memory stopped it."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(MEMORY_SHARE if limited else 1.0)
    notes.attempt(item.nodeid)
    _reports.clear()
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    reason = "\n".join(report.longreprtext for report in _reports if report.failed)
    finished = not (limited and "OutOfMemoryError" in reason)
    if finished:
        skipped = any(report.skipped for report in _reports)
        outcome = "failed" if reason else "skipped" if skipped else "passed"
        notes.add(test=item.nodeid, outcome=outcome, reason=reason)
    if reason:
        _forget_the_failure()
    if on_gpu:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # after an illegal access, every later test would fail
            print(f"{item.nodeid}: {error}", flush=True)
            os._exit(1)
        torch.cuda.empty_cache()
    notes.attempt(None)
    return finished


def _forget_the_failure() -> None:
    """pytest keeps the last traceback for a debugger, and with it the test's tensors."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    gc.collect()
