"""The parts of the GPU report. `test_gpu_rehearsal.py` runs its commands whole."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.__main__ import main
from bench.gpu_report import compiling, report, suite
from bench.gpu_report.context import Context
from bench.gpu_report.folder import Folder
from bench.gpu_report.jobs import ROOT, Job, Runner
from bench.workloads import FULL_SIZE
from seqfuse.kernels.runtime import tiles, tuning_file
from seqfuse.kernels.runtime.offline import Compiler

# It starts a grandchild in a session of its own, as torchrun does, and both wait.
FAMILY = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), child.pid, file=open(sys.argv[1] + ".draft", "w"), flush=True)
os.rename(sys.argv[1] + ".draft", sys.argv[1])
time.sleep(float(sys.argv[2]))
"""
PIECES = """
import os, time
from bench.gpu_report import notes
for name in ("first", "crashes", "hangs", "last"):
    if not notes.attempt(name):
        name == "crashes" and os.kill(os.getpid(), 9)
        name == "hangs" and time.sleep(600)
        notes.add(done=name)
"""


def python(name, code, *arguments, **options):
    return Job(name, [sys.executable, "-c", code, *map(str, arguments)], **options)


def runner(folder, seconds=300, log=print):
    return Runner(folder, os.environ, log, time.monotonic() + seconds)


def context(path, rehearsal):
    fresh = {"hardware": {}, "versions": {}, "rehearsal": rehearsal, "date": "", "tests": {}}
    folder = Folder(path, fresh)
    run = Runner(path, report._environment(rehearsal), folder.log, time.monotonic() + 300)
    return Context(folder, run, path, rehearsal)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(path):
    return [pid for pid in path.read_text().split() if Path("/proc", pid).exists()]


def test_outcomes_output_and_order(tmp_path):
    lines, mark = [], tmp_path / "mark"
    bad = python("bad", "import sys, time; time.sleep(0.3); open(sys.argv[1], 'w'); 1 / 0", mark)
    good = python("good", "import sys; open(sys.argv[1]); print('fine', end='')", mark, after=bad)
    runner(tmp_path, log=lines.append).run([good, bad], at_once=2)
    assert (good.outcome, bad.outcome) == ("passed", "failed")
    assert {"[good] fine", "[bad] ZeroDivisionError: division by zero"} <= set(lines)


def test_a_crash_and_a_hang_cost_only_themselves(tmp_path):
    notes, run = [], runner(tmp_path)
    job = python("job", PIECES, patience=3, on_note=notes.append)
    run.run([job])
    assert job.outcome == "passed"
    assert {note["done"] for note in notes if "done" in note} == {"first", "last"}
    assert run.faults == {
        "crashes": "its process ended with status 137",
        "hangs": "it did not finish in 3 s",
    }


def test_nothing_outlives_its_job_or_the_deadline(tmp_path):
    ends, waits, late = (
        python(n, FAMILY, tmp_path / n, s) for n, s in (("a", 0), ("b", 600), ("c", 0))
    )
    run = runner(tmp_path)
    run.run([ends])
    run.run([waits, late], until=time.monotonic() + 2)
    assert [job.outcome for job in (ends, waits, late)] == ["passed", "out of time", "not run"]
    assert not alive(tmp_path / "a") and not alive(tmp_path / "b")


def test_nothing_outlives_a_killed_report(tmp_path):
    pids = tmp_path / "pids"
    code = (
        "import os, pathlib, sys; from bench.gpu_report.jobs import Job, Runner\n"
        "job = Job('job', [sys.executable, '-c', *sys.argv[2:]])\n"
        "Runner(pathlib.Path(sys.argv[1]), os.environ, print, float('inf')).run([job])"
    )
    command = [sys.executable, "-c", code, tmp_path, FAMILY, pids, "600"]
    with subprocess.Popen(command, cwd=ROOT) as parent:
        try:
            eventually(pids.exists)
            assert len(alive(pids)) == 2
        finally:
            parent.kill()
    eventually(lambda: not alive(pids))


TROUBLE = """
import os, pytest, torch
tries = []
def test_passes(): pass
def test_crashes(): os._exit(3)
def test_fails(): assert 1 + 1 == 3
def test_skips(): pytest.skip()
def test_needs_much_memory():
    tries.append(1)
    if len(tries) == 1:
        raise torch.OutOfMemoryError("over the limit")
@pytest.mark.slow
def test_is_left_out(): assert False
"""


