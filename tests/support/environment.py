"""What every test process sets up, ranks included."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from seqfuse.layout import cache
from tests.support import ON_GPU, guards


def configure():
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if not ON_GPU:
        # This fills every fresh buffer with NaN, so reading what nobody wrote fails a test.
        torch.use_deterministic_algorithms(True)
        guards.watch_interpreter()


def forget_calls():
    """An earlier test's calls may have chosen their backends under that test's patches."""
    cache.TABLES.forget_prepared_calls()


def without_interpreter():
    """The environment for a child process that compiles kernels."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


ROOT = Path(__file__).parents[2]


def run_code(code):
    """In a process of its own, with this one's environment."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def python(*arguments):
    env = without_interpreter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout
