"""Runs the PTX that Triton compiles for a GPU, on CPU tensors, with NumPy. See README.md."""

from tests.ptxrun.driver import Run, emulating
from tests.ptxrun.launcher import compiled
from tests.ptxrun.program import Fault, Race, Unsupported

__all__ = ["Fault", "Race", "Run", "Unsupported", "compiled", "emulating"]