@pytest.mark.more
def test_a_test_that_crashes_or_needs_much_memory_costs_no_other(tmp_path, monkeypatch):
    (tmp_path / "test_trouble.py").write_text(TROUBLE)
    (tmp_path / "test_broken.py").write_text("import a_module_that_is_missing")
    files = {name: [f"test_{name}.py"] for name in ("trouble", "broken")}
    monkeypatch.setattr(suite, "ON_ONE_RANK", files)
    monkeypatch.setattr(suite, "MOST_PROCESSES", 1)
    monkeypatch.setattr("bench.gpu_report.jobs.ROOT", tmp_path)
    shared = context(tmp_path, rehearsal=True)
    suite.run(shared, list(files), None)
    found = json.loads((tmp_path / "results.json").read_text())["tests"]
    assert found["trouble"]["counts"] == {"passed": 2, "failed": 2, "skipped": 1}
    assert "status 3" in found["trouble"]["failed"]["test_trouble.py::test_crashes"]
    assert "a_module_that_is_missing" in found["broken"]["failed"]["test_broken.py"]
    assert {stage["outcome"] for stage in shared.folder.summary.values()} == {"failed"}


def test_an_error_that_the_sanitizer_finds_fails_its_stage(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\necho "no caching: $PYTORCH_NO_CUDA_MEMORY_CACHING"\nexit 1\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("bench.gpu_report.context.WORKER", ("-c", "pass"))
    shared = context(tmp_path, rehearsal=False)
    suite.run(shared, ["sanitizer"], None)
    assert shared.folder.summary["sanitizer"]["outcome"] == "failed"
    assert "[sanitizer] no caching: 1" in (tmp_path / "log.txt").read_text()


def test_a_candidate_that_does_not_compile_costs_no_other(monkeypatch):
    problems = {
        name: tiles.Problem(name, 90, 2, 72, 16, False, 0, False, False)
        for name in ("short_forward", "block_forward", "qkv_forward")
    }
    bad, compiled = tiles.candidates(problems["block_forward"])[1], set()

    def compile_calls(calls, device):
        for call in calls.values():
            call(torch.bfloat16)

    def launch(problem):
        tile = Compiler(90).tile(problem, None)
        if problem.kernel == "short_forward":
            raise BrokenProcessPool("the compiler crashed")
        if (problem.kernel, tile) == ("block_forward", bad):
            raise RuntimeError(f"block_forward with {tile}: no")
        compiled.add((problem.kernel, tile))

    monkeypatch.setattr(compiling, "_compile", compile_calls)
    calls = {name: lambda _, problem=problem: launch(problem) for name, problem in problems.items()}
    compiling.compile_candidates(calls, None)
    every = {
        (n, t) for n in ("block_forward", "qkv_forward") for t in tiles.candidates(problems[n])
    }
    assert compiled == every - {("block_forward", bad)}


def test_the_stages_of_the_first_release_remain_and_name_real_files():
    first = ["check", "tests", "tests-options", "tests-ranks", "two-ranks", "sanitizer", "scaling"]
    first += [f"{kind}-{name}" for kind in ("tune", "bench") for name in FULL_SIZE]
    assert set(first) <= set(report.STAGES)
    assert all((ROOT / name).is_file() for files in suite.TESTS.values() for name in files)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tests-all"], "Unknown stage tests-all"),
        (["--contenders", "ours"], "Unknown contender ours"),
        (["check", "--contenders", "auto"], "need a bench stage"),
        (["-k", "anything"], "needs a stage of tests"),
        (["--tuning-file", "absent.json"], "is missing or empty"),
        (["--tuning-file", "other.json"], "was tuned on A100"),
        (["--tuning-file", "bad.json"], "cannot be used"),
        (["--out", "measured"], "a rehearsal would replace"),
    ],
)
def test_refusals_run_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tuning_file.write(tmp_path / "other.json", {"A100": tuning_file.Tuned()})
    (tmp_path / "bad.json").write_text("{")
    (tmp_path / "measured").mkdir()
    (tmp_path / "measured/results.json").write_text('{"rehearsal": false}')
    before = sorted(tmp_path.rglob("*"))
    assert main(["gpu_report", "--rehearse", "--out", "out", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_tuning_file_in_the_environment_is_not_ignored(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEQFUSE_TUNING_FILE", str(tmp_path / "absent.json"))
    assert main(["gpu_report", "--rehearse", "--out", str(tmp_path)]) == 2
    assert "absent.json is missing" in capsys.readouterr().err


def test_without_a_gpu_nothing_runs(tmp_path, capsys):
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert main(["gpu_report", "check", "tests", "--out", str(tmp_path)]) == 1
    assert "needs a GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_at_the_deadline_every_stage_has_an_outcome(tmp_path, capsys):
    sets, stale = list(report.SETS), {"workload": {"name": "temporal-16"}}
    main(["gpu_report", "--rehearse", "--seconds=1e-6", f"--out={tmp_path}"])
    earlier = json.loads((tmp_path / "results.json").read_text())
    (tmp_path / "results.json").write_text(json.dumps(earlier | {"results": [stale]}))
    capsys.readouterr()
    assert main(["gpu_report", *sets, "--rehearse", "--seconds=1e-6", f"--out={tmp_path}"]) == 1
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert set(summary) == set(report.STAGES) - {"scaling"}
    assert "passed" not in {stage["outcome"] for stage in summary.values()}
    assert "temporal-16: not measured" in capsys.readouterr().out
